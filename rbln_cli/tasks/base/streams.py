"""A reply as Python reads it, piece by piece."""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import aclosing
from typing import Self

from rbln_cli.engine.completion import Completion
from rbln_cli.engine.reply import Reply
from rbln_cli.engine.reply_stream import Piece
from rbln_cli.errors import RequestError


class Stream(Iterator[str]):
    """A reply's text, piece by piece. Closing it, or dropping it, cancels the reply."""

    def __init__(
        self, pieces: Generator[Piece, None, None], completion: Callable[[], Completion]
    ) -> None:
        self._pieces, self._completion = pieces, completion

    def __next__(self) -> str:
        while not isinstance(piece := next(self._pieces), str):
            pass
        return piece

    def events(self) -> Iterator[Piece]:
        """The text, and also each piece of `Reasoning` and each `ToolCall`, in their order."""
        return self._pieces

    def close(self) -> None:
        self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def result(self) -> Completion:
        """Finishes the reply, unless it was closed, and gives its record."""
        deque(self._pieces, maxlen=0)
        return self._completion()


class AsyncStream(AsyncIterator[str]):
    """The same for asyncio. Cancelling the task that reads it cancels the reply too."""

    def __init__(
        self,
        prepare: Callable[[], Awaitable[Reply]],
        pieces: Callable[[Reply], AsyncGenerator[Piece, None]],
    ) -> None:
        replies: list[Reply] = []

        async def run() -> AsyncGenerator[Piece, None]:
            replies.append(await prepare())
            async with aclosing(pieces(replies[0])) as source:
                async for piece in source:
                    yield piece

        self._pieces, self._replies = run(), replies

    async def __anext__(self) -> str:
        while not isinstance(piece := await anext(self._pieces), str):
            pass
        return piece

    def events(self) -> AsyncIterator[Piece]:
        return self._pieces

    async def aclose(self) -> None:
        await self._pieces.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def result(self) -> Completion:
        async for _ in self._pieces:
            pass
        if not self._replies:
            raise RequestError("this stream ended before its reply began")
        return self._replies[0].completion()
