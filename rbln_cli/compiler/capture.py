"""Traces a module, on meta tensors, into a list of nodes that the passes can rewrite."""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx, nn

from rbln_cli.artifact.signature import TensorSpec
from rbln_cli.graph import Attribute, Extent
from rbln_cli.models import ops
from rbln_cli.models.layers import Sensitivity


@dataclass(frozen=True)
class Weight:
    """A parameter or a buffer, by its name in the model."""

    name: str
    shape: tuple[int, ...]
    sensitivity: Sensitivity
    axes: tuple[int, ...] | None = None


@dataclass(eq=False)
class Node:
    kind: str  # an op, or "input"
    rows: int | Extent
    width: int
    dtype: torch.dtype = torch.float32
    inputs: dict[str, "View"] = field(default_factory=dict)
    # A list, because a fused linear has a weight and a bias for each of its parts.
    weights: dict[str, list[Weight]] = field(default_factory=dict)
    attributes: dict[str, Attribute] = field(default_factory=dict)

    @property
    def sensitivity(self) -> Sensitivity:
        """That of a linear, an embed or a convolution. A fused linear has its parts' highest."""
        return max(weight.sensitivity for weight in self.weights["weight"])

    def whole(self) -> "View":
        return View(self, 0, self.width)


@dataclass(frozen=True)
class View:
    """Some neighbouring columns of a node's output."""

    node: Node
    start: int
    width: int


@dataclass
class Trace:
    inputs: dict[str, Node]
    nodes: list[Node]
    outputs: dict[str, View]


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return False


def capture(module: nn.Module, role: str, inputs: dict[str, TensorSpec]) -> Trace:
    """`role` starts the name of each weight."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    trace = Trace({}, [], {})
    found: dict[fx.Node, Any] = {}  # a View or a Weight
    examples: dict[fx.Node, torch.Tensor] = {}
    for step in _Tracer(autowrap_modules=(ops,)).trace(module).nodes:
        if step.op == "placeholder":
            given = inputs[step.target]
            rows, dtype = (
                given.rows if isinstance(given.rows, int) else 2,
                getattr(torch, given.dtype),
            )
            examples[step] = torch.empty(rows, given.width, dtype=dtype, device="meta")
            trace.inputs[step.target] = Node("input", given.rows, given.width, dtype)
            found[step] = trace.inputs[step.target].whole()
        elif step.op == "get_attr":
            examples[step] = tensors[step.target].to("meta")
            owner = module.get_submodule(step.target.rpartition(".")[0])
            sensitivity = getattr(owner, "sensitivity", Sensitivity.LOW)
            found[step] = Weight(f"{role}.{step.target}", tuple(examples[step].shape), sensitivity)
        elif step.op == "output":
            trace.outputs = {name: found[out] for name, out in step.args[0].items()}
        else:
            assert step.target is getattr(ops, step.target.__name__), "only ops may touch tensors"
            call = inspect.signature(step.target).bind(*step.args, **step.kwargs)
            call.apply_defaults()
            examples[step] = step.target(**fx.map_arg(call.arguments, examples.__getitem__))
            arguments = {
                k: found[v] if isinstance(v, fx.Node) else v for k, v in call.arguments.items()
            }
            if step.target is ops.slice_columns:
                x = arguments["x"]
                found[step] = View(x.node, x.start + arguments["start"], arguments["count"])
            else:
                trace.nodes.append(_node(step.target.__name__, arguments, examples[step]))
                found[step] = trace.nodes[-1].whole()
    return trace


def _node(kind: str, arguments: dict[str, Any], example: torch.Tensor) -> Node:
    node = Node(kind, example.shape[0], example.shape[1], example.dtype)
    axes = (0, 2, 3, 1) if kind == "convolution" else arguments.pop("axes", None)
    for name, argument in arguments.items():
        if isinstance(argument, View):
            node.inputs[name] = argument
        elif isinstance(argument, Weight):
            node.weights[name] = [replace(argument, axes=axes if name == "weight" else None)]
        elif argument is not None:
            node.attributes[name] = argument
    leader = node.inputs.get("index") or next(iter(node.inputs.values()), None)
    if leader and isinstance(leader.node.rows, str):
        node.rows = leader.node.rows
    return node
