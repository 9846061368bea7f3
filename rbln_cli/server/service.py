"""Handles the routes' requests, each with the model that it names.

Anything slow runs in a thread pool. Each kind of slow work has its own pool, so an ordinary request
never waits behind it.
"""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar

import msgspec
from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from rbln_cli.engine.job import Floats
from rbln_cli.engine.reply import Reply
from rbln_cli.server import limits
from rbln_cli.server.batching import Batcher, EncoderJob
from rbln_cli.server.embeddings import EmbeddingRequest
from rbln_cli.server.fields import StructT, parse_body
from rbln_cli.server.metrics import Metrics
from rbln_cli.server.middleware import RequestState, as_api_error, json_response, note_header
from rbln_cli.server.models import Servable, Served, find_named, find_suitable
from rbln_cli.server.requests import GenerationRequest
from rbln_cli.server.rerank import RerankRequest
from rbln_cli.server.responses import Json, ResponseBuilder
from rbln_cli.server.turns import Turns
from rbln_cli.server.worker import Cursor, ReplyGroup, Worker, too_many_logprobs
from rbln_cli.tasks.chat import Model

T = TypeVar("T")
Pool = Literal["small", "large", "images", "schemas", "responses", "encoder"]
POOL_THREADS: dict[Pool, int] = {
    "small": 4,
    "large": 3,
    "images": 3,  # each may hold all the pixels of a request
    "schemas": 4,
    "responses": 3,
    "encoder": 1,  # so that batches run in order of arrival
}
MAX_INLINE_LOGPROBS = 64  # tokens whose log-probabilities the event loop encodes itself
SILENCE_SECONDS = 1  # after which a stream that is making tokens sends a comment
MAX_SMALL_RESULTS = 16  # an encoder's, that are encoded in the pool "small"
_DESCRIPTION_NOTE = "A schema's description is not shown to the model; put it in a message"


