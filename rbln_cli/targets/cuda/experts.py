"""A mixture of experts, as `ops.experts` defines it, on the packed weights.

A choice is one row and one of its experts. Prefill groups the choices by expert, and waits for the
device to learn the groups' sizes. A decode step must keep its shapes for a CUDA graph, so there
each choice reads its own expert's weights. Neither reads an expert that no row chose.
"""

from typing import cast

import torch
from torch import Tensor

from rbln_cli.graph import Graph, Op
from rbln_cli.models import ops
from rbln_cli.targets.cuda.operands import LinearStack
from rbln_cli.targets.cuda.torch_backend import TorchBackend
from rbln_cli.targets.cuda.weights import Weights


class Experts:
    def __init__(self, op: Op, graph: Graph, weights: Weights, backend: TorchBackend) -> None:
        hidden, inner = graph.values[op.out].width, int(op.attributes["intermediate_size"])
        count = graph.values[op.inputs["logits"]].width
        self._backend = backend
        self._gate_up = weights.stack(op, "gate_up", count, 2 * inner, hidden)
        self._down = weights.stack(op, "down", count, hidden, inner)
        self._scales = weights.optional(op, "scales")
        self._top_k = int(op.attributes["top_k"])
        self._normalize = bool(op.attributes.get("normalize"))
        self._activate = ops.ACTIVATIONS[str(op.attributes["activation"])]
        self._limit = cast(float | None, op.attributes.get("limit"))

    def run(self, x: Tensor, logits: Tensor, is_decode: bool, out: Tensor) -> None:
        weights, chosen = logits.softmax(-1).topk(self._top_k)
        if self._normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        if self._scales is not None:
            weights = weights * self._scales[chosen]
        experts = chosen.flatten()
        order = torch.arange(len(experts), device=x.device) if is_decode else experts.argsort()
        sizes = None if is_decode else experts.bincount().tolist()

        both = self._project(x[order // self._top_k], self._gate_up, experts, sizes)
        gates, ups = both[:, ::2], both[:, 1::2]
        if (limit := self._limit) is not None:
            gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit) + 1
        results = self._project(self._activate(gates) * ups, self._down, experts, sizes)
        if not is_decode:
            results = results[order.argsort()]
        out.copy_((results.unflatten(0, chosen.shape) * weights[..., None]).sum(1))

    def _project(
        self, x: Tensor, stack: LinearStack, experts: Tensor, sizes: list[int] | None
    ) -> Tensor:
        """`x` has a row for each choice: in the order of `experts`, or in groups of `sizes`."""
        out = x.new_empty(len(x), stack.stride)
        if sizes is None:
            self._backend.stacked_linear(x, stack, experts, out)
        else:
            groups = zip(x.split(sizes), out.split(sizes), strict=True)
            for expert, (rows, results) in enumerate(groups):
                if len(rows):
                    self._backend.linear(rows, stack.linear(expert), None, None, results)
        return out[:, : stack.outputs]
