"""out = softmax(scale * q K^T) V, as FlashAttention, with keys found through block tables.

K and V are [slots, kv_heads * head_dim]. A program takes the queries of one tile that share a KV
head, and keeps the online softmax's maximum and sums in float32. Decode is bound by reading K and
V. Where it has too few programs to fill the GPU, each takes a split of the keys (flash-decoding),
and `merge_splits` follows.
"""

import triton
import triton.language as tl

from rbln_cli.targets.cuda.kernels.rowwise import tanh

INITIAL_MAX = tl.constexpr(-1e30)  # finite, because -inf minus -inf is NaN


@triton.jit
def attention(
    q: tl.tensor, q_stride: tl.tensor,
    keys: tl.tensor, keys_stride: tl.tensor,
    values: tl.tensor, values_stride: tl.tensor,
    begins: tl.tensor, ends: tl.tensor, tiles: tl.tensor,
    block_tables: tl.tensor, block_tables_stride: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor,
    partials: tl.tensor, sinks: tl.tensor, scale: tl.tensor,
    bias: tl.tensor, bias_stride: tl.tensor, BIAS_REACH: tl.constexpr,
    SOFTCAP: tl.constexpr, GQA_RATIO: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """BLOCK_M queries by BLOCK_N keys at a time. BLOCK_SIZE is that of the KV cache's blocks."""
    tile = tiles + 3 * tl.program_id(0)
    kv_head, split = tl.program_id(1), tl.program_id(2)
    queries, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    row_mask = queries // GQA_RATIO < tl.load(tile + 1)
    rows = (tl.load(tile) + queries // GQA_RATIO).to(tl.int64)
    heads = kv_head * GQA_RATIO + queries % GQA_RATIO
    q_mask = row_mask[:, None] & (dims < HEAD_DIM)
    query = tl.load(q + (rows * q_stride + heads * HEAD_DIM)[:, None] + dims, q_mask, 0.0).to(DTYPE)
    begin, end = tl.load(begins + rows, row_mask, 1 << 30), tl.load(ends + rows, row_mask, 0)
    low, high = tl.min(begin), tl.max(end)
    split_keys = tl.cdiv(high - low, tl.num_programs(2) * BLOCK_N) * BLOCK_N
    low += split * split_keys
    high = tl.minimum(high, low + split_keys)
    if block_tables is not None:
        block_tables += tl.load(tile + 2) * block_tables_stride

    max_score = tl.full([BLOCK_M], INITIAL_MAX, tl.float32)
    sum_exp = tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:  # a score with no value, which only the first split counts
        max_score = tl.where(split == 0, tl.load(sinks + heads), max_score)
        sum_exp = tl.where(split == 0, 1.0, sum_exp)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for start in range(low, high, BLOCK_N):
        positions = start + tl.arange(0, BLOCK_N)
        slots = positions.to(tl.int64)
        if block_tables is not None:
            blocks = tl.load(block_tables + positions // BLOCK_SIZE, positions < high, 0)
            slots = blocks.to(tl.int64) * BLOCK_SIZE + positions % BLOCK_SIZE
        kv_mask = (positions < high)[:, None] & (dims < HEAD_DIM)
        columns = kv_head * HEAD_DIM + dims
        k = tl.load(keys + slots[:, None] * keys_stride + columns, kv_mask, 0.0).to(DTYPE)
        v = tl.load(values + slots[:, None] * values_stride + columns, kv_mask, 0.0).to(DTYPE)
        scores = tl.dot(query, tl.trans(k), input_precision="ieee") * scale
        if bias is not None:
            distances = tl.minimum(tl.maximum(positions - rows[:, None], -BIAS_REACH), BIAS_REACH)
            scores += tl.load(bias + (distances + BIAS_REACH) * bias_stride + heads[:, None])
        if SOFTCAP > 0:
            scores = SOFTCAP * tanh(scores / SOFTCAP)
        visible = (begin[:, None] <= positions) & (positions < tl.minimum(end, high)[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        rescale = tl.exp(max_score - new_max)
        weights = tl.exp(scores - new_max[:, None])
        acc = tl.dot(weights.to(DTYPE), v, acc * rescale[:, None], input_precision="ieee")
        max_score = new_max
        sum_exp = sum_exp * rescale + tl.sum(weights, 1)

    if partials is None:
        result = acc / tl.where(row_mask, sum_exp, 1.0)[:, None]
        tl.store(out + (rows * out_stride + heads * HEAD_DIM)[:, None] + dims, result, q_mask)
    else:  # [rows, heads, splits, BLOCK_D + 4]: acc, then max_score and sum_exp
        index = (rows * tl.num_programs(1) * GQA_RATIO + heads) * tl.num_programs(2) + split
        offsets = index * (BLOCK_D + 4)
        tl.store(partials + offsets[:, None] + dims, acc, row_mask[:, None])
        tl.store(partials + offsets + BLOCK_D, max_score, row_mask)
        tl.store(partials + offsets + BLOCK_D + 1, sum_exp, row_mask)


@triton.jit
def merge_splits(
    partials: tl.tensor, out: tl.tensor, out_stride: tl.tensor,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row and head."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims = tl.arange(0, BLOCK_D)
    index = (row * tl.num_programs(1) + head) * SPLITS + tl.arange(0, SPLITS)
    partials += index * (BLOCK_D + 4)
    acc = tl.load(partials[:, None] + dims)
    max_scores, sum_exps = tl.load(partials + BLOCK_D), tl.load(partials + BLOCK_D + 1)
    rescale = tl.exp(max_scores - tl.max(max_scores))
    result = tl.sum(acc * rescale[:, None], 0) / tl.sum(sum_exps * rescale)
    tl.store(out + row * out_stride + head * HEAD_DIM + dims, result, dims < HEAD_DIM)
