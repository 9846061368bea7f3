"""Passes that fold ops into their neighbours, so that each activation is read and written once."""

from collections import Counter, defaultdict
from collections.abc import Callable

from rbln_cli.artifact.packing import part_starts
from rbln_cli.compiler.capture import Node, Trace, View, Weight

Sole = Callable[[View], Node | None]  # a view's node, if nothing else reads that node


def prune(trace: Trace, keep: Callable[[str], bool]) -> None:
    """Drops the outputs not to be kept, and every op and input that only they needed."""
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


def _rewrite(trace: Trace, rule: Callable[[Node, Sole], list[Node]]) -> None:
    """A rule changes a node in place, and returns the nodes that it absorbed."""
    views = [view for node in trace.nodes for view in node.inputs.values()]
    readers = Counter(view.node for view in [*views, *trace.outputs.values()])

    def sole(view: View) -> Node | None:
        return view.node if readers[view.node] == 1 and view == view.node.whole() else None

    absorbed = {gone for node in trace.nodes for gone in rule(node, sole)}
    trace.nodes = [node for node in trace.nodes if node not in absorbed]


def _become(node: Node, other: Node) -> None:
    node.kind, node.inputs = other.kind, dict(other.inputs)
    node.weights, node.attributes = dict(other.weights), dict(other.attributes)


def _is_plain_linear(node: Node) -> bool:
    return node.kind == "linear" and not node.attributes and "residual" not in node.inputs


def _joined_weights(nodes: list[Node]) -> dict[str, list[Weight]]:
    return {name: [node.weights[name][0] for node in nodes] for name in nodes[0].weights}


def _fold_activation(node: Node, sole: Sole) -> list[Node]:
    if node.kind != "activate" or node.attributes["scale"] != 1:
        return []
    linear, activation = sole(node.inputs["x"]), node.attributes["activation"]
    if not linear or not _is_plain_linear(linear):
        return []
    _become(node, linear)
    node.attributes["activation"] = activation
    return [linear]


def _fold_gate(node: Node, sole: Sole) -> list[Node]:
    if node.kind != "multiply":
        return []
    gate, up = sole(node.inputs["x"]), sole(node.inputs["y"])
    if not (gate and up and gate.kind == "linear" and _is_plain_linear(up)):
        return []
    if gate.inputs != up.inputs or gate.weights.keys() != up.weights.keys():
        return []
    _become(node, gate)
    node.weights = _joined_weights([gate, up])
    node.attributes["gated"] = True
    return [gate, up]


def _fold_residual(node: Node, sole: Sole) -> list[Node]:
    if node.kind != "add":
        return []
    residual, update = node.inputs["x"], sole(node.inputs["y"])
    if not update or update.kind not in ("linear", "rms_norm", "layer_norm"):
        return []
    if "residual" in update.inputs or update.rows != node.rows:
        return []
    _become(node, update)
    node.inputs["residual"] = residual
    return [update]


def _join_siblings(trace: Trace) -> None:
    """Linears over one input, such as q, k and v, become one whose output is read in slices."""
    families = defaultdict(list)
    for node in filter(_is_plain_linear, trace.nodes):
        families[node.inputs["x"], "bias" in node.weights].append(node)
    moved: dict[Node, View] = {}
    for first, *rest in (nodes for nodes in families.values() if len(nodes) > 1):
        widths = [node.width for node in (first, *rest)]
        for node, start in zip((first, *rest), part_starts(widths), strict=True):
            moved[node] = View(first, start, node.width)
        first.weights = _joined_weights([first, *rest])
        first.width = moved[rest[-1]].start + widths[-1]
    trace.nodes = [node for node in trace.nodes if node not in moved or moved[node].node is node]
    for views in (trace.outputs, *(node.inputs for node in trace.nodes)):
        for name, view in views.items():
            if whole := moved.get(view.node):
                views[name] = View(whole.node, whole.start + view.start, view.width)
