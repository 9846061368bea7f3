"""Lets the models of one server take turns at the hardware."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition

TURN_SECONDS = 0.15


class Turns:
    """A lock that is taken in order of arrival. Each model has threads for all the cores, and two
    that ran at once would spin while they waited for each other."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._queue: deque[object] = deque()

    @contextmanager
    def take(self) -> Iterator[None]:
        ticket = object()
        with self._changed:
            self._queue.append(ticket)
            self._changed.wait_for(lambda: self._queue[0] is ticket)
        try:
            yield
        finally:
            with self._changed:
                self._queue.popleft()
                self._changed.notify_all()
