"""Renders messages with a chat template, as transformers would, and notes what it leaves out."""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from rbln_cli.errors import RequestError
from rbln_cli.prompt.escaping import MARK, Escaper, unescape
from rbln_cli.prompt.messages import Message
from rbln_cli.prompt.template import ChatTemplate
from rbln_cli.prompt.tokenizer import Tokenizer
from rbln_cli.prompt.tools import TemplateOptions

MAX_PROBES = 8  # of a request's fields, and of its system prompts; each costs a rendering
_PROBE_ROLES = {
    "system": ("system", "user"),
    "user": ("user",),
    "assistant": ("user", "assistant", "user"),
    "tool": ("user", "assistant", "tool"),
}
_PROBE_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
_PROBE_FUNCTION = {"name": "xylophone", "description": "Plays", "parameters": _PROBE_PARAMETERS}
_PROBE_TOOL = {"type": "function", "function": _PROBE_FUNCTION}
_PROBE_CALL = {"id": "123456789", "function": {"name": "xylophone", "arguments": {}}}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# Templates pair results with calls by their order, and drop earlier turns' thinking on purpose.
_OFTEN_UNUSED = {"tool_call_id", *REASONING_FIELDS}
_THINKING = {"enable_thinking", "reasoning_effort"}  # a request may give both, for either kind
# Marks the end of a message that is to be continued. Its space shows whether the template trims.
_END = f"END{secrets.token_hex(8)} "


class Escapers(NamedTuple):
    text: Escaper
    tools: Escaper


_UNESCAPED = Escapers(Escaper(()), Escaper(()))


class Renderer:
    """A message's content is a text or a list of parts. Many templates know only one of the two,
    and print the other as nothing or as Python's `repr`. So content keeps the shape that it was
    given in only where the template shows all of it."""

    def __init__(
        self, source: str, tokens: Mapping[str, str], takes_parts: bool, tokenizer: Tokenizer | None
    ) -> None:
        """Raises ValueError if `source` does not parse."""
        self.source, self._tokenizer = source, tokenizer
        self._template = ChatTemplate(source, dict(tokens))
        self._takes_parts = takes_parts
        self._takes_both_shapes = cache(self._probe)

    @cached_property
    def _escapers(self) -> Escapers:
        """What comes from a tool may not spell the template's own tags either, special or not."""
        assert self._tokenizer
        tags = (tag for tag in self._tokenizer.plain_tags if tag in self.source)
        return Escapers(self._tokenizer.escaper, self._tokenizer.escaper.with_spellings(tags))

    @cached_property
    def shows_tools(self) -> bool:
        chat = [self._as_dict(Message("user", ("Hi",)), _UNESCAPED)]
        try:
            return "xylophone" in self._template.render(chat, variables={"tools": [_PROBE_TOOL]})
        except RequestError:
            return False

    def render(
        self, messages: Sequence[Message], options: TemplateOptions, escaped: bool = True
    ) -> str:
        escapers = self._escapers if escaped else _UNESCAPED
        variables = escapers.text.escape_all(dict(options.variables))
        if options.tools and self.shows_tools:
            variables["tools"] = escapers.tools.escape_all([tool.given for tool in options.tools])
        if options.continues:
            *parts, last = messages[-1].parts or [""]
            if not isinstance(last, str):
                raise RequestError("only a message that ends with text can be continued")
            messages = [*messages[:-1], replace(messages[-1], parts=(*parts, last + _END))]
        chat = [self._as_dict(message, escapers) for message in messages]
        text = self._template.render(chat, not options.continues, variables)
        return _before_end(text) if options.continues else text

    def check_escaping(
        self, messages: Sequence[Message], options: TemplateOptions, text: str
    ) -> None:
        """`text` is their rendering. A template may look for a control token in a message, as
        some do to drop earlier reasoning, and would not find one that is escaped."""
        if MARK in text and unescape(text) != self.render(messages, options, escaped=False):
            raise RequestError(
                "a message spells a control token that the chat template acts on, and users' text "
                "is never read as control tokens; take it out, or write the whole prompt with raw"
            )

    def omissions(self, messages: Sequence[Message], options: TemplateOptions) -> Iterator[str]:
        """Notes on what the template leaves out, found by rendering again with that changed."""

        def renders_the_same(changed: Iterable[Message]) -> bool:
            try:
                return self.render(list(changed), options) == original()
            except RequestError:
                return False

        original = cache(lambda: self.render(messages, options))
        knows_thinking = any(name in self.source for name in _THINKING & options.variables.keys())
        for name in list(options.variables)[:MAX_PROBES]:
            if name not in self.source and not (knows_thinking and name in _THINKING):
                yield f"The chat template has no use for '{name[:40]}'"
        names = {name for message in messages for name in message.nonempty_fields}
        for name in sorted(names - _OFTEN_UNUSED)[:MAX_PROBES]:
            if renders_the_same(_without_field(name, message) for message in messages):
                yield f"The chat template has no use for a message's '{name[:40]}'; it is left out"
        systems = [message for message in messages if message.role == "system" and message.text]
        for system in systems[:MAX_PROBES]:
            if renders_the_same(_changed(m) if m is system else m for m in messages):
                yield "The chat template leaves a system prompt out; put it in a user's message"
                break
        has_results = any(message.role == "tool" for message in messages)
        if has_results and renders_the_same(
            _changed(m) if m.role == "tool" else m for m in messages
        ):
            yield "The chat template leaves a tool's result out; put it in a user's message"

    def _as_dict(self, message: Message, escapers: Escapers) -> dict[str, Any]:
        escaper = escapers.tools if message.role == "tool" else escapers.text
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
        if "tool_calls" in fields:
            fields["tool_calls"] = escapers.tools.escape_all(message.fields["tool_calls"])
        # transformers gives a template the thinking under each name that one might read.
        if thinking := next(filter(None, map(fields.get, REASONING_FIELDS)), None):
            is_shown = not (message.text and "tool_calls" in fields)  # gpt-oss refuses all three
            fields = {
                "thinking": thinking if is_shown else "",
                **fields,
                "reasoning_content": thinking,
            }
        return {"role": message.role, "content": content, **fields}

    def _probe(self, role: str) -> bool:
        """Whether the template also renders this role's content in the other shape."""
        words = ["Xylophone", "Zeppelin"]
        parts = [{"type": "text", "text": word} for word in words]
        usual: Any = [{"type": "text", "text": "Hi"}] if self._takes_parts else "Hi"
        other: Any = " ".join(words) if self._takes_parts else parts
        chat: Any = [
            {"role": r, "content": other if r == role else usual} for r in _PROBE_ROLES[role]
        ]
        if role == "tool":
            chat[1]["tool_calls"], chat[2]["tool_call_id"] = [_PROBE_CALL], _PROBE_CALL["id"]
        try:
            text = self._template.render(chat)
        except RequestError:
            return False
        is_repr = any(f"{quote}{words[0]}{quote}" in text for quote in "'\"")
        return all(word in text for word in words) and not is_repr


def _without_field(name: str, message: Message) -> Message:
    return replace(message, fields={k: v for k, v in message.fields.items() if k != name})


def _changed(message: Message) -> Message:
    return replace(message, parts=("Xylophone", *message.parts))


def _before_end(text: str) -> str:
    before, found, after = text.rpartition(_END.strip())
    if not found:
        raise RequestError("the chat template leaves the last message out, so it cannot go on")
    return before if after.startswith(" ") else before.rstrip()
