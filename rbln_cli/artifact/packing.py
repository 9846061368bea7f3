"""How a weight matrix lies in an artifact. One layout serves every instruction set.

A matrix is cut into panels of 32 output columns, and its depth is padded to groups of 64 inputs.
Within a panel, the columns' weights for one input lie side by side, so a kernel broadcasts an input
and never sums across lanes:

    float32, float16   [depth][column]
    bfloat16           [depth / 2][column][2]
    int8               bfloat16 scales [group][column], then [depth / 4][column][4], each plus 128
    int4               the same scales, then [depth / 8][column][4]: each byte has input i in its
                       low nibble and i + 4 in its high one, plus 8
    int5, int6         the same scales, then for each 32 or 16 inputs, their high bits and their low
                       four. The high ones are [column][4]: each byte has those of inputs i, i + 4,
                       i + 8 and so on, from its lowest bit up. The low ones are as in int4. The
                       codes are plus 16, or plus 32

A screened head is two matrices that add up to its weights: `weight` is int4, and its `remainder` is
int4, or else int2, which lies as the high bits of int6 do. Such a format is written "int4+int2".

Before it is quantized, each group is rotated by a Hadamard matrix; the kernels rotate their
inputs likewise. The product is the same, but outliers are spread thin on both sides.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rbln_cli.artifact.tensors import BFLOAT16, Array, to_bfloat16, to_float32
from rbln_cli.units import ceil_div, round_up

PANEL = 32
HALF_PANEL = 16
GROUP = 64
# The planes in which an integer format keeps its bits, from the lowest up.
_PLANES = {"int8": (8,), "int6": (4, 2), "int5": (4, 1), "int4": (4,), "int2": (2,)}
BITS = {"float32": 32, "float16": 16, "bfloat16": 16} | {f: sum(p) for f, p in _PLANES.items()}
QUANTIZED = ("int8", "int6", "int5", "int4")
# The kernels sum eight products in 16 bits (native/kernels/quantize.h), which limits the L2 norm of
# those eight weights. Rounding adds under 1.5.
MAX_WEIGHT_NORM = 214.5
# Where a group's largest weight may go, in steps past half of the codes. Clipping it a little makes
# the steps finer.
PEAKS = (-0.2, 0.4, 1.2)


class Grid(NamedTuple):
    """The lowest and the highest multiple of its scale that a weight can be."""

    low: int
    high: int


# The formats that are narrow enough for a search for the best scale, and for error feedback.
GRIDS = {
    "int4": Grid(-8, 7),
    "int5": Grid(-16, 15),
    "int6": Grid(-32, 31),
    "int4+int2": Grid(-34, 29),
}
# From rotated rows to bfloat16 scales [rows, groups], and codes that count from the grid's lowest.
Rounding = Callable[[Array, Grid], tuple[Array, Array]]


def panel_bytes(format: str, depth: int) -> int:
    groups = ceil_div(depth, GROUP)
    scales = round_up(2 * groups * PANEL, 64) if format in _PLANES else 0
    return scales + groups * GROUP * PANEL * BITS[format] // 8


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
    all_bfloat16 = all(part.dtype == BFLOAT16 for part in parts)
    rows = np.zeros((count, *parts[0].shape[1:]), BFLOAT16 if all_bfloat16 else np.float32)
    for part, places in zip(parts, columns, strict=True):
        low, high = np.searchsorted(places, (first, first + count))
        piece = part[low:high]
        rows[places[low:high] - first] = piece if all_bfloat16 else to_float32(piece)
    return rows


def pack(rows: Array, format: str, width: int = PANEL) -> NDArray[np.uint8]:
    """[panels * width, depth] to [panels, panel_bytes]. Raises ValueError if a weight is lost."""
    rows = _padded(rows)
    if format in ("float32", "bfloat16") and not np.isfinite(to_float32(rows)).all():
        raise ValueError("it holds a NaN or an infinity")
    if format == "float32":
        return _interleave(to_float32(rows), width, np.uint32)
    if format == "bfloat16":
        return _interleave(to_bfloat16(rows), width, np.uint32)
    if format == "float16":
        return _interleave(_to_float16(rows), width, np.uint16)
    return pack_integers(rows, format, width=width)


def pack_integers(
    rows: Array,
    format: str,
    remainder: bool = False,
    rounding: Rounding | None = None,
    width: int = PANEL,
) -> NDArray[np.uint8]:
    """Of a format in two parts, this gives the high bits, or else the `remainder`. A format that
    has a grid may be given its own `rounding`."""
    groups = to_float32(_padded(rows)).reshape(-1, GROUP) @ hadamard(1 / GROUP)
    if format not in GRIDS:
        scales, codes = _to_int8(groups) if format == "int8" else _to_two_nibbles(groups)
    elif rounding:
        scales, codes = rounding(groups.reshape(len(rows), -1), GRIDS[format])
    else:
        scales, codes = round_to_grid(groups, GRIDS[format])
    format, _, low_format = format.partition("+")
    if low_format and remainder:
        format, codes = low_format, codes & (1 << BITS[low_format]) - 1
    elif low_format:
        scales = to_bfloat16(to_float32(scales) * (1 << BITS[low_format]))
        codes = codes >> BITS[low_format]
    if not np.isfinite(to_float32(scales)).all():
        raise ValueError("it holds a NaN or an infinity")
    planes = _to_planes(codes, format)
    weights = _interleave(planes.reshape(len(rows), -1), width, np.uint32)
    head = _interleave(scales.reshape(len(rows), -1), width, np.uint16)
    return np.hstack([np.pad(head, ((0, 0), (0, -head.shape[1] % 64))), weights])


def unpack(panels: NDArray[np.uint8], format: str, depth: int) -> NDArray[np.float32]:
    """[panels, panel_bytes] back to [panels * PANEL, depth], less what rounding lost."""

    def rows(packed: Array, unit: type[np.unsignedinteger]) -> Array:
        units = np.ascontiguousarray(packed).view(unit).reshape(len(panels), -1, PANEL)
        return np.ascontiguousarray(units.transpose(0, 2, 1)).reshape(len(panels) * PANEL, -1)

    if format not in _PLANES:
        unit = np.uint16 if format == "float16" else np.uint32
        kind = BFLOAT16 if format == "bfloat16" else np.dtype(format)
        return to_float32(rows(panels, unit).view(kind))[:, :depth]
    head = 2 * ceil_div(depth, GROUP) * PANEL
    scales = to_float32(rows(panels[:, :head], np.uint16).view(BFLOAT16))
    planes = rows(panels[:, round_up(head, 64) :], np.uint32)
    zero = np.float32(1 << BITS[format] - 1)
    groups = (_from_planes(planes, format) - zero) * scales.reshape(-1, 1)
    return (groups @ hadamard()).reshape(len(scales), -1)[:, :depth]


def pack_table(rows: Array, format: str) -> list[Array]:
    """Rows of a table for `lookup`, which stay rows. In int8, each group's scale follows."""
    if format != "int8":
        convert = {"float32": to_float32, "float16": _to_float16, "bfloat16": to_bfloat16}[format]
        return [convert(rows)]
    groups = to_float32(_padded(rows)).reshape(len(rows), -1, GROUP)
    scales = np.maximum(np.abs(groups).max(axis=2) / 127, np.float32(1e-30))
    if not np.isfinite(scales).all():
        raise ValueError("it holds a NaN or an infinity")
    codes = np.rint(groups / scales[..., None]).astype(np.int8).reshape(len(rows), -1)
    return [codes[:, : rows.shape[1]], scales]


