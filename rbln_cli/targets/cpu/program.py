"""Binds graphs to memory. The extension checks every operand, and raises ValueError."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbln_cli.artifact.manifest import WEIGHTS, Cache, Manifest
from rbln_cli.artifact.memory import (
    CACHE_TILE,
    ELEMENT_BYTES,
    PoolShape,
    pool_of,
    source_block_size,
)
from rbln_cli.artifact.reader import Artifact
from rbln_cli.artifact.signature import checked_graphs
from rbln_cli.artifact.tensors import Array
from rbln_cli.graph import EXTENTS, Graph, Value
from rbln_cli.graph.operands import CACHE_KINDS
from rbln_cli.platform import expect_random_reads, reserve
from rbln_cli.targets.cpu import _native
from rbln_cli.units import round_up

# For each of the manifest's caches, the operands that give it to an op.
Caches = Sequence[dict[str, Any]]


class Program:
    def __init__(
        self, graph: Graph, tensors: dict[str, Array], arena: NDArray[np.uint8], caches: Caches
    ) -> None:
        self.graph = graph
        self.tensors = tensors
        self.native = _native.Program(arena)
        values = [_native_value(value) for value in graph.values]
        for number, op in enumerate(graph.ops):
            try:
                operands: dict[str, Any] = {**op.attributes, "out": values[op.out]}
                operands |= {name: values[index] for name, index in op.inputs.items()}
                operands |= {name: tensors[tensor] for name, tensor in op.tensors.items()}
                if op.kind == "linear":
                    operands["weight_name"] = op.tensors["weight"]
                elif op.kind in CACHE_KINDS:
                    if operands["cache"] not in range(len(caches)):
                        raise ValueError("this graph has no such cache")
                    # Last, so that a graph cannot name the memory that the kernel writes to.
                    operands |= caches[operands["cache"]]
                self.native.add(op.kind, operands)
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                cause = f"{error} is missing" if isinstance(error, KeyError) else error
                raise ValueError(f"op {number} ({op.kind}): {cause}") from None
        self.inputs = {name: _view(arena, graph.values[i]) for name, i in graph.inputs.items()}
        self.outputs = {name: _view(arena, graph.values[i]) for name, i in graph.outputs.items()}


def _native_value(value: Value) -> _native.Value:
    extent = EXTENTS.index(value.extent) if value.extent else -1
    return _native.Value(value.offset_bytes, value.rows, value.width, value.stride, extent)


def _view(arena: NDArray[np.uint8], value: Value) -> Array:
    strides = (4 * value.stride, 4)
    return np.ndarray((value.rows, value.width), value.dtype, arena, value.offset_bytes, strides)


def bind_graphs(
    artifact: Artifact, pools: list[PoolShape]
) -> tuple[dict[str, dict[str, Program]], Caches]:
    """The programs by role and graph name, and their KV caches. Binding checks every operand."""
    caches = _reserve_caches(artifact.manifest, pools)
    programs: dict[str, dict[str, Program]] = {}
    for role, module in artifact.manifest.modules.items():
        graphs = checked_graphs(artifact, role)
        tensors = artifact.weights(module)
        for op in next(iter(graphs.values())).ops:
            if op.kind == "lookup":
                for table in filter(tensors.__contains__, op.tensors.values()):
                    expect_random_reads(artifact.read(module.path(WEIGHTS)), tensors[table])
        arena = reserve(max(graph.arena_bytes for graph in graphs.values()))
        module_caches = caches if role == "decoder" else []
        programs[role] = {}
        for name, graph in graphs.items():
            try:
                programs[role][name] = Program(graph, tensors, arena, module_caches)
            except ValueError as error:
                raise artifact.damaged(module.path(f"{name}.json"), error) from None
    return programs, caches


def _reserve_caches(manifest: Manifest, pools: list[PoolShape]) -> Caches:
    decoder, text = manifest.decoder, manifest.text
    if decoder is None:
        return []

    def kv_cache(cache: Cache, num_blocks: int, block_size: int) -> dict[str, Any]:
        slots = round_up(num_blocks * block_size, CACHE_TILE)
        column_bytes = slots * cache.heads * ELEMENT_BYTES[decoder.cache_format]
        return {
            "num_blocks": num_blocks,
            "block_size": block_size,
            # Only cuda has a bfloat16 cache, and it binds here just to check, so float16 will do.
            "cache_format": decoder.cache_format.replace("bfloat16", "float16"),
            "keys": reserve(column_bytes * cache.head_dim),
            "values": reserve(column_bytes * round_up(cache.head_dim, CACHE_TILE)),
        }

    def operands(cache: Cache) -> dict[str, Any]:
        if cache.kind == "cross":
            return kv_cache(cache, text.batch_size, source_block_size(text)) if text else {}
        pool = pool_of(cache, pools)
        count, size = pools[pool].num_blocks, cache.heads * cache.head_dim
        if cache.kind == "paged":
            return kv_cache(cache, count, decoder.kvcache_block_size) | {"pool": pool}
        states = reserve(4 * count * size)
        return {"pool": pool, "num_blocks": count, "state_size": size, "states": states}

    return [operands(cache) for cache in decoder.caches]
