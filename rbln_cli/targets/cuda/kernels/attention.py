"""out = softmax(scale * q K^T) V, with keys found through block tables and read once for a tile.

A program takes the queries of a tile that share a KV head, and keeps a running maximum and sum in
float32. Where those are too few to fill the GPU, it takes a share of the keys, and `merge` follows.
"""

import triton
import triton.language as tl

from rbln_cli.targets.cuda.kernels.rowwise import tanh

NOTHING = tl.constexpr(-1e30)  # the maximum of no scores; finite, so that differences are


@triton.jit
def attend(
    q: tl.tensor,
    q_stride: tl.tensor,
    keys: tl.tensor,
    keys_stride: tl.tensor,
    values: tl.tensor,
    values_stride: tl.tensor,
    begins: tl.tensor,
    ends: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    tables_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    partials: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    SHARING: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DTYPE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    tile, kv_head, split = tiles + 3 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    index, dims = tl.arange(0, QUERIES), tl.arange(0, DIMS)
    live, rows = (
        index // SHARING < tl.load(tile + 1),
        (tl.load(tile) + index // SHARING).to(tl.int64),
    )
    heads, inside = kv_head * SHARING + index % SHARING, live[:, None] & (dims < DIM)
    asked = tl.load(q + (rows * q_stride + heads * DIM)[:, None] + dims, inside, 0.0).to(DTYPE)
    begin, end = tl.load(begins + rows, live, 1 << 30), tl.load(ends + rows, live, 0)
    low, high = tl.min(begin), tl.max(end)
    share = tl.cdiv(high - low, tl.num_programs(2) * KEYS) * KEYS
    low += split * share
    high = tl.minimum(high, low + share)
    if tables is not None:
        tables += tl.load(tile + 2) * tables_stride

    peak, total = tl.full([QUERIES], NOTHING, tl.float32), tl.zeros([QUERIES], tl.float32)
    sums = tl.zeros([QUERIES, DIMS], tl.float32)
    for start in range(low, high, KEYS):
        positions = start + tl.arange(0, KEYS)
        slots = positions.to(tl.int64)
        if tables is not None:
            blocks = tl.load(tables + positions // BLOCK_SIZE, positions < high, 0)
            slots = blocks.to(tl.int64) * BLOCK_SIZE + positions % BLOCK_SIZE
        held, columns = (positions < high)[:, None] & (dims < DIM), kv_head * DIM + dims
        k = tl.load(keys + slots[:, None] * keys_stride + columns, held, 0.0).to(DTYPE)
        v = tl.load(values + slots[:, None] * values_stride + columns, held, 0.0).to(DTYPE)
        scores = tl.dot(asked, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * tanh(scores / SOFTCAP)
        seen = (begin[:, None] <= positions) & (positions < tl.minimum(end, high)[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        fade, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
        sums = tl.dot(weights.to(DTYPE), v, sums * fade[:, None], input_precision="ieee")
        peak, total = higher, total * fade + tl.sum(weights, 1)

    if partials is None:
        result = sums / tl.where(live, total, 1.0)[:, None]
        tl.store(out + (rows * out_stride + heads * DIM)[:, None] + dims, result, inside)
    else:  # [rows, heads, splits, DIMS + 4]: the sums, and then the maximum and the total
        own = ((rows * tl.num_programs(1) * SHARING + heads) * tl.num_programs(2) + split) * (
            DIMS + 4
        )
        tl.store(partials + own[:, None] + dims, sums, live[:, None])
        tl.store(partials + own + DIMS, peak, live)
        tl.store(partials + own + DIMS + 1, total, live)


@triton.jit
def merge(
    partials: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    row, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, DIMS)
    own = partials + ((row * tl.num_programs(1) + head) * SPLITS + tl.arange(0, SPLITS)) * (
        DIMS + 4
    )
    sums, peaks, totals = tl.load(own[:, None] + dims), tl.load(own + DIMS), tl.load(own + DIMS + 1)
    fades = tl.exp(peaks - tl.max(peaks))
    result = tl.sum(sums * fades[:, None], 0) / tl.sum(totals * fades)
    tl.store(out + row * out_stride + head * DIM + dims, result, dims < DIM)
