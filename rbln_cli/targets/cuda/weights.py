"""Brings packed panels to a device, and lays them out there as `Matrix` describes."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from rbln_cli.artifact import packing
from rbln_cli.artifact.packing import GROUP, HALF_PANEL, PANEL
from rbln_cli.artifact.tensors import Array
from rbln_cli.graph import Op
from rbln_cli.targets.cuda.operands import Matrix
from rbln_cli.units import ceil_div, round_up

PIECE_BYTES = 1 << 26  # rearranged at once, so that loading takes little more than the weights


class Weights:
    """A module's tensors. Each is brought over once, whichever graphs and ops use it."""

    def __init__(self, tensors: Mapping[str, Array], device: torch.device) -> None:
        self._tensors, self.device = tensors, device
        self._plain: dict[str, Tensor] = {}
        self.matrices: dict[tuple[str, int, int, bool], Matrix] = {}
        self._turn = self._upload(packing.hadamard())

    def plain(self, name: str | None) -> Tensor | None:
        if name and name not in self._plain:
            self._plain[name] = self._upload(self._tensors[name])
        return self._plain[name] if name else None

    def bias(self, op: Op, outputs: int) -> Tensor | None:
        packed = self.plain(op.tensors.get("bias"))
        return None if packed is None else _in_order(packed.flatten(), op)[:outputs]

    def matrix(self, op: Op, outputs: int, depth: int) -> Matrix:
        key = (op.tensors["weight"], outputs, depth, bool(op.attributes.get("gated")))
        if key not in self.matrices:
            self.matrices[key] = self._unpack(op, outputs, ceil_div(depth, GROUP))
        return self.matrices[key]

    def _upload(self, array: Array) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # that the file's pages are read-only
            return torch.from_numpy(array).to(self.device, copy=True)

    def _unpack(self, op: Op, outputs: int, groups: int) -> Matrix:
        format, count = str(op.attributes["format"]), ceil_div(outputs, PANEL)
        names = [op.tensors[name] for name in ("weight", "remainder") if name in op.tensors]
        files = [self._tensors[name].view("uint8").reshape(count, -1) for name in names]
        step, wholes = max(1, PIECE_BYTES // files[0].shape[1]), list[Tensor]()
        for first in range(0, count, step):
            parts = [_rows(self._upload(f[first : first + step]), format, groups) for f in files]
            found = [_in_order(part, op) for part in (_joined(*parts) if parts[1:] else parts[0])]
            wholes = wholes or [part.new_empty(count * PANEL, part.shape[1]) for part in found]
            for whole, part in zip(wholes, found, strict=True):
                whole[first * PANEL : first * PANEL + len(part)] = part
        if format not in packing.QUANTIZED:
            return Matrix(wholes[0][:outputs])
        zero = 16 * 8 + 8 if names[1:] else 128 if format == "int8" else 8
        factors = self.plain(op.tensors.get("input_factors"))
        return Matrix(wholes[0][:outputs], wholes[1][:outputs], zero, self._turn, factors)


def _rows(panels: Tensor, format: str, groups: int) -> list[Tensor]:
    """The values, and the scales if there are any."""

    def by_column(part: Tensor, unit: torch.dtype) -> Tensor:
        units = part.contiguous().view(unit).unflatten(1, (-1, PANEL))
        return units.transpose(1, 2).contiguous().flatten(0, 1)

    if format == "float16":
        return [by_column(panels, torch.float16).bfloat16()]
    if format not in packing.QUANTIZED:
        return [by_column(panels, torch.int32).view(getattr(torch, format))]
    scales = by_column(panels[:, : 2 * groups * PANEL], torch.bfloat16)
    codes = by_column(panels[:, round_up(2 * groups * PANEL, 64) :], torch.int32).view(torch.uint8)
    if format == "int4":
        quads = codes.unflatten(1, (-1, 1, 4))
        halves = torch.cat([quads & 15, quads >> 4], 2).view(len(codes), groups, 2, -1)
        codes = (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)
    return [codes, scales]


def _joined(high: list[Tensor], low: list[Tensor]) -> list[Tensor]:
    """A head's two halves, as the bytes that they were cut from."""
    return [(spread(high[0]) << 4 | spread(low[0])).flatten(1), low[1]]


def spread(nibbles: Tensor) -> Tensor:
    """[rows, groups, GROUP]"""
    groups = nibbles.unflatten(1, (-1, GROUP // 2))
    return torch.cat([groups & 15, groups >> 4], 2)


def _in_order(rows: Tensor, op: Op) -> Tensor:
    if not op.attributes.get("gated"):
        return rows
    return rows.unflatten(0, (-1, 2, HALF_PANEL)).transpose(1, 2).flatten(0, 2)
