"""Binds a graph to a device's memory.

Heavy ops run on a backend. Every other op runs as its definition in `models.ops`.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rbln_cli.artifact.tensors import Array
from rbln_cli.graph import Extent, Graph, Op, Value
from rbln_cli.models import ops
from rbln_cli.targets.cuda.adapters import AdapterSet
from rbln_cli.targets.cuda.caches import KvCache
from rbln_cli.targets.cuda.operands import Attention, AttentionMetadata, Linear, Norm
from rbln_cli.targets.cuda.torch_backend import TorchBackend, dequantize, product_dtype, rotate
from rbln_cli.targets.cuda.weights import Weights


@dataclass
class Context:
    """What changes from step to step, besides the inputs."""

    counts: Mapping[Extent, int]
    adapters: AdapterSet | None
    adapter_ids: Mapping[Extent | None, Tensor]  # [rows, 1], or [1, 1] for all rows
    # For each block pool: the slots that this step's keys go to, and what its rows attend to.
    pools: Mapping[int, tuple[Tensor, AttentionMetadata]] = field(default_factory=dict)


BoundOp = Callable[..., None]  # takes the context, `out`, and the op's inputs by name


class Program:
    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        arena: Tensor,
        backend: TorchBackend,
        attention_dtype: torch.dtype,
        caches: Mapping[str, list[KvCache]],
    ) -> None:
        """The graph's operands must have been checked already."""
        self.graph = graph
        self.weights = weights
        self.backend = backend
        self.views = [_view(arena, value) for value in graph.values]
        self._attention_dtype = attention_dtype
        self._unused_caches = {kind: iter(layers) for kind, layers in caches.items()}
        binders = {
            "attention": self._bind_attention,
            "convolution": self._bind_convolution,
            "cross_attention": self._bind_cached_attention,
            "embed": self._bind_embed,
            "layer_norm": self._bind_norm,
            "linear": self._bind_linear,
            "paged_attention": self._bind_cached_attention,
            "rms_norm": self._bind_norm,
            "rotary": self._bind_rotary,
        }
        self._bound_ops = [binders.get(op.kind, self._bind_definition)(op) for op in graph.ops]

    def rows(self, index: int, counts: Mapping[Extent, int]) -> Tensor:
        """The rows of a value that a step uses."""
        extent = self.graph.values[index].extent
        return self.views[index][: counts[extent]] if extent else self.views[index]

    def upload(self, name: str, rows: Array, first: int = 0) -> None:
        view = self.views[self.graph.inputs[name]]
        view[first : first + len(rows)] = torch.from_numpy(np.require(rows, requirements="W"))

    def run(self, context: Context, after_each_op: Callable[[Op], None] | None = None) -> None:
        for op, run in zip(self.graph.ops, self._bound_ops, strict=True):
            out = self.rows(op.out, context.counts)
            if len(out):
                inputs = {name: self.rows(i, context.counts) for name, i in op.inputs.items()}
                run(context, out, **inputs)
            if after_each_op:
                after_each_op(op)

    def _bind_definition(self, op: Op) -> BoundOp:
        function = getattr(ops, op.kind)
        tensors = {operand: self.weights.tensor(name) for operand, name in op.tensors.items()}
        parameters = inspect.signature(function).parameters
        constants = {k: v for k, v in (tensors | op.attributes).items() if k in parameters}

        def run(_: Context, out: Tensor, **inputs: Tensor) -> None:
            out.copy_(function(**inputs, **constants))

        return run

    def _bind_linear(self, op: Op) -> BoundOp:
        output = self.graph.values[op.out]
        gated = bool(op.attributes.get("gated"))
        outputs = 2 * output.width if gated else output.width
        matrix = self.weights.matrix(op, outputs, self.graph.values[op.inputs["x"]].width)
        activation = cast(str | None, op.attributes.get("activation"))
        linear = Linear(matrix, self.weights.bias(op, outputs), activation, gated)

        def run(context: Context, out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
            lora = context.adapters.stacked(op, outputs) if context.adapters else None
            update = lora.apply(x, context.adapter_ids[output.extent]) if lora else None
            self.backend.linear(x, linear, update, residual, out)

        return run

    def _bind_embed(self, op: Op) -> BoundOp:
        width = self.graph.values[op.out].width
        scale = float(op.attributes["scale"])
        table = self.weights.matrix(op, int(op.attributes["count"]), width)

        def run(_: Context, out: Tensor, ids: Tensor, given: Tensor | None = None) -> None:
            rotated = dequantize(table, ids[:, 0].clamp(min=0), torch.float32)
            rows = rotate(rotated, table)[:, :width] * scale  # a second rotation undoes the first
            out.copy_(rows if given is None else torch.where(ids < 0, given, rows))

        return run

    def _bind_convolution(self, op: Op) -> BoundOp:
        outputs = self.graph.values[op.out].width
        inputs = self.graph.values[op.inputs["x"]].width
        matrix = self.weights.matrix(op, outputs, 9 * inputs)
        weight = matrix.values[:, : 9 * inputs].unflatten(1, (3, 3, inputs)).permute(0, 3, 1, 2)
        bias = self.weights.bias(op, outputs)
        dtype = product_dtype(weight.dtype, weight.device)
        columns, stride = int(op.attributes["columns"]), int(op.attributes["stride"])

        def run(_: Context, out: Tensor, x: Tensor) -> None:
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                out.copy_(ops.convolution(x.to(dtype), weight.to(dtype), None, columns, stride))
            if bias is not None:
                out += bias

        return run

    def _bind_norm(self, op: Op) -> BoundOp:
        weight, bias = self.weights.tensor(op.tensors["weight"]), self.weights.optional(op, "bias")
        eps, offset = float(op.attributes["eps"]), float(op.attributes.get("offset", 0))
        norm = Norm(weight, bias, eps, offset)
        return lambda _, out, x, residual=None: self.backend.norm(x, norm, residual, out)

    def _bind_rotary(self, op: Op) -> BoundOp:
        return lambda _, out, x, angles: self.backend.rotary(x, angles, out)

    def _attention(self, op: Op) -> Attention:
        head_dim, scale = int(op.attributes["head_dim"]), float(op.attributes["scale"])
        softcap = cast(float | None, op.attributes.get("softcap"))
        return Attention(head_dim, scale, softcap, self._attention_dtype)

    def _bind_cached_attention(self, op: Op) -> BoundOp:
        cache = next(self._unused_caches[op.kind])
        attention = self._attention(op)

        def run(context: Context, out: Tensor, q: Tensor, k: Tensor, v: Tensor, **_: Any) -> None:
            slots, metadata = context.pools[cache.pool]
            if len(k):
                self.backend.store_kv(k, v, slots[: len(k)], cache.keys, cache.values)
            self.backend.attention(q, cache.keys, cache.values, attention, metadata, out)

        return run

    def _bind_attention(self, op: Op) -> BoundOp:
        attention = self._attention(op)
        head_dim = attention.head_dim
        causal = bool(op.attributes.get("causal"))
        window = cast(int | None, op.attributes.get("window"))

        def run_unmasked(_: Context, out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
            q, k, v = (
                rows.to(attention.dtype).unflatten(1, (-1, head_dim)).transpose(0, 1)[None]
                for rows in (q, k, v)
            )
            result = F.scaled_dot_product_attention(q, k, v, scale=attention.scale)
            out.unflatten(1, (-1, head_dim)).copy_(result[0].transpose(0, 1))

        def run_packed(
            _: Context, out: Tensor, q: Tensor, k: Tensor, v: Tensor, sequences: Tensor
        ) -> None:
            tile_rows = min(len(q), self.backend.max_tile_rows(q.shape[1] // k.shape[1], head_dim))
            metadata = _packed_metadata(sequences[:, 0].contiguous(), causal, window, tile_rows)
            self.backend.attention(q, k, v, attention, metadata, out)

        return run_packed if "sequences" in op.inputs else run_unmasked


def _packed_metadata(
    sequences: Tensor, causal: bool, window: int | None, tile_rows: int
) -> AttentionMetadata:
    """Each row attends within its own sequence. `sequences` numbers the rows in ascending order."""
    count = len(sequences)
    rows = torch.arange(count, dtype=torch.int32, device=sequences.device)
    begins = torch.searchsorted(sequences, sequences, out_int32=True)
    if window:
        begins = torch.maximum(begins, rows - (window - 1))
    if causal:
        ends = rows + 1
    else:
        ends = torch.searchsorted(sequences, sequences, out_int32=True, right=True)
    firsts = rows[::tile_rows]
    tiles = torch.stack([firsts, (count - firsts).clamp(max=tile_rows), firsts], 1)
    return AttentionMetadata(begins, ends, tiles, tile_rows, count)


def _view(arena: Tensor, value: Value) -> Tensor:
    typed = arena.view(getattr(torch, value.dtype))
    return typed.as_strided((value.rows, value.width), (value.stride, 1), value.offset_bytes // 4)
