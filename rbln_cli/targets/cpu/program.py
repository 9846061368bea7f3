"""Binds a graph to memory. The extension checks every operand, and raises ValueError."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbln_cli.artifact.tensors import Array
from rbln_cli.graph import EXTENTS, Graph, Value
from rbln_cli.graph.operands import CACHE_KINDS
from rbln_cli.targets.cpu import _native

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
