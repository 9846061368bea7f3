"""Uploads an artifact's weights, and rearranges their panels into the rows of a `Matrix`."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from rbln_cli.artifact import packing
from rbln_cli.artifact.packing import GROUP, HALF_PANEL, PANEL
from rbln_cli.artifact.tensors import Array
from rbln_cli.graph import Op
from rbln_cli.targets.cuda.operands import LinearStack, Matrix
from rbln_cli.units import ceil_div, round_up

PIECE_BYTES = 1 << 26  # rearranged at a time, so that loading needs little extra memory


class Weights:
    """A module's tensors on a device. Each is uploaded once, whichever graphs and ops use it."""

    def __init__(self, arrays: Mapping[str, Array], device: torch.device) -> None:
        self.device = device
        self.matrices: dict[tuple[str, int, int, bool], Matrix] = {}
        self.arrays = arrays
        self._tensors: dict[str, Tensor] = {}
        self._hadamard = self._upload(packing.hadamard())

    def tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = self._upload(self.arrays[name])
        return self._tensors[name]

    def optional(self, op: Op, operand: str) -> Tensor | None:
        name = op.tensors.get(operand)
        return self.tensor(name) if name else None

    def bias(self, op: Op, outputs: int) -> Tensor | None:
        packed = self.optional(op, "bias")
        return None if packed is None else _interleave_gate_up(packed.flatten(), op)[:outputs]

    def matrix(self, op: Op, outputs: int, depth: int) -> Matrix:
        key = (op.tensors["weight"], outputs, depth, bool(op.attributes.get("gated")))
        if key not in self.matrices:
            self.matrices[key] = self._load_matrix(op, outputs, ceil_div(depth, GROUP))
        return self.matrices[key]

    def stack(self, op: Op, part: str, count: int, outputs: int, depth: int) -> LinearStack:
        """The experts' `gate_up` or `down`, which are packed as one tall linear would be."""
        gated = part == "gate_up"
        operands = {"weight": part, "bias": f"{part}_bias"}
        if gated:
            operands["input_factors"] = "input_factors"
        tensors = {new: op.tensors[old] for new, old in operands.items() if old in op.tensors}
        format = op.attributes["format" if gated else "down_format"]
        linear = Op("linear", op.out, {}, tensors, {"format": format, "gated": gated})
        stride = round_up(outputs, PANEL)
        matrix = self.matrix(linear, count * stride, depth)
        return LinearStack(matrix, self.bias(linear, count * stride), outputs, stride)

    def _upload(self, array: Array) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # torch warns that the array is read-only
            return torch.from_numpy(array).to(self.device, copy=True)

    def _load_matrix(self, op: Op, outputs: int, groups: int) -> Matrix:
        format = str(op.attributes["format"])
        num_panels = ceil_div(outputs, PANEL)
        has_remainder = "remainder" in op.tensors

        def read_rows(operand: str, panels: slice) -> list[Tensor]:
            packed = self.arrays[op.tensors[operand]].view("uint8").reshape(num_panels, -1)
            return _panels_to_rows(self._upload(packed[panels]), format, groups)

        step = max(1, PIECE_BYTES // (self.arrays[op.tensors["weight"]].nbytes // num_panels))
        tensors: list[Tensor] = []  # the values, and the scales if there are any
        for first in range(0, num_panels, step):
            pieces = read_rows("weight", slice(first, first + step))
            if has_remainder:
                pieces = _join_nibbles(pieces, read_rows("remainder", slice(first, first + step)))
            if not tensors:
                tensors = [piece.new_empty(num_panels * PANEL, piece.shape[1]) for piece in pieces]
            for tensor, piece in zip(tensors, pieces, strict=True):
                tensor[first * PANEL : first * PANEL + len(piece)] = _interleave_gate_up(piece, op)
        if format not in packing.QUANTIZED:
            return Matrix(tensors[0][:outputs])
        zero_point = 128 if format == "int8" else 8
        if has_remainder:
            zero_point = 16 * 8 + 8  # each nibble is stored plus 8
        values, scales = (tensor[:outputs] for tensor in tensors)
        factors = self.optional(op, "input_factors")
        return Matrix(values, scales, zero_point, self._hadamard, factors)


def _panels_to_rows(panels: Tensor, format: str, groups: int) -> list[Tensor]:
    """The values, and the scales if there are any, with a row for each output."""

    def transpose(part: Tensor, unit: torch.dtype) -> Tensor:
        units = part.contiguous().view(unit).unflatten(1, (-1, PANEL))
        return units.transpose(1, 2).contiguous().flatten(0, 1)

    if format == "float16":
        return [transpose(panels, torch.float16).bfloat16()]
    if format not in packing.QUANTIZED:
        return [transpose(panels, torch.int32).view(getattr(torch, format))]
    scale_bytes = 2 * groups * PANEL
    scales = transpose(panels[:, :scale_bytes], torch.bfloat16)
    codes = transpose(panels[:, round_up(scale_bytes, 64) :], torch.int32).view(torch.uint8)
    if format == "int4":  # a byte held inputs i and i + 4, and is to hold i and i + GROUP / 2
        quads = codes.unflatten(1, (-1, 1, 4))
        halves = torch.cat([quads & 15, quads >> 4], 2).view(len(codes), groups, 2, -1)
        codes = (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)
    return [codes, scales]


def _join_nibbles(high: list[Tensor], low: list[Tensor]) -> list[Tensor]:
    """Makes an LM head's int4 weight and its int4 remainder into one 8-bit matrix again."""
    (high_codes, _), (low_codes, scales) = high, low
    return [(unpack_int4(high_codes) << 4 | unpack_int4(low_codes)).flatten(1), scales]


def unpack_int4(packed: Tensor) -> Tensor:
    """[rows, groups, GROUP], with a byte for each code."""
    groups = packed.unflatten(1, (-1, GROUP // 2))
    return torch.cat([groups & 15, groups >> 4], 2)


def _interleave_gate_up(rows: Tensor, op: Op) -> Tensor:
    """A gated panel has its gate rows and then its up rows; a `Matrix` alternates them."""
    if not op.attributes.get("gated"):
        return rows
    return rows.unflatten(0, (-1, 2, HALF_PANEL)).transpose(1, 2).flatten(0, 2)
