"""How a weight matrix lies in an artifact. One layout serves every instruction set.

A matrix is cut into panels of 32 output columns, and its depth is padded to groups of 64 inputs.
Within a panel, the columns' weights for one input lie side by side, so a kernel broadcasts an input
and never sums across lanes:

    float32, float16   [depth][column]
    bfloat16           [depth / 2][column][2]
    int8               bfloat16 scales [group][column], then [depth / 4][column][4], each plus 128

Before it is rounded to int8, each group is turned by a Hadamard matrix; the kernels turn their
inputs likewise. The product is the same, but outliers are spread thin on both sides.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from rbln_cli.artifact.tensors import BFLOAT16, Array, to_bfloat16, to_float32
from rbln_cli.units import ceil_div, round_up

PANEL = 32
HALF_PANEL = 16
GROUP = 64
_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8}
QUANTIZED = ("int8",)


def panel_bytes(format: str, depth: int, width: int = PANEL) -> int:
    groups = ceil_div(depth, GROUP)
    scales = round_up(2 * groups * width, 64) if format in QUANTIZED else 0
    return scales + groups * GROUP * width * _BITS[format] // 8


def part_columns(widths: Sequence[int], gated: bool) -> list[NDArray[np.int64]]:
    """Where each output of each part of a fused linear lies among the packed columns.

    Parts start on half panels, so that no half panel mixes two. A gated linear has a gate and an
    up part, which take the first and the second half of each panel.
    """
    if gated:
        outputs = np.arange(widths[0])
        gate = outputs // HALF_PANEL * PANEL + outputs % HALF_PANEL
        return [gate, gate + HALF_PANEL]
    return [start + np.arange(n) for start, n in zip(part_starts(widths), widths, strict=True)]


def part_starts(widths: Sequence[int]) -> list[int]:
    return [sum(round_up(n, HALF_PANEL) for n in widths[:i]) for i in range(len(widths))]


def count_panels(columns: Sequence[NDArray[np.int64]]) -> int:
    return int(columns[-1][-1]) // PANEL + 1


def gather(
    parts: Sequence[Array], columns: Sequence[NDArray[np.int64]], first: int, count: int
) -> Array:
    """Packed columns [first, first + count) as rows, with zeros where no part has one."""
    halves = all(part.dtype == BFLOAT16 for part in parts)
    rows = np.zeros((count, *parts[0].shape[1:]), BFLOAT16 if halves else np.float32)
    for part, places in zip(parts, columns, strict=True):
        low, high = np.searchsorted(places, (first, first + count))
        rows[places[low:high] - first] = part[low:high] if halves else to_float32(part[low:high])
    return rows


def pack(rows: Array, format: str, width: int = PANEL) -> NDArray[np.uint8]:
    """[panels * width, depth] to [panels, panel_bytes]. Raises ValueError if a weight is lost."""
    if padding := -rows.shape[1] % GROUP:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    if format == "float32":
        return _interleave(to_float32(rows), width, np.uint32)
    if format == "bfloat16":
        return _interleave(to_bfloat16(rows), width, np.uint32)
    if format == "float16":
        with np.errstate(over="ignore"):
            halves = to_float32(rows).astype(np.float16)
        if not np.isfinite(halves).all():
            raise ValueError("it does not fit float16; use 'dtype: bfloat16'")
        return _interleave(halves, width, np.uint16)

    turned = to_float32(rows).reshape(-1, GROUP) @ hadamard(1 / GROUP)
    peaks = np.maximum(turned.max(axis=1), -turned.min(axis=1))
    if not np.isfinite(peaks).all():
        raise ValueError("it holds a NaN or an infinity")
    # Rounded up, so that no weight passes 127.
    scales = ((np.maximum(peaks / 127, 1e-30).view(np.uint32) + 0xFFFF) >> 16).astype(BFLOAT16)
    turned /= to_float32(scales)[:, None]
    turned += 128.5  # converting truncates
    weights = _interleave(turned.astype(np.uint8).reshape(rows.shape), width, np.uint32)
    head = _interleave(scales.reshape(len(rows), -1), width, np.uint16)
    return np.hstack([np.pad(head, ((0, 0), (0, -head.shape[1] % 64))), weights])


def _interleave(rows: Array, width: int, unit: type[np.unsignedinteger]) -> NDArray[np.uint8]:
    """Lays each panel's rows side by side, a `unit` of each at a time."""
    units = np.ascontiguousarray(rows).view(unit).reshape(len(rows) // width, width, -1)
    return np.ascontiguousarray(units.transpose(0, 2, 1)).reshape(len(units), -1).view(np.uint8)


@cache
def hadamard(scale: float = 1) -> NDArray[np.float32]:
    index = np.arange(GROUP)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, -scale, scale).astype(np.float32)
