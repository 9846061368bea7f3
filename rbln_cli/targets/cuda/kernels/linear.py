"""out = activation(x W^T + update + bias) + residual, with float32 sums.

`operands.Matrix` gives the layout of W. Quantized weights are dequantized in registers, so they are
no larger in memory than in the file. `gemv` is bound by reading them, and `gemm` uses tensor cores.
"""

import triton
import triton.language as tl

from rbln_cli.artifact import packing
from rbln_cli.targets.cuda.kernels.rowwise import activate

GROUP = tl.constexpr(packing.GROUP)


@triton.jit
def rotate(
    x: tl.tensor, x_stride: tl.tensor,
    factors: tl.tensor, hadamard: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """The Hadamard rotation of a quantized matrix's inputs. One program for each row and group."""
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.arange(0, GROUP)
    columns = tl.program_id(1) * GROUP + offsets
    inputs = tl.load(x + row * x_stride + columns, columns < DEPTH, 0.0)
    if factors is not None:
        inputs *= tl.load(factors + columns)
    signs = tl.load(hadamard + offsets[:, None] * GROUP + offsets)
    tl.store(out + row * out_stride + columns, tl.sum(signs * inputs, 1))


@triton.jit
def _to_float(
    codes: tl.tensor, nibble: tl.constexpr, PACK_FACTOR: tl.constexpr, ZERO_POINT: tl.constexpr
) -> tl.tensor:
    """Puts each code in the low bits of the float 2^23. A conversion is several times slower."""
    bits = codes.to(tl.int32)
    if PACK_FACTOR == 2:
        bits = (bits >> 4 * nibble) & 15
    return (bits | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO_POINT)


@triton.jit
def _epilogue(
    y: tl.tensor, rows: tl.tensor, num_rows: tl.tensor, first_column: tl.tensor,
    bias: tl.tensor, update: tl.tensor,
    residual: tl.tensor, residual_stride: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor,
    OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    """`y` is the tile of x W^T at `rows` and from `first_column` on."""
    columns = first_column + tl.arange(0, y.shape[1])
    row_mask = rows[:, None] < num_rows
    if update is not None:
        update += rows[:, None] * OUTPUTS
        y += tl.load(update + columns, row_mask & (columns < OUTPUTS), 0.0)
    if bias is not None:
        y += tl.load(bias + columns, columns < OUTPUTS, 0.0)
    if GATED:
        gate, up = tl.split(tl.reshape(y, [y.shape[0], y.shape[1] // 2, 2]))
        result = activate(gate, ACTIVATION) * up
        out_columns = first_column // 2 + tl.arange(0, y.shape[1] // 2)
        mask = row_mask & (out_columns < OUTPUTS // 2)
    else:
        result = activate(y, ACTIVATION)
        out_columns = columns
        mask = row_mask & (columns < OUTPUTS)
    if residual is not None:
        result += tl.load(residual + rows[:, None] * residual_stride + out_columns, mask, 0.0)
    tl.store(out + rows[:, None] * out_stride + out_columns, result, mask)


@triton.jit(do_not_specialize=["num_rows"])
def gemv(
    x: tl.tensor, x_stride: tl.tensor, num_rows: tl.tensor,
    weights: tl.tensor, scales: tl.tensor, bias: tl.tensor, update: tl.tensor,
    residual: tl.tensor, residual_stride: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor,
    DEPTH: tl.constexpr, GROUPS: tl.constexpr, OUTPUTS: tl.constexpr,
    PACK_FACTOR: tl.constexpr, ZERO_POINT: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_GROUPS: tl.constexpr, experts: tl.tensor,
) -> None:  # fmt: skip
    """For a row or two. A program computes BLOCK_N outputs of one row, BLOCK_GROUPS at a time.

    With `experts`, the weights are a stack of matrices, and it says which is each row's.
    """
    WIDTH: tl.constexpr = GROUP // PACK_FACTOR  # the stored elements in a group
    row = (tl.program_id(0) % num_rows).to(tl.int64)
    first = tl.program_id(0) // num_rows * BLOCK_N
    columns = tl.minimum(first + tl.arange(0, BLOCK_N), OUTPUTS - 1).to(tl.int64)[:, None, None]
    if experts is not None:
        expert_start = tl.load(experts + row) * OUTPUTS
        columns += expert_start
        if bias is not None:
            bias += expert_start
    offsets = tl.arange(0, WIDTH)[None, None, :]
    acc = tl.zeros([BLOCK_N, BLOCK_GROUPS, WIDTH], tl.float32)
    for start in range(0, GROUPS, BLOCK_GROUPS):
        groups = start + tl.arange(0, BLOCK_GROUPS)[None, :, None]
        index = columns * GROUPS + groups
        mask = groups < GROUPS
        k = groups * GROUP + offsets
        w = tl.load(weights + index * WIDTH + offsets, mask, 0, eviction_policy="evict_first")
        inputs = tl.load(x + row * x_stride + k, k < DEPTH, 0.0)
        if scales is None:
            acc += w.to(tl.float32) * inputs
        else:
            terms = _to_float(w, 0, PACK_FACTOR, ZERO_POINT) * inputs
            if PACK_FACTOR == 2:
                high_nibbles = _to_float(w, 1, PACK_FACTOR, ZERO_POINT)
                terms += high_nibbles * tl.load(x + row * x_stride + k + WIDTH, mask, 0.0)
            acc += terms * tl.load(scales + index, mask, 0.0).to(tl.float32)
    y = tl.sum(tl.sum(acc, 2), 1)[None, :]
    _epilogue(
        y, row + tl.arange(0, 1), num_rows, first, bias, update,
        residual, residual_stride, out, out_stride, OUTPUTS, ACTIVATION, GATED,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_rows"])
def gemm(
    x: tl.tensor, x_stride: tl.tensor, num_rows: tl.tensor,
    weights: tl.tensor, scales: tl.tensor, bias: tl.tensor, update: tl.tensor,
    residual: tl.tensor, residual_stride: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor,
    DEPTH: tl.constexpr, GROUPS: tl.constexpr, OUTPUTS: tl.constexpr,
    PACK_FACTOR: tl.constexpr, ZERO_POINT: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """For more rows and a quantized matrix. `x` comes from `rotate`, in 16 bits."""
    WIDTH: tl.constexpr = GROUP // PACK_FACTOR
    row_tiles = tl.cdiv(num_rows, BLOCK_M)
    rows = (tl.program_id(0) % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    first = tl.program_id(0) // row_tiles * BLOCK_N
    offsets = tl.arange(0, WIDTH)
    columns = tl.minimum(first + tl.arange(0, BLOCK_N), OUTPUTS - 1).to(tl.int64)[:, None]
    x_tile = x + tl.minimum(rows, num_rows - 1)[None, :] * x_stride + offsets[:, None]
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for group in range(GROUPS):
        index = columns * GROUPS + group
        codes = tl.load(weights + index * WIDTH + offsets)
        scale = tl.load(scales + index).to(tl.float32)
        for nibble in tl.static_range(PACK_FACTOR):
            inputs = tl.load(x_tile + group * GROUP + nibble * WIDTH)
            w = _to_float(codes, nibble, PACK_FACTOR, ZERO_POINT) * scale
            acc = tl.dot(w.to(inputs.dtype), inputs, acc)
    _epilogue(
        tl.trans(acc), rows, num_rows, first, bias, update,
        residual, residual_stride, out, out_stride, OUTPUTS, ACTIVATION, GATED,
    )  # fmt: skip
