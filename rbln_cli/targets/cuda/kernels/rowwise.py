"""The rowwise ops: activations, norms, rotary embedding (RoPE), and the store into the KV cache.

All compute in float32. In a decode step their time is mostly that of the launch.
"""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near zero, 2 * sigmoid(2x) - 1 loses digits to cancellation, so a Taylor series is used.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.03, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        x *= tl.sigmoid(x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.70710678)
    elif KIND == "gelu_tanh":
        x *= tl.sigmoid(x * (1.59576912 + 0.0713548163 * x * x))
    elif KIND == "quick_gelu":
        x *= tl.sigmoid(1.702 * x)
    elif KIND == "relu":
        x = tl.maximum(x, 0.0)
    elif KIND == "sigmoid":
        x = tl.sigmoid(x)
    elif KIND == "tanh":
        x = tanh(x)
    return x


@triton.jit
def norm(
    x: tl.tensor, x_stride: tl.tensor,
    weight: tl.tensor, bias: tl.tensor,
    residual: tl.tensor, residual_stride: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor,
    eps: tl.tensor, weight_offset: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A layer norm, or with no bias an RMS norm. One program for each SIZE elements of a row."""
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.arange(0, BLOCK)
    columns = tl.program_id(1) * SIZE + offsets
    mask = offsets < SIZE
    y = tl.load(x + row * x_stride + columns, mask, 0.0)
    gain = tl.load(weight + offsets, mask, 0.0) + weight_offset
    shift = tl.zeros([BLOCK], tl.float32)
    if residual is not None:
        shift += tl.load(residual + row * residual_stride + columns, mask, 0.0)
    if bias is not None:
        shift += tl.load(bias + offsets, mask, 0.0)
        y = tl.where(mask, y - tl.sum(y) / SIZE, 0.0)
    y *= tl.rsqrt(tl.sum(y * y) / SIZE + eps)
    tl.store(out + row * out_stride + columns, y * gain + shift, mask)


@triton.jit
def rotary(
    x: tl.tensor, x_stride: tl.tensor,
    angles: tl.tensor, angles_stride: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor,
    HEAD_DIM: tl.constexpr, START: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Rotates the pairs (i, i + HALF) from START on, and copies the rest of the head. One program
    for each row and head."""
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.arange(0, BLOCK)
    columns = tl.program_id(1) * HEAD_DIM + offsets
    in_head = offsets < HEAD_DIM
    rotated = (offsets >= START) & (offsets < START + 2 * HALF)
    is_second = offsets >= START + HALF
    x = x + row * x_stride + columns
    angles = angles + row * angles_stride + offsets - tl.where(is_second, START + HALF, START)
    own, other = tl.load(x, in_head), tl.load(x + tl.where(is_second, -HALF, HALF), rotated, 0.0)
    cos, sin = tl.load(angles, rotated, 1.0), tl.load(angles + HALF, rotated, 0.0)
    result = own * cos + tl.where(is_second, other, -other) * sin
    tl.store(out + row * out_stride + columns, result, in_head)


@triton.jit
def store_kv(
    k: tl.tensor, k_stride: tl.tensor,
    v: tl.tensor, v_stride: tl.tensor,
    slots: tl.tensor, keys: tl.tensor, values: tl.tensor, limit: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes each row of k and v to its slot, clamped to `limit` and in the cache's dtype."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    offsets = tl.load(slots + row).to(tl.int64) * WIDTH + columns
    key = tl.load(k + row * k_stride + columns, mask)
    value = tl.load(v + row * v_stride + columns, mask)
    tl.store(keys + offsets, tl.clamp(key, -limit, limit).to(keys.dtype.element_ty), mask)
    tl.store(values + offsets, tl.clamp(value, -limit, limit).to(values.dtype.element_ty), mask)
