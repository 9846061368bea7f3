"""Turns tokens into text as they come. Joined, the pieces equal the decoding of the whole.

There is one exception. For a tokenizer with byte fallback, one bad byte spoils the whole run of
byte tokens around it. A short run is held until it ends. A long one is streamed, so it keeps the
characters that were shown before the bad byte came.
"""

import codecs
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress

from rbln_cli.prompt.tokenizer import BYTE_TOKEN, Tokenizer

MAX_HELD_TOKENS = 24


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, continues: bool) -> None:
        self._tokenizer = tokenizer
        # Spacing depends on what came before: some decoders drop the space that starts a text.
        self._context = tokenizer.encode_plain("a")[-1:] if continues else []
        self._fresh: list[int] = []
        self._long_run: codecs.IncrementalDecoder | None = None
        self._is_spoiled = False

    def push(self, token: int, piece: str) -> str:
        """The text that is now settled."""
        is_byte = bool(BYTE_TOKEN.fullmatch(piece))
        self._fresh.append(token)
        if self._long_run is None and len(self._fresh) > MAX_HELD_TOKENS:
            self._long_run = codecs.getincrementaldecoder("utf-8")()
        if self._long_run:
            text = self._stream_bytes(self._long_run, is_byte)
            if not is_byte and not self._long_run.getstate()[0]:
                self._context, self._long_run, self._is_spoiled = [token], None, False
            return text
        text = self.unsettled()
        if is_byte or text.endswith("\ufffd"):  # a character may be incomplete
            return ""
        self._context = self._fresh if text else [*self._context[-1:], *self._fresh]
        self._fresh = []
        return text

    def _stream_bytes(self, run: codecs.IncrementalDecoder, is_byte: bool) -> str:
        data, self._fresh = b"".join(map(self._tokenizer.token_bytes, self._fresh)), []
        run.errors = "strict" if is_byte else "replace"
        if not (is_byte and self._is_spoiled):
            with suppress(UnicodeDecodeError):
                return run.decode(data)
        lost, self._is_spoiled = run.getstate()[0] + data, True
        run.reset()
        return "\ufffd" * len(lost)

    def unsettled(self) -> str:
        """The rest of the text, if no more tokens come."""
        if self._long_run:
            return self._long_run.getstate()[0].decode(errors="replace")
        if not self._fresh:
            return ""
        shown = self._tokenizer.decode(self._context)
        return self._tokenizer.decode(self._context + self._fresh)[len(shown) :]


def _concerns(stop: str, spelling: str) -> bool:
    """A stop such as "<|" is meant to match a special token, and "end" is not."""
    return spelling in stop or (len(stop) > 1 and spelling.startswith(stop))


class TextStream:
    """Ends at a stop text, and shows none of it. A stop may spell a special token, which is never
    shown either."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        stops: Sequence[str] = (),
        continues: bool = False,
        is_chat: bool = False,
    ) -> None:
        """`continues` says that the tokens go on from earlier text. In a chat, a model writes the
        space after "Assistant:", which is no part of its reply."""
        self._drops_spaces = is_chat
        self._tokenizer, self._stops = tokenizer, stops
        self._text = Detokenizer(tokenizer, continues) if tokenizer else None
        self._held = ""  # text that may turn out to begin a stop
        self._visible: list[bool] = []  # for each of its characters
        self.stopped = False

    def push(self, token: int) -> str:
        if not (self._tokenizer and self._text) or (piece := self._tokenizer.piece(token)) is None:
            return ""
        if (spelling := self._tokenizer.special.get(token)) is None:
            self._hold(self._text.push(token, piece), visible=True)
        elif any(_concerns(stop, spelling) for stop in self._stops):
            self._hold(self._text.unsettled(), visible=True)
            self._hold(spelling, visible=False)
            self._text = Detokenizer(self._tokenizer, continues=True)
        if not self._stops:
            return self._release(len(self._held))
        unsettled = self._text.unsettled().rstrip("\ufffd")
        unsettled = unsettled.lstrip(" ") if self._drops_spaces else unsettled
        if any(stop in self._held + unsettled for stop in self._stops):
            self._hold(unsettled, visible=True)
            return self._stop()
        starts = range(len(self._held) + 1)
        return self._release(next(filter(self._may_begin_stop, starts)))

    def flush(self) -> str:
        if self.stopped or not self._text:
            return ""
        self._hold(self._text.unsettled(), visible=True)
        if any(stop in self._held for stop in self._stops):
            return self._stop()
        return self._release(len(self._held))

    def _hold(self, text: str, visible: bool) -> None:
        if self._drops_spaces:
            text = text.lstrip(" ")
            self._drops_spaces = not text
        self._held += text
        self._visible += [visible] * len(text)

    def _may_begin_stop(self, start: int) -> bool:
        rest = self._held[start:]
        return any(stop.startswith(rest) for stop in self._stops)

    def _stop(self) -> str:
        self.stopped = True
        return self._release(min(self._held.index(s) for s in self._stops if s in self._held))

    def _release(self, end: int) -> str:
        text = "".join(compress(self._held[:end], self._visible))
        self._held, self._visible = self._held[end:], self._visible[end:]
        return text
