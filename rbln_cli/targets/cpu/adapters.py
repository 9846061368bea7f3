"""Packs a LoRA adapter for the linear kernel, which adds it to the base product row by row."""

from collections.abc import Iterable

import numpy as np

from rbln_cli.artifact import packing
from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.packing import HALF_PANEL, PANEL
from rbln_cli.artifact.tensors import ALIGNMENT, Array, to_float32
from rbln_cli.graph import Op
from rbln_cli.platform import reserve
from rbln_cli.targets.cpu import _native
from rbln_cli.units import round_up


def pack_adapter(lora: Lora, linears: Iterable[tuple[Op, Array | None]]) -> _native.Adapter:
    """Each linear op comes with its `input_factors` tensor, if it has one."""
    packed = {
        op.tensors["weight"]: _pack_update(lora, op, input_factors)
        for op, input_factors in linears
        if any(name in lora.updates for name in op.parts)
    }
    # A step reads the whole adapter in small pieces, so it lies in huge pages, in order of use.
    sizes = [round_up(a.nbytes, ALIGNMENT) for _, _, arrays in packed.values() for a in arrays]
    buffers = iter(np.split(reserve(sum(sizes), huge=True), np.cumsum(sizes)))
    adapter = _native.Adapter()
    for weight, (format, depth, arrays) in packed.items():
        copies = [next(buffers)[: array.nbytes].view(array.dtype) for array in arrays]
        for copy, array in zip(copies, arrays, strict=True):
            copy[:] = array.ravel()
        adapter.add(weight, format, depth, *copies)
    return adapter


def _pack_update(lora: Lora, op: Op, input_factors: Array | None) -> tuple[str, int, list[Array]]:
    """The format, the depth, and the arrays of `Lora` in native/kernels.h, for one fused linear.

    The `down` matrices of its parts (such as q, k and v) are stacked into one, in a format that
    shares the base weight's packed input. A half panel of the output reads only its part's ranks.
    """
    quantized = op.attributes["format"] in packing.QUANTIZED
    format = "int8" if quantized else str(op.attributes["format"])
    part_columns = packing.part_columns(list(op.parts.values()), bool(op.attributes.get("gated")))
    width = packing.count_panels(part_columns) * PANEL
    downs: list[Array] = []
    ups: list[Array] = []
    scales = np.zeros(width, np.float32)
    rank_ranges = np.zeros((width // HALF_PANEL, 3), np.int32)  # first, count, offset in `ups`
    for name, columns in zip(op.parts, part_columns, strict=True):
        if (update := lora.updates.get(name)) is None:
            continue
        rank = len(update.down)
        up = np.pad(to_float32(update.up), ((0, -len(columns) % HALF_PANEL), (0, 0)))
        up_scales = np.ones(len(up), np.float32)
        if quantized:
            up_scales = np.maximum(np.abs(up).max(axis=1) / 127, 1e-30)
            up = np.rint(up / up_scales[:, None]).astype(np.int8)
        scales[columns] = up_scales[: len(columns)] * update.scale
        halves = columns[::HALF_PANEL] // HALF_PANEL
        rank_ranges[halves, :2] = sum(map(len, downs)), rank
        rank_ranges[halves, 2] = sum(map(len, ups)) + np.arange(len(halves)) * rank * HALF_PANEL
        downs.append(np.pad(to_float32(update.down), ((0, -rank % HALF_PANEL), (0, 0))))
        ups.append(up.reshape(-1, HALF_PANEL, rank).transpose(0, 2, 1).ravel())
    down = np.concatenate(downs)
    if input_factors is not None:
        down /= input_factors[: down.shape[1]]
    arrays = [packing.pack(down, format, HALF_PANEL), np.concatenate(ups), scales, rank_ranges]
    return format, down.shape[1], arrays
