"""Plans a graph's memory: each value gets an offset in one arena, which is reused once it dies."""

from collections.abc import Callable, Mapping

import torch

from rbln_cli.compiler.capture import Node, Trace, View
from rbln_cli.compiler.weights import WeightPlan
from rbln_cli.graph import Extent, Graph, Op, Value
from rbln_cli.units import round_up

CACHE_LINE_BYTES = 64


def lay_out(
    trace: Trace, weights: WeightPlan, name: str, capacities: Mapping[Extent, int]
) -> Graph:
    def rows(node: Node) -> int:
        return node.rows if isinstance(node.rows, int) else capacities[node.rows]

    def size_bytes(node: Node) -> int:
        return round_up(4 * rows(node) * _stride(node), CACHE_LINE_BYTES)

    offsets, arena_bytes = _allocate(trace, size_bytes)
    values: dict[Value, int] = {}  # each one's index in the graph

    def value_index(view: View) -> int:
        node = view.node
        value = Value(
            offset_bytes=offsets[node] + 4 * view.start,
            rows=rows(node),
            width=view.width,
            stride=_stride(node),
            dtype="float32" if node.dtype == torch.float32 else "int32",
            extent=None if isinstance(node.rows, int) else node.rows,
        )
        return values.setdefault(value, len(values))

    inputs = {name: value_index(node.whole()) for name, node in trace.inputs.items()}
    ops = [
        Op(
            kind=node.kind,
            inputs={name: value_index(view) for name, view in node.inputs.items()},
            out=value_index(node.whole()),
            tensors=weights.names[node],
            attributes=node.attributes | weights.attributes[node],
            parts=weights.parts[node],
        )
        for node in trace.nodes
    ]
    outputs = {name: value_index(view) for name, view in trace.outputs.items()}
    return Graph(name, arena_bytes, inputs, outputs, list(values), ops)


def _allocate(trace: Trace, size_bytes: Callable[[Node], int]) -> tuple[dict[Node, int], int]:
    """Each node's offset, by first fit among the live ones, and the size of the arena."""
    nodes = [*trace.inputs.values(), *trace.nodes]
    last_use = {view.node: i for i, node in enumerate(trace.nodes) for view in node.inputs.values()}
    outputs = dict.fromkeys(view.node for view in trace.outputs.values())
    offsets: dict[Node, int] = {}
    live: list[Node] = []
    for index, node in enumerate(nodes, start=-len(trace.inputs)):  # the first op's index is 0
        live = [other for other in live if last_use.get(other, 0) >= index]
        if node not in outputs:
            offset = 0
            for other in sorted(live, key=offsets.__getitem__):
                if offset + size_bytes(node) <= offsets[other]:
                    break
                offset = offsets[other] + size_bytes(other)
            offsets[node] = offset
            live.append(node)
    # Outputs go last. Logits have room for every row, and unwanted rows' pages stay untouched.
    end = max(offset + size_bytes(node) for node, offset in offsets.items())
    for node in outputs:
        offsets[node] = end
        end += size_bytes(node)
    return offsets, end


def _stride(node: Node) -> int:
    """Rows start on cache lines, and not a whole page apart, where they would share a cache set."""
    if node.width < 16:
        return node.width
    stride = round_up(node.width, 16)
    return stride + 16 if stride % 256 == 0 else stride


def touched_bytes(graph: Graph, wanted: int) -> int:
    """How much of the arena a step uses when it wants this many rows of logits."""
    if "logits" not in graph.outputs:
        return graph.arena_bytes
    logits = graph.values[graph.outputs["logits"]]
    # Logits that are capped or scaled are in the arena twice, and the first may share its start.
    copies = [v for v in graph.values if (v.extent, v.width) == (logits.extent, logits.width)]
    others = [value for value in graph.values if value not in copies]

    def end(value: Value, rows: int) -> int:
        return value.offset_bytes + 4 * min(rows, value.rows) * value.stride

    untouched = 0
    for copy in copies:
        last = end(copy, copy.rows)
        shared = (end(other, other.rows) for other in others if other.offset_bytes < last)
        untouched += max(0, last - max([end(copy, wanted), *shared]))
    return graph.arena_bytes - untouched
