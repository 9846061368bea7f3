"""The heavy ops in plain torch, for any device. The Triton backend overrides these on a GPU."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rbln_cli.artifact.packing import GROUP
from rbln_cli.models import ops
from rbln_cli.targets.cuda.operands import Attention, AttentionMetadata, Linear, Matrix, Norm
from rbln_cli.targets.cuda.weights import unpack_int4

MAX_DEQUANTIZED_WEIGHTS = 1 << 26  # at a time, of a matrix that is stored narrower than its product


def product_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """A GPU before Ampere has no bfloat16 products, and torch refuses some of them there."""
    too_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float32 if too_old else dtype


def dequantize(matrix: Matrix, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
    """Some of a matrix's rows as floats. Quantized ones still have their Hadamard rotation."""
    values = matrix.values[rows]
    if matrix.scales is None:
        return values.to(dtype)
    codes = unpack_int4(values) if matrix.pack_factor == 2 else values.unflatten(1, (-1, GROUP))
    return codes.to(dtype).sub_(matrix.zero_point).mul_(matrix.scales[rows][..., None]).flatten(1)


def rotate(x: Tensor, matrix: Matrix, factors: Tensor | None = None) -> Tensor:
    """Applies a quantized matrix's Hadamard rotation to each group of a row."""
    if matrix.hadamard is None:
        return x
    x = F.pad(x, (0, -x.shape[1] % GROUP))
    if factors is not None:
        x = x * factors
    return (x.unflatten(1, (-1, GROUP)) @ matrix.hadamard).flatten(1)


class TorchBackend:
    """Each op reads float32 rows and writes to `out`. None waits for the device, so that a CUDA
    graph can capture them."""

    name = "torch"

    def linear(
        self, x: Tensor, op: Linear, update: Tensor | None, residual: Tensor | None, out: Tensor
    ) -> None:
        """`update` is the LoRA adapters' output, and is added before the activation."""
        matrix = op.matrix
        dtype = product_dtype(matrix.compute_dtype, x.device)
        x = rotate(x, matrix, matrix.input_factors).to(dtype)
        outputs, depth = len(matrix.values), x.shape[1]
        step = outputs if matrix.values.dtype == dtype else max(1, MAX_DEQUANTIZED_WEIGHTS // depth)
        parts = [
            _matmul(x, dequantize(matrix, slice(first, first + step), dtype)[:, :depth])
            for first in range(0, outputs, step)
        ]
        y = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        for term in (update, op.bias):
            if term is not None:
                y += term
        result = y[:, ::2] if op.gated else y
        if op.activation:
            result = ops.ACTIVATIONS[op.activation](result)
        if op.gated:
            result = result * y[:, 1::2]
        _add_residual(result, residual, out)

    def norm(self, x: Tensor, op: Norm, residual: Tensor | None, out: Tensor) -> None:
        if op.bias is None:
            _add_residual(ops.rms_norm(x, op.weight, op.eps, op.offset), residual, out)
        else:
            _add_residual(ops.layer_norm(x, op.weight, op.bias, op.eps), residual, out)

    def rotary(self, x: Tensor, angles: Tensor, out: Tensor) -> None:
        out.copy_(ops.rotary(x, angles))

    def store_kv(self, k: Tensor, v: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        limit = torch.finfo(keys.dtype).max
        for rows, cache in ((k, keys), (v, values)):  # as bytes: torch cannot index into fp8
            rounded = rows.clamp(-limit, limit).to(cache.dtype).contiguous()
            cache.view(torch.uint8)[slots] = rounded.view(torch.uint8)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, op: Attention, meta: AttentionMetadata, out: Tensor
    ) -> None:
        """`k` and `v` are [slots, kv_heads * head_dim]: a KV cache, or this step's own rows."""
        first, count, sequence = meta.tiles.T[..., None]
        # A short tile repeats its last row, so that all tiles make one batch.
        rows = first + torch.minimum(torch.arange(meta.tile_rows, device=q.device), count - 1)
        slots = positions = torch.arange(meta.max_seq_len, device=q.device)
        visible = (meta.begins[rows, None] <= positions) & (positions < meta.ends[rows, None])
        if meta.block_tables is not None:
            blocks = meta.block_tables[sequence, positions // meta.block_size]
            slots = blocks * meta.block_size + positions % meta.block_size
            # A masked slot may be freed or hold NaN, so a visible one is read in its place.
            slots = torch.where(visible.any(1), slots, slots.gather(1, meta.begins[first].long()))
        k, v = _gather_heads(k, slots, op), _gather_heads(v, slots, op)
        # [tiles, kv_heads, query heads for each, tile_rows, head_dim]
        q = q[rows].unflatten(2, (k.shape[-4], -1, op.head_dim)).permute(0, 2, 3, 1, 4)
        scores = (q.to(op.dtype) @ k.mT).float() * op.scale
        if op.softcap:
            scores = ops.activate(scores, "tanh", op.softcap)
        weights = scores.masked_fill(~visible[:, None, None], -math.inf).softmax(-1)
        out[rows] = (weights.to(op.dtype) @ v).permute(0, 3, 1, 2, 4).flatten(2).float()

    def max_tile_rows(self, gqa_ratio: int, head_dim: int) -> int:
        """`gqa_ratio` is the number of query heads for each KV head."""
        return 1 << 24


def _gather_heads(cache: Tensor, slots: Tensor, op: Attention) -> Tensor:
    """[tiles, kv_heads, 1, keys, head_dim], with no axis of tiles if `slots` has none."""
    rows = cache.view(torch.uint8)[slots].view(cache.dtype).to(op.dtype)
    return rows.unflatten(-1, (-1, op.head_dim)).transpose(-3, -2)[..., None, :, :]


def _matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x W^T in float32. On a GPU the float32 sums are not rounded to the dtype of `x` first."""
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return (x @ weight.T).float()


def _add_residual(y: Tensor, residual: Tensor | None, out: Tensor) -> None:
    if residual is None:
        out.copy_(y)
    else:
        torch.add(y, residual, out=out)
