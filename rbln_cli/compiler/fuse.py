"""Passes that fold ops into their neighbours, so that each activation is read and written once."""

from collections import Counter, defaultdict
from collections.abc import Callable

from rbln_cli.artifact.packing import part_starts
from rbln_cli.compiler.capture import Node, Trace, View, Weight
from rbln_cli.models.layers import Sensitivity

# Gives a view's node if the view is all of it and its only use, so that the node can be absorbed.
Absorbable = Callable[[View], Node | None]


def prune(trace: Trace, keep: Callable[[str], bool]) -> None:
    """Drops the outputs that `keep` rejects, and every op and input that only they needed."""
    trace.outputs = {name: view for name, view in trace.outputs.items() if keep(name)}
    needed = {view.node for view in trace.outputs.values()}
    for node in reversed(trace.nodes):
        if node in needed:
            needed.update(view.node for view in node.inputs.values())
    trace.nodes = [node for node in trace.nodes if node in needed]
    trace.inputs = {name: node for name, node in trace.inputs.items() if node in needed}


def fuse(trace: Trace) -> None:
    for rule in (_fold_activation, _fold_gate, _fold_residual):
        _rewrite(trace, rule)
    _join_siblings(trace)


def _rewrite(trace: Trace, rule: Callable[[Node, Absorbable], list[Node]]) -> None:
    """A rule changes a node in place, and returns the nodes that it absorbed."""
    views = [view for node in trace.nodes for view in node.inputs.values()]
    uses = Counter(view.node for view in [*views, *trace.outputs.values()])

    def absorbable(view: View) -> Node | None:
        return view.node if uses[view.node] == 1 and view == view.node.whole() else None

    absorbed = {other for node in trace.nodes for other in rule(node, absorbable)}
    trace.nodes = [node for node in trace.nodes if node not in absorbed]


def _copy_op(source: Node, target: Node) -> None:
    target.kind, target.inputs = source.kind, dict(source.inputs)
    target.weights, target.attributes = dict(source.weights), dict(source.attributes)


def _is_plain_linear(node: Node) -> bool:
    return node.kind == "linear" and not node.attributes and "residual" not in node.inputs


def _joined_weights(nodes: list[Node]) -> dict[str, list[Weight]]:
    return {name: [node.weights[name][0] for node in nodes] for name in nodes[0].weights}


def _fold_activation(node: Node, absorbable: Absorbable) -> list[Node]:
    if node.kind != "activate" or node.attributes["scale"] != 1:
        return []
    linear = absorbable(node.inputs["x"])
    if not linear or not _is_plain_linear(linear):
        return []
    activation = node.attributes["activation"]
    _copy_op(linear, node)
    node.attributes["activation"] = activation
    return [linear]


def _fold_gate(node: Node, absorbable: Absorbable) -> list[Node]:
    if node.kind != "multiply":
        return []
    gate, up = absorbable(node.inputs["x"]), absorbable(node.inputs["y"])
    if not (gate and up and gate.kind == "linear" and _is_plain_linear(up)):
        return []
    if gate.inputs != up.inputs or gate.weights.keys() != up.weights.keys():
        return []
    _copy_op(gate, node)
    node.weights = _joined_weights([gate, up])
    node.attributes["gated"] = True
    return [gate, up]


def _fold_residual(node: Node, absorbable: Absorbable) -> list[Node]:
    if node.kind != "add":
        return []
    residual = node.inputs["x"]
    update = absorbable(node.inputs["y"])
    if not update or update.kind not in ("linear", "convolution", "rms_norm", "layer_norm"):
        return []
    if "residual" in update.inputs or (update.rows, update.width) != (node.rows, node.width):
        return []
    _copy_op(update, node)
    node.inputs["residual"] = residual
    return [update]


def _join_siblings(trace: Trace) -> None:
    """Linears over one input, such as q, k and v, become one whose output is read in slices."""
    groups = defaultdict(list)
    for node in filter(_is_plain_linear, trace.nodes):
        is_unquantized = node.sensitivity >= Sensitivity.HIGH
        groups[node.inputs["x"], "bias" in node.weights, is_unquantized].append(node)
    slices: dict[Node, View] = {}  # where each sibling's output now is
    for siblings in groups.values():
        if len(siblings) > 1:
            joined, last = siblings[0], siblings[-1]
            starts = part_starts([node.width for node in siblings])
            for node, start in zip(siblings, starts, strict=True):
                slices[node] = View(joined, start, node.width)
            joined.weights = _joined_weights(siblings)
            joined.width = slices[last].start + last.width
    trace.nodes = [node for node in trace.nodes if node not in slices or slices[node].node is node]
    for views in (trace.outputs, *(node.inputs for node in trace.nodes)):
        for name, view in views.items():
            if part := slices.get(view.node):
                views[name] = View(part.node, part.start + view.start, view.width)
