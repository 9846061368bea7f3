"""Binds a graph to a device's memory. Light ops run as their twins, and heavy ones on a backend."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rbln_cli.artifact.tensors import Array
from rbln_cli.graph import Extent, Graph, Op, Value
from rbln_cli.models import ops
from rbln_cli.targets.cuda.adapters import Bank
from rbln_cli.targets.cuda.caches import Cache
from rbln_cli.targets.cuda.operands import Backend, Heads, Linear, Sight
from rbln_cli.targets.cuda.plain import product_dtype, turned, widen
from rbln_cli.targets.cuda.weights import Weights


@dataclass
class Context:
    """What changes from step to step, besides the inputs."""

    counts: Mapping[Extent, int]
    bank: Bank | None = None
    adapters: Mapping[Extent | None, Tensor] = field(default_factory=dict)  # each row's number
    # For each cache's pool: the slots that this step's keys go to, and what its rows see.
    pools: Mapping[int, tuple[Tensor, Sight]] = field(default_factory=dict)


Run = Callable[..., None]  # takes the context, `out`, and the op's inputs by name


class Program:
    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        arena: Tensor,
        backend: Backend,
        dtype: torch.dtype,
        caches: Mapping[str, list[Cache]],
    ) -> None:
        """The graph has been checked. `dtype` is that of attention's products."""
        self.graph, self.weights, self.backend, self._dtype = graph, weights, backend, dtype
        self.views = [_view(arena, value) for value in graph.values]
        self._caches = {kind: iter(each) for kind, each in caches.items()}
        self._runs = [getattr(self, f"_bind_{op.kind}", self._bind_twin)(op) for op in graph.ops]

    def rows(self, index: int, counts: Mapping[Extent, int]) -> Tensor:
        extent = self.graph.values[index].extent
        return self.views[index][: counts[extent]] if extent else self.views[index]

    def upload(self, name: str, rows: Array, first: int = 0) -> None:
        view = self.views[self.graph.inputs[name]]
        view[first : first + len(rows)] = torch.from_numpy(np.require(rows, requirements="W"))

    def run(self, context: Context, after_each_op: Callable[[Op], None] | None = None) -> None:
        for op, run in zip(self.graph.ops, self._runs, strict=True):
            if len(out := self.rows(op.out, context.counts)):
                inputs = {
                    name: self.rows(index, context.counts) for name, index in op.inputs.items()
                }
                run(context, out, **inputs)
            if after_each_op:
                after_each_op(op)

    def _bind_twin(self, op: Op) -> Run:
        twin = getattr(ops, op.kind)
        known: dict[str, Any] = {name: self.weights.plain(t) for name, t in op.tensors.items()}
        known = {
            k: v
            for k, v in (known | op.attributes).items()
            if k in inspect.signature(twin).parameters
        }

        def run(_: Context, out: Tensor, **inputs: Tensor) -> None:
            out.copy_(twin(**inputs, **known))

        return run

    def _bind_linear(self, op: Op) -> Run:
        values, gated = self.graph.values, bool(op.attributes.get("gated"))
        outputs, extent = values[op.out].width * (1 + gated), values[op.out].extent
        matrix = self.weights.matrix(op, outputs, values[op.inputs["x"]].width)
        activation: Any = op.attributes.get("activation")
        linear = Linear(matrix, self.weights.bias(op, outputs), activation, gated)

        def run(context: Context, out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
            stack = context.bank.stack(op, outputs) if context.bank else None
            update = stack.update(x, context.adapters[extent]) if stack else None
            self.backend.linear(x, linear, update, residual, out)

        return run

    def _bind_embed(self, op: Op) -> Run:
        width, scale = self.graph.values[op.out].width, float(op.attributes["scale"])
        table = self.weights.matrix(op, int(op.attributes["count"]), width)

        def run(_: Context, out: Tensor, ids: Tensor, given: Tensor | None = None) -> None:
            rows = (
                turned(widen(table, ids[:, 0].clamp(min=0), torch.float32), table)[:, :width]
                * scale
            )
            out.copy_(rows if given is None else torch.where(ids < 0, given, rows))

        return run

    def _bind_convolution(self, op: Op) -> Run:
        outputs, inputs = (self.graph.values[index].width for index in (op.out, op.inputs["x"]))
        matrix, bias = self.weights.matrix(op, outputs, 9 * inputs), self.weights.bias(op, outputs)
        weight = matrix.values[:, : 9 * inputs].unflatten(1, (3, 3, inputs)).permute(0, 3, 1, 2)
        dtype = product_dtype(weight.dtype, weight.device)
        shape = int(op.attributes["columns"]), int(op.attributes["stride"])

        def run(_: Context, out: Tensor, x: Tensor) -> None:
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                out.copy_(ops.convolution(x.to(dtype), weight.to(dtype), None, *shape))
            if bias is not None:
                out += bias

        return run

    def _bind_rms_norm(self, op: Op) -> Run:
        weight: Any = self.weights.plain(op.tensors["weight"])
        bias = self.weights.plain(op.tensors.get("bias"))
        eps, offset = float(op.attributes["eps"]), float(op.attributes.get("offset", 0))

        def run(_: Context, out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
            self.backend.norm(x, weight, bias, eps, offset, residual, out)

        return run

    _bind_layer_norm = _bind_rms_norm

    def _bind_rotary(self, op: Op) -> Run:
        return lambda _, out, x, angles: self.backend.rotary(x, angles, out)

    def _heads(self, op: Op) -> Heads:
        own: Any = op.attributes
        return Heads(own["head_dim"], own["scale"], own.get("softcap"), self._dtype)

    def _bind_paged_attention(self, op: Op) -> Run:
        cache, heads = next(self._caches[op.kind]), self._heads(op)

        def run(
            context: Context, out: Tensor, q: Tensor, k: Tensor, v: Tensor, **_: Tensor
        ) -> None:
            slots, sight = context.pools[cache.pool]
            if len(k):
                self.backend.store(k, v, slots[: len(k)], cache.keys, cache.values)
            self.backend.attend(q, cache.keys, cache.values, sight, heads, out)

        return run

    _bind_cross_attention = _bind_paged_attention

    def _bind_attention(self, op: Op) -> Run:
        heads, window = self._heads(op), op.attributes.get("window")

        def run(
            _: Context,
            out: Tensor,
            q: Tensor,
            k: Tensor,
            v: Tensor,
            sequences: Tensor | None = None,
        ) -> None:
            if sequences is None:
                q, k, v = (
                    t.to(heads.dtype).unflatten(1, (-1, heads.head_dim)).transpose(0, 1)[None]
                    for t in (q, k, v)
                )
                found = F.scaled_dot_product_attention(q, k, v, scale=heads.scale)
                out.unflatten(1, (-1, heads.head_dim)).copy_(found[0].transpose(0, 1))
                return
            most = self.backend.max_tile_rows(q.shape[1] // k.shape[1], heads.head_dim)
            sight = _within(
                sequences[:, 0].contiguous(),
                bool(op.attributes.get("causal")),
                window,
                min(most, len(q)),
            )
            self.backend.attend(q, k, v, sight, heads, out)

        return run


def _within(sequences: Tensor, causal: bool, window: Any, tile_rows: int) -> Sight:
    """Each row sees its own sequence. Their numbers rise."""
    count = len(sequences)
    rows = torch.arange(count, dtype=torch.int32, device=sequences.device)
    begins = torch.searchsorted(sequences, sequences, out_int32=True)
    begins = torch.maximum(begins, rows - (window - 1)) if window else begins
    ends = (
        rows + 1 if causal else torch.searchsorted(sequences, sequences, out_int32=True, right=True)
    )
    firsts = rows[::tile_rows]
    tiles = torch.stack([firsts, (count - firsts).clamp(max=tile_rows), firsts], 1)
    return Sight(begins, ends, tiles, tile_rows, count)


def _view(arena: Tensor, value: Value) -> Tensor:
    typed = arena.view(getattr(torch, value.dtype))
    return typed.as_strided((value.rows, value.width), (value.stride, 1), value.offset_bytes // 4)
