"""Handles the routes' requests with one model.

Anything slow runs in a thread pool. Each kind of slow work has its own pool, so an ordinary request
never waits behind it.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar

import msgspec
from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from rbln_cli.engine.job import Floats
from rbln_cli.engine.reply import Reply
from rbln_cli.errors import suggest
from rbln_cli.server import limits, responses
from rbln_cli.server.embeddings import EmbeddingBatcher
from rbln_cli.server.limits import ApiError
from rbln_cli.server.metrics import Metrics
from rbln_cli.server.middleware import RequestState, as_api_error, json_response, note_header
from rbln_cli.server.requests import EmbeddingRequest, GenerationRequest, StructT, parse_body
from rbln_cli.server.responses import Json, ResponseBuilder
from rbln_cli.server.worker import Cursor, ReplyGroup, Worker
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


class Service:
    def __init__(self, model: Model | Embedder, name: str, truncate: bool = False) -> None:
        self._model, self._name = model, name
        self._created = int(time.time())
        self.queue: set[RequestState] = set()
        self.metrics = Metrics(self.queue)
        # The adapter for each name that a client may give as `model`.
        self.adapters = {name: None} | {adapter: adapter for adapter in model.manifest.adapters}
        self._pools = {pool: ThreadPoolExecutor(size, pool) for pool, size in POOL_THREADS.items()}
        self._batcher = EmbeddingBatcher(model, truncate) if isinstance(model, Embedder) else None

    def start(self) -> None:
        """Called on the event loop."""
        if isinstance(self._model, Model):
            self._worker = Worker(self._model, self.metrics)

    def stop(self) -> None:
        if isinstance(self._model, Model):
            self._worker.stop()

    def check_health(self) -> None:
        if isinstance(self._model, Model):
            self._worker.check_health()

    def describe(self, name: str) -> Json:
        parent = self._name if self.adapters[self._model_name(name)] else None
        record = {"id": name, "object": "model", "created": self._created, "owned_by": "rbln"}
        return record | {"parent": parent}

    async def generate(
        self, state: RequestState, struct: type[GenerationRequest], builder: type[ResponseBuilder]
    ) -> Response:
        if not isinstance(model := self._model, Model):
            raise ApiError("this model gives embeddings, and no text; call /v1/embeddings", "model")
        self.check_health()
        request, pool = await self._parse(state, struct)
        name = self._model_name(request.model)
        includes_usage, is_streamed = request.includes_usage(), request.stream
        if request.has_images():
            pool = "images"
        elif request.has_schema():
            pool = "schemas"
        replies = await self._run_in(pool, self._prepare, model, request, state.arrived)
        response = builder(name, replies, request.n, model.prompts.tokenizer, includes_usage)
        notes = list(replies[0].prompt.notes)
        if request.has_schema_description():
            notes.append(_DESCRIPTION_NOTE)
        headers = note_header(notes)
        del request  # it may be as large as its body
        state.size_bytes = 0
        group = ReplyGroup(replies, state.leave_queue)
        if is_streamed:
            return _Stream(self._worker, group, self._events(group, response), headers)
        try:
            self._worker.submit(group)
            async for _ in group.progress():
                pass
        finally:
            group.cancelled = True
        record = await self._encode(response, response.whole, group.latest)
        return json_response(record, headers=headers)

    def _prepare(self, model: Model, request: GenerationRequest, arrived: float) -> list[Reply]:
        adapter = self.adapters[self._model_name(request.model)]
        replies = []
        for task_request in request.to_task_requests(model, adapter):
            replies += model.prepare_choices(task_request, request.n, arrived)
        for placeholder in replies[0].prompt.placeholders:
            _ = placeholder.digest  # cached now, so that the worker need not hash the pixels
        return replies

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
        if (batcher := self._batcher) is None:
            raise ApiError("this model gives text; serve one whose task is embed", "model")
        request, pool = await self._parse(state, EmbeddingRequest)
        name = self._model_name(request.model)
        ids, num_cut = await self._run_in(pool, lambda: batcher.tokenize(request.inputs()))
        waiting, adapter = deque(ids), self.adapters[name]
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

    def _model_name(self, name: str | None) -> str:
        if name is None:
            return self._name
        if name not in self.adapters:
            message = f"there is no model '{name[:100]}'; {suggest(name[:100], self.adapters)}"
            raise ApiError(message, "model", 404, "model_not_found")
        return name

    async def _parse(self, state: RequestState, struct: type[StructT]) -> tuple[StructT, Pool]:
        pool: Pool = "small" if state.size_bytes <= limits.SMALL_BODY_BYTES else "large"
        pieces, state.body = state.body, []  # so that the bytes are freed once they are parsed
        return await self._run_in(pool, parse_body, pieces, struct), pool

    async def _run_in(self, pool: Pool, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._pools[pool].submit(function, *arguments))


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
