"""Incremental detokenization. Joined, the pieces equal the decoding of all the tokens.

There is one exception. For a tokenizer with byte fallback, one bad byte spoils the whole run of
byte tokens around it. A short run is held until it ends. A long one is streamed, so it keeps the
characters that were shown before the bad byte came.
"""

import codecs
from collections.abc import Callable, Sequence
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


class StopStrings:
    """Holds back text that may turn out to begin a stop string, and releases none of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self._held = ""
        self._visible: list[bool] = []  # for each of its characters
        self.stopped = False

    def could_match(self, special: str) -> bool:
        """A stop such as "<|" is meant to match a special token, and "end" is not."""
        return any(special in s or (len(s) > 1 and special.startswith(s)) for s in self.stops)

    def hold(self, text: str, visible: bool = True) -> None:
        self._held += text
        self._visible += [visible] * len(text)

    def would_stop(self, text: str) -> bool:
        return any(stop in self._held + text for stop in self.stops)

    def release(self, is_last: bool = False) -> str:
        if self.stopped:
            return ""
        end = len(self._held)
        if self.would_stop(""):
            self.stopped = True
            end = min(self._held.index(stop) for stop in self.stops if stop in self._held)
        elif self.stops and not is_last:
            end = 0
            while not any(stop.startswith(self._held[end:]) for stop in self.stops):
                end += 1
        text = "".join(compress(self._held[:end], self._visible))
        self._held, self._visible = self._held[end:], self._visible[end:]
        return text


class TextStream:
    """Ends at a stop string, and shows none of it. A stop string may spell a special token, even
    one that is not shown."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        stops: Sequence[str] = (),
        continues: bool = False,
        drops_spaces: bool = False,
        show_special: Callable[[str], str] | None = None,
    ) -> None:
        """`continues` says that the tokens go on from earlier text. `drops_spaces` drops leading
        ones, such as that after "Assistant:", which is no part of a reply. `show_special` gives the
        text for a special token's spelling."""
        self._drops_spaces, self._show_special = drops_spaces, show_special
        self._tokenizer, self._stops = tokenizer, StopStrings(stops)
        self._detokenizer = Detokenizer(tokenizer, continues) if tokenizer else None

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    def push(self, token: int) -> str:
        piece = self._tokenizer.piece(token) if self._tokenizer else None
        if piece is None or not (self._tokenizer and self._detokenizer):
            return ""
        if (spelling := self._tokenizer.special.get(token)) is None:
            self._hold(self._detokenizer.push(token, piece))
        elif (show := self._show_special) or self._stops.could_match(spelling):
            self._hold(self._detokenizer.pending_text())
            self._hold(show(spelling) if show else spelling, visible=bool(show))
            self._detokenizer = Detokenizer(self._tokenizer, continues=True)
        if self._stops.stops:
            pending = self._detokenizer.pending_text().rstrip("\ufffd")
            pending = pending.lstrip(" ") if self._drops_spaces else pending
            if self._stops.would_stop(pending):
                self._hold(pending)
        return self._stops.release()

    def flush(self) -> str:
        if self.stopped or not self._detokenizer:
            return ""
        self._hold(self._detokenizer.pending_text())
        return self._stops.release(is_last=True)

    def _hold(self, text: str, visible: bool = True) -> None:
        if self._drops_spaces:
            text = text.lstrip(" ")
            self._drops_spaces = not text
        self._stops.hold(text, visible)
