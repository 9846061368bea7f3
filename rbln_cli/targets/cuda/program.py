"""Binds a graph to a device's memory.

Heavy ops run on a backend. Every other op runs as its definition in `models.ops`.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rbln_cli.artifact.tensors import Array
from rbln_cli.graph import Extent, Graph, Op, Value
from rbln_cli.models import ops
from rbln_cli.targets.cuda.adapters import AdapterSet
from rbln_cli.targets.cuda.caches import Caches
from rbln_cli.targets.cuda.experts import Experts
from rbln_cli.targets.cuda.input_buffers import StepLayout, Tiles
from rbln_cli.targets.cuda.lookup import HostTable
from rbln_cli.targets.cuda.operands import Attention, AttentionMetadata, GatedDelta, Linear, Norm
from rbln_cli.targets.cuda.torch_backend import TorchBackend, product_dtype, unrotated
from rbln_cli.targets.cuda.weights import Weights


@dataclass
class Context:
    """What changes from step to step, besides the inputs."""

    counts: Mapping[Extent, int]
    adapters: AdapterSet | None
    adapter_ids: Mapping[Extent | None, Tensor]  # [rows, 1], or [1, 1] for all rows
    # For each block pool: the slots that this step's keys go to, and what its rows attend to.
    pools: Mapping[int, tuple[Tensor, AttentionMetadata]] = field(default_factory=dict)
    layout: StepLayout | None = None  # of a decoder's step
    is_decode: bool = False  # if so, no op may wait for the device, or take a shape from its data


BoundOp = Callable[..., None]  # takes the context, `out`, and the op's inputs by name


class Program:
    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        arena: Tensor,
        backend: TorchBackend,
        attention_dtype: torch.dtype,
        caches: Caches,
    ) -> None:
        """The graph's operands must have been checked already."""
        self.graph = graph
        self.weights = weights
        self.backend = backend
        self.views = [_view(arena, value) for value in graph.values]
        self._attention_dtype = attention_dtype
        self.host_tables: list[HostTable] = []  # each must fetch a step's rows before it runs
        self._caches = caches
        binders = {
            "attention": self._bind_attention,
            "causal_convolution": self._bind_causal_convolution,
            "convolution": self._bind_convolution,
            "cross_attention": self._bind_cached_attention,
            "embed": self._bind_embed,
            "experts": self._bind_experts,
            "gated_delta": self._bind_gated_delta,
            "layer_norm": self._bind_norm,
            "linear": self._bind_linear,
            "lookup": self._bind_lookup,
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

    def max_tile_rows(self) -> int:
        """The most rows in a tile that suits every paged attention in the graph."""
        limits = []
        for op in self.graph.ops:
            if op.kind == "paged_attention":
                q, k = (self.graph.values[op.inputs[name]].width for name in "qk")
                limits.append(self.backend.max_tile_rows(q // k, int(op.attributes["head_dim"])))
        return min(limits, default=1)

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
            rows = unrotated(table, ids[:, 0].clamp(min=0))[:, :width] * scale
            out.copy_(rows if given is None else torch.where(ids < 0, given, rows))

        return run

    def _bind_lookup(self, op: Op) -> BoundOp:
        table = HostTable(op, self.graph.values[op.out], self.weights)
        self.host_tables.append(table)
        return lambda _, out, ids: out.copy_(table.rows[: len(out)])

    def _bind_experts(self, op: Op) -> BoundOp:
        experts = Experts(op, self.graph, self.weights, self.backend)
        return lambda context, out, x, logits: experts.run(x, logits, context.is_decode, out)

    def _bind_causal_convolution(self, op: Op) -> BoundOp:
        width = self.graph.values[op.out].width
        weight = self.weights.tensor(op.tensors["weight"]).view(width, -1).T
        states = self._caches.states[int(op.attributes["cache"])]
        states = states.view(len(states), -1, width)
        activate = ops.ACTIVATIONS[str(op.attributes["activation"])]

        def run(context: Context, out: Tensor, x: Tensor) -> None:
            assert context.layout
            segments = context.layout.segments
            out.copy_(activate(self.backend.causal_convolution(x, weight, states, segments)))

        return run

    def _bind_gated_delta(self, op: Op) -> BoundOp:
        rates = -self.weights.tensor(op.tensors["a_log"]).exp()
        dt_bias = self.weights.tensor(op.tensors["dt_bias"])
        states = self._caches.states[int(op.attributes["cache"])]
        states = states.view(len(states), len(rates), int(op.attributes["key_dim"]), -1)
        rule = GatedDelta(int(op.attributes["key_heads"]), states)

        def run(context: Context, out: Tensor, x: Tensor, a: Tensor, b: Tensor) -> None:
            assert context.layout
            decay = (rates * F.softplus(a + dt_bias)).exp()
            self.backend.gated_delta(x, decay, b.sigmoid(), rule, context.layout.segments, out)

        return run

    def _bind_convolution(self, op: Op) -> BoundOp:
        outputs = self.graph.values[op.out].width
        inputs = self.graph.values[op.inputs["x"]].width
        matrix = self.weights.matrix(op, outputs, 9 * inputs)
        bias = self.weights.bias(op, outputs)
        dtype = product_dtype(matrix.compute_dtype, matrix.values.device)
        columns, stride = int(op.attributes["columns"]), int(op.attributes["stride"])

        def run(_: Context, out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
            rows = matrix.values if matrix.scales is None else unrotated(matrix, slice(None))
            weight = rows[:, : 9 * inputs].unflatten(1, (3, 3, inputs)).permute(0, 3, 1, 2)
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                out.copy_(ops.convolution(x.to(dtype), weight.to(dtype), None, columns, stride))
            for term in (bias, residual):
                if term is not None:
                    out += term

        return run

    def _bind_norm(self, op: Op) -> BoundOp:
        weight, bias = self.weights.tensor(op.tensors["weight"]), self.weights.optional(op, "bias")
        eps, offset = float(op.attributes["eps"]), float(op.attributes.get("offset", 0))
        norm = Norm(weight, bias, eps, offset)
        return lambda _, out, x, residual=None: self.backend.norm(x, norm, residual, out)

    def _bind_rotary(self, op: Op) -> BoundOp:
        head_dim = int(op.attributes.get("head_dim", self.graph.values[op.inputs["angles"]].width))
        start = int(op.attributes.get("start", 0))
        return lambda _, out, x, angles: self.backend.rotary(x, angles, head_dim, start, out)

    def _attention(self, op: Op) -> Attention:
        head_dim, scale = int(op.attributes["head_dim"]), float(op.attributes["scale"])
        softcap = cast(float | None, op.attributes.get("softcap"))
        sinks = self.weights.optional(op, "sinks")
        dtype = torch.float32 if op.attributes.get("upcast") else self._attention_dtype
        return Attention(head_dim, scale, softcap, dtype, sinks)

    def _bind_cached_attention(self, op: Op) -> BoundOp:
        cache = self._caches.kv[int(op.attributes["cache"])]
        attention = self._attention(op)

        def run(
            context: Context, out: Tensor, q: Tensor, k: Tensor, v: Tensor, **more: Tensor
        ) -> None:
            assert context.layout
            slots, metadata = context.pools[cache.pool]
            if "ends" not in more:
                metadata = replace(metadata, ends=more["positions"][:, 0] + 1)
            if "index" in more:
                metadata = _select_rows(metadata, more["index"][:, 0], context.layout.wanted_tiles)
            elif len(k):
                self.backend.store_kv(k, v, slots[: len(k)], cache.keys, cache.values)
            self.backend.attention(q, cache.keys, cache.values, attention, metadata, out)

        return run

    def _bind_attention(self, op: Op) -> BoundOp:
        attention = self._attention(op)
        head_dim = attention.head_dim
        window = cast(int | None, op.attributes.get("window"))
        ahead = 0 if op.attributes.get("causal") else cast(int | None, op.attributes.get("ahead"))

        def run_unmasked(_: Context, out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
            q, k, v = (
                rows.to(attention.dtype).unflatten(1, (-1, head_dim)).transpose(0, 1)[None]
                for rows in (q, k, v)
            )
            gqa = q.shape[1] != k.shape[1]
            result = F.scaled_dot_product_attention(q, k, v, scale=attention.scale, enable_gqa=gqa)
            out.unflatten(1, (-1, head_dim)).copy_(result[0].transpose(0, 1))

        def run_packed(
            _: Context, out: Tensor, q: Tensor, k: Tensor, v: Tensor, **more: Tensor
        ) -> None:
            sequences = more["sequences"][:, 0].contiguous()
            tile_rows = min(len(q), self.backend.max_tile_rows(q.shape[1] // k.shape[1], head_dim))
            metadata = _packed_metadata(sequences, ahead, window, tile_rows)
            biased = replace(attention, bias=more.get("bias"))
            self.backend.attention(q, k, v, biased, metadata, out)

        return run_packed if "sequences" in op.inputs else run_unmasked


def _select_rows(metadata: AttentionMetadata, rows: Tensor, tiles: Tiles) -> AttentionMetadata:
    begins, ends = metadata.begins[rows], metadata.ends[rows]
    return replace(metadata, begins=begins, ends=ends, tiles=tiles.table, tile_rows=tiles.max_rows)


def _packed_metadata(
    sequences: Tensor, ahead: int | None, window: int | None, tile_rows: int
) -> AttentionMetadata:
    """Each row attends within its own sequence. `sequences` numbers the rows in ascending order."""
    count = len(sequences)
    rows = torch.arange(count, dtype=torch.int32, device=sequences.device)
    begins = torch.searchsorted(sequences, sequences, out_int32=True)
    if window:
        begins = torch.maximum(begins, rows - (window - 1))
    ends = torch.searchsorted(sequences, sequences, out_int32=True, right=True)
    if ahead is not None:
        ends = torch.minimum(ends, rows + (1 + ahead))
    firsts = rows[::tile_rows]
    tiles = torch.stack([firsts, (count - firsts).clamp(max=tile_rows), firsts], 1)
    return AttentionMetadata(begins, ends, tiles, tile_rows, count)


def _view(arena: Tensor, value: Value) -> Tensor:
    typed = arena.view(getattr(torch, value.dtype))
    return typed.as_strided((value.rows, value.width), (value.stride, 1), value.offset_bytes // 4)
