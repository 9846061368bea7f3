"""The op set. Each function here is an op's definition, and the oracle for its kernels.

Activations are float32 matrices of [rows, width]: tokens or patches, with no batch axis. Indices
are integer columns of [rows, 1]. Argument names are the operand names in a compiled graph.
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
    "tanh": torch.tanh,
}


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, axes: tuple[int, ...] | None = None
) -> Tensor:
    """`axes` reorders a weight that is not stored as [outputs, inputs]."""
    return F.linear(x, weight.permute(axes).flatten(1) if axes else weight, bias)


def embed(ids: Tensor, given: Tensor, weight: Tensor, scale: float) -> Tensor:
    """A row whose id is negative is taken from `given`, unscaled: a picture's features."""
    return torch.where(ids < 0, given, F.embedding(ids[:, 0].clamp(min=0), weight) * scale)


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """A weight narrower than the row normalises it head by head."""
    heads = x.unflatten(1, (-1, len(weight)))
    scaled = heads * torch.rsqrt(heads.square().mean(-1, keepdim=True) + eps)
    return (scaled * (offset + weight)).flatten(1)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def activate(x: Tensor, activation: str, scale: float = 1.0) -> Tensor:
    """With tanh, a scale makes this a soft cap."""
    return scale * ACTIVATIONS[activation](x / scale)


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


def multiply(x: Tensor, y: Tensor) -> Tensor:
    return x * y


def add_positions(x: Tensor, table: Tensor, index: Tensor) -> Tensor:
    return x + table[index]


def select_rows(x: Tensor, index: Tensor) -> Tensor:
    return x[index[:, 0]]


def rotary_angles(positions: Tensor, frequencies: Tensor) -> Tensor:
    """[rows, head_dim]: the cosines, then the sines."""
    angles = positions.float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def rotary(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first, second = x.unflatten(1, (-1, angles.shape[1])).chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).flatten(1)


def attention(q: Tensor, k: Tensor, v: Tensor, head_dim: int, scale: float) -> Tensor:
    """Every row sees every row."""
    return _attend(q, k, v, head_dim, scale, None)


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    ends: Tensor,
    head_dim: int,
    scale: float,
    window: int | None,
) -> Tensor:
    """A row sees the positions before its `end`, back to `window` - 1 before its own.

    An end is one past the row's position, or past its picture for two-way attention. Here the rows
    are one whole sequence; an executor gets them a few at a time and keeps the rest in a cache.
    """
    visible = ends > positions.T
    if window is not None:
        visible = visible & (positions - window < positions.T)
    return _attend(q, k, v, head_dim, scale, visible)


def space_to_depth(x: Tensor, factor: int) -> Tensor:
    """The rows are a square grid. Each cell of `factor` squared rows becomes one, side by side."""
    side = math.isqrt(len(x))
    cells = side // factor
    grid = x.unflatten(0, (side, side))[: cells * factor, : cells * factor]
    return grid.reshape(cells, factor, cells, -1).transpose(1, 2).reshape(cells * cells, -1)


def average_pool(x: Tensor, factor: int) -> Tensor:
    return space_to_depth(x, factor).unflatten(1, (factor * factor, -1)).mean(1)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, head_dim: int, scale: float, visible: Tensor | None
) -> Tensor:
    q, k, v = (t.unflatten(1, (-1, head_dim)).transpose(0, 1) for t in (q, k, v))
    k, v = (t.repeat_interleave(len(q) // len(t), dim=0) for t in (k, v))
    scores = q @ k.mT * scale
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    return (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)
