"""What a compile decides before it writes anything.

A `ModelPlan` is the part that every target shares. A target's `Backend` turns it into a `Plan` of
the artifact, and later writes that. Both are made from the checkpoint's settings alone, so a bad
recipe is refused before any weights are downloaded, and a dry run reads none.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import torch

from rbln_cli.artifact import chat_format, lora
from rbln_cli.artifact.manifest import (
    DENSE,
    Adapter,
    Budget,
    Classes,
    Diffusion,
    Embedding,
    File,
    Manifest,
    Text,
    Vision,
)
from rbln_cli.artifact.tensors import Array, Planned, serialize, to_float32
from rbln_cli.artifact.writer import Staging
from rbln_cli.checkpoint import assets, audit, peft, peft_base, peft_prompts
from rbln_cli.checkpoint.dense import dense_file
from rbln_cli.checkpoint.files import TextFiles
from rbln_cli.checkpoint.fused import FusedTensors
from rbln_cli.checkpoint.source import Source
from rbln_cli.checkpoint.tensors import CheckpointTensors
from rbln_cli.compiler import encoder_settings
from rbln_cli.compiler.feedback import Hessian
from rbln_cli.compiler.task_keys import check_task_keys
from rbln_cli.compiler.tower_settings import resize_tower
from rbln_cli.errors import RblnError, RecipeError
from rbln_cli.graph import Graph
from rbln_cli.models.family import TorchModel
from rbln_cli.progress import Progress
from rbln_cli.prompt.template import ChatTemplate
from rbln_cli.recipe.schema import Recipe

_DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}


@dataclass(frozen=True, kw_only=True)
class ModelPlan:
    recipe: Recipe
    source: Source
    adapter_folders: Mapping[str, Path] = field(default_factory=dict)  # that a request may choose
    fused: Sequence[lora.Lora] = ()  # the adapters that are added into the weights
    config: Any  # as `Source.config` gives it
    model: TorchModel  # on the meta device
    text: Text | None = None
    vision: Vision | None = None
    embedding: Embedding | None = None
    classes: Classes | None = None
    diffusion: Diffusion | None = None
    collect_assets: Callable[[], dict[str, str]]  # each file's text, by its name in the artifact
    declared_dtype: str | None  # the recipe's, or else that of config.json
    stored_dtype: str = "float32"  # that of the tensors, assumed until they have been opened
    own_dtypes: Mapping[str, str] = field(default_factory=dict)  # of roles saved in another one
    caveats: list[str]  # stored in the manifest, and printed at every load
    notes: list[str]  # printed at the compile only

    @cached_property
    def assets(self) -> dict[str, str]:
        """Loading the tokenizer is slow, so a dry run does it only to check an adapter's."""
        return self.collect_assets()

    def fused_entries(self) -> dict[str, Adapter]:
        """For the manifest. Their files are not kept."""
        return {
            adapter.name: Adapter(
                path=f"adapters/{adapter.name}",
                scaling_factor=self.recipe.adapters[adapter.name].scaling_factor,
                rank=adapter.rank,
                target_modules=sorted({layer.partition(".")[0] for layer in adapter.updates}),
                size_bytes=0,
                merged=True,
            )
            for adapter in self.fused
        }


