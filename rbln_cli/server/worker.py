"""The thread that steps the engine.

The worker never waits for a client. A reply only ever grows, so after each step the worker
publishes a `Cursor` for each one, and the event loop reads up to it when the client is ready.
"""

import asyncio
import itertools
import logging
import time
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
from rbln_cli.server.turns import TURN_SECONDS, Turns
from rbln_cli.tasks.chat import Model


class Cursor(NamedTuple):
    """How far a reply has come."""

    pieces: int = 0
    tokens: int = 0
    finished: bool = False


class ReplyGroup:
    """The replies to one HTTP request, shared by the event loop and the worker."""

    def __init__(
        self, replies: Sequence[Reply], on_done: Callable[[], None], num_logprobs: int
    ) -> None:
        """`num_logprobs` are those of the prompts, which are known beforehand."""
        self.replies, self._on_done = replies, on_done
        self._cursors = [Cursor()] * len(replies)
        self.cancelled = False
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        # Only the worker writes these.
        self.latest = self._cursors
        self.num_logprobs = num_logprobs
        self.unstarted = deque(range(len(replies)))
        self.active: list[int] = []

    def update(self, cursors: list[Cursor], error: Exception | None) -> None:
        self._cursors, self._error = cursors, error
        self._changed.set()
        if error or _all_finished(cursors):
            self._on_done()

    async def progress(self) -> AsyncIterator[list[Cursor]]:
        """Yields the cursors whenever they change, until every reply has finished."""
        cursors = [Cursor()]
        while not _all_finished(cursors):
            await self._changed.wait()
            self._changed.clear()
            if self._error:
                raise self._error
            cursors = self._cursors
            yield cursors


def _all_finished(cursors: list[Cursor]) -> bool:
    return all(cursor.finished for cursor in cursors)


Update = tuple[ReplyGroup, list[Cursor], Exception | None]


class Worker:
    def __init__(self, model: Model, metrics: Metrics, turns: Turns) -> None:
        self._model, self._metrics, self._turns = model, metrics, turns
        self._arrivals: SimpleQueue[ReplyGroup | None] = SimpleQueue()
        self._groups: list[ReplyGroup] = []
        self._group_ids = itertools.count(1)
        self._has_failed = False
        self._loop = asyncio.get_running_loop()
        self._thread = Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def check_health(self) -> None:
        if self._has_failed:
            raise _stopped()

    def submit(self, group: ReplyGroup) -> None:
        group_id = next(self._group_ids)
        for reply in group.replies:
            reply.group = group_id
        self._arrivals.put(group)

    def stop(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            self._work()
        except BaseException:  # a panic in a Rust library is not an Exception
            logging.getLogger("uvicorn.error").exception("The engine has stopped")
            self._has_failed = True
            self._send([(group, group.latest, _stopped()) for group in self._groups])
            while group := self._arrivals.get():
                self._send([(group, group.latest, _stopped())])

    def _work(self) -> None:
        while self._admit():
            with self._turns.take():
                until = time.monotonic() + TURN_SECONDS
                self._step()
                while self._groups and time.monotonic() < until:  # so `_admit` does not sleep
                    if not self._admit():
                        return
                    self._step()

    def _step(self) -> None:
        try:
            self._model.step()
        except Exception as error:  # the current requests fail, but later ones may succeed
            logging.getLogger("uvicorn.error").exception("A step failed")
            self._report(error)
        else:
            self._report(None)

    def _admit(self) -> bool:
        """Submits new replies, and sleeps while there are none. False once the server has stopped.

        The engine gets no more of a request's replies than could run at once, so the next request
        never queues behind all of them."""
        while not self._groups or not self._arrivals.empty():
            self._record_scheduler_stats()
            if (group := self._arrivals.get()) is None:
                return False
            self._groups.append(group)
        for group in [group for group in self._groups if group.cancelled]:
            self._retire(group)
        for group in self._groups:
            while group.unstarted and len(group.active) < self._model.runner.batch_size:
                index = group.unstarted.popleft()
                group.active.append(index)
                self._model.submit(group.replies[index])
        return True

    def _report(self, failure: Exception | None) -> None:
        updates = []
        for group in self._groups:
            previous = group.latest
            error = self._advance(group) or failure
            if error or group.latest is not previous:
                updates.append((group, group.latest, error))
        self._record_scheduler_stats()
        self._send(updates)
        for group, cursors, error in updates:
            if error or _all_finished(cursors):
                self._retire(group)

    def _advance(self, group: ReplyGroup) -> Exception | None:
        """Makes `group.latest` a new list if any reply has grown. Returns the request's error."""
        cursors, error = group.latest, None
        for index in group.active:
            reply, previous = group.replies[index], cursors[index]
            error = error or reply.error
            cursor = Cursor(len(reply.pieces), len(reply.token_ids), reply.finished)
            if cursor != previous:
                cursors = [*cursors[:index], cursor, *cursors[index + 1 :]]
                self._metrics.count_tokens(reply, previous.tokens)
                entries = (reply.logprobs or [])[previous.tokens :]
                group.num_logprobs += sum(1 + len(entry.top) for entry in entries)
        group.latest = cursors
        group.active = [index for index in group.active if not cursors[index].finished]
        if group.num_logprobs > limits.MAX_LOGPROBS:
            return too_many_logprobs()
        return error

    def _record_scheduler_stats(self) -> None:
        scheduler_stats = self._model.runner.scheduler_stats()
        waiting = scheduler_stats.waiting + sum(len(group.unstarted) for group in self._groups)
        self._metrics.scheduler_stats[self] = scheduler_stats._replace(waiting=waiting)

    def _send(self, updates: list[Update]) -> None:
        if updates:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(_deliver, updates)

    def _retire(self, group: ReplyGroup) -> None:
        self._groups.remove(group)
        for index in group.active:
            self._model.runner.cancel(group.replies[index])
            group.replies[index].close()


def too_many_logprobs() -> ApiError:
    limit = f"the limit of {limits.MAX_LOGPROBS:,} log-probabilities"
    return ApiError(f"the answer is past {limit}; lower n, max_tokens or top_logprobs")


def _stopped() -> ApiError:
    message = "the engine has stopped; the server's log has the cause, and it must be restarted"
    return ApiError(message, status=503, code="engine_stopped")


def _deliver(updates: list[Update]) -> None:
    for group, cursors, error in updates:
        group.update(cursors, error)
