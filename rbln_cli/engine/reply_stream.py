"""Turns a reply's tokens into pieces of text, pieces of thinking, and calls."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct, to_builtins

from rbln_cli.engine.markup.calls import Call
from rbln_cli.engine.markup.format import SPECIAL_TOKEN, ReplyFormat, wrap
from rbln_cli.engine.markup.parser import Part, Reasoning, ReplyParser
from rbln_cli.engine.text_stream import StopStrings, TextStream
from rbln_cli.prompt.tokenizer import Tokenizer

ID_CHARACTERS = 9  # Mistral's templates refuse a call's id of any other length


class Function(Struct, frozen=True):
    name: str
    arguments: str  # JSON


class ToolCall(Struct, frozen=True):
    id: str
    type: Literal["function"]
    function: Function


Piece = str | Reasoning | ToolCall


class ParsedStream:
    """Stop strings apply to the content alone, so that none cuts the thinking or a call short."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        format: ReplyFormat,
        stops: Sequence[str],
        continues: bool,
        keeps_special: bool,
        salt: bytes,
    ) -> None:
        """The calls' ids follow from `salt`."""
        self._text = TextStream(tokenizer, (), continues, show_special=wrap)
        self._parser, self._stops = ReplyParser(format), StopStrings(stops)
        self._keeps_special, self._salt = keeps_special, salt
        self._num_calls = 0

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    def push(self, token: int) -> list[Piece]:
        return list(self._pieces(self._parser.push(self._text.push(token))))

    def flush(self) -> list[Piece]:
        parts = self._parser.push(self._text.flush(), is_last=True)
        return [*self._pieces(parts), self._stops.release(is_last=True)]

    def _pieces(self, parts: Iterable[Part]) -> Iterator[Piece]:
        for part in parts:
            if self.stopped:
                return
            if isinstance(part, Call):
                yield self._stops.release(is_last=True)
                yield self._tool_call(part)
            elif isinstance(part, Reasoning):
                yield Reasoning(SPECIAL_TOKEN.sub(r"\1" if self._keeps_special else "", part.text))
            else:
                for index, text in enumerate(SPECIAL_TOKEN.split(part)):
                    if index % 2 == 0 or self._keeps_special:
                        self._stops.hold(text)
                    elif self._stops.could_match(text):
                        self._stops.hold(text, visible=False)
                yield self._stops.release()

    def _tool_call(self, call: Call) -> ToolCall:
        self._num_calls += 1
        digest = hashlib.sha256(b"%d %b" % (self._num_calls, self._salt)).hexdigest()
        return ToolCall(digest[:ID_CHARACTERS], "function", Function(call.name, call.arguments))


def text_of(pieces: Iterable[Piece]) -> str:
    return "".join(piece for piece in pieces if isinstance(piece, str))


def reasoning_of(pieces: Iterable[Piece]) -> str:
    return "".join(piece.text for piece in pieces if isinstance(piece, Reasoning))


def calls_of(pieces: Iterable[Piece]) -> list[ToolCall]:
    return [piece for piece in pieces if isinstance(piece, ToolCall)]


def as_message(pieces: Sequence[Piece]) -> dict[str, Any]:
    fields = {
        "reasoning_content": reasoning_of(pieces),
        "tool_calls": to_builtins(calls_of(pieces)),
    }
    given = {key: value for key, value in fields.items() if value}
    return {"role": "assistant", "content": text_of(pieces), **given}
