"""The backend for cpu and cuda: captures, fuses and lays out graphs, then packs their weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from rbln_cli.artifact import lora
from rbln_cli.artifact.manifest import MIXED, VENDOR_CONFIG, WEIGHTS, Budget, Manifest, Module
from rbln_cli.artifact.memory import plan_memory
from rbln_cli.artifact.signature import Signature, signatures
from rbln_cli.artifact.tensors import serialize
from rbln_cli.artifact.writer import Staging
from rbln_cli.compiler import budget, sensitivity, settings
from rbln_cli.compiler.arena import lay_out, touched_bytes
from rbln_cli.compiler.calibrate import column_squares, input_factors, input_power
from rbln_cli.compiler.capture import capture
from rbln_cli.compiler.fuse import fuse, prune
from rbln_cli.compiler.plan import (
    Backend,
    ModelPlan,
    Plan,
    WeightSources,
    plan_adapters,
    write_assets,
)
from rbln_cli.compiler.vendor_config import vendor_configs
from rbln_cli.compiler.weights import SPLIT, WeightPlan
from rbln_cli.errors import RecipeError
from rbln_cli.graph import Graph
from rbln_cli.models.layers import Linear
from rbln_cli.progress import Progress


@dataclass(frozen=True)
class ModulePlan:
    entry: Module  # for the manifest
    signature: Signature
    graphs: dict[str, Graph]
    weights: WeightPlan
    candidates: list[budget.Candidate]  # the matrices that share a budget, if there is one


@dataclass(frozen=True, kw_only=True)
class GraphPlan(Plan):
    modules: dict[str, ModulePlan]  # by role
    vendor_configs: dict[str, dict[str, Any]]  # by folder


def plan_artifact(base: ModelPlan, spent: Budget | None = None) -> GraphPlan:
    """Until calibration has `spent` a budget of bits, the plan spreads it evenly."""
    recipe, source, model = base.recipe, base.source, base.model
    dtype = base.declared_dtype or base.stored_dtype
    decoder = settings.decoder_settings(recipe, source, model, base.text, dtype)
    batched = decoder or base.text  # a vision tower has no batch size
    batch_size = batched.batch_size if batched else 1
    by_role = signatures(decoder, base.text, base.vision, base.diffusion)
    modules = {
        role: _plan_module(base, role, by_role[role], dtype, batch_size, spent)
        for role in model.roles
    }
    entries = {role: module.entry for role, module in modules.items()}
    graphs = {role: module.graphs for role, module in modules.items()}
    every_graph = [graph for module in modules.values() for graph in module.graphs.values()]
    adapters = plan_adapters(base, lora.linear_shapes(every_graph, entries.values()))
    manifest = Manifest(
        target=recipe.target,
        task=source.family.task,
        architecture=source.architecture,
        dtype=dtype,
        modules=entries,
        prefixes=model.prefixes,
        decoder=decoder,
        text=base.text,
        vision=base.vision,
        embedding=base.embedding,
        classes=base.classes,
        diffusion=base.diffusion,
        adapters={name: adapter.entry for name, adapter in adapters.items()} | base.fused_entries(),
        caveats=base.caveats,
    )
    # A budget given as a percentage depends on the machine that loads the artifact.
    shortfall = plan_memory(manifest).shortfall()
    if shortfall and recipe.memory_budget and "%" not in recipe.memory_budget:
        raise RecipeError(shortfall)
    configs = vendor_configs(manifest, recipe, graphs, model.classes)
    return GraphPlan(
        base=base,
        manifest=manifest,
        vendor_config=configs[""],
        graphs=graphs,
        adapters=adapters,
        unused_keys=settings.unused_keys(recipe, model, decoder),
        target_notes=list(settings.widening_notes(source, entries)),
        modules=modules,
        vendor_configs=configs,
    )


def _plan_module(
    base: ModelPlan,
    role: str,
    signature: Signature,
    dtype: str,
    batch_size: int,
    spent: Budget | None,
) -> ModulePlan:
    recipe, module = base.recipe, base.model.get_submodule(role)
    dtype = settings.module_dtype(recipe, base.model, role, base.own_dtypes.get(role, dtype))
    format = settings.weight_format(recipe, base.model, role, dtype, base.source.is_quantized)
    optional_outputs = {
        "hidden_states": recipe.output_hidden_states,
        "attentions": recipe.output_attentions,
    }
    trace = capture(module, role, signature.inputs)
    prune(trace, lambda name: bool(optional_outputs.get(name.partition(".")[0], True)))
    fuse(trace)
    buffers = {name: buffer.numpy() for name, buffer in module.named_buffers(role)}
    candidates, chosen = [], {}
    if format == MIXED:
        assert recipe.quantization and recipe.quantization.bits
        candidates = budget.find_candidates(trace, recipe.target, dtype)
        spent = spent or budget.spend(recipe.quantization.bits, candidates)
        chosen = spent.formats
    elif (format, recipe.target, role) == ("int8", "cpu", "decoder") and not base.text:
        head = budget.screened_head(trace)
        chosen = {head: SPLIT} if head else {}
    weights = WeightPlan(trace, "int8" if format == MIXED else format, dtype, buffers, chosen)
    graphs = {
        name: lay_out(trace, weights, name, rows) for name, rows in signature.capacities.items()
    }
    linears = {name for name, part in module.named_modules(prefix=role) if isinstance(part, Linear)}
    used = {name for parts in weights.parts.values() for name in parts}
    left_out = [start for start in base.model.left_out if start.startswith(f"{role}.")]
    activation_bytes = max(touched_bytes(graph, batch_size) for graph in graphs.values())
    if role == "vision" and base.vision and base.vision.patches:  # an image touches only its rows
        share = base.vision.patches.default_tokens / base.vision.tokens_per_tile
        activation_bytes = int(activation_bytes * share)
    entry = Module(
        unread=sorted(linears - used) + left_out,
        folder=base.model.folders[role],
        graphs=list(graphs),
        parameters=sum(parameter.numel() for parameter in module.parameters()),
        format=format,
        weights_bytes=weights.size_bytes,
        lookup_bytes=weights.lookup_bytes,
        activation_bytes=activation_bytes,
        budget=spent if format == MIXED else None,
    )
    return ModulePlan(entry, signature, graphs, weights, candidates)


def calibrate(
    plan: GraphPlan, weights: WeightSources, progress: Progress
) -> tuple[GraphPlan, WeightSources]:
    """Only a decoder in int4 or with a budget is calibrated, and only if it has to be packed."""
    decoder, planned = plan.base.model.decoder, plan.modules.get("decoder")
    if not (decoder and planned):
        return plan, weights
    if planned.entry.budget:
        spent = weights.kept_budget
        if spent is None:
            spent, weights = _spend_budget(plan, weights, progress)
        for note in budget.report(spent):
            progress.note(note)
        return plan_artifact(plan.base, spent), weights
    if not planned.weights.calibrated or "decoder" in weights.kept:
        return plan, weights
    tokenizer = plan.base.assets.get("tokenizer.json")
    with progress.task("Calibrating for int4"):
        power = input_power(decoder, planned.signature.inputs, weights.tensors, tokenizer)
        factors = {
            first: input_factors(power[first], column_squares(weights.tensors[n] for n in names))
            for first, names in planned.weights.calibrated.items()
        }
    return plan, replace(weights, input_factors=factors)


def _spend_budget(
    plan: GraphPlan, weights: WeightSources, progress: Progress
) -> tuple[Budget, WeightSources]:
    decoder, planned = plan.base.model.decoder, plan.modules["decoder"]
    assert decoder and planned.entry.budget
    bits, tokenizer = planned.entry.budget.bits, plan.base.assets.get("tokenizer.json")
    with progress.task(f"Calibrating for {bits:g} bits", 100) as update:
        measured = sensitivity.measure(
            decoder,
            planned.signature.inputs,
            weights.tensors,
            tokenizer,
            planned.candidates,
            lambda done: update(round(100 * done)),
        )
    spent = budget.spend(bits, planned.candidates, {name: m.cost for name, m in measured.items()})
    factors = {name: m.factors for name, m in measured.items() if m.factors is not None}
    hessians = {name: m.hessian for name, m in measured.items() if m.hessian}
    return spent, replace(weights, input_factors=factors, hessians=hessians)


def write(
    plan: GraphPlan, weights: WeightSources, staging: Staging, progress: Progress
) -> Manifest:
    write_assets(plan, weights.source, staging)
    for folder, config in plan.vendor_configs.items():
        staging.write_json(Path(folder, VENDOR_CONFIG).as_posix(), config)
    for role, module in plan.modules.items():
        for name, graph in module.graphs.items():
            staging.write(module.entry.path(f"{name}.json"), [msgspec.json.encode(graph)])
        path = module.entry.path(WEIGHTS)
        if role in weights.kept:
            progress.note(f"Keeping the packed {role} weights")
            staging.keep(path, weights.kept[role])
        else:
            staging.write(path, _pack(role, module.weights, weights, progress))
    return plan.manifest


def _pack(
    role: str, planned: WeightPlan, weights: WeightSources, progress: Progress
) -> Iterator[bytes | memoryview]:
    with progress.task(f"Packing the {role} weights", planned.size_bytes, "bytes") as update:
        written = 0
        for piece in serialize(planned.bind(weights)):
            yield piece
            written += len(piece)
            update(written)


BACKEND = Backend(plan=plan_artifact, calibrate=calibrate, write=write)
