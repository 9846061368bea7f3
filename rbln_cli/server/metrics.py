"""The Prometheus metrics that /metrics reports."""

from collections.abc import Sized
from functools import partial

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from rbln_cli.engine.protocols import SchedulerStats
from rbln_cli.engine.reply import Reply

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_SCHEDULER_GAUGES = {
    "running": ("sequences_running", "Replies that the engine is working on."),
    "waiting": ("sequences_waiting", "Replies that wait for a row of the batch, or for blocks."),
    "used_blocks": ("kv_cache_blocks_used", "Blocks that running replies hold."),
    "num_blocks": ("kv_cache_blocks", "Blocks in all."),
}


class Metrics:
    def __init__(self, queue: Sized) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        counter = partial(Counter, namespace="rbln", registry=self._registry)
        gauge = partial(Gauge, namespace="rbln", registry=self._registry)
        self.scheduler_stats: dict[object, SchedulerStats] = {}  # each engine's, after a step
        self.requests = counter(
            "requests", "Requests to the API that have ended; 499 is a hang-up.", ["status"]
        )
        self.failed_streams = counter("failed_streams", "Streams that ended with an error event.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self._completion_tokens = counter("completion_tokens", "Tokens generated.")
        self._first_token = Histogram(
            "rbln_time_to_first_token_seconds",
            "From a request's arrival to a reply's first token.",
            registry=self._registry,
            buckets=_SECONDS,
        )
        gauge("queue_length", "Requests that are running or waiting.").set_function(queue.__len__)
        for field, (name, description) in _SCHEDULER_GAUGES.items():
            gauge(name, description).set_function(partial(self._scheduler_stat, field))

    def _scheduler_stat(self, field: str) -> float:
        return sum(getattr(stats, field) for stats in list(self.scheduler_stats.values()))

    def count_tokens(self, reply: Reply, counted: int) -> None:
        """`counted` of the reply's tokens are in the totals already."""
        if reply.token_ids and not counted:
            self._first_token.observe(reply.first_token_at - reply.started)
            self.prompt_tokens.inc(len(reply.prompt.token_ids))
            self._cached_tokens.inc(reply.cached_tokens)
        self._completion_tokens.inc(len(reply.token_ids) - counted)

    def render(self) -> bytes:
        return generate_latest(self._registry)
