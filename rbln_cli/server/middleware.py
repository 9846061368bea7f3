"""Admits requests to the API by key, queue length and body size; cancels them on a disconnect."""

import asyncio
import hmac
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import msgspec
from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.server import limits
from rbln_cli.server.limits import ApiError
from rbln_cli.server.metrics import Metrics

CLIENT_CLOSED = 499
NOTE_HEADER = "rbln-note"  # says which part of a request had no effect
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
}


@dataclass(eq=False)
class RequestState:
    """What the middleware gives a route, as `request.state.rbln`."""

    arrived: float
    queue: set["RequestState"]
    body: list[bytes] = field(default_factory=list)
    size_bytes: int = 0  # counted towards MAX_QUEUED_BYTES

    def leave_queue(self) -> None:
        self.queue.discard(self)


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    headers = headers or _HEADERS.get(status)
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status)


def note_header(notes: list[str]) -> dict[str, str]:
    """A note may quote the request, and a header holds only a short line of ASCII."""
    line = ". ".join(notes)[:1000].encode("unicode_escape").decode().strip()
    return {NOTE_HEADER: line} if notes else {}


def as_api_error(error: Exception) -> ApiError:
    """The one place where an error gets its status."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, PromptTooLongError):  # LangChain knows an overflow by these words
        return ApiError(f"{error} (the prompt is too long)", code="context_length_exceeded")
    if isinstance(error, RequestError):
        return ApiError(str(error))
    logging.getLogger("uvicorn.error").error("A request failed", exc_info=error)
    return ApiError("the server failed on this request; its log has the cause", status=500)


@dataclass
class AdmissionMiddleware:
    app: ASGIApp
    api_key: str | None
    max_queue: int
    queue: set[RequestState]
    metrics: Metrics
    _active: set[RequestState] = field(default_factory=set)  # the queued, and those uploading

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not f"{scope['path']}/".startswith(("/v1/", "/v2/")):
            return await self.app(scope, receive, send)
        state = RequestState(perf_counter(), self.queue)
        scope["state"] = {**scope.get("state", {}), "rbln": state}
        status, ended = None, False

        async def tracked_send(message: Message) -> None:
            nonlocal status, ended
            status = message.get("status", status)
            ended = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            self._active.add(state)
            self._check_headers(scope, state)
            await self._receive_body(state, receive)
            if scope["method"] == "POST":  # only now, or slow uploads could fill the queue
                self._check_queue()
                self.queue.add(state)
            await self._run_until_disconnect(scope, receive, tracked_send)
        except ConnectionAbortedError:
            pass
        except Exception as error:
            response = error_response(as_api_error(error))
            if status is None:
                await response(scope, receive, tracked_send)
        finally:
            state.leave_queue()
            self._active.discard(state)
            self.metrics.requests.labels(status if status and ended else CLIENT_CLOSED).inc()
        return None

    def _check_headers(self, scope: Scope, state: RequestState) -> None:
        """Runs before the body is received, so that a refusal is quick."""
        headers = Headers(scope=scope)
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self.api_key:
            matches = hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
            if scheme.lower() != "bearer" or not matches:
                advice = "send the header 'Authorization: Bearer KEY'"
                message = f"the API key is missing or wrong; {advice}"
                raise ApiError(message, status=401, code="invalid_api_key")
        self._check_size(state, int(headers.get("content-length", 0)))
        if scope["method"] == "POST":
            self._check_queue()

    def _check_queue(self) -> None:
        if len(self.queue) >= self.max_queue:
            raise _queue_full(f"{self.max_queue} requests")

    def _check_size(self, state: RequestState, size: int) -> None:
        if size > limits.MAX_BODY_BYTES:
            limit = f"the limit of {limits.MAX_BODY_BYTES >> 20} MB"
            message = f"the body is larger than {limit}; send fewer or smaller images"
            raise ApiError(message, status=413, code="request_too_large")
        others = (other.size_bytes for other in self._active if other is not state)
        if size > limits.SMALL_BODY_BYTES and size + sum(others) > limits.MAX_QUEUED_BYTES:
            raise _queue_full(f"{limits.MAX_QUEUED_BYTES >> 20} MB of bodies")

    async def _receive_body(self, state: RequestState, receive: Receive) -> None:
        """Only received bytes count towards the total, so a Content-Length reserves nothing."""
        has_more = True
        while has_more:
            elapsed = perf_counter() - state.arrived
            seconds_behind = max(0, elapsed - state.size_bytes / limits.MIN_UPLOAD_RATE)
            try:
                async with asyncio.timeout(limits.CLIENT_TIMEOUT_SECONDS - seconds_behind):
                    message = await receive()
            except TimeoutError:
                raise ApiError(
                    f"the body came too slowly; send it within {limits.CLIENT_TIMEOUT_SECONDS} s, "
                    f"and a second more for each {limits.MIN_UPLOAD_RATE >> 10} kB",
                    status=408,
                ) from None
            if message["type"] == "http.disconnect":
                raise ConnectionAbortedError
            state.body.append(message.get("body", b""))
            state.size_bytes += len(state.body[-1])
            self._check_size(state, state.size_bytes)
            has_more = message.get("more_body", False)

    async def _run_until_disconnect(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The body has been received, so `receive` returns only when the connection ends."""

        async def never() -> Message:
            return await asyncio.Future()

        work = asyncio.ensure_future(self.app(scope, never, send))
        disconnect = asyncio.ensure_future(receive())
        await asyncio.wait((work, disconnect), return_when=asyncio.FIRST_COMPLETED)
        disconnect.cancel()
        work.cancel()
        await asyncio.wait((work,))
        if not work.cancelled():
            work.result()


def _queue_full(size: str) -> ApiError:
    message = f"the queue is full, at {size}; try again shortly"
    return ApiError(message, status=429, code="rate_limit_exceeded")
