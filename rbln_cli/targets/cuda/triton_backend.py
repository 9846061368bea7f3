"""Launches the Triton kernels. A float matrix times more than a few rows is left to cuBLAS."""

import torch
import triton.language as tl
from torch import Tensor

from rbln_cli.artifact.packing import GROUP
from rbln_cli.targets.cuda.kernels import attention, linear, recurrent, rowwise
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
from rbln_cli.targets.cuda.torch_backend import TorchBackend
from rbln_cli.units import ceil_div, ceil_pow2

MAX_GEMV_ROWS = 2  # past these, reading the weights again for each row costs more than a GEMM tile
GEMV_COLUMNS = 8
GEMV_GROUPS = 8
GEMM_COLUMNS = 64
TARGET_PROGRAMS = 128  # about one for each multiprocessor of a large GPU
MAX_KV_SPLITS = 32
STATE_COLUMNS = 32  # with keys of 128 and four warps, each thread holds 32 numbers of a state
MAX_NORM_SIZE = 1 << 14  # that fits in a program's registers
_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def _strided(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """The two arguments by which a kernel takes rows: a pointer, and the row stride."""
    return tensor, 0 if tensor is None else tensor.stride(0)


def _rotated(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """`x` after a quantized matrix's Hadamard rotation. For any other matrix it is `x` itself."""
    if matrix.scales is None:
        return x
    groups = ceil_div(x.shape[1], GROUP)
    rotated = x.new_empty(len(x), groups * GROUP, dtype=dtype)
    linear.rotate[len(x), groups](
        *_strided(x), matrix.input_factors, matrix.hadamard, *_strided(rotated), x.shape[1]
    )
    return rotated


class TritonBackend(TorchBackend):
    name = "triton"
    gemm_dtype = torch.bfloat16  # of the products with a quantized matrix

    def linear(
        self, x: Tensor, op: Linear, update: Tensor | None, residual: Tensor | None, out: Tensor
    ) -> None:
        matrix = op.matrix
        rows, outputs = len(x), len(matrix.values)
        groups = ceil_div(x.shape[1], GROUP)
        use_gemv = rows <= MAX_GEMV_ROWS
        if matrix.scales is None and not use_gemv:
            super().linear(x, op, update, residual, out)
            return
        x = _rotated(x, matrix, x.dtype if use_gemv else self.gemm_dtype)
        arguments = (
            *_strided(x), rows, matrix.values, matrix.scales, op.bias, update,
            *_strided(residual), *_strided(out), x.shape[1], groups, outputs,
            matrix.pack_factor, matrix.zero_point, op.activation or "", op.gated,
        )  # fmt: skip
        if use_gemv:
            grid = (rows * ceil_div(outputs, GEMV_COLUMNS),)
            linear.gemv[grid](*arguments, GEMV_COLUMNS, GEMV_GROUPS, experts=None, num_warps=4)
        else:
            block_m = min(128, max(16, ceil_pow2(rows)))
            grid = (ceil_div(rows, block_m) * ceil_div(outputs, GEMM_COLUMNS),)
            linear.gemm[grid](*arguments, BLOCK_N=GEMM_COLUMNS, BLOCK_M=block_m, num_stages=4)

    def stacked_linear(self, x: Tensor, op: LinearStack, experts: Tensor, out: Tensor) -> None:
        matrix = op.matrix
        x = _rotated(x, matrix, x.dtype)
        linear.gemv[(len(x) * ceil_div(op.stride, GEMV_COLUMNS),)](
            *_strided(x), len(x), matrix.values, matrix.scales, op.bias, None,
            *_strided(None), *_strided(out), x.shape[1], ceil_div(x.shape[1], GROUP), op.stride,
            matrix.pack_factor, matrix.zero_point, "", False,
            GEMV_COLUMNS, GEMV_GROUPS, experts=experts, num_warps=4,
        )  # fmt: skip

    def norm(self, x: Tensor, op: Norm, residual: Tensor | None, out: Tensor) -> None:
        size = len(op.weight)
        if size > MAX_NORM_SIZE:
            super().norm(x, op, residual, out)
            return
        block = ceil_pow2(size)
        rowwise.norm[len(x), x.shape[1] // size](
            *_strided(x), op.weight, op.bias, *_strided(residual), *_strided(out),
            op.eps, op.offset, size, block, num_warps=min(16, max(1, block // 256)),
        )  # fmt: skip

    def rotary(self, x: Tensor, angles: Tensor, head_dim: int, start: int, out: Tensor) -> None:
        rowwise.rotary[len(x), x.shape[1] // head_dim](
            *_strided(x), *_strided(angles), *_strided(out),
            head_dim, start, angles.shape[1] // 2, ceil_pow2(head_dim), num_warps=1,
        )  # fmt: skip

    def store_kv(self, k: Tensor, v: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        width = k.shape[1]
        limit = min(torch.finfo(keys.dtype).max, 1e38)
        rowwise.store_kv[len(k), ceil_div(width, 512)](
            *_strided(k), *_strided(v), slots, keys, values, limit, width, 512
        )

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, op: Attention, meta: AttentionMetadata, out: Tensor
    ) -> None:
        kv_heads = k.shape[1] // op.head_dim
        gqa_ratio = q.shape[1] // k.shape[1]
        heads = kv_heads * gqa_ratio
        block_m = max(16, ceil_pow2(meta.tile_rows * gqa_ratio))
        block_d = max(16, ceil_pow2(op.head_dim))
        # The pipeline's stages of keys and values must fit in the shared memory of a small GPU.
        stages = 1 if block_d > 256 else 2
        block_n = min(64, max(16, (1 << 14) // (block_d * max(2, k.element_size()))))
        splits = 1
        if meta.tile_rows == 1:
            wanted = ceil_pow2(ceil_div(TARGET_PROGRAMS, len(q) * kv_heads))
            splits = min(MAX_KV_SPLITS, wanted)
        partials = q.new_empty(len(q), heads, splits, block_d + 4) if splits > 1 else None
        attention.attention[len(meta.tiles), kv_heads, splits](
            *_strided(q), *_strided(k), *_strided(v), meta.begins, meta.ends, meta.tiles,
            *_strided(meta.block_tables), *_strided(out), partials, op.sinks, op.scale,
            *_strided(op.bias), 0 if op.bias is None else len(op.bias) // 2,
            op.softcap or 0.0, gqa_ratio, op.head_dim, meta.block_size, _DTYPES[op.dtype],
            BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_D=block_d, num_stages=stages,
        )  # fmt: skip
        if splits > 1:
            attention.merge_splits[len(q), heads](
                partials, *_strided(out), op.head_dim, block_d, splits
            )

    def gated_delta(
        self,
        x: Tensor,
        decay: Tensor,
        beta: Tensor,
        op: GatedDelta,
        segments: Segments,
        out: Tensor,
    ) -> None:
        _, heads, key_dim, state_width = op.states.shape
        value_dim = out.shape[1] // heads
        recurrent.gated_delta[len(segments.table), heads, ceil_div(value_dim, STATE_COLUMNS)](
            *_strided(x), decay.contiguous(), beta.contiguous(), segments.table,
            op.states, *_strided(out), key_dim**-0.5,
            op.key_heads, key_dim, value_dim, state_width, ceil_pow2(key_dim), STATE_COLUMNS,
        )  # fmt: skip

    def max_tile_rows(self, gqa_ratio: int, head_dim: int) -> int:
        queries = 64 if head_dim <= 128 else 32 if head_dim <= 256 else 16
        return max(1, queries // gqa_ratio)
