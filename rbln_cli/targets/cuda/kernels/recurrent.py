"""The gated delta rule, row after row: S = decay * S, S += beta * k (v - k S), out = q S.

A state is [slots, heads, key_dim, padded value columns] in float32. Its columns are independent, so
a program keeps BLOCK_V of them in registers for all of a sequence's rows. Decode is bound by
reading and writing the state, and prefill by the latency of each row.
"""

import triton
import triton.language as tl


@triton.jit
def _unit(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = tl.load(pointers, mask, 0.0)
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit
def gated_delta(
    x: tl.tensor, x_stride: tl.tensor,
    decays: tl.tensor, betas: tl.tensor, segments: tl.tensor,
    states: tl.tensor, out: tl.tensor, out_stride: tl.tensor, q_scale: tl.tensor,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    STATE_WIDTH: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each sequence, value head and BLOCK_V columns."""
    segment = segments + 4 * tl.program_id(0)
    first, count = tl.load(segment), tl.load(segment + 1)
    source, target = tl.load(segment + 2).to(tl.int64), tl.load(segment + 3).to(tl.int64)
    head, heads = tl.program_id(1), tl.num_programs(1)
    dims, columns = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    k_mask, v_mask = dims < KEY_DIM, columns < VALUE_DIM
    q_columns = head // (heads // KEY_HEADS) * KEY_DIM + dims
    v_columns = head * VALUE_DIM + columns
    states += (head * KEY_DIM + dims[:, None]) * STATE_WIDTH + columns
    slot_size = heads * KEY_DIM * STATE_WIDTH
    mask = k_mask[:, None] & v_mask
    state = tl.load(states + tl.maximum(source, 0) * slot_size, mask, 0.0)
    state = tl.where(source < 0, 0.0, state)
    for step in range(count):
        row = (first + step).to(tl.int64)
        qkv = x + row * x_stride
        q = _unit(qkv + q_columns, k_mask) * q_scale
        k = _unit(qkv + KEY_HEADS * KEY_DIM + q_columns, k_mask)[:, None]
        v = tl.load(qkv + 2 * KEY_HEADS * KEY_DIM + v_columns, v_mask, 0.0)
        state *= tl.load(decays + row * heads + head)
        state += k * (tl.load(betas + row * heads + head) * (v - tl.sum(k * state, 0)))
        tl.store(out + row * out_stride + v_columns, tl.sum(q[:, None] * state, 0), v_mask)
    tl.store(states + target * slot_size, state, mask)
