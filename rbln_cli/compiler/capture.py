"""Traces a module with torch.fx, on meta tensors, into nodes that the passes can rewrite."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx, nn

from rbln_cli.artifact.signature import TensorSpec
from rbln_cli.artifact.tensors import Array
from rbln_cli.graph import Attribute, Extent
from rbln_cli.models import ops
from rbln_cli.models.layers import Sensitivity


@dataclass(frozen=True)
class Weight:
    """A parameter or a buffer, by its name in the model."""

    name: str
    shape: tuple[int, ...]
    sensitivity: Sensitivity
    axes: tuple[int, ...] | None = None  # the permutation that gives [outputs..., inputs...]
    first_row: int | None = None  # if it is only as many rows of its tensor as `shape` says

    def of(self, tensors: Mapping[str, Array]) -> Array:
        tensor, first = tensors[self.name], self.first_row
        return tensor if first is None else tensor[first : first + self.shape[0]]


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
        """For a linear, an embed or a convolution. A fused linear has the highest of its parts."""
        return max(weight.sensitivity for weight in self.weights["weight"])

    def whole(self) -> "View":
        return View(self, 0, self.width)


@dataclass(frozen=True)
class View:
    """A range of columns of a node's output."""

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
    """Each weight's name is `role`, a dot, and its path in the module."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    trace = Trace({}, [], {})
    operands: dict[fx.Node, Any] = {}  # a View or a Weight
    examples: dict[fx.Node, torch.Tensor] = {}  # meta tensors, from which the ops infer shapes
    for step in _Tracer(autowrap_modules=(ops,)).trace(module).nodes:
        if step.op == "placeholder":
            if step.args and step.target not in inputs:  # optional, and not read by this model
                continue
            spec = inputs[step.target]
            rows = spec.rows if isinstance(spec.rows, int) else 2
            dtype = getattr(torch, spec.dtype)
            examples[step] = torch.empty(rows, spec.width, dtype=dtype, device="meta")
            trace.inputs[step.target] = Node("input", spec.rows, spec.width, dtype)
            operands[step] = trace.inputs[step.target].whole()
        elif step.op == "get_attr":
            example = examples[step] = tensors[step.target].to("meta")
            owner = module.get_submodule(step.target.rpartition(".")[0])
            sensitivity = getattr(owner, "sensitivity", Sensitivity.LOW)
            operands[step] = Weight(f"{role}.{step.target}", tuple(example.shape), sensitivity)
        elif step.op == "output":
            trace.outputs = {name: operands[out] for name, out in step.args[0].items()}
        else:
            assert step.target is getattr(ops, step.target.__name__), "only ops may touch tensors"
            call = inspect.signature(step.target).bind(*step.args, **step.kwargs)
            call.apply_defaults()
            examples[step] = step.target(**fx.map_arg(call.arguments, examples.__getitem__))
            arguments = dict(fx.map_arg(call.arguments, operands.__getitem__))
            if step.target is ops.slice_columns:
                x = arguments["x"]
                operands[step] = View(x.node, x.start + arguments["start"], arguments["count"])
            elif step.target is ops.slice_rows and isinstance(arguments["x"], Weight):
                shape = tuple(examples[step].shape)
                operands[step] = replace(arguments["x"], shape=shape, first_row=arguments["start"])
            else:
                trace.nodes.append(_node(step.target.__name__, arguments, examples[step]))
                operands[step] = trace.nodes[-1].whole()
    return trace


def as_matrix(tensor: Array, axes: tuple[int, ...] | None, depth: int) -> Array:
    """A linear's stored weight, with a row for each output."""
    return (tensor.transpose(axes) if axes else tensor).reshape(-1, depth)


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
    # An op has as many rows as its index, or else its first input. That count may be dynamic.
    row_source = node.inputs.get("index") or next(iter(node.inputs.values()), None)
    if row_source and isinstance(row_source.node.rows, str):
        node.rows = row_source.node.rows
    return node
