"""Packs a LoRA adapter for the linear kernel, which adds it to the base product row by row."""

from collections.abc import Iterable

import numpy as np

from rbln_cli.artifact import packing
from rbln_cli.artifact.lora import Lora, Update
from rbln_cli.artifact.packing import HALF_PANEL, PANEL
from rbln_cli.artifact.tensors import ALIGNMENT, Array, to_float32
from rbln_cli.graph import Op
from rbln_cli.targets.cpu import _native
from rbln_cli.targets.cpu.program import reserve
from rbln_cli.units import round_up


def pack_adapter(lora: Lora, ops: Iterable[tuple[Op, Array | None]]) -> _native.Adapter:
    """Each op comes with the factors that its inputs are multiplied by, if it has any."""
    packed = {}
    for op, factors in ops:
        columns = packing.part_columns(list(op.parts.values()), bool(op.attributes.get("gated")))
        pairs = zip(op.parts, columns, strict=True)
        if changed := [
            (lora.updates[name], places) for name, places in pairs if name in lora.updates
        ]:
            packed[op.tensors["weight"]] = _pack(
                op, factors, changed, packing.count_panels(columns) * PANEL
            )
    # One run of huge pages, in the order of use: a step reads all of it, in small pieces.
    sizes = [
        round_up(array.nbytes, ALIGNMENT) for _, _, arrays in packed.values() for array in arrays
    ]
    places = iter(np.split(reserve(sum(sizes), huge=True), np.cumsum(sizes)))
    adapter = _native.Adapter()
    for weight, (format, depth, arrays) in packed.items():
        copies = [next(places)[: array.nbytes].view(array.dtype) for array in arrays]
        for copy, array in zip(copies, arrays, strict=True):
            copy[:] = array.ravel()
        adapter.add(weight, format, depth, *copies)
    return adapter


def _pack(
    op: Op, factors: Array | None, changed: list[tuple[Update, Array]], width: int
) -> tuple[str, int, list[Array]]:
    """The parts' `down` matrices are stacked into one, in a format that can share the base
    weight's prepared input. Each half panel of the output then reads only its own part's ranks."""
    quantized = op.attributes["format"] in packing.QUANTIZED
    format = "int8" if quantized else str(op.attributes["format"])
    downs: list[Array] = []
    ups: list[Array] = []
    scales = np.zeros(width, np.float32)
    bands = np.zeros((width // HALF_PANEL, 3), np.int32)  # first rank, ranks, offset in `ups`
    for update, columns in changed:
        rank = len(update.down)
        up = np.pad(to_float32(update.up), ((0, -len(columns) % HALF_PANEL), (0, 0)))
        steps = np.ones(len(up), np.float32)
        if quantized:
            steps = np.maximum(np.abs(up).max(axis=1) / 127, 1e-30)
            up = np.rint(up / steps[:, None]).astype(np.int8)
        scales[columns] = steps[: len(columns)] * update.scale
        halves = columns[::HALF_PANEL] // HALF_PANEL
        bands[halves, :2] = sum(map(len, downs)), rank
        bands[halves, 2] = sum(map(len, ups)) + np.arange(len(halves)) * rank * HALF_PANEL
        downs.append(
            np.pad(to_float32(update.down), ((0, round_up(rank, HALF_PANEL) - rank), (0, 0)))
        )
        ups.append(up.reshape(-1, HALF_PANEL, rank).transpose(0, 2, 1).ravel())
    down = np.concatenate(downs)
    if factors is not None:
        down /= factors[: down.shape[1]]
    return (
        format,
        down.shape[1],
        [packing.pack(down, format, HALF_PANEL), np.concatenate(ups), scales, bands],
    )