@dataclass(frozen=True, kw_only=True)
class PlannedAdapter:
    folder: peft.PeftFolder
    lora: lora.Lora
    entry: Adapter  # for the manifest


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The artifact to be written. A backend adds fields for what only its own `write` needs."""

    base: ModelPlan
    manifest: Manifest
    vendor_config: dict[str, Any]
    graphs: dict[str, dict[str, Graph]] = field(default_factory=dict)  # by role, then name
    adapters: Mapping[str, PlannedAdapter]
    unused_keys: list[str]  # of the recipe
    target_notes: list[str] = field(default_factory=list)
    checks_tensors: bool = True  # false for a quantized checkpoint, which only a vendor can read

    def notes(self) -> list[str]:
        """Everything that the compile tells the user."""
        no_effect = f"has no effect for this model on target {self.base.recipe.target}"
        notes = [f"{key} {no_effect}" for key in self.unused_keys]
        notes += [*self.target_notes, *self.manifest.caveats, *self.base.notes]
        for adapter in (*self.base.fused, *(each.lora for each in self.adapters.values())):
            notes += adapter.notes
        return notes


@dataclass(frozen=True)
class WeightSources:
    """What a backend needs, beside its plan, to write an artifact."""

    source: Source  # with its weight files
    tensors: Mapping[str, Array]  # by our names; empty unless the plan `checks_tensors`
    kept: Mapping[str, File]  # by role: the old artifact's packed weights that would not change
    kept_budget: Budget | None = None  # how the decoder's kept weights spent their bits
    # From calibration, by the name of a matrix's first part.
    input_factors: Mapping[str, Array] = field(default_factory=dict)
    hessians: Mapping[str, Hessian] = field(default_factory=dict)


P = TypeVar("P", bound=Plan)


def _uncalibrated(plan: P, weights: WeightSources, progress: Progress) -> tuple[P, WeightSources]:
    return plan, weights


@dataclass(frozen=True, kw_only=True)
class Backend(Generic[P]):
    """A target's steps of a compile, in the order in which the pipeline calls them."""

    plan: Callable[[ModelPlan], P]
    # Refuses, before any weights are fetched, if this machine lacks a tool that `write` needs.
    check_tools: Callable[[P], None] = lambda plan: None
    # Returns the arguments for `write`, with whatever only the weights could tell.
    calibrate: Callable[[P, WeightSources, Progress], tuple[P, WeightSources]] = _uncalibrated
    # Writes every file but the manifest, which it returns.
    write: Callable[[P, WeightSources, Staging, Progress], Manifest]


def plan_model(recipe: Recipe, source: Source, adapter_folders: Mapping[str, Path]) -> ModelPlan:
    config = source.config()
    model = source.family.build(config)
    resize_tower(recipe, source, model)
    vision = model.vision.spec if model.vision else None
    audit.check_supported(recipe, source, config, model)
    sentence = encoder_settings.sentence_settings(recipe, source, model)
    caveats, notes = audit.findings(recipe, source, config, model, sentence.unknown_keys)
    if vision:
        assets.image_settings(source, recipe, vision)  # refuses bad ones now, not at the writing
    check_task_keys(recipe, model)
    return ModelPlan(
        recipe=recipe,
        source=source,
        adapter_folders=adapter_folders,
        config=config,
        model=model,
        text=encoder_settings.plan_text(recipe, model, sentence),
        vision=vision,
        embedding=encoder_settings.plan_embedding(recipe, source, model, sentence),
        classes=encoder_settings.plan_classes(source, config, sentence),
        collect_assets=partial(assets.collect, source, config, recipe, model),
        declared_dtype=recipe.dtype or _DTYPES.get(config.dtype),
        caveats=caveats,
        notes=notes,
    )


def plan_adapters(base: ModelPlan, shapes: lora.Shapes) -> dict[str, PlannedAdapter]:
    """Reads the recipe's adapters, and checks each against the `shapes` of the model's linears."""
    try:
        return {name: _plan_adapter(base, name, shapes) for name in base.adapter_folders}
    except RblnError as error:
        raise RecipeError(str(error)) from None


