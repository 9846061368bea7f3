"""The heavy ops in plain torch, for any device. On a GPU, `fused` takes over where it is faster."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rbln_cli.artifact.packing import GROUP
from rbln_cli.models import ops
from rbln_cli.targets.cuda.operands import Heads, Linear, Matrix, Sight
from rbln_cli.targets.cuda.weights import spread

WIDENED_WEIGHTS = 1 << 26  # of a matrix that is stored narrower than its products, at once


def product_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """A GPU before Ampere has no bfloat16 products, and torch refuses some of them there."""
    too_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float32 if too_old else dtype


def widen(matrix: Matrix, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
    """Some of a matrix's rows as floats, still turned."""
    values = matrix.values[rows]
    if matrix.scales is None:
        return values.to(dtype)
    codes = spread(values) if matrix.planes == 2 else values.unflatten(1, (-1, GROUP))
    return codes.to(dtype).sub_(matrix.zero).mul_(matrix.scales[rows][..., None]).flatten(1)


def turned(x: Tensor, matrix: Matrix, factors: Tensor | None = None) -> Tensor:
    if matrix.turn is None:
        return x
    padded = F.pad(x, (0, -x.shape[1] % GROUP))
    padded = padded if factors is None else padded * factors
    return (padded.unflatten(1, (-1, GROUP)) @ matrix.turn).flatten(1)


class Plain:
    name = "torch"

    def linear(
        self, x: Tensor, op: Linear, update: Tensor | None, residual: Tensor | None, out: Tensor
    ) -> None:
        matrix, dtype = op.matrix, product_dtype(op.matrix.compute_dtype, x.device)
        x = turned(x, matrix, matrix.input_factors).to(dtype)
        as_stored = matrix.values.dtype == dtype
        step = len(matrix.values) if as_stored else max(1, WIDENED_WEIGHTS // x.shape[1])
        parts = [
            _product(x, widen(matrix, slice(first, first + step), dtype)[:, : x.shape[1]])
            for first in range(0, len(matrix.values), step)
        ]
        y = torch.cat(parts, 1) if parts[1:] else parts[0]
        for term in (update, op.bias):
            y = y if term is None else y.add_(term)
        first = y[:, ::2] if op.gated else y
        first = ops.ACTIVATIONS[op.activation](first) if op.activation else first
        _finish(first * y[:, 1::2] if op.gated else first, residual, out)

    def norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        offset: float,
        residual: Tensor | None,
        out: Tensor,
    ) -> None:
        if bias is None:
            _finish(ops.rms_norm(x, weight, eps, offset), residual, out)
        else:
            _finish(ops.layer_norm(x, weight, bias, eps), residual, out)

    def rotary(self, x: Tensor, angles: Tensor, out: Tensor) -> None:
        out.copy_(ops.rotary(x, angles))

    def store(self, k: Tensor, v: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        most = torch.finfo(keys.dtype).max
        for rows, cache in ((k, keys), (v, values)):  # as bytes: torch cannot index into fp8
            narrowed = rows.clamp(-most, most).to(cache.dtype).contiguous()
            cache.view(torch.uint8)[slots] = narrowed.view(torch.uint8)

    def attend(
        self, q: Tensor, keys: Tensor, values: Tensor, sight: Sight, heads: Heads, out: Tensor
    ) -> None:
        """A short tile repeats its last row, so that all are one batch."""
        first, count, sequence = sight.tiles.T[..., None]
        rows = first + torch.minimum(torch.arange(sight.tile_rows, device=q.device), count - 1)
        slots = positions = torch.arange(sight.reach, device=q.device)
        visible = (sight.begins[rows, None] <= positions) & (positions < sight.ends[rows, None])
        if sight.tables is not None:
            blocks = sight.tables[sequence, positions // sight.block_size]
            slots = blocks * sight.block_size + positions % sight.block_size
            # A slot that no row sees may be gone or hold NaN, so one that is seen stands in.
            slots = torch.where(visible.any(1), slots, slots.gather(1, sight.begins[first].long()))
        k, v = (
            cache.view(torch.uint8)[slots]
            .view(cache.dtype)
            .to(heads.dtype)
            .unflatten(-1, (-1, heads.head_dim))
            .transpose(-3, -2)[..., None, :, :]
            for cache in (keys, values)
        )  # [tiles, KV heads, 1, keys, head_dim], or with no axis of tiles
        asked = q[rows].unflatten(2, (k.shape[-4], -1, heads.head_dim)).permute(0, 2, 3, 1, 4)
        scores = (asked.to(heads.dtype) @ k.mT).float() * heads.scale
        scores = ops.activate(scores, "tanh", heads.softcap) if heads.softcap else scores
        weights = scores.masked_fill(~visible[:, None, None], -math.inf).softmax(-1)
        out[rows] = (weights.to(heads.dtype) @ v).permute(0, 3, 1, 2, 4).flatten(2).float()

    def max_tile_rows(self, sharing: int, head_dim: int) -> int:
        return 1 << 24


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """The sums are float32, and where torch can they stay so."""
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return (x @ weight.T).float()


def _finish(y: Tensor, residual: Tensor | None, out: Tensor) -> None:
    if residual is None:
        out.copy_(y)
    else:
        torch.add(y, residual, out=out)
