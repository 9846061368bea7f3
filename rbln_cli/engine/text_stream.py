"""Incremental detokenization. Joined, the pieces equal the decoding of all the tokens.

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
        self._pending: list[int] = []
        self._utf8_decoder: codecs.IncrementalDecoder | None = None  # for a long run of bytes
        self._has_bad_byte = False

    def push(self, token: int, piece: str) -> str:
        """Returns the text that no later token can change."""
        is_byte = bool(BYTE_TOKEN.fullmatch(piece))
        self._pending.append(token)
        if self._utf8_decoder is None and len(self._pending) > MAX_HELD_TOKENS:
            self._utf8_decoder = codecs.getincrementaldecoder("utf-8")()
        if self._utf8_decoder:
            text = self._stream_bytes(self._utf8_decoder, is_byte)
            if not is_byte and not self._utf8_decoder.getstate()[0]:
                self._context, self._utf8_decoder, self._has_bad_byte = [token], None, False
            return text
        text = self.pending_text()
        if is_byte or text.endswith("\ufffd"):  # a character may be incomplete
            return ""
        self._context = self._pending if text else [*self._context[-1:], *self._pending]
        self._pending = []
        return text

    def _stream_bytes(self, run: codecs.IncrementalDecoder, is_byte: bool) -> str:
        data, self._pending = b"".join(map(self._tokenizer.token_bytes, self._pending)), []
        run.errors = "strict" if is_byte else "replace"
        if not (is_byte and self._has_bad_byte):
            with suppress(UnicodeDecodeError):
                return run.decode(data)
        lost, self._has_bad_byte = run.getstate()[0] + data, True
        run.reset()
        return "\ufffd" * len(lost)

    def pending_text(self) -> str:
        """The rest of the text, if no more tokens come."""
        if self._utf8_decoder:
            return self._utf8_decoder.getstate()[0].decode(errors="replace")
        if not self._pending:
            return ""
        shown = self._tokenizer.decode(self._context)
        return self._tokenizer.decode(self._context + self._pending)[len(shown) :]


def _matches_special(stop: str, spelling: str) -> bool:
    """A stop such as "<|" is meant to match a special token, and "end" is not."""
    return spelling in stop or (len(stop) > 1 and spelling.startswith(stop))


class TextStream:
    """Ends at a stop string, and shows none of it. A stop string may spell a special token, which
    is never shown either."""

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
        self._detokenizer = Detokenizer(tokenizer, continues) if tokenizer else None
        self._held = ""  # text that may turn out to begin a stop
        self._visible: list[bool] = []  # for each of its characters
        self.stopped = False

    def push(self, token: int) -> str:
        piece = self._tokenizer.piece(token) if self._tokenizer else None
        if piece is None or not (self._tokenizer and self._detokenizer):
            return ""
        if (spelling := self._tokenizer.special.get(token)) is None:
            self._hold(self._detokenizer.push(token, piece), visible=True)
        elif any(_matches_special(stop, spelling) for stop in self._stops):
            self._hold(self._detokenizer.pending_text(), visible=True)
            self._hold(spelling, visible=False)
            self._detokenizer = Detokenizer(self._tokenizer, continues=True)
        if not self._stops:
            return self._release(len(self._held))
        pending = self._detokenizer.pending_text().rstrip("\ufffd")
        pending = pending.lstrip(" ") if self._drops_spaces else pending
        if any(stop in self._held + pending for stop in self._stops):
            self._hold(pending, visible=True)
            return self._stop()
        start = 0
        while not any(stop.startswith(self._held[start:]) for stop in self._stops):
            start += 1
        return self._release(start)

    def flush(self) -> str:
        if self.stopped or not self._detokenizer:
            return ""
        self._hold(self._detokenizer.pending_text(), visible=True)
        if any(stop in self._held for stop in self._stops):
            return self._stop()
        return self._release(len(self._held))

    def _hold(self, text: str, visible: bool) -> None:
        if self._drops_spaces:
            text = text.lstrip(" ")
            self._drops_spaces = not text
        self._held += text
        self._visible += [visible] * len(text)

    def _stop(self) -> str:
        self.stopped = True
        return self._release(min(self._held.index(s) for s in self._stops if s in self._held))

    def _release(self, end: int) -> str:
        text = "".join(compress(self._held[:end], self._visible))
        self._held, self._visible = self._held[end:], self._visible[end:]
        return text
