"""The op set. Each function here is an op's definition, and the oracle for its kernels.

Activations are float32 matrices of [rows, width]: tokens or patches, with no batch axis. Indices
are integer columns of [rows, 1]. An image or a feature map is a grid, row by row, that is
`columns` wide. Argument names are the operand names in a compiled graph.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, axes: tuple[int, ...] | None = None
) -> Tensor:
    """`axes` reorders a weight that is not stored as [outputs..., inputs...]."""
    return F.linear(x, (weight.permute(axes) if axes else weight).reshape(-1, x.shape[1]), bias)


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, columns: int, stride: int = 1
) -> Tensor:
    """3 by 3, padded with zeros."""
    return _as_rows(F.conv2d(_as_planes(x, columns), weight, bias, stride, padding=1))


def embed(ids: Tensor, given: Tensor | None, weight: Tensor, scale: float) -> Tensor:
    """A row whose id is negative is taken, unscaled, from the image features in `given`."""
    rows = F.embedding(ids[:, 0].clamp(min=0), weight) * scale
    return rows if given is None else torch.where(ids < 0, given, rows)


def lookup(ids: Tensor, table: Tensor, scale: float, default_id: int) -> Tensor:
    """`embed` for a table too large to hold in memory. A negative id stands for `default_id`."""
    return F.embedding(torch.where(ids < 0, default_id, ids)[:, 0], table) * scale


def mask_rows(x: Tensor, ids: Tensor) -> Tensor:
    """Keeps the rows whose id is negative, which are an image's. The others become zeros."""
    return torch.where(ids < 0, x, 0.0)


def constant(table: Tensor) -> Tensor:
    """A parameter or a buffer, as rows."""
    return table.reshape(-1, table.shape[-1])


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """A weight narrower than the row normalises it head by head."""
    heads = x.unflatten(1, (-1, len(weight)))
    scaled = heads * torch.rsqrt(heads.square().mean(-1, keepdim=True) + eps)
    return (scaled * (offset + weight)).flatten(1)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def group_norm(
    x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, activation: str | None = None
) -> Tensor:
    """Each group of columns is normalised over all the rows."""
    normalised = torch.group_norm(x.T[None], groups, weight, bias, eps)[0].T
    return ACTIVATIONS[activation](normalised) if activation else normalised


def activate(x: Tensor, activation: str, scale: float = 1.0) -> Tensor:
    """With tanh, a scale makes this a soft cap."""
    return scale * ACTIVATIONS[activation](x / scale)


def scale(x: Tensor, factor: float, offset: float = 0.0) -> Tensor:
    return x * factor + offset