class Service:
    def __init__(self, served: dict[str, Served], truncate: bool = False) -> None:
        self.served, self._truncate = served, truncate
        self._created = int(time.time())
        self.queue: set[RequestState] = set()
        self.metrics = Metrics(self.queue)
        self._pools = {pool: ThreadPoolExecutor(size, pool) for pool, size in POOL_THREADS.items()}
        self._workers: dict[str, Worker] = {}  # these two are by a model's own name
        self._batchers: dict[str, Batcher] = {}

    def start(self) -> None:
        """Called on the event loop."""
        turns_by_target: dict[str, Turns] = defaultdict(Turns)
        for base, model in {served.base: served.model for served in self.served.values()}.items():
            turns = turns_by_target[model.manifest.target]
            if isinstance(model, Model):
                self._workers[base] = Worker(model, self.metrics, turns)
            else:
                self._batchers[base] = Batcher(turns)

    def stop(self) -> None:
        for worker in self._workers.values():
            worker.stop()

    def check_health(self) -> None:
        for worker in self._workers.values():
            worker.check_health()

    def describe(self, name: str) -> Json:
        served = find_named(self.served, name)
        record = {"id": name, "object": "model", "created": self._created, "owned_by": "rbln"}
        return record | {"parent": served.base if served.adapter else None}

    async def generate(
        self, state: RequestState, struct: type[GenerationRequest], builder: type[ResponseBuilder]
    ) -> Response:
        find_suitable(self.served, None, Model)  # before the body is parsed
        request, pool = await self._parse(state, struct)
        served = find_suitable(self.served, request.model, Model)
        model = served.model
        assert isinstance(model, Model)
        worker, is_streamed = self._workers[served.base], request.stream
        worker.check_health()
        if request.has_images():
            pool = "images"
        elif request.has_schema():
            pool = "schemas"
        replies = await self._run_in(pool, _prepare, model, served.adapter, request, state.arrived)
        response = builder(served.name, replies, request, model.prompts.tokenizer)
        num_logprobs = sum(reply.num_prompt_logprobs for reply in replies)
        if num_logprobs > limits.MAX_LOGPROBS:
            raise too_many_logprobs()
        notes = list(replies[0].prompt.notes)
        if request.has_schema_description():
            notes.append(_DESCRIPTION_NOTE)
        headers = note_header(notes)
        holds_calls = bool(getattr(request, "tools", None))
        del request  # it may be as large as its body
        state.size_bytes = 0
        group = ReplyGroup(replies, state.leave_queue, num_logprobs)
        if is_streamed:
            return _Stream(worker, group, self._events(group, response, holds_calls), headers)
        try:
            worker.submit(group)
            async for _ in group.progress():
                pass
        finally:
            group.cancelled = True
        record = await self._encode(response, response.whole, group.latest)
        return json_response(record, headers=headers)

    async def _events(
        self, group: ReplyGroup, response: ResponseBuilder, holds_calls: bool
    ) -> AsyncIterator[bytes]:
        def new_events(cursors: list[Cursor]) -> bytes:
            return b"".join(map(_event, response.chunks(cursors)))

        last_sent = time.monotonic()
        try:
            async for cursors in group.progress():
                events = await self._encode(response, new_events, cursors)
                # A tool call is held back until it is whole, and a silent stream would time out.
                if events or (holds_calls and time.monotonic() - last_sent > SILENCE_SECONDS):
                    yield events or b": generating\n\n"
                    last_sent = time.monotonic()
        except Exception as error:
            self.metrics.failed_streams.inc()
            yield _event(as_api_error(error).body())
            return
        yield b"".join(map(_event, response.closing_chunks())) + b"data: [DONE]\n\n"

    async def _encode(
        self, response: ResponseBuilder, encode: Callable[[list[Cursor]], T], cursors: list[Cursor]
    ) -> T:
        if response.unsent_logprobs(cursors) <= MAX_INLINE_LOGPROBS:
            return encode(cursors)
        return await self._run_in("responses", encode, cursors)

    async def encode(
        self,
        state: RequestState,
        struct: type[EmbeddingRequest | RerankRequest],
        kind: type[Servable],
    ) -> Response:
        """For the routes of encoders. `kind` is the class of model that the route needs."""
        find_suitable(self.served, None, kind)
        request: Any
        request, pool = await self._parse(state, struct)
        name, model, base, adapter = find_suitable(self.served, request.model, kind)
        job: EncoderJob = await self._run_in(pool, request.to_job, model, adapter, self._truncate)
        waiting = deque(job.inputs)
        results: list[Floats] = []
        while waiting:
            results.extend(
                await self._run_in("encoder", self._batchers[base].run_next, job, waiting)
            )
        tokens = sum(len(text.token_ids) for text in job.inputs)
        self.metrics.prompt_tokens.inc(tokens)
        state.leave_queue()
        pool = "small" if len(results) <= MAX_SMALL_RESULTS else "responses"
        record = await self._run_in(pool, job.response, name, results, tokens)
        cut = f"{job.num_truncated} of {len(results)} inputs were cut to the model's limit"
        return json_response(record, headers=note_header([cut] if job.num_truncated else []))

    async def _parse(self, state: RequestState, struct: type[StructT]) -> tuple[StructT, Pool]:
        pool: Pool = "small" if state.size_bytes <= limits.SMALL_BODY_BYTES else "large"
        pieces, state.body = state.body, []  # so that the bytes are freed once they are parsed
        return await self._run_in(pool, parse_body, pieces, struct), pool

    async def _run_in(self, pool: Pool, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._pools[pool].submit(function, *arguments))


def _prepare(
    model: Model, adapter: str | None, request: GenerationRequest, arrived: float
) -> list[Reply]:
    replies = []
    for task_request in request.to_task_requests(model, adapter):
        replies += model.prepare_choices(task_request, request.n, arrived)
    for reply in replies:
        if request.echoes() and reply.logprobs is not None:
            reply.score_prompt()
    for placeholder in replies[0].prompt.placeholders:
        _ = placeholder.digest  # cached now, so that the worker need not hash the pixels
    return replies


def _event(record: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(record)


class _Stream(StreamingResponse):
    """Server-sent events. The replies are cancelled when the response ends, for any reason."""

    def __init__(
        self, worker: Worker, group: ReplyGroup, body: AsyncIterator[bytes], headers: dict[str, str]
    ) -> None:
        super().__init__(body, 200, {"cache-control": "no-cache"} | headers, "text/event-stream")
        self._worker, self._group = worker, group

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._worker.submit(self._group)
            await self.stream_response(send)
        finally:
            self._group.cancelled = True
