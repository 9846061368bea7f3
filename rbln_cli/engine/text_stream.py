"""Turns tokens into text as they come. Joined, the pieces equal the decoding of the whole."""

from collections.abc import Sequence

from rbln_cli.prompt.tokenizer import BYTE_TOKEN, Tokenizer


class TextStream:
    def __init__(self, tokenizer: Tokenizer | None, stops: Sequence[str] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._context: list[int] = []  # the tokens last shown: spacing depends on what came before
        self._fresh: list[int] = []
        self._held = ""  # text that may turn out to begin a stop string
        self.stopped = False

    def push(self, token: int) -> str:
        tokenizer = self._tokenizer
        piece = tokenizer.piece(token) if tokenizer else None
        if not tokenizer or piece is None or token in tokenizer.special:
            return ""
        self._fresh.append(token)
        text = self._decode_fresh()
        # A character may be incomplete; and one bad byte token spoils the whole run before it.
        unsettled = text.endswith("\ufffd") or BYTE_TOKEN.fullmatch(piece)
        if unsettled and not any(
            stop in self._held + text.rstrip("\ufffd") for stop in self._stops
        ):
            return ""
        self._context, self._fresh = self._fresh if text else self._context + self._fresh, []
        return self._release(text, final=False)

    def flush(self) -> str:
        text, self._fresh = self._decode_fresh(), []
        return "" if self.stopped else self._release(text, final=True)

    def _decode_fresh(self) -> str:
        if not self._tokenizer or not self._fresh:
            return ""
        shown = self._tokenizer.decode(self._context)
        return self._tokenizer.decode(self._context + self._fresh)[len(shown) :]

    def _release(self, text: str, final: bool) -> str:
        text, self._held = self._held + text, ""
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        for start in () if final or not self._stops else range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                text, self._held = text[:start], text[start:]
                break
        return text