def clamp(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return x.clamp(low, high)


def add(x: Tensor, y: Tensor) -> Tensor:
    """Here and in `multiply`, a `y` of one row or of one column is broadcast."""
    return x + y


def multiply(x: Tensor, y: Tensor) -> Tensor:
    return x * y


def add_positions(
    x: Tensor,
    table: Tensor,
    index: Tensor,
    offset: int = 0,
    stride: int | None = None,
    factors: Tensor | None = None,
) -> Tensor:
    """Adds the table's row `index * stride + offset`, times the row's factor if there are any."""
    rows = constant(table)[index[:, 0] * (stride or 1) + offset]
    return x + (rows if factors is None else rows * factors)


def select_rows(x: Tensor, index: Tensor) -> Tensor:
    return x[index[:, 0]]


def merge_rows(x: Tensor, index: Tensor, count: int, average: bool = False) -> Tensor:
    """The `count` rows from each index on become one: side by side, or their mean."""
    runs = x[index + torch.arange(count, device=index.device)]
    return runs.mean(1) if average else runs.flatten(1)


def mean_rows(x: Tensor, sequences: Tensor, index: Tensor) -> Tensor:
    """For each row that `index` names, the mean of the rows of its sequence."""
    members = (select_rows(sequences, index) == sequences.T).to(x.dtype)
    return members @ x / members.sum(1, keepdim=True)


def slice_rows(x: Tensor, start: int, count: int) -> Tensor:
    """Of a linear's weight or bias this is no op, but a part of the tensor."""
    return x[start : start + count]


def slice_columns(x: Tensor, start: int, count: int) -> Tensor:
    """In a compiled graph this is no op, but a view."""
    return x[:, start : start + count]


def slice_heads(x: Tensor, head_dim: int, start: int, count: int) -> Tensor:
    """The same columns of each head."""
    return x.unflatten(1, (-1, head_dim))[..., start : start + count].flatten(1)


def concat(x: Tensor, y: Tensor, axis: int) -> Tensor:
    return torch.cat([x, y], axis)


def rotary_angles(positions: Tensor, frequencies: Tensor, scale: float | None = None) -> Tensor:
    """The cosines, then the sines. A row may have a position on each of several axes. Then
    `frequencies` has a row for each axis, with zeros where another axis turns the pair."""
    angles = (positions[..., None].float() * constant(frequencies)).sum(1)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * (scale or 1.0)


def rotary(
    x: Tensor, angles: Tensor, head_dim: int | None = None, start: int | None = None
) -> Tensor:
    """If heads are wider than the angles, only their columns from `start` on are rotated."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    heads = x.unflatten(1, (-1, head_dim or angles.shape[1]))
    low, half = start or 0, angles.shape[1] // 2
    before, first, second, after = heads.tensor_split([low, low + half, low + 2 * half], dim=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([before, *rotated, after], dim=-1).flatten(1)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    head_dim: int,
    scale: float,
    sequences: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    ahead: int | None = None,
    bias: Tensor | None = None,
    upcast: bool | None = None,
) -> Tensor:
    """Every query attends to every key, unless `sequences` gives each row a sequence id. Then it
    stays in its sequence: back to `window` - 1 rows before itself, and up to itself if `causal`, or
    up to `ahead` rows after itself. `bias` is added to the scores, as `relative_bias` reads it.
    With `upcast`, a target must compute in float32, whatever the format of the weights."""
    mask = _mask(sequences, 0 if causal else ahead, window)
    if bias is not None:
        rows = torch.arange(len(q), device=q.device)
        bias = relative_bias(bias, rows - rows[:, None]).permute(2, 0, 1)
    weights = _softmax(q, k, head_dim, scale, mask, softcap, bias=bias)
    return _weighted_values(weights, v, head_dim)


def relative_bias(table: Tensor, distances: Tensor) -> Tensor:
    """Each head's bias for keys that are so far after their queries. The table's middle row is for
    a distance of 0, and its first and last rows are for any greater distance too."""
    reach = len(table) // 2
    return table[distances.clamp(-reach, reach) + reach]


def attention_weights(
    q: Tensor,
    k: Tensor,
    head_dim: int,
    scale: float,
    keys: int,
    sequences: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """[rows, heads * keys]: `attention`'s weights over each row's sequence, padded with zeros."""
    mask = _mask(sequences, 0 if causal else None, None)
    weights = F.pad(_softmax(q, k, head_dim, scale, mask, None), (0, keys))
    first = 0 if mask is None else mask.int().argmax(1, keepdim=True)
    index = first + torch.arange(keys, device=q.device)
    return weights.gather(2, index.expand(len(weights), len(q), keys)).transpose(0, 1).flatten(1)


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    ends: Tensor | None,
    head_dim: int,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    cache: int = 0,
    sinks: Tensor | None = None,
    index: Tensor | None = None,
) -> Tensor:
    """A row attends to the positions before its `end`, back to `window` - 1 before its own.

    An end is one past the row's position, or past its image for bidirectional attention. Here the
    rows are one whole sequence; an executor gets a few at a time and keeps the rest in the cache
    whose number is `cache`. A head's sink is one more score in its softmax, which has no value.

    With an `index`, q has only those rows, and an earlier op has put k and v in the cache.
    """
    mask = (positions + 1 if ends is None else ends) > positions.T
    if window is not None:
        mask = mask & (positions - window < positions.T)
    if index is not None:
        mask = mask[index[:, 0]]
    return _weighted_values(_softmax(q, k, head_dim, scale, mask, softcap, sinks), v, head_dim)


def cross_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    ends: Tensor,
    head_dim: int,
    scale: float,
    cache: int = 0,
) -> Tensor:
    """A row attends to the encoder's keys before its `end`.

    Here k and v are the whole of the encoder's. An executor gets them in the first step only, and
    caches them in the slot that the step's first row names.
    """
    mask = ends > torch.arange(len(k), device=k.device)
    return _weighted_values(_softmax(q, k, head_dim, scale, mask, None), v, head_dim)


def causal_convolution(x: Tensor, weight: Tensor, activation: str, cache: int = 0) -> Tensor:
    """Convolves each column with its own earlier rows. `weight` is [columns, 1, taps]. Here and in
    `gated_delta` the rows are one whole sequence; an executor keeps the past in a state cache."""
    padded = F.pad(x.T, (weight.shape[-1] - 1, 0))
    return ACTIVATIONS[activation](F.conv1d(padded, weight, groups=len(weight)).T)


def gated_delta(
    x: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    key_heads: int,
    key_dim: int,
    cache: int = 0,
) -> Tensor:
    """The gated delta rule. Each head's state is a matrix from keys to values. A row makes it
    decay, corrects what it gives for the row's key, and reads it with the row's query.

    `x` holds q, k and v. `a` and `b` have a column for each value head.
    """
    q, k, v = x.tensor_split([key_heads * key_dim, 2 * key_heads * key_dim], dim=1)
    q, k = (t.unflatten(1, (key_heads, key_dim)) for t in (q, k))
    q, k = (t * torch.rsqrt(t.square().sum(-1, keepdim=True) + 1e-6) for t in (q, k))
    q, k = (t.repeat_interleave(len(a_log) // key_heads, dim=1) for t in (q * key_dim**-0.5, k))
    v = v.unflatten(1, (len(a_log), -1))
    decay, beta = (-a_log.exp() * F.softplus(a + dt_bias)).exp(), b.sigmoid()
    state, rows = v.new_zeros(len(a_log), key_dim, v.shape[2]), []
    for row in range(len(x)):
        state = state * decay[row, :, None, None]
        error = v[row] - (k[row, :, None] @ state)[:, 0]
        state = state + k[row, :, :, None] * (beta[row, :, None] * error)[:, None]
        rows.append((q[row, :, None] @ state).flatten())
    return torch.stack(rows)


def experts(
    x: Tensor,
    logits: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    top_k: int,
    normalize: bool,
    activation: str,
    limit: float | None = None,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    """Sums the `top_k` gated MLPs that a row's `logits` favour, weighted by their softmax. The
    first axis of every tensor is the expert. A `limit` selects gpt-oss's clamped gate."""
    weights, chosen = logits.softmax(-1).topk(top_k)
    if normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    if scales is not None:
        weights = weights * scales[chosen]
    out = torch.zeros_like(x)

    def project(rows: Tensor, weight: Tensor, bias: Tensor | None, expert: int) -> Tensor:
        return F.linear(rows, weight[expert], None if bias is None else bias[expert])

    for expert in [] if x.is_meta else chosen.unique().tolist():
        rows, rank = torch.where(chosen == expert)
        gates = project(x[rows], gate, gate_bias, expert)
        ups = project(x[rows], up, up_bias, expert)
        if limit is not None:
            gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit) + 1
        result = project(ACTIVATIONS[activation](gates) * ups, down, down_bias, expert)
        out[rows] += weights[rows, rank, None] * result
    return out


