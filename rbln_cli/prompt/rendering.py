"""Renders messages with a chat template, as transformers would, and notes what it leaves out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from rbln_cli.errors import RequestError
from rbln_cli.prompt.escaping import MARK, Escaper, unescape
from rbln_cli.prompt.messages import Message
from rbln_cli.prompt.template import ChatTemplate

MAX_PROBES = 8  # of a request's fields, and of its system prompts; each costs a rendering
_PROBE_ROLES = {
    "system": ("system", "user"),
    "user": ("user",),
    "assistant": ("user", "assistant", "user"),
}


class Renderer:
    """A message's content is a text or a list of parts. Many templates know only one of the two,
    and print the other as nothing or as Python's `repr`. So content keeps the shape that it was
    given in only where the template shows all of it."""

    def __init__(self, source: str, tokens: Mapping[str, str], takes_parts: bool) -> None:
        """Raises ValueError if `source` does not parse."""
        self._template = ChatTemplate(source, dict(tokens))
        self._takes_parts = takes_parts
        self._takes_both_shapes = cache(self._probe)

    def render(self, messages: Sequence[Message], escaper: Escaper) -> str:
        return self._template.render([self._as_dict(message, escaper) for message in messages])

    def check_escaping(self, messages: Sequence[Message], text: str) -> None:
        """`text` is their rendering. A template may look for a control token in a message, as
        some do to drop earlier reasoning, and would not find one that is escaped."""
        if MARK in text and unescape(text) != self.render(messages, Escaper(())):
            raise RequestError(
                "a message spells a control token that the chat template acts on, and users' text "
                "is never read as control tokens; take it out, or write the whole prompt with raw"
            )

    def omissions(self, messages: Sequence[Message], escaper: Escaper) -> Iterator[str]:
        """Notes on what the template leaves out, found by rendering again with that changed."""

        def renders_the_same(changed: Iterable[Message]) -> bool:
            try:
                return self.render(list(changed), escaper) == original()
            except RequestError:
                return False

        original = cache(lambda: self.render(messages, escaper))
        names = sorted({name for message in messages for name in message.nonempty_fields})
        for name in names[:MAX_PROBES]:
            if renders_the_same(_without_field(name, message) for message in messages):
                yield f"The chat template has no use for a message's '{name[:40]}'; it is left out"
        systems = [message for message in messages if message.role == "system" and message.text]
        for system in systems[:MAX_PROBES]:
            other = replace(system, parts=("Xylophone", *system.parts))
            if renders_the_same(other if message is system else message for message in messages):
                yield "The chat template leaves a system prompt out; put it in a user's message"
                return

    def _as_dict(self, message: Message, escaper: Escaper) -> dict[str, Any]:
        as_parts = self._takes_parts
        if message.has_parts not in (None, as_parts) and self._takes_both_shapes(message.role):
            as_parts = not as_parts
        content: str | list[dict[str, str]] = escaper.escape(message.text)
        if as_parts:
            content = [
                {"type": "text", "text": escaper.escape(part)}
                if isinstance(part, str)
                else {"type": "image"}
                for part in message.parts
            ]
        fields = escaper.escape_all(dict(message.fields))
        return {"role": message.role, "content": content, **fields}

    def _probe(self, role: str) -> bool:
        """Whether the template also renders this role's content in the other shape."""
        words = ["Xylophone", "Zeppelin"]
        parts = [{"type": "text", "text": word} for word in words]
        usual: Any = [{"type": "text", "text": "Hi"}] if self._takes_parts else "Hi"
        other: Any = " ".join(words) if self._takes_parts else parts
        chat = [{"role": r, "content": other if r == role else usual} for r in _PROBE_ROLES[role]]
        try:
            text = self._template.render(chat)
        except RequestError:
            return False
        is_repr = any(f"{quote}{words[0]}{quote}" in text for quote in "'\"")
        return all(word in text for word in words) and not is_repr


def _without_field(name: str, message: Message) -> Message:
    return replace(message, fields={k: v for k, v in message.fields.items() if k != name})
