"""What /metrics tells Prometheus."""

from collections.abc import Callable
from functools import partial

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from rbln_cli.engine.protocols import Occupancy
from rbln_cli.engine.reply import Reply

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_LOAD = {
    "running": ("sequences_running", "Replies that the engine is working on."),
    "waiting": ("sequences_waiting", "Replies that wait for a row of the batch, or for blocks."),
    "used_blocks": ("kv_cache_blocks_used", "Blocks that running replies hold."),
    "num_blocks": ("kv_cache_blocks", "Blocks in all."),
}


class Metrics:
    def __init__(self, in_hand: Callable[[], int]) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        counter = partial(Counter, namespace="rbln", registry=self._registry)
        gauge = partial(Gauge, namespace="rbln", registry=self._registry)
        self.load = Occupancy()  # the engine's, after its last step
        self.requests = counter(
            "requests", "Requests to /v1 that have ended; 499 is a hang-up.", ["status"]
        )
        self.prompt_tokens = counter("prompt_tokens", "Tokens read, cached ones included.")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self._completion_tokens = counter("completion_tokens", "Tokens written.")
        self._first_token = Histogram(
            "rbln_time_to_first_token_seconds",
            "From a request's arrival to a reply's first token.",
            registry=self._registry,
            buckets=_SECONDS,
        )
        gauge("queue_length", "Requests in hand, running or waiting.").set_function(in_hand)
        for field, (name, meaning) in _LOAD.items():
            gauge(name, meaning).set_function(partial(self._of_load, field))

    def _of_load(self, field: str) -> float:
        return getattr(self.load, field)

    def count_tokens(self, reply: Reply, counted: int) -> None:
        if reply.token_ids and not counted:
            self._first_token.observe(reply.first_token_at - reply.started)
            self.prompt_tokens.inc(len(reply.prompt.token_ids))
            self._cached_tokens.inc(reply.cached_tokens)
        self._completion_tokens.inc(len(reply.token_ids) - counted)

    def render(self) -> bytes:
        return generate_latest(self._registry)