def _plan_adapter(base: ModelPlan, name: str, shapes: lora.Shapes) -> PlannedAdapter:
    recipe, model = base.recipe, base.model
    factor = recipe.adapters[name].scaling_factor
    folder = peft.open_adapter(base.adapter_folders[name], model.prefixes)
    found = peft.read_lora(name, folder.config, folder.tensors, shapes, model.prefixes, factor)
    if folder.prompt_files.names:
        planned_files = TextFiles(base.source.path, base.assets.keys(), base.assets)
        found = peft_prompts.with_chat_format(
            found, folder.prompt_files, planned_files, audit.is_chat(model), bool(base.vision)
        )
    if found.chat and found.chat.template:
        try:
            ChatTemplate(found.chat.template, {})
        except ValueError as error:
            path = base.adapter_folders[name]
            raise RecipeError(f"the chat template in {path} is broken: {error}") from None
    max_rank = recipe.lora_config.max_lora_rank if recipe.lora_config else None
    if max_rank and found.rank > max_rank:
        raise RecipeError(f"adapter '{name}' has rank {found.rank}; raise max_lora_rank {max_rank}")
    entry = Adapter(
        path=f"adapters/{name}",
        scaling_factor=factor,
        rank=found.rank,
        target_modules=found.target_modules,
        size_bytes=sum(tensor.nbytes for tensor in folder.tensors.values()),
        has_chat_format=found.chat is not None,
    )
    return PlannedAdapter(folder=folder, lora=found, entry=entry)


def open_checkpoint(backend: Backend[P], plan: P, source: Source) -> tuple[P, Mapping[str, Array]]:
    """Maps the checkpoint's tensors, checks them, and returns them with the plan that fits them.

    A plan is made again only if config.json misled it: by declaring no dtype for tensors that are
    not float32, or by tying a head that differs from the embedding table. In the second case
    the one model is given its own head, in place.
    """
    if not plan.checks_tensors:
        return plan, {}
    base = plan.base
    checkpoint = CheckpointTensors(source, base.model.prefixes)
    tie_before = base.model.tie
    checkpoint.check_and_untie(base.model)
    if base.model.tie != tie_before:  # an untied head may take its bias under another name
        checkpoint = CheckpointTensors(source, base.model.prefixes)
        checkpoint.check_and_untie(base.model)
    for name, adapter in plan.adapters.items():
        peft_base.check_copies(name, adapter.folder.base_copies, checkpoint.tensors)
    by_role = {role: checkpoint.dtype_of(f"{role}.") for role in source.components}
    own_dtypes = {role: dtype for role, dtype in by_role.items() if dtype != checkpoint.dtype}
    has_other_dtype = checkpoint.dtype != base.stored_dtype or own_dtypes
    if base.model.tie != tie_before or (has_other_dtype and not base.declared_dtype):
        plan = backend.plan(replace(base, stored_dtype=checkpoint.dtype, own_dtypes=own_dtypes))
    if base.embedding and "logit_scale" in checkpoint.tensors:
        scale = math.exp(to_float32(checkpoint.tensors["logit_scale"]).item())
        embedding = msgspec.structs.replace(base.embedding, logit_scale=scale)
        plan = replace(plan, manifest=msgspec.structs.replace(plan.manifest, embedding=embedding))
    return plan, FusedTensors(checkpoint.tensors, base.fused)


def write_assets(plan: Plan, source: Source, staging: Staging) -> None:
    """Writes all but the modules. A file that is already written is left alone."""
    if plan.base.embedding and plan.base.embedding.dense:
        staging.write(DENSE, dense_file(source, plan.base.embedding.dense))
    for name, text in plan.base.assets.items():
        if name not in staging.files:
            staging.write(name, [text.encode()])
    for adapter in plan.adapters.values():
        path, chat = adapter.entry.path, adapter.lora.chat
        tensors = {name: Planned.of(tensor) for name, tensor in adapter.folder.tensors.items()}
        staging.write_json(f"{path}/{lora.CONFIG}", adapter.folder.config)
        staging.write(f"{path}/{lora.WEIGHTS[0]}", serialize(tensors))
        if chat:
            staging.write(f"{path}/{chat_format.TEMPLATE}", [(chat.template or "").encode()])
            staging.write_json(f"{path}/{chat_format.TOKENS}", dict(chat.tokens))
