"""The ops that take each row by itself, in float32."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The quotient loses its leading digits near zero, where the series has them all.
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
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each row and each piece of it that is normalised."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    columns, inside = tl.program_id(1) * SIZE + lanes, lanes < SIZE
    y = tl.load(x + row * x_stride + columns, inside, 0.0)
    gain = tl.load(weight + lanes, inside, 0.0) + offset
    shift = tl.zeros([BLOCK], tl.float32)
    if residual is not None:
        shift += tl.load(residual + row * residual_stride + columns, inside, 0.0)
    if bias is not None:
        shift += tl.load(bias + lanes, inside, 0.0)
        y = tl.where(inside, y - tl.sum(y) / SIZE, 0.0)
    y *= tl.rsqrt(tl.sum(y * y) / SIZE + eps)
    tl.store(out + row * out_stride + columns, y * gain + shift, inside)


@triton.jit
def rotary(
    x: tl.tensor,
    x_stride: tl.tensor,
    angles: tl.tensor,
    angles_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each row and head."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    columns, inside = tl.program_id(1) * 2 * HALF + lanes, lanes < HALF
    x, angles, out = (
        x + row * x_stride + columns,
        angles + row * angles_stride + lanes,
        out + row * out_stride + columns,
    )
    first, second = tl.load(x, inside), tl.load(x + HALF, inside)
    cos, sin = tl.load(angles, inside), tl.load(angles + HALF, inside)
    tl.store(out, first * cos - second * sin, inside)
    tl.store(out + HALF, second * cos + first * sin, inside)


@triton.jit
def store(
    k: tl.tensor,
    k_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    most: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, place = columns < WIDTH, tl.load(slots + row).to(tl.int64) * WIDTH + columns
    key, value = (
        tl.load(k + row * k_stride + columns, inside),
        tl.load(v + row * v_stride + columns, inside),
    )
    tl.store(keys + place, tl.clamp(key, -most, most).to(keys.dtype.element_ty), inside)
    tl.store(values + place, tl.clamp(value, -most, most).to(values.dtype.element_ty), inside)
