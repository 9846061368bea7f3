"""Answers the routes' questions with one model."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from rbln_cli.engine.job import Floats
from rbln_cli.engine.reply import Reply
from rbln_cli.errors import RequestError, suggest
from rbln_cli.server import answers, limits, questions
from rbln_cli.server.answers import Answer, Json
from rbln_cli.server.gate import Visit, as_api_error, json_response
from rbln_cli.server.limits import ApiError
from rbln_cli.server.metrics import Metrics
from rbln_cli.server.questions import Generation, read_question
from rbln_cli.server.worker import Ticket, Worker
from rbln_cli.tasks.embed import Embedder
from rbln_cli.tasks.model import Model

T = TypeVar("T")
PREPARERS = 2  # threads that decode pictures and tokenize; each may hold a request's pixels
TEXT_TOKENS = 16  # OpenAI's default for /v1/completions
EMBEDDED_AT_ONCE = 32  # between chances for another request, or a hang-up


class Service:
    def __init__(self, model: Model | Embedder, name: str) -> None:
        self._model, self._created = model, int(time.time())
        self.places: set[Visit] = set()
        self.metrics = Metrics(self.places.__len__)
        self.adapters = {name: None} | {own: own for own in model.manifest.adapters}
        self._preparers = ThreadPoolExecutor(PREPARERS, "prepare")

    def start(self) -> None:
        """Called on the event loop."""
        if isinstance(self._model, Model):
            self._worker = Worker(self._model, self.metrics)

    def stop(self) -> None:
        if isinstance(self._model, Model):
            self._worker.stop()

    def describe(self, name: str) -> Json:
        name = self._named(name)
        parent = self._named(None) if self.adapters[name] else None
        known = {"id": name, "object": "model", "created": self._created, "owned_by": "rbln"}
        return known | {"parent": parent}

    async def generate(self, visit: Visit, kind: type[Generation], shape: type[Answer]) -> Response:
        if not isinstance(model := self._model, Model):
            raise ApiError("this model gives embeddings, and no text; call /v1/embeddings", "model")
        question, replies = await self._aside(self._prepare, model, visit, kind)
        answer = shape(self._named(question.model), replies, question.n, model.prompts.tokenizer)
        ticket, with_usage = Ticket(replies, visit.leave_queue), question.includes_usage
        if question.stream:
            return _Stream(self._worker, ticket, _events(ticket, answer, with_usage))
        try:
            self._worker.submit(ticket)
            async for _ in ticket.progress():
                pass
        finally:
            ticket.dropped = True
        return json_response(answer.whole(ticket.marked))

    async def embed(self, visit: Visit) -> Response:
        if not isinstance(model := self._model, Embedder):
            raise ApiError("this model gives text; serve one whose task is embed", "model")
        question = await self._aside(read_question, visit.body, questions.EmbeddingQuestion)
        name, inputs = self._named(question.model), iter(await self._aside(question.inputs))
        vectors: list[Floats] = []
        tokens = 0
        while some := list(itertools.islice(inputs, EMBEDDED_AT_ONCE)):
            found, count = await self._aside(_embed, model, some, self.adapters[name])
            vectors, tokens = vectors + found, tokens + count
            self.metrics.prompt_tokens.inc(count)
            if question.dimensions not in (None, size := len(vectors[0])):
                raise ApiError(f"this model's embeddings have {size} dimensions", "dimensions")
        visit.leave_queue()
        record = answers.embeddings(name, vectors, tokens, question.encoding_format)
        return json_response(record)

    def _named(self, name: str | None) -> str:
        if name is None:
            return next(iter(self.adapters))
        if name not in self.adapters:
            message = f"there is no model '{name[:100]}'; {suggest(name[:100], self.adapters)}"
            raise ApiError(message, "model", 404, "model_not_found")
        return name

    async def _aside(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._preparers.submit(work, *arguments))

    def _prepare(
        self, model: Model, visit: Visit, kind: type[Generation]
    ) -> tuple[Generation, list[Reply]]:
        question, visit.body = read_question(visit.body, kind), b""
        settings = question.settings() | {"adapter": self.adapters[self._named(question.model)]}
        if kind is questions.TextQuestion and not settings["max_new_tokens"]:
            settings["max_new_tokens"] = model.defaults.get("max_new_tokens", TEXT_TOKENS)
        sources = question.sources()
        if (count := len(sources) * question.n) > limits.MAX_CHOICES:
            raise ApiError(f"{count:,} choices are past the limit of {limits.MAX_CHOICES}", "n")
        return question, [
            reply
            for source in sources
            for reply in model.prepare_choices(settings | source, question.n, visit.arrived)
        ]


def _embed(
    model: Embedder, inputs: list[questions.Input], adapter: str | None
) -> tuple[list[Floats], int]:
    """The vectors, and how many tokens they took."""
    ids = [model.tokenize(one) if isinstance(one, str) else one for one in inputs]
    vectors = []
    for result in model.run_batch(({"prompt_token_ids": one} for one in ids), adapter=adapter):
        if isinstance(result, RequestError):
            raise result
        vectors.append(result["embeddings"][0])
    return vectors, sum(map(len, ids))


class _Stream(StreamingResponse):
    """The work lasts as long as the response does."""

    def __init__(self, worker: Worker, ticket: Ticket, events: AsyncIterator[bytes]) -> None:
        super().__init__(events, 200, {"cache-control": "no-cache"}, "text/event-stream")
        self._worker, self._ticket = worker, ticket

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._worker.submit(self._ticket)
            await self.stream_response(send)
        finally:
            self._ticket.dropped = True


async def _events(ticket: Ticket, answer: Answer, with_usage: bool) -> AsyncIterator[bytes]:
    def lines(*records: Json) -> bytes:
        return b"".join(b"data: %b\n\n" % msgspec.json.encode(record) for record in records)

    yield lines(*answer.opening())
    try:
        async for marks in ticket.progress():
            if news := lines(*answer.chunks(marks)):
                yield news
    except Exception as fault:
        yield lines(as_api_error(fault).body())
        return
    yield lines(*[answer.closing()] * with_usage) + b"data: [DONE]\n\n"
