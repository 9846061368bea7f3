"""Answers the routes' questions with one model.

Whatever may take long is done in a side thread. Each kind of slow work has threads of its own, so
an ordinary request never waits behind any of it.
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
from rbln_cli.server import limits, requests, responses
from rbln_cli.server.embeddings import Embeddings
from rbln_cli.server.limits import ApiError
from rbln_cli.server.metrics import Metrics
from rbln_cli.server.middleware import Visit, as_api_error, json_response, note_header
from rbln_cli.server.requests import Generation, Kind, read_question
from rbln_cli.server.responses import Answer, Json
from rbln_cli.server.worker import Mark, Ticket, Worker
from rbln_cli.tasks.chat import Model
from rbln_cli.tasks.embed import Embedder

T = TypeVar("T")
Lane = Literal["small", "large", "images", "schemas", "answers", "embedder"]
# A thread for images may hold a request's pixels. The embedder has one, so turns come in order.
THREADS: dict[Lane, int] = {"small": 4, "large": 3, "images": 3, "schemas": 4}
THREADS |= {"answers": 3, "embedder": 1}
TEXT_TOKENS = 16  # OpenAI's default for /v1/completions
QUICK_TOKENS = 64  # whose log-probabilities the event loop writes out itself
QUICK_VECTORS = 16
_DESCRIPTION_NOTE = "A schema's description is not shown to the model; put it in a message"


class Service:
    def __init__(self, model: Model | Embedder, name: str, truncate: bool = False) -> None:
        self._model, self._created = model, int(time.time())
        self.places: set[Visit] = set()
        self.metrics = Metrics(self.places.__len__)
        self.adapters = {name: None} | {own: own for own in model.manifest.adapters}
        self._lanes = {lane: ThreadPoolExecutor(count, lane) for lane, count in THREADS.items()}
        self._embeddings = Embeddings(model, truncate) if isinstance(model, Embedder) else None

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
        name = self._named(name)
        parent = self._named(None) if self.adapters[name] else None
        known = {"id": name, "object": "model", "created": self._created, "owned_by": "rbln"}
        return known | {"parent": parent}

    async def generate(self, visit: Visit, kind: type[Generation], shape: type[Answer]) -> Response:
        if not isinstance(model := self._model, Model):
            raise ApiError("this model gives embeddings, and no text; call /v1/embeddings", "model")
        self.check_health()
        question, lane = await self._read(visit, kind)
        name, with_usage, streams = (
            self._named(question.model),
            question.includes_usage,
            question.stream,
        )
        if question.has_images:
            lane = "images"
        elif question.has_schema:
            lane = "schemas"
        replies = await self._aside(lane, self._prepare, model, question, visit.arrived)
        answer = shape(name, replies, question.n, model.prompts.tokenizer, with_usage)
        notes = [*replies[0].prompt.notes]
        if question.describes_schema:
            notes.append(_DESCRIPTION_NOTE)
        headers = note_header(notes)
        del question  # it may be as large as its body
        visit.size_bytes = 0
        ticket = Ticket(replies, visit.leave_queue)
        if streams:
            return _Stream(self._worker, ticket, self._events(ticket, answer), headers)
        try:
            self._worker.submit(ticket)
            async for _ in ticket.progress():
                pass
        finally:
            ticket.dropped = True
        record = await self._write(answer, answer.whole, ticket.marked)
        return json_response(record, headers=headers)

    async def embed(self, visit: Visit) -> Response:
        if (embeddings := self._embeddings) is None:
            raise ApiError("this model gives text; serve one whose task is embed", "model")
        question, lane = await self._read(visit, requests.EmbeddingQuestion)
        name = self._named(question.model)
        ids, cut = await self._aside(lane, lambda: embeddings.tokenize(question.inputs()))
        waiting, tokens = deque(ids), sum(map(len, ids))
        vectors: list[Floats] = []
        while waiting:
            vectors += [
                *await self._aside("embedder", embeddings.take_turn, waiting, self.adapters[name])
            ]
            if question.dimensions not in (None, size := len(vectors[0])):
                raise ApiError(f"this model's embeddings have {size} dimensions", "dimensions")
        self.metrics.prompt_tokens.inc(tokens)
        visit.leave_queue()
        lane = "small" if len(vectors) <= QUICK_VECTORS else "answers"
        encoding = question.encoding_format
        record = await self._aside(lane, responses.embeddings, name, vectors, tokens, encoding)
        notes = [f"{cut} of {len(ids)} inputs were cut to the model's limit"] if cut else []
        return json_response(record, headers=note_header(notes))

    def _named(self, name: str | None) -> str:
        if name is None:
            return next(iter(self.adapters))
        if name not in self.adapters:
            message = f"there is no model '{name[:100]}'; {suggest(name[:100], self.adapters)}"
            raise ApiError(message, "model", 404, "model_not_found")
        return name

    async def _aside(self, lane: Lane, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._lanes[lane].submit(work, *arguments))

    async def _read(self, visit: Visit, kind: type[Kind]) -> tuple[Kind, Lane]:
        lane: Lane = "small" if visit.size_bytes <= limits.SMALL_BODY_BYTES else "large"
        pieces, visit.body = visit.body, []
        return await self._aside(lane, lambda: read_question(b"".join(pieces), kind)), lane

    def _prepare(self, model: Model, question: Generation, arrived: float) -> list[Reply]:
        settings = question.settings() | {"adapter": self.adapters[self._named(question.model)]}
        if isinstance(question, requests.TextQuestion) and not settings["max_new_tokens"]:
            settings["max_new_tokens"] = model.defaults.max_new_tokens or TEXT_TOKENS
        sources = question.sources()
        if (count := len(sources) * question.n) > limits.MAX_CHOICES:
            raise ApiError(f"{count:,} choices are past the limit of {limits.MAX_CHOICES}", "n")
        replies = [
            reply
            for source in sources
            for reply in model.prepare_choices(model.parse(settings | source), question.n, arrived)
        ]
        for insert in replies[0].prompt.placeholders:
            _ = insert.digest  # which is kept, so the engine's thread need not hash the pixels
        return replies

    async def _write(
        self, answer: Answer, write: Callable[[list[Mark]], T], marks: list[Mark]
    ) -> T:
        if answer.unsent_logprobs(marks) <= QUICK_TOKENS:
            return write(marks)
        return await self._aside("answers", write, marks)

    async def _events(self, ticket: Ticket, answer: Answer) -> AsyncIterator[bytes]:
        def news(marks: list[Mark]) -> bytes:
            return b"".join(map(_event, answer.chunks(marks)))

        try:
            async for marks in ticket.progress():
                if events := await self._write(answer, news, marks):
                    yield events
        except Exception as error:
            yield _event(as_api_error(error).body())
            return
        yield b"".join(map(_event, answer.closing())) + b"data: [DONE]\n\n"


def _event(record: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(record)


class _Stream(StreamingResponse):
    """The work lasts as long as the response does."""

    def __init__(
        self, worker: Worker, ticket: Ticket, events: AsyncIterator[bytes], headers: dict[str, str]
    ) -> None:
        super().__init__(events, 200, {"cache-control": "no-cache"} | headers, "text/event-stream")
        self._worker, self._ticket = worker, ticket

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._worker.submit(self._ticket)
            await self.stream_response(send)
        finally:
            self._ticket.dropped = True