def _to_float16(rows: Array) -> Array:
    with np.errstate(over="ignore"):
        halves = to_float32(rows).astype(np.float16)
    if not np.isfinite(halves).all():
        raise ValueError("it does not fit float16; use 'dtype: bfloat16'")
    return halves


def _padded(rows: Array) -> Array:
    padding = -rows.shape[1] % GROUP
    return np.pad(rows, ((0, 0), (0, padding))) if padding else rows


@np.errstate(all="ignore")
def _to_int8(groups: NDArray[np.float32]) -> tuple[Array, Array]:
    index = np.arange(GROUP)
    squares = np.square(groups)
    summed_together = (index // 16 * 2 + index // 2 % 2 == np.arange(8)[:, None]).astype(np.float32)
    max_norm_squared = (summed_together @ squares.T).max(axis=0)
    steps = np.sqrt(np.maximum(squares.max(axis=1) / 127**2, max_norm_squared / MAX_WEIGHT_NORM**2))
    scales = _rounded_up(steps)
    groups /= to_float32(scales)[:, None]
    groups += 128.5  # converting truncates
    return scales, groups.astype(np.uint8)


@np.errstate(all="ignore")
def round_to_grid(groups: NDArray[np.float32], grid: Grid) -> tuple[Array, Array]:
    """A grid is longer below zero, so a scale takes the sign that puts the largest weight there."""
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1)
    unit = groups / np.where(np.abs(peaks) < 1e-18, 1e-18, -peaks)
    places = np.array(PEAKS, np.float32) + (grid.high - grid.low + 1) // 2

    def codes_for(place: Array) -> Array:
        return np.rint(unit * place).clip(*grid)

    fits = [(np.vecdot(c, unit), np.vecdot(c, c) + 1e-9) for c in map(codes_for, places)]
    best = np.argmax([along**2 / length for along, length in fits], axis=0)
    steps = np.choose(best, [along / length for along, length in fits])
    codes = codes_for(places[best][:, None]) - grid.low
    return to_bfloat16(-peaks[:, 0] * steps), codes.astype(np.uint8)


