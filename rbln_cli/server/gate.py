"""What every request to /v1 passes through: the key, the queue, the body's size and hang-ups."""

import asyncio
import hmac
import logging
from collections.abc import Callable
from dataclasses import dataclass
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
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


@dataclass(eq=False)
class Visit:
    """A request, as a route finds it in `request.state.visit`."""

    arrived: float
    places: set["Visit"]
    body: bytes = b""

    def leave_queue(self) -> None:
        self.places.discard(self)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _HEADERS.get(status), "application/json")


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
            self._check(scope, visit)
            visit.body = await _body(receive)
            await self._until_hang_up(scope, receive, sending)
        except ConnectionAbortedError:
            pass
        except Exception as fault:
            error = as_api_error(fault)
            if status is None:
                await json_response(error.body(), error.status)(scope, receive, sending)
        finally:
            visit.leave_queue()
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
        _check_size(int(headers.get("content-length", 0)))
        if scope["method"] != "POST":
            return
        if len(self.places) >= self.max_queue:
            raise ApiError(
                f"the queue is full, at {self.max_queue} requests; try again shortly",
                status=429,
                code="rate_limit_exceeded",
            )
        self.places.add(visit)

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


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise ApiError(
            f"the body is larger than the limit of {limits.MAX_BODY_BYTES >> 20} MB; send fewer "
            "or smaller pictures",
            status=413,
            code="request_too_large",
        )


async def _body(receive: Receive) -> bytes:
    pieces, size = [], 0
    while True:
        try:
            async with asyncio.timeout(limits.PATIENCE_SECONDS):
                message = await receive()
        except TimeoutError:
            raise ApiError("the rest of the body did not come", status=408) from None
        if message["type"] == "http.disconnect":
            raise ConnectionAbortedError
        pieces.append(message.get("body", b""))
        _check_size(size := size + len(pieces[-1]))
        if not message.get("more_body"):
            return b"".join(pieces)
