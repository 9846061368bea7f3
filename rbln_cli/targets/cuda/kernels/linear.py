"""out = activation(x W^T + update + bias) + residual, with float32 sums. `Matrix` has the layout.

A row or two are bound by memory: a program streams a few outputs' weights. Quantized weights are
never widened in memory. For so few rows they meet inputs rounded to int8, as on the CPU; for more,
they are widened in registers for the tensor cores.
"""

import triton
import triton.language as tl

from rbln_cli.artifact import packing
from rbln_cli.targets.cuda.kernels.rowwise import activate, take_turn

GROUP = tl.constexpr(packing.GROUP)


@triton.jit
def turn(
    x: tl.tensor,
    x_stride: tl.tensor,
    factors: tl.tensor,
    hadamard: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program for each row and group. With `steps`, it rounds to int8."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP)
    columns, place = tl.program_id(1) * GROUP + lanes, row * tl.num_programs(1) + tl.program_id(1)
    signs = tl.load(hadamard + lanes[:, None] * GROUP + lanes)
    take_turn(EARLY)
    own = tl.load(x + row * x_stride + columns, columns < DEPTH, 0.0)
    if factors is not None:
        own *= tl.load(factors + columns)
    turned = tl.sum(signs * own, 1)
    if steps is not None:
        step = tl.maximum(tl.max(tl.abs(turned)), 1e-30) / 127
        tl.store(steps + place, step)
        turned = tl.floor(turned / step + 0.5)
    tl.store(out + place * GROUP + lanes, turned)


@triton.jit
def _finish(
    y: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    ends: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """`y` is [rows, columns from `first` on]."""
    bias, update, residual, residual_stride, out, out_stride = ends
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
def stream_floats(
    x: tl.tensor,
    x_stride: tl.tensor,
    count: tl.tensor,
    weights: tl.tensor,
    ends: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, first = (tl.program_id(0) % count).to(tl.int64), tl.program_id(0) // count * COLUMNS
    columns = tl.minimum(first + tl.arange(0, COLUMNS), OUTPUTS - 1).to(tl.int64)[:, None]
    weights += columns * (GROUPS * GROUP)
    take_turn(EARLY)
    sums = tl.zeros([COLUMNS, STEP * GROUP], tl.float32)
    for start in range(0, GROUPS, STEP):
        inputs = start * GROUP + tl.arange(0, STEP * GROUP)[None, :]
        stored = tl.load(
            weights + inputs, inputs < GROUPS * GROUP, 0, eviction_policy="evict_first"
        )
        sums += stored.to(tl.float32) * tl.load(x + row * x_stride + inputs, inputs < DEPTH, 0.0)
    y, rows = tl.sum(sums, 1)[None, :], row + tl.arange(0, 1)
    _finish(y, rows, count, first, ends, OUTPUTS, ACTIVATION, GATED)


@triton.jit
def dot4(codes: tl.tensor, inputs: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Adds the products of four unsigned bytes and four signed ones."""
    instruction: tl.constexpr = "dp4a.u32.s32 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(
        instruction, "=r,r,r,r", [codes, inputs, start], tl.int32, True, 1
    )


@triton.jit(do_not_specialize=["count"])
def stream_codes(
    x: tl.tensor,
    steps: tl.tensor,
    count: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    ends: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    GROUPS: tl.constexpr,
    PLANES: tl.constexpr,
    ZERO: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`x` and `weights` are words of four bytes."""
    WORDS: tl.constexpr = GROUP // 4 // PLANES
    row, first = (tl.program_id(0) % count).to(tl.int64), tl.program_id(0) // count * COLUMNS
    columns = tl.minimum(first + tl.arange(0, COLUMNS), OUTPUTS - 1).to(tl.int64)
    lanes, nothing = tl.arange(0, WORDS)[None, None, :], tl.zeros([1, STEP, WORDS], tl.int32)
    weights += columns[:, None, None] * (GROUPS * WORDS) + lanes
    take_turn(EARLY)
    sums = tl.zeros([COLUMNS, STEP], tl.float32)
    for start in tl.static_range(0, GROUPS, STEP):
        groups = start + tl.arange(0, STEP)[None, :]
        live = groups < GROUPS
        stored = tl.load(
            weights + groups[:, :, None] * WORDS, live[:, :, None], 0, eviction_policy="evict_first"
        )
        dots = tl.zeros([COLUMNS, STEP, WORDS], tl.int32)
        for plane in tl.static_range(PLANES):
            own = tl.load(
                x + ((row * GROUPS + groups[:, :, None]) * PLANES + plane) * WORDS + lanes,
                live[:, :, None],
                0,
            )
            codes = stored if PLANES == 1 else stored >> 4 * plane & 0x0F0F0F0F
            dots = dot4(codes, own, dots - ZERO * dot4(nothing + 0x01010101, own, nothing))
        scale = tl.load(scales + columns[:, None] * GROUPS + groups, live, 0.0).to(tl.float32)
        sums += (
            tl.sum(dots, 2).to(tl.float32)
            * scale
            * tl.load(steps + row * GROUPS + groups, live, 0.0)
        )
    y, rows = tl.sum(sums, 1)[None, :], row + tl.arange(0, 1)
    _finish(y, rows, count, first, ends, OUTPUTS, ACTIVATION, GATED)


@triton.jit(do_not_specialize=["count"])
def tile_codes(
    x: tl.tensor,
    count: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    ends: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    GROUPS: tl.constexpr,
    PLANES: tl.constexpr,
    ZERO: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = GROUP // PLANES
    tiles = tl.cdiv(count, ROWS)
    rows = (tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    first, lanes = tl.program_id(0) // tiles * COLUMNS, tl.arange(0, STEP * WIDTH)
    columns = tl.minimum(first + tl.arange(0, COLUMNS), OUTPUTS - 1).to(tl.int64)[:, None]
    x += (
        tl.minimum(rows, count - 1)[None, :] * (GROUPS * GROUP)
        + (lanes // WIDTH * GROUP + lanes % WIDTH)[:, None]
    )
    take_turn(EARLY)
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for start in range(0, GROUPS, STEP):  # which divides them
        stored = tl.load(weights + (columns * GROUPS + start) * WIDTH + lanes).to(tl.int32)
        scale = tl.load(scales + columns * GROUPS + start + tl.arange(0, STEP)).to(tl.float32)
        scale = tl.reshape(tl.broadcast_to(scale[:, :, None], [COLUMNS, STEP, WIDTH]), stored.shape)
        for plane in tl.static_range(PLANES):
            codes = stored if PLANES == 1 else stored >> 4 * plane & 15
            # In the low bits of 2^23: converting an integer is several times slower.
            widened = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
            own = tl.load(x + start * GROUP + plane * WIDTH)
            sums = tl.dot((widened * scale).to(own.dtype), own, sums)
    _finish(tl.trans(sums), rows, count, first, ends, OUTPUTS, ACTIVATION, GATED)
