"""The interface through which long-running work reports its progress and its notes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Progress:
    """Shows nothing. Subclass it to draw bars or keep a log."""

    def note(self, message: str) -> None:
        """Something that the user should know, and that is not the result."""

    @contextmanager
    def task(
        self, label: str, total: float | None = None, unit: str = ""
    ) -> Iterator[Callable[[float], None]]:
        """Yields a function to call with how much is done. `unit` may be `bytes` or a noun."""
        yield lambda done: None


SILENT = Progress()
