"""The thread that steps the engine.

It never waits for a client. A reply only ever grows, so after each step the thread marks how far
each has come, and a request reads up to the marks whenever its client is ready for more.
"""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import NamedTuple

from rbln_cli.engine.reply import Reply
from rbln_cli.server import limits
from rbln_cli.server.limits import ApiError
from rbln_cli.server.metrics import Metrics
from rbln_cli.tasks.chat import Model


class Mark(NamedTuple):
    pieces: int = 0
    tokens: int = 0
    finished: bool = False


class Ticket:
    """One request's replies. The event loop owns it, but for what is marked as the worker's."""

    def __init__(self, replies: Sequence[Reply], when_done: Callable[[], None]) -> None:
        self.replies, self._when_done = replies, when_done
        self._marks = [Mark()] * len(replies)
        self.dropped = False
        self._fault: Exception | None = None
        self._changed = asyncio.Event()
        # The worker's.
        self.marked, self.logprobs = self._marks, 0
        self.unstarted = deque(range(len(replies)))
        self.active: list[int] = []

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


Update = tuple[Ticket, list[Mark], Exception | None]


class Worker:
    def __init__(self, model: Model, metrics: Metrics) -> None:
        self._model, self._metrics = model, metrics
        self._arrivals: SimpleQueue[Ticket | None] = SimpleQueue()
        self._tickets: list[Ticket] = []
        self._groups = itertools.count(1)
        self._has_failed = False
        self._loop = asyncio.get_running_loop()
        self._thread = Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def check_health(self) -> None:
        if self._has_failed:
            raise _stopped()

    def submit(self, ticket: Ticket) -> None:
        group = next(self._groups)
        for reply in ticket.replies:
            reply.group = group
        self._arrivals.put(ticket)

    def stop(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            self._work()
        except BaseException:  # a panic in a Rust library is no Exception
            logging.getLogger("uvicorn.error").exception("The engine has stopped")
            self._has_failed = True
            self._send([(ticket, ticket.marked, _stopped()) for ticket in self._tickets])
            while ticket := self._arrivals.get():
                self._send([(ticket, ticket.marked, _stopped())])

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
        """Sleeps while there is nothing to do. False once the server has stopped.

        The engine gets no more of a request's replies than could run at once, so the next request
        never queues behind all of them."""
        while not (self._tickets and self._arrivals.empty()):
            self._measure_load()
            if (ticket := self._arrivals.get()) is None:
                return False
            self._tickets.append(ticket)
        for ticket in [ticket for ticket in self._tickets if ticket.dropped]:
            self._retire(ticket)
        for ticket in self._tickets:
            while ticket.unstarted and len(ticket.active) < self._model.runner.batch_size:
                ticket.active.append(index := ticket.unstarted.popleft())
                self._model.submit(ticket.replies[index])
        return True

    def _report(self, failure: Exception | None) -> None:
        updates = []
        for ticket in self._tickets:
            before, fault = ticket.marked, self._mark(ticket) or failure
            if fault or ticket.marked is not before:
                updates.append((ticket, ticket.marked, fault))
        self._measure_load()
        self._send(updates)
        for ticket, marks, fault in updates:
            if fault or _all_finished(marks):
                self._retire(ticket)

    def _mark(self, ticket: Ticket) -> Exception | None:
        """`marked` becomes a new list if any reply has come further. Gives the request's fault."""
        marks, fault = ticket.marked, None
        for index in ticket.active:
            reply, before = ticket.replies[index], marks[index]
            fault = fault or reply.error
            if (mark := Mark(len(reply.pieces), len(reply.token_ids), reply.finished)) != before:
                marks = [*marks[:index], mark, *marks[index + 1 :]]
                self._metrics.count_tokens(reply, before.tokens)
                news = (reply.logprobs or [])[before.tokens :]
                ticket.logprobs += sum(1 + len(entry.top) for entry in news)
        ticket.marked = marks
        ticket.active = [index for index in ticket.active if not marks[index].finished]
        if ticket.logprobs > limits.MAX_LOGPROBS:
            return ApiError(
                f"the answer is past the limit of {limits.MAX_LOGPROBS:,} log-probabilities; lower "
                "n, max_tokens or top_logprobs"
            )
        return fault

    def _measure_load(self) -> None:
        load, unstarted = (
            self._model.runner.occupancy(),
            sum(len(t.unstarted) for t in self._tickets),
        )
        self._metrics.load = load._replace(waiting=load.waiting + unstarted)

    def _send(self, updates: list[Update]) -> None:
        if updates:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(_deliver, updates)

    def _retire(self, ticket: Ticket) -> None:
        self._tickets.remove(ticket)
        for index in ticket.active:
            self._model.runner.cancel(ticket.replies[index])
            ticket.replies[index].close()


def _stopped() -> ApiError:
    message = "the engine has stopped; the server's log has the cause, and it must be restarted"
    return ApiError(message, status=503, code="engine_stopped")


def _deliver(updates: list[Update]) -> None:
    for ticket, marks, fault in updates:
        ticket.update(marks, fault)
