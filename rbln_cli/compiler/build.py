"""What every target's build has in common: the model, its adapters and the files beside it."""

import json
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import torch

from rbln_cli.artifact import chat_format, lora, lora_base
from rbln_cli.artifact.manifest import Adapter, Manifest
from rbln_cli.artifact.tensors import Array, Planned, serialize, to_float32
from rbln_cli.artifact.writer import Staging
from rbln_cli.checkpoint.assets import collect, image_settings
from rbln_cli.checkpoint.audit import audit
from rbln_cli.checkpoint.source import Source
from rbln_cli.checkpoint.tensors import CheckpointTensors
from rbln_cli.compiler.encoder_settings import (
    check_task_keys,
    embedding_settings,
    text_settings,
    tower_size,
)
from rbln_cli.errors import RblnError, RecipeError
from rbln_cli.graph import Graph
from rbln_cli.models.family import TorchModel
from rbln_cli.progress import Progress
from rbln_cli.prompt.template import ChatTemplate
from rbln_cli.recipe.schema import Recipe

_DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}


class Build(ABC):
    """Making one checks the recipe and plans the artifact, from the checkpoint's settings alone."""

    manifest: Manifest
    vendor_config: dict[str, Any]
    graphs: dict[str, dict[str, Graph]]  # by role, then name

    def __init__(self, recipe: Recipe, source: Source, adapters: dict[str, Path]) -> None:
        self.recipe, self.source = recipe, source
        self.config = source.config()
        self.notes: list[str] = []  # each target adds its own, and then `findings`
        self._size: tuple[int, int] | None = None
        self.model = source.family.build(self.config)
        if (size := tower_size(recipe, source, self.model)) is not None:
            self._size, self.model = size, source.family.build(self.config, size)
        self.vision = self.model.vision.spec if self.model.vision else None
        self._audit = audit(recipe, source, self.model)
        self.caveats = self._audit.caveats
        if self.vision:
            image_settings(source, recipe, self.vision)
        check_task_keys(recipe, source, self.model)
        self.text = text_settings(recipe, source, self.model)
        self.embedding = embedding_settings(recipe, source, self.model)
        self.declared_dtype = recipe.dtype or _DTYPES.get(self.config.dtype)
        self._adapter_folders = adapters
        self.adapter_files: dict[str, tuple[dict[str, Any], dict[str, Array]]] = {}
        self.loras: dict[str, lora.Lora] = {}
        self._copies: dict[str, dict[str, Array]] = {}  # of the model's tensors, by adapter

    def findings(self) -> list[str]:
        """What the user should know of the checkpoint and the adapters."""
        own = [note for adapter in self.loras.values() for note in adapter.notes]
        return [*self.manifest.caveats, *self._audit.notes, *own]

    def check_tools(self) -> None:  # noqa: B027
        """Refuses, before any weights are fetched, if this machine cannot do the writing."""

    def no_effect(self, key: str) -> str:
        return f"{key} has no effect for this model on target {self.recipe.target}"

    @abstractmethod
    def write(
        self,
        source: Source,
        staging: Staging,
        reusable: Manifest | None,
        progress: Progress,
    ) -> None:
        """`source` now has its weights. `reusable` describes the intact artifact being replaced."""

    def open_checkpoint(self, source: Source) -> CheckpointTensors:
        """Checks its tensors, which may show that `model` needs a head of its own."""

        def untied() -> TorchModel:
            for config in (self.config, self.config.get_text_config()):
                config.tie_word_embeddings = False
            return source.family.build(self.config, self._size)

        checkpoint = CheckpointTensors(source, self.model.prefixes)
        self.model = checkpoint.fit(self.model, untied)
        for name, copies in self._copies.items():
            lora_base.check_copies(name, copies, checkpoint.tensors)
        if self.embedding and (scale := checkpoint.tensors.get("logit_scale")) is not None:
            self.embedding = msgspec.structs.replace(
                self.embedding, logit_scale=math.exp(to_float32(scale).item())
            )
        return checkpoint

    def read_adapters(self, shapes: lora.Shapes) -> dict[str, Adapter]:
        entries, prefixes, task = {}, self.model.prefixes, self.source.family.task
        most = self.recipe.lora_config.max_lora_rank if self.recipe.lora_config else None
        for name, folder in self._adapter_folders.items():
            factor = self.recipe.adapters[name].scaling_factor
            try:
                config, tensors = lora.open_adapter(folder)
                tensors, self._copies[name] = lora.split_copies(config, tensors, prefixes)
                self.adapter_files[name] = config, tensors
                found = lora.read_lora(name, config, tensors, shapes, prefixes, factor)
                found = lora_base.with_chat_format(found, folder, _Assets(self), task, self.vision)
                if found.chat and found.chat.template:
                    ChatTemplate(found.chat.template, {})
            except ValueError as error:
                raise RecipeError(f"the chat template in {folder} is broken: {error}") from None
            except RblnError as error:
                raise RecipeError(str(error)) from None
            if most and found.rank > most:
                raise RecipeError(
                    f"adapter '{name}' has rank {found.rank}; raise max_lora_rank {most}"
                )
            self.loras[name] = found
            entries[name] = Adapter(
                path=f"adapters/{name}",
                scaling_factor=factor,
                rank=found.rank,
                target_modules=found.target_modules,
                size_bytes=sum(tensor.nbytes for tensor in tensors.values()),
                has_chat_format=found.chat is not None,
            )
        return entries

    @cached_property
    def assets(self) -> dict[str, str]:
        return collect(self.source, self.config, self.recipe, self.model)

    def write_assets(self, staging: Staging) -> None:
        """The tokenizer, the settings and the adapters, but for any file already written."""
        for name, text in self.assets.items():
            if name not in staging.files:
                staging.write(name, [text.encode()])
        for name, (config, tensors) in self.adapter_files.items():
            folder = self.manifest.adapters[name].path
            staging.write_json(f"{folder}/{lora.CONFIG}", config)
            planned = {key: Planned.of(tensor) for key, tensor in tensors.items()}
            staging.write(f"{folder}/{lora.WEIGHTS[0]}", serialize(planned))
            if chat := self.loras[name].chat:
                staging.write(f"{folder}/{chat_format.TEMPLATE}", [(chat.template or "").encode()])
                staging.write_json(f"{folder}/{chat_format.TOKENS}", dict(chat.tokens))

    def amend(self, **fields: Any) -> None:
        amended = msgspec.structs.replace(self.manifest, **fields)
        self.manifest = msgspec.structs.replace(amended, format_version=amended.needed_format)


@dataclass(frozen=True)
class _Assets:
    """A build's small files, as its artifact will have them. They are made when first asked for."""

    build: Build

    def has(self, name: str) -> bool:
        return name in self.build.assets

    def text(self, name: str) -> str:
        return self.build.assets[name]

    def json(self, name: str) -> dict[str, Any]:
        return json.loads(self.text(name))
