"""Plans a module's weights file. Sizes are known at once; bytes are made as the file is written,
a few panels at a time, so memory does not grow with the model."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from rbln_cli import platform
from rbln_cli.artifact import packing
from rbln_cli.artifact.tensors import Array, Planned, to_float32
from rbln_cli.compiler.capture import Node, Trace, Weight, as_matrix
from rbln_cli.compiler.feedback import Feedback
from rbln_cli.compiler.plan import WeightSources
from rbln_cli.errors import RecipeError
from rbln_cli.graph import Attribute
from rbln_cli.models.layers import Sensitivity
from rbln_cli.units import round_up

PIECE_ELEMENTS = 1 << 18  # a piece and its temporaries stay in the L2 or L3 cache
FEEDBACK_ELEMENTS = 1 << 22  # feedback takes one input at a time, and needs many rows to be quick
MAX_INT16_HEAD_DIM = 256
SPLIT = "int4+int4"  # eight bits, of which a screened head reads four
_INT4_FORMATS = {Sensitivity.LOW: "int4", Sensitivity.MEDIUM: "int8", Sensitivity.VOCABULARY: SPLIT}
BYTE, FLOAT = np.dtype(np.uint8), np.dtype(np.float32)


class _Tensor(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    pieces: Callable[[WeightSources], Iterable[Array]]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class WeightPlan:
    """The tensors of a module's weights file, and what each node of its graphs says of them."""

    def __init__(
        self,
        trace: Trace,
        format: str,
        dtype: str,
        buffers: dict[str, Array],
        chosen: Mapping[str, str] = {},
    ) -> None:
        """`chosen` gives some matrices a format of their own, by the name of their first part."""
        self._chosen = chosen
        self._tables = {n.weights["weight"][0].name for n in trace.nodes if n.kind == "embed"}
        self._tensors: dict[str, _Tensor] = {}
        self.names: dict[Node, dict[str, str]] = {node: {} for node in trace.nodes}
        self.attributes: dict[Node, dict[str, Attribute]] = {node: {} for node in trace.nodes}
        self.parts: dict[Node, dict[str, int]] = {node: {} for node in trace.nodes}
        # The weights of each linear that needs input factors, by the name of the first.
        self.calibrated: dict[str, list[str]] = {}
        self.lookup_bytes = 0
        for node in trace.nodes:
            if node.kind == "experts":
                self._plan_experts(node, format)
            elif node.kind == "lookup":
                self._plan_lookup(node, "int8" if format in packing.QUANTIZED else format)
            elif node.kind in ("linear", "embed", "convolution"):
                name = node.weights["weight"][0].name
                self._plan_matrix(node, chosen.get(name) or _format_for(node, format, dtype))
            elif format in packing.QUANTIZED and _suits_int16(node):
                self.attributes[node]["quantized"] = True
            else:
                for operand, (weight,) in node.weights.items():
                    self._add(node, operand, _unpacked(weight, buffers))

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self._tensors.values())

    def bind(self, weights: WeightSources) -> dict[str, Planned]:
        """The tensors, ready for `serialize` to make from the checkpoint's."""
        return {
            name: Planned(dtype, shape, partial(pieces, weights))
            for name, (dtype, shape, pieces) in self._tensors.items()
        }

    def _add(self, node: Node, operand: str, tensor: _Tensor) -> None:
        if operand in node.weights:
            name = _joined_name([weight.name for weight in node.weights[operand]])
        else:  # not in the checkpoint, so named after the weight that it goes with
            name = self.names[node]["weight"].removesuffix("weight") + operand
        self.names[node][operand] = name
        self._tensors.setdefault(name, tensor)  # a tied head is the embedding table again

    def _plan_matrix(self, node: Node, format: str) -> None:
        parts = node.weights["weight"]
        first = parts[0]
        depth = node.inputs["x"].width if node.kind == "linear" else math.prod(first.shape[1:])
        widths = [math.prod(part.shape) // depth for part in parts]
        columns = packing.part_columns(widths, bool(node.attributes.get("gated")))
        panels = packing.count_panels(columns)
        stored_format, _, remainder_format = format.partition("+")
        has_factors = format in packing.GRIDS and first.name not in self._tables

        def pack(weights: WeightSources, remainder: bool = False) -> Iterator[Array]:
            matrices = [as_matrix(part.of(weights.tensors), part.axes, depth) for part in parts]
            factors = weights.input_factors[first.name] if has_factors else None
            rounding = _rounding(first.name, format, weights)
            return _pack(first.name, matrices, columns, format, factors, rounding, remainder)

        def bias(weights: WeightSources) -> list[Array]:
            biases = [to_float32(part.of(weights.tensors)) for part in node.weights["bias"]]
            return [packing.gather(biases, columns, 0, panels * packing.PANEL)]

        def factors(weights: WeightSources) -> list[Array]:
            return [weights.input_factors[first.name]]

        shape = (panels, packing.panel_bytes(stored_format, depth))
        self._add(node, "weight", _Tensor(BYTE, shape, pack))
        if "bias" in node.weights:
            self._add(node, "bias", _Tensor(FLOAT, (panels * packing.PANEL,), bias))
        if remainder_format:
            shape = (panels, packing.panel_bytes(remainder_format, depth))
            self._add(node, "remainder", _Tensor(BYTE, shape, partial(pack, remainder=True)))
            if remainder_format != "int4":
                self.attributes[node]["remainder_format"] = remainder_format
        if has_factors:
            self.calibrated[first.name] = [part.name for part in parts]
            padded = round_up(depth, packing.GROUP)
            self._add(node, "input_factors", _Tensor(FLOAT, (padded,), factors))
        self.attributes[node]["format"] = stored_format
        if node.kind == "embed":
            self.attributes[node]["count"] = widths[0]
        elif not first.axes and first.first_row is None and first.name.endswith(".weight"):
            # An adapter can change these.
            layers = [part.name.removesuffix(".weight") for part in parts]
            self.parts[node] = dict(zip(layers, widths, strict=True))

    def _plan_experts(self, node: Node, format: str) -> None:
        """Each expert is packed as a dense MLP would be: gate and up together, and then down. All
        the experts see the same inputs, and share their factors."""
        (gate,), (up,), (down,) = (node.weights[part] for part in ("gate", "up", "down"))
        count, inner, hidden = gate.shape
        prefix = gate.name.partition(".")[2].removesuffix("gate")
        down_format = self._chosen.get(down.name, "int8" if format == "int4" else format)
        format = self._chosen.get(gate.name, format)
        has_factors = format in packing.GRIDS
        self.attributes[node] = {"format": format, "down_format": down_format}
        self.attributes[node]["intermediate_size"] = inner

        def add(operand: str, tensor: _Tensor) -> None:
            self.names[node][operand] = prefix + operand
            self._tensors[prefix + operand] = tensor

        def add_stack(operand: str, parts: list[Weight], format: str) -> None:
            _, width, depth = parts[0].shape
            columns = packing.part_columns([width] * len(parts), gated=len(parts) > 1)
            panels = packing.count_panels(columns)

            def pack(weights: WeightSources) -> Iterator[Array]:
                name = parts[0].name
                factors = weights.input_factors[name] if has_factors and name == gate.name else None
                rounding = _rounding(name, format, weights)
                for expert in range(count):
                    matrices = [weights.tensors[part.name][expert] for part in parts]
                    yield from _pack(name, matrices, columns, format, factors, rounding)

            def biases(weights: WeightSources) -> Iterator[Array]:
                for expert in range(count):
                    rows = [to_float32(weights.tensors[f"{p.name}_bias"][expert]) for p in parts]
                    yield packing.gather(rows, columns, 0, panels * packing.PANEL)

            add(operand, _Tensor(BYTE, (count, panels, packing.panel_bytes(format, depth)), pack))
            if "down_bias" in node.weights:
                add(f"{operand}_bias", _Tensor(FLOAT, (count, panels * packing.PANEL), biases))

        add_stack("gate_up", [gate, up], format)
        add_stack("down", [down], down_format)
        if "scales" in node.weights:
            add("scales", _unpacked(node.weights["scales"][0], {}))
        if has_factors:
            self.calibrated[gate.name] = [gate.name, up.name]
            shape = (round_up(hidden, packing.GROUP),)
            add("input_factors", _Tensor(FLOAT, shape, lambda w: [w.input_factors[gate.name]]))

    def _plan_lookup(self, node: Node, format: str) -> None:
        (table,) = node.weights["table"]
        count, width = table.shape
        step = max(1, PIECE_ELEMENTS // width)

        def pieces(part: int, weights: WeightSources) -> Iterator[Array]:
            def convert(row: int) -> Array:
                rows = weights.tensors[table.name][row : row + step]
                return packing.pack_table(rows, format)[part]

            try:
                yield from _in_parallel(convert, range(0, count, step))
            except ValueError as error:
                raise RecipeError(f"cannot pack {table.name}: {error}") from None

        examples = packing.pack_table(np.zeros((1, width), np.float32), format)
        for part, (operand, example) in enumerate(zip(("table", "scales"), examples, strict=False)):
            name = table.name.partition(".")[2].removesuffix("weight") + operand
            tensor = _Tensor(example.dtype, (count, example.shape[1]), partial(pieces, part))
            self.names[node][operand], self._tensors[name] = name, tensor
            self.lookup_bytes += tensor.size_bytes
        self.attributes[node]["format"] = format


def _joined_name(names: list[str]) -> str:
    """Of a tensor with several parts, without the role: mlp.gate_proj+up_proj.weight."""
    paths = [name.split(".")[1:] for name in names]
    levels = zip_longest(*map(reversed, paths))
    joined = ["+".join(dict.fromkeys(filter(None, level))) for level in levels]
    return ".".join(reversed(joined))


def _rounding(name: str, format: str, weights: WeightSources) -> packing.Rounding | None:
    if format in packing.GRIDS and name in weights.hessians:
        return Feedback(weights.hessians[name]).round
    return None


def _pack(
    name: str,
    matrices: list[Array],
    columns: list[Array],
    format: str,
    input_factors: Array | None,
    rounding: packing.Rounding | None,
    remainder: bool = False,
) -> Iterator[Array]:
    """The panels of one fused linear, a few at a time."""
    depth, panels = matrices[0].shape[1], packing.count_panels(columns)
    step = max(1, (FEEDBACK_ELEMENTS if rounding else PIECE_ELEMENTS) // (packing.PANEL * depth))

    def pack_piece(panel: int) -> Array:
        count = min(step, panels - panel) * packing.PANEL
        rows = packing.gather(matrices, columns, panel * packing.PANEL, count)
        if input_factors is not None:
            rows = to_float32(rows) / input_factors[:depth]
        if format.partition("+")[0] in packing.QUANTIZED:
            return packing.pack_integers(rows, format, remainder, rounding)
        return packing.pack(rows, format)

    try:
        yield from _in_parallel(pack_piece, range(0, panels, step))
    except ValueError as error:
        raise RecipeError(f"cannot pack {name}: {error}") from None


def _unpacked(weight: Weight, buffers: dict[str, Array]) -> _Tensor:
    if (buffer := buffers.get(weight.name)) is not None:
        return _Tensor(buffer.dtype, buffer.shape, lambda _: [buffer])
    return _Tensor(FLOAT, weight.shape, lambda weights: [to_float32(weights.tensors[weight.name])])


def _suits_int16(node: Node) -> bool:
    limits = ("causal", "window", "ahead", "softcap", "upcast")
    if node.kind != "attention" or any(map(node.attributes.get, limits)):
        return False
    is_self_attention = node.inputs["q"].node.rows == node.inputs["k"].node.rows
    return is_self_attention and int(node.attributes["head_dim"]) <= MAX_INT16_HEAD_DIM


def _format_for(node: Node, format: str, dtype: str) -> str:
    """The matrices that quantizing hurts most stay wider than was asked."""
    if node.sensitivity is Sensitivity.EXACT:
        return "float32"
    if format in packing.QUANTIZED and node.sensitivity is Sensitivity.HIGH:
        return dtype
    return _INT4_FORMATS[node.sensitivity] if format == "int4" else format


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
