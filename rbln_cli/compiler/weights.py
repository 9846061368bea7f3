"""Plans a module's weights file. Sizes are known at once; bytes are made as the file is written,
a few panels at a time, so memory does not grow with the model."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import numpy as np

from rbln_cli import platform
from rbln_cli.artifact import packing
from rbln_cli.artifact.tensors import Array, Planned, to_float32
from rbln_cli.compiler.calibrate import balance
from rbln_cli.compiler.capture import Node, Trace, Weight
from rbln_cli.errors import RecipeError
from rbln_cli.graph import Attribute
from rbln_cli.units import round_up

PIECE_ELEMENTS = 1 << 18  # a piece and its temporaries stay in the L2 or L3 cache
SPLIT = "int4, with a remainder"


class WeightPlan:
    def __init__(
        self,
        trace: Trace,
        format: str,
        dtype: str,
        read: Callable[[str], Array],
        constants: dict[str, Array],
        input_power: Callable[[str], Array],
    ) -> None:
        """`read` gives a parameter by name, and `input_power` the mean square of each input of a
        linear, by its weight's name. Neither is called until a tensor is written."""
        self._read, self._constants, self._input_power = read, constants, input_power
        self.tensors: dict[str, Planned] = {}
        self.names: dict[Node, dict[str, str]] = {}
        self.attributes: dict[Node, dict[str, Attribute]] = {}
        self.parts: dict[Node, dict[str, int]] = {}
        for node in trace.nodes:
            self.names[node], self.attributes[node], self.parts[node] = {}, {}, {}
            if node.kind in ("linear", "embed", "convolution"):
                self._plan_matrix(node, _format_for(node, trace, format, dtype))
            elif format in packing.QUANTIZED and _is_unmasked(node):
                self.attributes[node]["quantized"] = True
            else:
                for operand, (weight,) in node.weights.items():
                    self._add(node, operand, self._plain(weight))

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors.values())

    def _add(self, node: Node, operand: str, tensor: Planned) -> None:
        """A fused tensor is named after all its parts: `mlp.gate_proj+up_proj.weight`."""
        paths = [weight.name.split(".")[1:] for weight in node.weights[operand]]
        name = ".".join("+".join(dict.fromkeys(level)) for level in zip(*paths, strict=True))
        self.names[node][operand] = name
        self.tensors.setdefault(name, tensor)  # a tied head is the embedding table again

    def _add_beside(self, node: Node, operand: str, tensor: Planned) -> None:
        name = self.names[node][operand] = (
            self.names[node]["weight"].removesuffix("weight") + operand
        )
        self.tensors.setdefault(name, tensor)

    def _plain(self, weight: Weight) -> Planned:
        if weight.name in self._constants:
            return Planned.of(self._constants[weight.name])
        return Planned(
            np.dtype(np.float32), weight.shape, lambda: [to_float32(self._read(weight.name))]
        )

    def _matrix(self, weight: Weight, depth: int) -> Array:
        tensor = self._read(weight.name)
        return (tensor.transpose(weight.axes) if weight.axes else tensor).reshape(-1, depth)

    def _plan_matrix(self, node: Node, format: str) -> None:
        weights = node.weights["weight"]
        linear = node.kind == "linear"
        depth = node.inputs["x"].width if linear else math.prod(weights[0].shape[1:])
        widths = [math.prod(weight.shape) // depth for weight in weights]
        columns = packing.part_columns(widths, bool(node.attributes.get("gated")))
        panels = packing.count_panels(columns)
        split, balanced = format == SPLIT, format == "int4"
        format = "int4" if split else format

        @cache
        def factors() -> Array:
            return balance(
                self._input_power(weights[0].name), [self._matrix(w, depth) for w in weights]
            )

        def pack(remainder: bool = False) -> Iterator[Array]:
            parts = [self._matrix(weight, depth) for weight in weights]
            divisors = factors()[:depth] if balanced else None
            step = max(1, PIECE_ELEMENTS // (packing.PANEL * depth))

            def piece(first: int) -> Array:
                count = min(step, panels - first) * packing.PANEL
                rows = packing.gather(parts, columns, first * packing.PANEL, count)
                if split:
                    return packing.pack_split(rows, remainder)
                return packing.pack(
                    rows if divisors is None else to_float32(rows) / divisors, format
                )

            try:
                yield from _in_parallel(piece, range(0, panels, step))
            except ValueError as error:
                raise RecipeError(f"cannot pack {weights[0].name}: {error}") from None

        def bias() -> list[Array]:
            parts = [to_float32(self._read(part.name)) for part in node.weights["bias"]]
            return [packing.gather(parts, columns, 0, panels * packing.PANEL)]

        shape = (panels, packing.panel_bytes(format, depth))
        self._add(node, "weight", Planned(np.dtype(np.uint8), shape, pack))
        if "bias" in node.weights:
            self._add(node, "bias", Planned(np.dtype(np.float32), (panels * packing.PANEL,), bias))
        if split:
            self._add_beside(
                node, "remainder", Planned(np.dtype(np.uint8), shape, lambda: pack(True))
            )
        if balanced:
            padded = (round_up(depth, packing.GROUP),)
            self._add_beside(
                node, "input_factors", Planned(np.dtype(np.float32), padded, lambda: [factors()])
            )
        self.attributes[node]["format"] = format
        if node.kind == "embed":
            self.attributes[node]["count"] = widths[0]
        elif not weights[0].axes and weights[0].name.endswith(".weight"):
            layers = [weight.name.removesuffix(".weight") for weight in weights]
            self.parts[node] = dict(zip(layers, widths, strict=True))


def _is_unmasked(node: Node) -> bool:
    if node.kind != "attention" or any(map(node.attributes.get, ("causal", "window", "softcap"))):
        return False
    return node.inputs["q"].node.rows == node.inputs["k"].node.rows


def _format_for(node: Node, trace: Trace, format: str, dtype: str) -> str:
    """The matrices that quantizing hurts most stay wider than was asked."""
    linears = [other for other in trace.nodes if other.kind == "linear"]
    if format in packing.QUANTIZED and "pixel_values" in trace.inputs:
        # The patch embedding, the projector and a depth head are a small part of the work.
        edge = node in (linears[0], linears[-1]) or node.weights["weight"][0].axes
        return dtype if edge else format
    if format == "int4":
        if "logits" in trace.outputs and (node.kind == "embed" or node is linears[-1]):
            return SPLIT
        # Linears that write the residual stream would cost three times the error of all those
        # that read a layer's norm. The last layer's two cost a tenth, for a thirtieth of the size.
        after_norms = [
            other for other in linears[:-1] if other.inputs["x"].node.kind.endswith("_norm")
        ]
        return "int4" if node in after_norms[:-2] else "int8"
    return format


def _in_parallel(work: Callable[[int], Array], items: range) -> Iterator[Array]:
    """`map`, a few items ahead of its reader. numpy releases the GIL."""
    threads = min(8, platform.default_threads())
    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[Array]] = deque()
        for item in items:
            ahead.append(pool.submit(work, item))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
