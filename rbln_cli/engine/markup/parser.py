"""Splits a reply, as it comes, into its thinking, its content and its tool calls."""

from collections.abc import Iterator
from typing import NamedTuple

from rbln_cli.engine.markup.calls import SYNTAXES, Call, bare_openers
from rbln_cli.engine.markup.format import HARMONY, ReplyFormat, State


class Reasoning(NamedTuple):
    """A piece of a reply's thinking."""

    text: str


Part = str | Reasoning | Call


class ReplyParser:
    """Its text has special tokens as `format.wrap` spells them. White space beside a marker is
    dropped, and so is a call that the reply leaves unfinished."""

    def __init__(self, format: ReplyFormat) -> None:
        self._format, self._state = format, format.state
        self._syntax = SYNTAXES[format.syntax] if format.syntax and format.tools else None
        self._text = ""  # that has come, and has not been given out
        self._is_at_start = not format.continues  # of the thinking or of the content
        self._states_with_text: set[State] = set()

    def push(self, text: str, is_last: bool = False) -> list[Part]:
        self._text += text
        parts: list[Part] = []
        state = None
        while state != self._state:
            state = self._state
            if state == "calls":
                parts += self._calls()
            elif state in ("reasoning", "content"):
                parts += self._body(is_last)
            elif self._format.syntax == HARMONY:
                self._header()
            else:
                self._opening(is_last)
        return parts

    def _enter(self, state: State, after: int = 0) -> None:
        self._state, self._text, self._is_at_start = state, self._text[after:], True

    def _opening(self, is_last: bool) -> None:
        """Thinking, and a call with no marker, can come only before any content."""
        format, text = self._format, self._text.lstrip()
        openers: dict[str, State] = dict.fromkeys(bare_openers(format), "calls")
        if self._syntax and format.is_json:  # within the JSON, the same text would open nothing
            openers[format.marked(self._syntax.opener)] = "calls"
        if format.thinking and self._state == "start":
            openers[format.marked(format.thinking[0])] = "reasoning"
        for opener, state in openers.items():
            if text.startswith(opener):
                self._text = text
                self._enter(state, len(opener) if state == "reasoning" else 0)
                return
        if is_last or (text and not any(opener.startswith(text) for opener in openers)):
            self._enter("content")

    def _header(self) -> None:
        """Each of Harmony's messages names its channel, and a call's names its tool too."""
        marked = self._format.marked
        header, opener, _ = self._text.partition(marked("<|message|>"))
        starts = (marked("<|channel|>"), marked("<|start|>"), " to=", "to=")
        if not any(header[: len(start)] == start[: len(header)] for start in starts):
            self._enter("content")
        elif opener and self._syntax and self._syntax.opener in header:
            self._enter("calls")
        elif opener:
            self._enter("reasoning" if "analysis" in header else "content", len(header + opener))

    def _end(self) -> tuple[str, State]:
        """The marker that ends this state, if any does, and the state that follows."""
        format = self._format
        if format.syntax == HARMONY:
            return format.marked("<|end|>"), "answer"
        if self._state == "reasoning" and format.thinking:
            return format.marked(format.thinking[1]), "answer"
        if self._syntax is None or format.is_json:
            return "", "calls"
        return format.marked(self._syntax.opener), "calls"

    def _body(self, is_last: bool) -> Iterator[Part]:
        marker, following = self._end()
        state = self._state
        if self._is_at_start:
            self._text = self._text.lstrip()
            self._is_at_start = not self._text
            if self._text and state in self._states_with_text:  # as in a second Harmony message
                self._text = f"\n\n{self._text}"
        if marker and marker in self._text:
            text = self._text[: self._text.index(marker)]
            self._enter(following, len(text) if following == "calls" else len(text + marker))
            text = text.rstrip()
        else:
            text = self._text if is_last else _before_any_start(self._text, marker).rstrip()
            self._text = self._text[len(text) :]
        if text:
            self._states_with_text.add(state)
            yield Reasoning(text) if state == "reasoning" else text

    def _calls(self) -> Iterator[Call]:
        while self._syntax and (call := self._syntax.read(self._text, self._format)):
            self._text = self._text[call.end :]
            yield call


def _before_any_start(text: str, marker: str) -> str:
    """The text, less an end of it that may turn out to begin the marker."""
    lengths = (n for n in range(1, len(marker)) if text.endswith(marker[:n]))
    return text[: len(text) - max(lengths, default=0)]
