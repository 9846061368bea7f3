"""Time by op, and a trace in the JSON format that Perfetto opens."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rbln_cli.bench.base import Bench
from rbln_cli.engine.executor import OpEvent
from rbln_cli.errors import RblnError
from rbln_cli.tasks.base.model import LoadedModel

PROFILED_TOKENS = 32  # a longer reply would only make the trace larger


def check_profilable(model: LoadedModel[Any]) -> None:
    if not hasattr(model.runner, "executor"):
        raise RblnError(
            f"target {model.manifest.target} cannot honour --profile, since its graphs hide their "
            "ops; use --activate-profiler for the vendor's profiler"
        )


def record(benches: Sequence[Bench[Any]]) -> list[OpEvent]:
    """Runs each case again: timing each op costs a little, which no result should include."""
    executor: Any = benches[0].model.runner.executor
    events: list[OpEvent] = []
    executor.events = events
    try:
        for bench in benches:
            bench.sample(min(bench.case.new_tokens, PROFILED_TOKENS))
    finally:
        executor.events = None
    return events


def _label(event: OpEvent) -> str:
    """Linears are told apart by their weight, whichever layer they are in."""
    if event.op.kind != "linear":
        return event.op.kind
    return "linear " + re.sub(r"^.*\.[\d+]+\.(?=.*\.)|\.weight$", "", event.op.tensors["weight"])


def by_op(events: Sequence[OpEvent]) -> list[dict[str, Any]]:
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for event in events:
        times[event.graph][_label(event)].append(event.ended - event.started)
    return [
        {"graph": graph, "op": op, "calls": len(seconds), "total_ms": 1000 * sum(seconds)}
        | {"share": sum(seconds) / sum(map(sum, ops.values()))}
        for graph, ops in times.items()
        for op, seconds in sorted(ops.items(), key=lambda item: -sum(item[1]))
    ]


def trace(events: Sequence[OpEvent]) -> dict[str, Any]:
    spans = [
        {
            "name": _label(event),
            "cat": event.graph,
            "ph": "X",
            "pid": 1,
            "tid": 1,
            "ts": round(1e6 * (event.started - events[0].started), 3),
            "args": event.op.tensors,
            "dur": round(1e6 * (event.ended - event.started), 3),
        }
        for event in events
    ]
    return {"traceEvents": spans, "displayTimeUnit": "ms"}
