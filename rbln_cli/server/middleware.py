"""What every request to /v1 passes through: the key, the queue, the body's size and hang-ups."""

import asyncio
import hmac
import logging
from collections.abc import Callable, Mapping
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

HUNG_UP = 499
NOTE = "rbln-note"  # a header, which says what part of a request had no effect
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
}


@dataclass(eq=False)
class Visit:
    """A request, as a route finds it in `request.state.visit`."""

    arrived: float
    places: set["Visit"]
    body: list[bytes] = field(default_factory=list)
    size_bytes: int = 0  # that it adds to the total of queued bytes

    def leave_queue(self) -> None:
        self.places.discard(self)


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    headers = headers or _HEADERS.get(status)
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def note_header(notes: list[str]) -> dict[str, str]:
    """A note may quote the request, and a header holds only a short line of ASCII."""
    return (
        {NOTE: ". ".join(notes)[:1000].encode("unicode_escape").decode().strip()} if notes else {}
    )


def as_api_error(fault: Exception) -> ApiError:
    """The one place where an error gets its status."""
    if isinstance(fault, ApiError):
        return fault
    if isinstance(fault, RequestError):
        too_long = isinstance(fault, PromptTooLongError)
        return ApiError(str(fault), code="context_length_exceeded" if too_long else None)
    logging.getLogger("uvicorn.error").error("A request failed", exc_info=fault)
    return ApiError("the server failed on this request; its log has the cause", status=500)


@dataclass
class Gate:
    app: ASGIApp
    api_key: str | None
    max_queue: int
    places: set[Visit]
    count: Callable[[int], None]  # hears each request's status
    _visits: set[Visit] = field(default_factory=set)  # with those whose bodies are still coming

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not f"{scope['path']}/".startswith("/v1/"):
            return await self.app(scope, receive, send)
        visit, status, ended = Visit(perf_counter(), self.places), None, False
        scope["state"] = {**scope.get("state", {}), "visit": visit}

        async def sending(message: Message) -> None:
            nonlocal status, ended
            status = message.get("status", status)
            ended = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            self._visits.add(visit)
            self._check(scope, visit)
            await self._receive_body(visit, receive)
            if scope["method"] == "POST":  # only now, or slow uploads could take every place
                self._check_queue()
                self.places.add(visit)
            await self._until_hang_up(scope, receive, sending)
        except ConnectionAbortedError:
            pass
        except Exception as fault:
            error = as_api_error(fault)
            if status is None:
                await json_response(error.body(), error.status)(scope, receive, sending)
        finally:
            visit.leave_queue()
            self._visits.discard(visit)
            self.count(status if status and ended else HUNG_UP)
        return None

    def _check(self, scope: Scope, visit: Visit) -> None:
        """All before the body is read, so that a refusal is quick."""
        headers = Headers(scope=scope)
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self.api_key and not (
            scheme.lower() == "bearer"
            and hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
        ):
            raise ApiError(
                "the API key is missing or wrong; send the header 'Authorization: Bearer KEY'",
                status=401,
                code="invalid_api_key",
            )
        self._check_size(visit, int(headers.get("content-length", 0)))
        if scope["method"] == "POST":
            self._check_queue()

    def _check_queue(self) -> None:
        if len(self.places) >= self.max_queue:
            raise ApiError(
                f"the queue is full, at {self.max_queue} requests; try again shortly",
                status=429,
                code="rate_limit_exceeded",
            )

    def _check_size(self, visit: Visit, size: int) -> None:
        if size > limits.MAX_BODY_BYTES:
            raise ApiError(
                f"the body is larger than the limit of {limits.MAX_BODY_BYTES >> 20} MB; send "
                "fewer or smaller images",
                status=413,
                code="request_too_large",
            )
        others = (other.size_bytes for other in self._visits if other is not visit)
        if size > limits.SMALL_BODY_BYTES and size + sum(others) > limits.MAX_QUEUED_BYTES:
            raise ApiError(
                f"the queue is full, at {limits.MAX_QUEUED_BYTES >> 20} MB of bodies; try again "
                "shortly",
                status=429,
                code="rate_limit_exceeded",
            )

    async def _receive_body(self, visit: Visit, receive: Receive) -> None:
        """Only bytes that have come count towards the total, so claiming a size reserves none."""
        more = True
        while more:
            earned = visit.size_bytes / limits.SLOWEST_UPLOAD - (perf_counter() - visit.arrived)
            try:
                async with asyncio.timeout(limits.PATIENCE_SECONDS + min(0, earned)):
                    message = await receive()
            except TimeoutError:
                raise ApiError(
                    f"the body came too slowly; send it within {limits.PATIENCE_SECONDS} s, and a "
                    f"second more for each {limits.SLOWEST_UPLOAD >> 10} kB",
                    status=408,
                ) from None
            if message["type"] == "http.disconnect":
                raise ConnectionAbortedError
            visit.body.append(message.get("body", b""))
            visit.size_bytes += len(visit.body[-1])
            self._check_size(visit, visit.size_bytes)
            more = message.get("more_body", False)

    async def _until_hang_up(self, scope: Scope, receive: Receive, send: Send) -> None:
        """With the body read, all that is left to receive is the end of the connection."""

        async def nothing() -> Message:
            return await asyncio.Future()

        work = asyncio.ensure_future(self.app(scope, nothing, send))
        gone = asyncio.ensure_future(receive())
        await asyncio.wait((work, gone), return_when=asyncio.FIRST_COMPLETED)
        gone.cancel()
        work.cancel()
        await asyncio.wait((work,))
        if not work.cancelled():
            work.result()
