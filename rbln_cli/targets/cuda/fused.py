"""Launches the Triton kernels, and leaves to cuBLAS what it does better."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from rbln_cli.artifact.packing import GROUP
from rbln_cli.targets.cuda.kernels import attention, linear, rowwise
from rbln_cli.targets.cuda.operands import Heads, Linear, Sight
from rbln_cli.targets.cuda.plain import Plain
from rbln_cli.units import ceil_div

STREAMED_ROWS = 2  # past these, reading the weights again for each row costs more than a tile
BUSY_PROGRAMS = 128  # about one for each multiprocessor of a large GPU
MAX_SPLITS = 32
LONGEST_NORM = 1 << 14  # that fits a program's registers


def _rows(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    return tensor, 0 if tensor is None else tensor.stride(0)


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


class Fused(Plain):
    name = "triton"
    product_dtype = torch.bfloat16  # of a quantized matrix's tiles

    def linear(
        self, x: Tensor, op: Linear, update: Tensor | None, residual: Tensor | None, out: Tensor
    ) -> None:
        matrix, count, outputs = op.matrix, len(x), len(op.matrix.values)
        streamed, groups = count <= STREAMED_ROWS, ceil_div(x.shape[1], GROUP)
        if matrix.scales is None and not streamed:
            return super().linear(x, op, update, residual, out)
        if matrix.scales is not None:
            turned = x.new_empty(
                count, groups * GROUP, dtype=x.dtype if streamed else self.product_dtype
            )
            linear.turn[count, groups](
                *_rows(x), matrix.input_factors, matrix.turn, *_rows(turned), x.shape[1]
            )
            x = turned
        arguments = (
            *(
                *_rows(x),
                count,
                matrix.values,
                matrix.scales,
                op.bias,
                update,
                *_rows(residual),
                *_rows(out),
            ),
            *(
                x.shape[1],
                groups,
                outputs,
                matrix.planes,
                matrix.zero,
                op.activation or "",
                op.gated,
            ),
        )
        if streamed:
            shape = self.stream_shape(outputs, groups, matrix.values.element_size() / matrix.planes)
            linear.each_row[(count * ceil_div(outputs, shape["COLUMNS"]),)](*arguments, **shape)
        else:
            shape = self.tile_shape(outputs, count)
            grid = (ceil_div(count, shape["ROWS"]) * ceil_div(outputs, shape["COLUMNS"]),)
            linear.tiled[grid](*arguments, **shape)
        return None

    def stream_shape(self, outputs: int, groups: int, weight_bytes: float) -> dict[str, int]:
        return {"COLUMNS": 8, "STEP": 8, "num_warps": 4}

    def tile_shape(self, outputs: int, rows: int) -> dict[str, int]:
        return {"COLUMNS": 64, "ROWS": min(128, max(16, _power_of_two(rows))), "num_stages": 4}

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
        size, block = len(weight), _power_of_two(len(weight))
        if size > LONGEST_NORM:
            return super().norm(x, weight, bias, eps, offset, residual, out)
        rowwise.norm[len(x), x.shape[1] // size](
            *_rows(x),
            weight,
            bias,
            *_rows(residual),
            *_rows(out),
            eps,
            offset,
            size,
            block,
            num_warps=min(16, max(1, block // 256)),
        )
        return None

    def rotary(self, x: Tensor, angles: Tensor, out: Tensor) -> None:
        half = angles.shape[1] // 2
        rowwise.rotary[len(x), x.shape[1] // (2 * half)](
            *_rows(x), *_rows(angles), *_rows(out), half, _power_of_two(half), num_warps=1
        )

    def store(self, k: Tensor, v: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        width, most = k.shape[1], min(torch.finfo(keys.dtype).max, 1e38)
        rowwise.store[len(k), ceil_div(width, 512)](
            *_rows(k), *_rows(v), slots, keys, values, most, width, 512
        )

    def attend(
        self, q: Tensor, keys: Tensor, values: Tensor, sight: Sight, heads: Heads, out: Tensor
    ) -> None:
        dim, dims = heads.head_dim, max(16, _power_of_two(heads.head_dim))
        kv_heads, sharing = keys.shape[1] // dim, q.shape[1] // keys.shape[1]
        splits, partials = 1, None
        if sight.tile_rows == 1:
            splits = min(MAX_SPLITS, _power_of_two(ceil_div(BUSY_PROGRAMS, len(q) * kv_heads)))
        if splits > 1:
            partials = q.new_empty(len(q), kv_heads * sharing, splits, dims + 4)
        types: dict[torch.dtype, Any] = {
            torch.float32: tl.float32,
            torch.float16: tl.float16,
            torch.bfloat16: tl.bfloat16,
        }
        attention.attend[len(sight.tiles), kv_heads, splits](
            *(*_rows(q), *_rows(keys), *_rows(values), sight.begins, sight.ends, sight.tiles),
            *(*_rows(sight.tables), *_rows(out), partials, heads.scale, heads.softcap or 0.0),
            *(sharing, dim, sight.block_size, types[heads.dtype]),
            QUERIES=max(16, _power_of_two(sight.tile_rows * sharing)),
            # Two stages of keys and values fit the shared memory of a small GPU.
            KEYS=min(64, max(16, (1 << 14) // (dims * max(2, keys.element_size())))),
            DIMS=dims,
            num_stages=2,
        )
        if splits > 1:
            attention.merge[len(q), kv_heads * sharing](partials, *_rows(out), dim, dims, splits)

    def max_tile_rows(self, sharing: int, head_dim: int) -> int:
        return max(1, (32 if head_dim > 128 else 64) // sharing)
