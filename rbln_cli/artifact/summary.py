"""What an artifact is, as the record that `inspect` and `compile --dry-run` print."""

from pathlib import Path
from typing import Any

import msgspec

from rbln_cli.artifact.manifest import Decoder, Manifest
from rbln_cli.artifact.memory import PoolShape, plan_memory
from rbln_cli.graph import Graph

Record = dict[str, Any]


def summarize(
    path: Path, manifest: Manifest, vendor_config: Record, graphs: dict[str, dict[str, Graph]]
) -> Record:
    # How much a GPU has free is known only at load, so its cache is shown at its largest.
    on_cpu = manifest.target == "cpu"
    memory = plan_memory(manifest, None if on_cpu else 1 << 60)
    return {
        "path": str(path),
        "model": manifest.source.model,
        "revision": manifest.source.revision,
        "architecture": manifest.architecture,
        "target": manifest.target,
        "task": manifest.task,
        "config": vendor_config,
        "modules": describe_modules(manifest),
        "graphs": [
            {
                "name": graph.name,
                "module": manifest.modules[role].folder or role,
                "inputs": _shapes(graph, graph.inputs),
                "outputs": _shapes(graph, graph.outputs),
                "num_ops": len(graph.ops),
            }
            for role, by_name in graphs.items()
            for graph in by_name.values()
        ],
        "input": describe_input(manifest),
        "cache": manifest.decoder and _describe_cache(manifest.decoder, memory.pools),
        "adapters": describe_adapters(manifest),
        "memory": {
            **{f"{part}_bytes": size for part, size in memory.parts.items()},
            "total_bytes": memory.total_bytes,
            "budget_bytes": memory.budget_bytes if on_cpu else None,
        },
    }


def _describe_cache(decoder: Decoder, pools: list[PoolShape]) -> Record:
    record: Record = {
        "max_seq_len": decoder.max_seq_len,
        "batch_size": decoder.batch_size,
        "format": decoder.cache_format,
        "pools": [
            {
                "window": pool.window,
                "layers": pool.layers,
                "num_blocks": pool.num_blocks,
                "block_size": decoder.kvcache_block_size,
                "size_bytes": pool.size_bytes,
            }
            for pool in pools
            if not pool.holds_states
        ],
    }
    for pool in pools:
        if pool.holds_states:
            record["states"] = {
                "layers": pool.layers,
                "num_states": pool.num_blocks,
                "snapshots": decoder.state_snapshots,
                "size_bytes": pool.size_bytes,
            }
    return record


def describe_input(manifest: Manifest) -> Record:
    record: Record = {}
    if text := manifest.text:
        record.update(max_seq_len=text.max_seq_len, batch_size=text.batch_size)
        if classes := manifest.classes:
            record.update(labels=classes.labels, activation=classes.activation)
        if embedding := manifest.embedding:
            record.update(pooling=embedding.pooling, normalize=embedding.normalize)
            record["prompt_names"] = [
                name for name, text in (embedding.prompts or {}).items() if text
            ]
    if diffusion := manifest.diffusion:
        record["image_size"] = list(diffusion.image_size)
        record["prompt_tokens"] = diffusion.prompt_tokens
        record.update(steps=diffusion.steps, guidance_scale=diffusion.guidance_scale)
    vision = manifest.vision
    if vision and vision.patches:
        record["max_image_tokens"] = vision.patches.default_tokens
        record["image_token_limit"] = vision.tokens_per_tile
        record["token_size"] = [vision.height, vision.width]
    elif vision:
        record["image_size"] = [vision.height, vision.width]
    return record


def describe_modules(manifest: Manifest) -> list[Record]:
    return [
        {
            "name": module.folder or role,
            "parameters": module.parameters,
            "weights": module.format,
            "size_bytes": module.weights_bytes,
            "budget": msgspec.to_builtins(module.budget),
        }
        for role, module in manifest.modules.items()
    ]


def describe_adapters(manifest: Manifest) -> list[Record]:
    return [{"name": name, **msgspec.structs.asdict(a)} for name, a in manifest.adapters.items()]


def _shapes(graph: Graph, indices: dict[str, int]) -> dict[str, list[int]]:
    return {name: [graph.values[i].rows, graph.values[i].width] for name, i in indices.items()}


def list_ops(graph: Graph) -> list[Record]:
    """Values are named after the op that wrote them, with the columns of a slice."""
    writers = [(name, graph.values[index]) for name, index in graph.inputs.items()]

    def name_of(index: int) -> str:
        value = graph.values[index]
        for name, whole in reversed(writers):
            start = (value.offset_bytes - whole.offset_bytes) // 4
            if 0 <= start < whole.width:
                return name if value == whole else f"{name}[{start}:{start + value.width}]"
        return "?"

    listed = []
    for number, op in enumerate(graph.ops):
        out = graph.values[op.out]
        listed.append(
            {
                "name": f"%{number}",
                "kind": op.kind,
                "shape": [out.rows, out.width],
                "inputs": {operand: name_of(index) for operand, index in op.inputs.items()},
                "tensors": op.tensors,
                "attributes": op.attributes,
            }
        )
        writers.append((f"%{number}", out))
    return listed
