"""Adds a size limit and a deadline for a request's headers, which uvicorn lacks."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rbln_cli.server import limits


class LimitedHttpProtocol(HttpToolsProtocol):
    _head_bytes = 0  # received so far, in pieces that did not complete the headers
    _head_deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._start_deadline()

    def on_headers_complete(self) -> None:
        self._cancel_deadline()
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        deadline = self._head_deadline
        super().data_received(data)
        if deadline and deadline is self._head_deadline and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > limits.MAX_HEAD_BYTES:
                max_kb = limits.MAX_HEAD_BYTES >> 10
                self.send_400_response(f"The headers are past the limit of {max_kb} kB.")

    def _start_deadline(self) -> None:
        if not self._head_deadline:
            self._head_bytes = 0
            timeout = limits.CLIENT_TIMEOUT_SECONDS
            self._head_deadline = self.loop.call_later(timeout, self.transport.close)

    def _cancel_deadline(self) -> None:
        if self._head_deadline:
            self._head_deadline.cancel()
        self._head_deadline = None
