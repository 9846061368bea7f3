"""The thread that steps the engine.

It never waits for a client. A reply only ever grows, so after each step the thread marks how far
each has come, and a request reads up to the marks whenever its client is ready for more.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import NamedTuple

from rbln_cli.engine.reply import Reply
from rbln_cli.server.metrics import Metrics
from rbln_cli.tasks.model import Model


class Mark(NamedTuple):
    pieces: int = 0
    tokens: int = 0
    finished: bool = False


class Ticket:
    """One request's replies. The event loop owns all of it but `marked`."""

    def __init__(self, replies: Sequence[Reply], when_done: Callable[[], None]) -> None:
        self.replies, self._when_done = replies, when_done
        self.marked = self._marks = [Mark()] * len(replies)
        self.dropped = False
        self._fault: Exception | None = None
        self._changed = asyncio.Event()

    def update(self, marks: list[Mark], fault: Exception | None) -> None:
        self._marks, self._fault = marks, fault
        self._changed.set()
        if fault or _all_finished(marks):
            self._when_done()

    async def progress(self) -> AsyncIterator[list[Mark]]:
        """The latest marks, whenever there are new ones. The last have every reply finished."""
        marks = [Mark()]
        while not _all_finished(marks):
            await self._changed.wait()
            self._changed.clear()
            if self._fault:
                raise self._fault
            yield (marks := self._marks)


def _all_finished(marks: list[Mark]) -> bool:
    return all(mark.finished for mark in marks)


class Worker:
    def __init__(self, model: Model, metrics: Metrics) -> None:
        self._model, self._metrics = model, metrics
        self._arrivals: SimpleQueue[Ticket | None] = SimpleQueue()
        self._tickets: list[Ticket] = []
        self._loop = asyncio.get_running_loop()
        self._thread = Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    def submit(self, ticket: Ticket) -> None:
        self._arrivals.put(ticket)

    def stop(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _work(self) -> None:
        while self._admit():
            fault = None
            try:
                self._model.step()
            except Exception as found:  # these requests are lost, but the next need not be
                logging.getLogger("uvicorn.error").exception("A step failed")
                fault = found
            self._report(fault)

    def _admit(self) -> bool:
        """Sleeps while there is nothing to do. False once the server has stopped."""
        while not (self._tickets and self._arrivals.empty()):
            self._metrics.load = self._model.runner.load()
            if (ticket := self._arrivals.get()) is None:
                return False
            self._tickets.append(ticket)
            for reply in ticket.replies:
                self._model.submit(reply)
        for ticket in [ticket for ticket in self._tickets if ticket.dropped]:
            self._retire(ticket)
        return True

    def _report(self, failure: Exception | None) -> None:
        updates = []
        for ticket in list(self._tickets):
            marks = [Mark(len(r.pieces), len(r.token_ids), r.finished) for r in ticket.replies]
            fault = failure or next((r.error for r in ticket.replies if r.error), None)
            if marks == ticket.marked and not fault:
                continue
            for reply, before in zip(ticket.replies, ticket.marked, strict=True):
                self._metrics.count_tokens(reply, before.tokens)
            ticket.marked = marks
            updates.append((ticket, marks, fault))
            if fault or _all_finished(marks):
                self._retire(ticket)
        self._metrics.load = self._model.runner.load()
        if updates:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(_deliver, updates)

    def _retire(self, ticket: Ticket) -> None:
        self._tickets.remove(ticket)
        for reply in ticket.replies:
            if not reply.finished:
                self._model.runner.cancel(reply)


def _deliver(updates: list[tuple[Ticket, list[Mark], Exception | None]]) -> None:
    for ticket, marks, fault in updates:
        ticket.update(marks, fault)
