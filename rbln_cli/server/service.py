"""Handles the routes' requests, each with the model that it names.

Anything slow runs in a thread pool. Each kind of slow work has its own pool, so an ordinary request
never waits behind it.
"""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from rbln_cli.engine.job import Floats
from rbln_cli.engine.reply import Reply
from rbln_cli.errors import RblnError, suggest
from rbln_cli.server import limits, responses
from rbln_cli.server.embeddings import EmbeddingBatcher
from rbln_cli.server.fields import StructT, parse_body
from rbln_cli.server.limits import ApiError
from rbln_cli.server.metrics import Metrics
from rbln_cli.server.middleware import RequestState, as_api_error, json_response, note_header
from rbln_cli.server.requests import EmbeddingRequest, GenerationRequest
from rbln_cli.server.responses import Json, ResponseBuilder
from rbln_cli.server.turns import Turns
from rbln_cli.server.worker import Cursor, ReplyGroup, Worker, too_many_logprobs
from rbln_cli.tasks.chat import Model
from rbln_cli.tasks.embed import Embedder

T = TypeVar("T")
Pool = Literal["small", "large", "images", "schemas", "responses", "embedder"]
POOL_THREADS: dict[Pool, int] = {
    "small": 4,
    "large": 3,
    "images": 3,  # each may hold all the pixels of a request
    "schemas": 4,
    "responses": 3,
    "embedder": 1,  # so that batches run in order of arrival
}
MAX_INLINE_LOGPROBS = 64  # tokens whose log-probabilities the event loop encodes itself
MAX_SMALL_VECTORS = 16  # embeddings that are encoded in the pool "small"
_DESCRIPTION_NOTE = "A schema's description is not shown to the model; put it in a message"
_GIVES_EMBEDDINGS = "this model gives embeddings, and no text; call /v1/embeddings"
_GIVES_TEXT = "this model gives text; serve one whose task is embed"


class Served(NamedTuple):
    """What a client gets for a name."""

    name: str
    model: Model | Embedder
    base: str  # the model's own name
    adapter: str | None


def served_names(models: Sequence[tuple[str, Model | Embedder]]) -> dict[str, Served]:
    """Each model under its name, and then its adapters under theirs."""
    found: dict[str, Served] = {}
    for base, model in models:
        for adapter in (None, *model.manifest.adapters):
            if (name := adapter or base) in found:
                kind = "an adapter" if adapter or found[name].adapter else "another model"
                both_adapters = adapter and found[name].adapter
                advice = (
                    "rename one in its recipe" if both_adapters else "choose another --model-name"
                )
                raise RblnError(f"{kind} is called '{name}' too; {advice}")
            found[name] = Served(name, model, base, adapter)
    return found


class Service:
    def __init__(self, served: dict[str, Served], truncate: bool = False) -> None:
        self.served, self._truncate = served, truncate
        self._created = int(time.time())
        self.queue: set[RequestState] = set()
        self.metrics = Metrics(self.queue)
        self._pools = {pool: ThreadPoolExecutor(size, pool) for pool, size in POOL_THREADS.items()}
        self._workers: dict[str, Worker] = {}  # these two are by a model's own name
        self._batchers: dict[str, EmbeddingBatcher] = {}

    def start(self) -> None:
        """Called on the event loop."""
        turns_by_target: dict[str, Turns] = defaultdict(Turns)
        for base, model in {served.base: served.model for served in self.served.values()}.items():
            turns = turns_by_target[model.manifest.target]
            if isinstance(model, Model):
                self._workers[base] = Worker(model, self.metrics, turns)
            else:
                self._batchers[base] = EmbeddingBatcher(model, self._truncate, turns)

    def stop(self) -> None:
        for worker in self._workers.values():
            worker.stop()

    def check_health(self) -> None:
        for worker in self._workers.values():
            worker.check_health()

    def describe(self, name: str) -> Json:
        served = self._find(name, self.served)
        record = {"id": name, "object": "model", "created": self._created, "owned_by": "rbln"}
        return record | {"parent": served.base if served.adapter else None}

    async def generate(
        self, state: RequestState, struct: type[GenerationRequest], builder: type[ResponseBuilder]
    ) -> Response:
        if not self._workers:
            raise ApiError(_GIVES_EMBEDDINGS, "model")
        request, pool = await self._parse(state, struct)
        served = self._find(request.model, self._workers)
        if not isinstance(model := served.model, Model):
            raise ApiError(_GIVES_EMBEDDINGS, "model")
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
        del request  # it may be as large as its body
        state.size_bytes = 0
        group = ReplyGroup(replies, state.leave_queue, num_logprobs)
        if is_streamed:
            return _Stream(worker, group, self._events(group, response), headers)
        try:
            worker.submit(group)
            async for _ in group.progress():
                pass
        finally:
            group.cancelled = True
        record = await self._encode(response, response.whole, group.latest)
        return json_response(record, headers=headers)

    async def _events(self, group: ReplyGroup, response: ResponseBuilder) -> AsyncIterator[bytes]:
        def new_events(cursors: list[Cursor]) -> bytes:
            return b"".join(map(_event, response.chunks(cursors)))

        try:
            async for cursors in group.progress():
                if events := await self._encode(response, new_events, cursors):
                    yield events
        except Exception as error:
            yield _event(as_api_error(error).body())
            return
        yield b"".join(map(_event, response.closing_chunks())) + b"data: [DONE]\n\n"

    async def _encode(
        self, response: ResponseBuilder, encode: Callable[[list[Cursor]], T], cursors: list[Cursor]
    ) -> T:
        if response.unsent_logprobs(cursors) <= MAX_INLINE_LOGPROBS:
            return encode(cursors)
        return await self._run_in("responses", encode, cursors)

    async def embed(self, state: RequestState) -> Response:
        if not self._batchers:
            raise ApiError(_GIVES_TEXT, "model")
        request, pool = await self._parse(state, EmbeddingRequest)
        name, _, base, adapter = self._find(request.model, self._batchers)
        if (batcher := self._batchers.get(base)) is None:
            raise ApiError(_GIVES_TEXT, "model")
        ids, num_cut = await self._run_in(pool, lambda: batcher.tokenize(request.inputs()))
        waiting = deque(ids)
        vectors: list[Floats] = []
        while waiting:
            vectors.extend(await self._run_in("embedder", batcher.embed_next, waiting, adapter))
            size = len(vectors[0])
            if request.dimensions not in (None, size):
                raise ApiError(f"this model's embeddings have {size} dimensions", "dimensions")
        tokens = sum(map(len, ids))
        self.metrics.prompt_tokens.inc(tokens)
        state.leave_queue()
        pool = "small" if len(vectors) <= MAX_SMALL_VECTORS else "responses"
        encoding = request.encoding_format
        record = await self._run_in(pool, responses.embeddings, name, vectors, tokens, encoding)
        notes = [f"{num_cut} of {len(ids)} inputs were cut to the model's limit"] if num_cut else []
        return json_response(record, headers=note_header(notes))

    def _find(self, name: str | None, suitable: Collection[str]) -> Served:
        """With no name, the first model that suits the route. A checkpoint's name will do."""
        if name is None:
            return self.served[next(iter(suitable))]
        bases = [served for served in self.served.values() if not served.adapter]
        by_hub_id = [served for served in bases if served.model.manifest.source.model == name]
        if name not in self.served and len(by_hub_id) == 1:
            return by_hub_id[0]
        if name not in self.served:
            message = f"there is no model '{name[:100]}'; {suggest(name[:100], self.served)}"
            raise ApiError(message, "model", 404, "model_not_found")
        return self.served[name]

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