def space_to_depth(x: Tensor, factor: int, columns: int) -> Tensor:
    """Concatenates each `factor` by `factor` cell of the grid into one row. Drops ragged edges."""
    down, across = len(x) // columns // factor, columns // factor
    grid = x.unflatten(0, (-1, columns))[: down * factor, : across * factor]
    return grid.reshape(down, factor, across, -1).transpose(1, 2).reshape(down * across, -1)


def depth_to_space(x: Tensor, factor: int, columns: int) -> Tensor:
    cells = x.reshape(len(x) // columns, columns, factor, -1)
    return cells.transpose(1, 2).reshape(len(x) * factor * factor, -1)


def average_pool(x: Tensor, factor: int, columns: int) -> Tensor:
    return space_to_depth(x, factor, columns).unflatten(1, (factor * factor, -1)).mean(1)


def resize(
    x: Tensor, columns: int, height: int, width: int, mode: str, align_corners: bool
) -> Tensor:
    """`mode` is nearest, bilinear or bicubic."""
    planes, corners = _as_planes(x, columns), align_corners or None
    return _as_rows(F.interpolate(planes, (height, width), mode=mode, align_corners=corners))


def _as_planes(x: Tensor, columns: int) -> Tensor:
    return x.T.unflatten(1, (-1, columns))[None]


def _as_rows(planes: Tensor) -> Tensor:
    return planes[0].flatten(1).T


def _mask(sequences: Tensor | None, ahead: int | None, window: int | None) -> Tensor | None:
    if sequences is None:
        return None
    rows = torch.arange(len(sequences), device=sequences.device)
    distance = rows[:, None] - rows
    mask = sequences == sequences.T
    if ahead is not None:
        mask = mask & (distance >= -ahead)
    return mask if window is None else mask & (distance < window)


def _softmax(
    q: Tensor,
    k: Tensor,
    head_dim: int,
    scale: float,
    mask: Tensor | None,
    softcap: float | None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """The attention weights, as [heads, queries, keys]."""
    q, k = (t.unflatten(1, (-1, head_dim)).transpose(0, 1) for t in (q, k))
    scores = q @ k.repeat_interleave(len(q) // len(k), dim=0).mT * scale
    if bias is not None:
        scores = scores + bias
    if softcap is not None:
        scores = activate(scores, "tanh", softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    if sinks is None:
        return scores.softmax(-1)
    sinks = sinks[:, None, None].expand(-1, scores.shape[1], 1)
    return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]


def _weighted_values(weights: Tensor, v: Tensor, head_dim: int) -> Tensor:
    v = v.unflatten(1, (-1, head_dim)).transpose(0, 1)
    return (weights @ v.repeat_interleave(len(weights) // len(v), dim=0)).transpose(0, 1).flatten(1)