@np.errstate(all="ignore")
def _to_two_nibbles(groups: NDArray[np.float32]) -> tuple[Array, Array]:
    """A weight is 16 * high + low steps. Each half runs from -8 to 7, so the maximum is 119."""
    scales = _rounded_up(np.abs(groups).max(axis=1) / 119)
    groups /= to_float32(scales)[:, None]
    groups += 16 * 8 + 8.5  # converting truncates
    return scales, groups.astype(np.uint8)


def _rounded_up(steps: Array) -> Array:
    """To bfloat16, rounding up so that no weight passes a limit."""
    return ((np.maximum(steps, 1e-18).view(np.uint32) + 0xFFFF) >> 16).astype(BFLOAT16)


def _to_planes(codes: Array, format: str) -> Array:
    """From a byte for each code to the planes, in units of four bytes. The narrowest plane takes
    one unit for a span of inputs, and comes first in it, so a kernel reads straight through."""
    if format == "int8":
        return codes
    quads: Array = codes.view(np.uint32).reshape(-1, 8 // min(_PLANES[format]))
    planes = []
    for bits in _PLANES[format]:
        fields, per_byte = quads & _field_mask(bits), 8 // bits
        planes.append(sum(fields[:, i::per_byte] << bits * i for i in range(per_byte)))
        quads = quads >> bits
    return np.hstack(planes[::-1])


def _from_planes(units: Array, format: str) -> Array:
    span = 8 // min(_PLANES[format])  # in quads of inputs
    units = units.reshape(-1, span * BITS[format] // 8)
    quads, low = np.zeros((len(units), span), np.uint32), 0
    for bits in _PLANES[format]:
        units, plane = np.hsplit(units, [units.shape[1] - span * bits // 8])
        for i in range(per_byte := 8 // bits):
            quads[:, i::per_byte] |= (plane >> bits * i & _field_mask(bits)) << low
        low += bits
    return quads.view(np.uint8).reshape(-1, GROUP)


def _field_mask(bits: int) -> int:
    return ((1 << bits) - 1) * 0x01010101


def _interleave(rows: Array, width: int, unit: type[np.unsignedinteger]) -> NDArray[np.uint8]:
    """Lays each panel's rows side by side, a `unit` of each at a time."""
    units = np.ascontiguousarray(rows).view(unit).reshape(len(rows) // width, width, -1)
    return np.ascontiguousarray(units.transpose(0, 2, 1)).reshape(len(units), -1).view(np.uint8)


@cache
def hadamard(scale: float = 1) -> NDArray[np.float32]:
    index = np.arange(GROUP)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, -scale, scale).astype(np.float32)
