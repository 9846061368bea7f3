"""The heavy ops in plain torch, for any device. The Triton backend overrides these on a GPU."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rbln_cli.artifact.packing import GROUP
from rbln_cli.models import ops
from rbln_cli.targets.cuda.operands import (
    Attention,
    AttentionMetadata,
    GatedDelta,
    Linear,
    LinearStack,
    Matrix,
    Norm,
    Segments,
)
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


def unrotated(matrix: Matrix, rows: slice | Tensor) -> Tensor:
    """Some of a matrix's rows as they were before packing. A second rotation undoes the first."""
    return rotate(dequantize(matrix, rows, torch.float32), matrix)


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

    def stacked_linear(self, x: Tensor, op: LinearStack, experts: Tensor, out: Tensor) -> None:
        """Each row goes through the linear that `experts` names for it."""
        matrix = op.matrix
        dtype = product_dtype(matrix.compute_dtype, x.device)
        x = rotate(x, matrix, matrix.input_factors).to(dtype)
        rows = experts[:, None] * op.stride + torch.arange(op.stride, device=x.device)
        depth = x.shape[1]
        step = max(1, MAX_DEQUANTIZED_WEIGHTS // (op.stride * depth))
        for first in range(0, len(x), step):
            part = slice(first, first + step)
            weights = dequantize(matrix, rows[part].flatten(), dtype)[:, :depth]
            out[part] = _matmul(x[part, None], weights.unflatten(0, (-1, op.stride)))[:, 0]
        if op.bias is not None:
            out += op.bias[rows]

    def norm(self, x: Tensor, op: Norm, residual: Tensor | None, out: Tensor) -> None:
        if op.bias is None:
            _add_residual(ops.rms_norm(x, op.weight, op.eps, op.offset), residual, out)
        else:
            _add_residual(ops.layer_norm(x, op.weight, op.bias, op.eps), residual, out)

    def rotary(self, x: Tensor, angles: Tensor, head_dim: int, start: int, out: Tensor) -> None:
        out.copy_(ops.rotary(x, angles, head_dim, start))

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
        if op.bias is not None:
            bias = ops.relative_bias(op.bias, positions - rows[..., None])
            scores += bias.permute(0, 3, 1, 2).unflatten(1, scores.shape[1:3])
        if op.softcap:
            scores = ops.activate(scores, "tanh", op.softcap)
        scores = scores.masked_fill(~visible[:, None, None], -math.inf)
        if op.sinks is not None:
            sinks = op.sinks.view(*scores.shape[1:3], 1, 1).expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sinks], -1)
        weights = scores.softmax(-1)[..., : meta.max_seq_len]
        out[rows] = (weights.to(op.dtype) @ v).permute(0, 3, 1, 2, 4).flatten(2).float()

    def causal_convolution(
        self, x: Tensor, weight: Tensor, states: Tensor, segments: Segments
    ) -> Tensor:
        """`weight` is [taps, width], and a state is the `taps` - 1 latest rows of `x`."""
        first, count, source, target = segments.table.T
        kept = states.shape[1]
        history = torch.cat([x, _read_states(states, source).flatten(0, 1)])
        rows = torch.arange(len(x), dtype=torch.int32, device=x.device)[:, None]
        sequences = torch.searchsorted(first.contiguous(), rows, right=True) - 1
        tapped = rows + torch.arange(-kept, 1, device=x.device)
        offsets = tapped - first[sequences]  # negative for a row of an earlier step
        in_state = len(x) + (sequences + 1) * kept + offsets
        windows = history[torch.where(offsets < 0, in_state, tapped)]  # [rows, taps, width]
        states[target] = windows[first + count - 1, 1:]
        return (windows * weight).sum(1)

    def gated_delta(
        self,
        x: Tensor,
        decay: Tensor,
        beta: Tensor,
        op: GatedDelta,
        segments: Segments,
        out: Tensor,
    ) -> None:
        """`decay` and `beta` are [rows, heads]. The sequences advance together, a row at a time."""
        first, count, source, target = segments.table.T
        _, heads, key_dim, _ = op.states.shape
        qk, v = x.tensor_split([2 * op.key_heads * key_dim], dim=1)
        qk, v = qk.unflatten(1, (-1, key_dim)), v.unflatten(1, (heads, -1))
        qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
        q, k = qk[:, :, None].expand(-1, -1, heads // op.key_heads, -1).flatten(1, 2).chunk(2, 1)
        states = op.states[..., : v.shape[2]]
        state = _read_states(states, source)  # [sequences, heads, key_dim, value_dim]
        for step in range(segments.max_rows):
            # A sequence that has ended repeats its last row, and leaves its state as it is.
            rows, ended = first + (count - 1).clamp(max=step), (count <= step)[:, None]
            key = k[rows, :, None]
            state *= decay[rows].masked_fill(ended, 1)[..., None, None]
            error = v[rows, :, None] - key @ state
            state += key.mT * (beta[rows].masked_fill(ended, 0)[..., None, None] * error)
            out[rows] = (q[rows, :, None] @ state).flatten(1) * key_dim**-0.5
        states[target] = state

    def max_tile_rows(self, gqa_ratio: int, head_dim: int) -> int:
        """`gqa_ratio` is the number of query heads for each KV head."""
        return 1 << 24


def _read_states(states: Tensor, slots: Tensor) -> Tensor:
    """A copy of each slot, or zeros for a negative one."""
    is_new = (slots < 0).view(-1, *[1] * (states.ndim - 1))
    return states[slots.clamp(min=0)].masked_fill_(is_new, 0)


def _gather_heads(cache: Tensor, slots: Tensor, op: Attention) -> Tensor:
    """[tiles, kv_heads, 1, keys, head_dim], with no axis of tiles if `slots` has none."""
    rows = cache.view(torch.uint8)[slots].view(cache.dtype).to(op.dtype)
    return rows.unflatten(-1, (-1, op.head_dim)).transpose(-3, -2)[..., None, :, :]


def _matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x W^T in float32. On a GPU the float32 sums are not rounded to the dtype of `x` first."""
    if x.is_cuda and x.dtype != torch.float32:
        multiply = torch.mm if x.ndim == 2 else torch.bmm
        return multiply(x, weight.mT, out_dtype=torch.float32)
    return (x @ weight.mT).float()


def _add_residual(y: Tensor, residual: Tensor | None, out: Tensor) -> None:
    if residual is None:
        out.copy_(y)
    else:
        torch.add(y, residual, out=out)
