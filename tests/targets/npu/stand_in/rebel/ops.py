"""The vendor's ops. In attention q is [batch, kv_heads, groups, rows, d], k and v have one group,
and a cache is [blocks, kv_heads, 1, block, d]. Caches start as NaN, so a stray read shows."""

from functools import partial

import torch
import torch.nn.functional as F

# "gelu" is passed only for Gemma 4, which was trained with the tanh form.
ACTIVATIONS = {"silu": F.silu, "gelu": partial(F.gelu, approximate="tanh")}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _attend(q, keys, values, scale, visible, sinks):
    """Keys that no row sees are dropped, and a padding row that sees nothing gives zeros."""
    used = visible.any(0)
    scores = (q.float() @ keys[..., used, :].float().mT) * scale
    scores = scores.masked_fill(~visible[:, used], -torch.inf)
    if sinks is None:
        weights = scores.softmax(-1)
    else:  # each head has one more score, which belongs to no key
        column = sinks.float().view(*q.shape[:2], 1, 1).expand(-1, -1, q.shape[2], 1)
        weights = torch.cat([scores, column], -1).softmax(-1)[..., :-1]
    weights = weights.masked_fill(~visible.any(1, keepdim=True), 0)
    return (weights @ values[..., used, :].float()).to(q.dtype)


def paged(
    q,
    k,
    v,
    kcache,
    vcache,
    seq,
    scale,
    block_table,
    block_size,
    mask=None,
    is_bidirectional=False,
    partition=None,
    s_aux=None,
):
    rows, results = q.shape[3], []
    for b, table in enumerate(block_table.reshape(len(q), -1).long()):
        start = int(seq[b].sum())  # for flash attention, a count for each partition
        positions = torch.arange(start + rows)
        blocks, slots = table[positions // block_size], positions % block_size
        seen = []
        for cache, new in ((kcache, k), (vcache, v)):
            cache[blocks[start:], :, 0, slots[start:]] = new[b, :, 0].transpose(0, 1)
            seen.append(cache[blocks, :, :, slots].permute(1, 2, 0, 3))
        visible = (positions <= positions[start:, None]) | is_bidirectional
        if mask is not None:
            given = mask[b].reshape(-1, mask.shape[-1])[:, : start + rows] > 0
            visible = given if mask.ndim > 2 else visible & given
        results.append(_attend(q[b], *seen, scale, visible, s_aux))
    return torch.stack(results)


def sliding(
    q,
    k,
    v,
    kcache,
    vcache,
    cache_seq_len,
    cache_offset,
    scale,
    block_table,
    block_size,
    attn_mask=None,
    is_bidirectional=False,
    s_aux=None,
):
    rows, results = q.shape[3], []
    for b, row in enumerate(block_table.flatten().tolist()):
        held, valid = int(cache_seq_len[b]), int(cache_offset[b])
        seen = [
            torch.cat([cache[row, :, :, :held], new[b]], 2)
            for cache, new in ((kcache, k), (vcache, v))
        ]
        gaps = torch.arange(held, held + rows)[:, None] - torch.arange(held + rows)
        visible = (gaps >= 0) & (gaps < block_size)
        if is_bidirectional:
            visible = (
                attn_mask[0, 0, :, : held + rows] > 0
                if attn_mask is not None
                else gaps < block_size
            )
        results.append(_attend(q[b], *seen, scale, visible, s_aux))
        for cache, whole in zip((kcache, vcache), seen, strict=True):
            cache[row, :, :, : min(valid, block_size)] = whole[:, :, :valid][:, :, -block_size:]
    return torch.stack(results)


def masked(q, k, v, mask, *rest, **named):
    """Where the mask is required, it comes fourth."""
    return paged(q, k, v, *rest, mask=mask, **named)


def cache_update(cache, value, index, axis):
    cache.narrow(int(axis), int(index), value.shape[int(axis)]).copy_(value)
    return cache


def moe_glu(
    hidden_states,
    gate_proj_weight,
    up_proj_weight,
    down_proj_weight,
    masked_routing_weight,
    hidden_act,
):
    """Weights are [experts, outputs, inputs], and the routing is [experts, rows]."""
    gate, up = hidden_states @ gate_proj_weight.mT, hidden_states @ up_proj_weight.mT
    results = (ACTIVATIONS[hidden_act](gate) * up) @ down_proj_weight.mT
    return (results * masked_routing_weight[..., None]).sum(0)


def moe_glu_mxfp4(hidden_states, masked_routing_weight, alpha, limit, **tensors):
    """A byte is two numbers, the low nibble first, and 32 of them share a power of two."""

    def project(x, name):
        blocks, scales, bias = (tensors[f"{name}_proj_{k}"] for k in ("blocks", "scales", "bias"))
        numbers = FP4[torch.stack([blocks & 15, blocks >> 4], -1).long()].view(*scales.shape, 32)
        weight = torch.ldexp(numbers, scales.int()[..., None] - 127).flatten(2)
        return x.float() @ weight.mT + bias[:, None]

    gate = project(hidden_states, "gate").clamp(max=limit)
    up = project(hidden_states, "up").clamp(-limit, limit)
    results = project((up + 1) * gate * torch.sigmoid(alpha * gate), "down")
    return (results * masked_routing_weight[..., None]).sum(0).to(hidden_states.dtype)


def tri_recur_update(lower):
    """The sum of all the powers of a strictly lower triangular matrix, from the first."""
    return torch.linalg.solve_triangular(-lower, lower, upper=False, unitriangular=True)


torch.ops.rbln.tri_recur_update = tri_recur_update
torch.ops.rbln_custom_ops.custom_moe_glu = moe_glu
torch.ops.rbln_custom_ops.custom_moe_glu_mxfp4 = moe_glu_mxfp4
torch.ops.rbln_custom_ops.rbln_cache_update = cache_update
torch.ops.rbln_custom_ops.linear = torch.nn.functional.linear
for phase in ("prefill", "decode"):
    for kind in ("causal_attn", "flash_causal_attn", "attn", "flash_attn", "sliding_window_attn"):
        op = sliding if "sliding" in kind else paged if "causal" in kind else masked
        setattr(torch.ops.rbln_custom_ops, f"paged_{kind}_{phase}", op)
