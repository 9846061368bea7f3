"""uvicorn's HTTP, with the limits on a request's head that it lacks."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rbln_cli.server import limits


class Connection(HttpToolsProtocol):
    _head_bytes = 0  # that have come in pieces which did not complete a head
    _head_deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._await_head()

    def on_headers_complete(self) -> None:
        self._stop_waiting()
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        awaited = self._head_deadline
        super().data_received(data)
        if awaited and awaited is self._head_deadline and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > limits.MAX_HEAD_BYTES:
                most = limits.MAX_HEAD_BYTES >> 10
                self.send_400_response(f"The headers are past the limit of {most} kB.")

    def _await_head(self) -> None:
        if not self._head_deadline:
            self._head_bytes = 0
            self._head_deadline = self.loop.call_later(
                limits.PATIENCE_SECONDS, self.transport.close
            )

    def _stop_waiting(self) -> None:
        if self._head_deadline:
            self._head_deadline.cancel()
        self._head_deadline = None
