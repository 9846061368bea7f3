"""out = activation(x W^T + update + bias) + residual, with float32 sums. `Matrix` has the layout.

Quantized weights are widened in registers, so they are never larger in memory than in the file.
"""

import triton
import triton.language as tl

from rbln_cli.artifact import packing
from rbln_cli.targets.cuda.kernels.rowwise import activate

GROUP = tl.constexpr(packing.GROUP)


@triton.jit
def turn(
    x: tl.tensor,
    x_stride: tl.tensor,
    factors: tl.tensor,
    hadamard: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    DEPTH: tl.constexpr,
) -> None:
    """A program for each row and group."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP)
    columns = tl.program_id(1) * GROUP + lanes
    own = tl.load(x + row * x_stride + columns, columns < DEPTH, 0.0)
    if factors is not None:
        own *= tl.load(factors + columns)
    signs = tl.load(hadamard + lanes[:, None] * GROUP + lanes)
    tl.store(out + row * out_stride + columns, tl.sum(signs * own, 1))


@triton.jit
def _decode(
    codes: tl.tensor, plane: tl.constexpr, PLANES: tl.constexpr, ZERO: tl.constexpr
) -> tl.tensor:
    """A code goes into the low bits of 2^23: converting an integer is several times slower."""
    bits = codes.to(tl.int32)
    if PLANES == 2:
        bits = bits >> 4 * plane & 15
    return (bits | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)


@triton.jit
def _finish(
    y: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    bias: tl.tensor,
    update: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """`y` is [rows, columns from `first` on]."""
    columns, live = first + tl.arange(0, y.shape[1]), rows[:, None] < count
    if update is not None:
        y += tl.load(update + rows[:, None] * OUTPUTS + columns, live & (columns < OUTPUTS), 0.0)
    if bias is not None:
        y += tl.load(bias + columns, columns < OUTPUTS, 0.0)
    if GATED:
        gate, up = tl.split(tl.reshape(y, [y.shape[0], y.shape[1] // 2, 2]))
        result, places = activate(gate, ACTIVATION) * up, first // 2 + tl.arange(0, y.shape[1] // 2)
        inside = live & (places < OUTPUTS // 2)
    else:
        result, places, inside = activate(y, ACTIVATION), columns, live & (columns < OUTPUTS)
    if residual is not None:
        result += tl.load(residual + rows[:, None] * residual_stride + places, inside, 0.0)
    tl.store(out + rows[:, None] * out_stride + places, result, inside)


@triton.jit(do_not_specialize=["count"])
def each_row(
    x: tl.tensor,
    x_stride: tl.tensor,
    count: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    update: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    DEPTH: tl.constexpr,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PLANES: tl.constexpr,
    ZERO: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """For a row or two: a program streams a few outputs' weights, `STEP` groups at a time."""
    WIDTH: tl.constexpr = GROUP // PLANES
    row, first = (tl.program_id(0) % count).to(tl.int64), tl.program_id(0) // count * COLUMNS
    columns = tl.minimum(first + tl.arange(0, COLUMNS), OUTPUTS - 1).to(tl.int64)[:, None, None]
    lanes = tl.arange(0, WIDTH)[None, None, :]
    sums = tl.zeros([COLUMNS, STEP, WIDTH], tl.float32)
    for start in range(0, GROUPS, STEP):
        groups = start + tl.arange(0, STEP)[None, :, None]
        place, live, inputs = columns * GROUPS + groups, groups < GROUPS, groups * GROUP + lanes
        stored = tl.load(weights + place * WIDTH + lanes, live, 0, eviction_policy="evict_first")
        own = tl.load(x + row * x_stride + inputs, inputs < DEPTH, 0.0)
        if scales is None:
            sums += stored.to(tl.float32) * own
        else:
            terms = _decode(stored, 0, PLANES, ZERO) * own
            if PLANES == 2:
                terms += _decode(stored, 1, PLANES, ZERO) * tl.load(
                    x + row * x_stride + inputs + WIDTH, live, 0.0
                )
            sums += terms * tl.load(scales + place, live, 0.0).to(tl.float32)
    y, rows = tl.sum(tl.sum(sums, 2), 1)[None, :], row + tl.arange(0, 1)
    _finish(
        y,
        rows,
        count,
        first,
        bias,
        update,
        residual,
        residual_stride,
        out,
        out_stride,
        OUTPUTS,
        ACTIVATION,
        GATED,
    )


@triton.jit(do_not_specialize=["count"])
def tiled(
    x: tl.tensor,
    x_stride: tl.tensor,
    count: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    update: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    DEPTH: tl.constexpr,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PLANES: tl.constexpr,
    ZERO: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """For more rows of a quantized matrix, on the tensor cores. `x` is turned and narrow."""
    WIDTH: tl.constexpr = GROUP // PLANES
    tiles = tl.cdiv(count, ROWS)
    rows = (tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    first, lanes = tl.program_id(0) // tiles * COLUMNS, tl.arange(0, WIDTH)
    columns = tl.minimum(first + tl.arange(0, COLUMNS), OUTPUTS - 1).to(tl.int64)[:, None]
    inputs = x + tl.minimum(rows, count - 1)[None, :] * x_stride + lanes[:, None]
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for group in range(GROUPS):
        place = columns * GROUPS + group
        stored, scale = (
            tl.load(weights + place * WIDTH + lanes),
            tl.load(scales + place).to(tl.float32),
        )
        for plane in tl.static_range(PLANES):
            own = tl.load(inputs + group * GROUP + plane * WIDTH)
            sums = tl.dot((_decode(stored, plane, PLANES, ZERO) * scale).to(own.dtype), own, sums)
    _finish(
        tl.trans(sums),
        rows,
        count,
        first,
        bias,
        update,
        residual,
        residual_stride,
        out,
        out_stride,
        OUTPUTS,
        ACTIVATION,
        GATED,
    )
