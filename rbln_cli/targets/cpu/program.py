"""Binds a graph to memory. The extension checks every operand, and raises ValueError."""

import mmap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbln_cli.artifact.tensors import Array
from rbln_cli.graph import EXTENTS, Graph, Value
from rbln_cli.targets.cpu import _native
from rbln_cli.units import round_up

# For each kind of op that has a cache: the operands that tie each such op to its keys and values.
Caches = Mapping[str, list[dict[str, Any]]]
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_HUGE_PAGE_BYTES = 2 << 20


def reserve(size_bytes: int, huge: bool = False) -> NDArray[np.uint8]:
    """Zeros that take no memory until they are touched: 2 MB at a time, if `huge`."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    pages = mmap.mmap(-1, round_up(max(size_bytes, 1), _HUGE_PAGE_BYTES), flags)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)[:size_bytes]


class Program:
    def __init__(
        self,
        graph: Graph,
        tensors: dict[str, Array],
        arena: NDArray[np.uint8],
        caches: Caches,
    ) -> None:
        self.graph, self.tensors, self.native = graph, tensors, _native.Program(arena)
        values = [_native_value(value) for value in graph.values]
        unbound = {kind: iter(each) for kind, each in caches.items()}
        for number, op in enumerate(graph.ops):
            try:
                operands: dict[str, Any] = {**op.attributes, "out": values[op.out]}
                operands |= {name: values[index] for name, index in op.inputs.items()}
                operands |= {name: tensors[tensor] for name, tensor in op.tensors.items()}
                if op.kind == "linear":
                    operands["weight_name"] = op.tensors["weight"]
                elif op.kind in ("paged_attention", "cross_attention"):
                    if (cache := next(unbound.get(op.kind, iter(())), None)) is None:
                        raise ValueError("this graph has no cache")
                    operands |= cache  # last: the kernel writes to these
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
    shape, strides = (value.rows, value.width), (4 * value.stride, 4)
    return np.ndarray(shape, value.dtype, arena, value.offset_bytes, strides)
