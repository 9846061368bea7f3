"""Builds a grammar in llguidance's dialect of Lark. Each method returns an expression."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from rbln_cli.engine.markup.format import CONTROL

ANY_TEXT, ANY_SPACE = "/(?s:.)*/", r"/\s*/"
SPACE = r"/[ \n]{0,4}/"  # bounded, or a small model may pad until the token limit
MAX_UNORDERED = 64  # the bits of a rule's parameter


class Lark:
    def __init__(self, special: Mapping[str, int]) -> None:
        self._special = special
        self._definitions: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        return "\n".join(f"{k}: {v}" for k, v in ({"start": start} | self._definitions).items())

    def rule(self, body: str) -> str:
        return self._named("rule{}", body)

    def terminal(self, body: str) -> str:
        return self._named("TEXT{}", body)

    def declare(self, parameter: str = "") -> str:
        """A rule whose body `define` gives later, so that it can refer to itself."""
        name = f"rule{len(self._definitions)}"
        self._definitions[name + parameter] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._definitions[name] = body

    def _named(self, pattern: str, body: str) -> str:
        if (pattern, body) not in self._names:
            head = pattern.format(len(self._definitions))
            self._definitions[head] = body
            self._names[pattern, body] = head.partition("[")[0]
        return self._names[pattern, body]

    def markup(self, text: str) -> str:
        """Exactly this, with each marker that is a special token as that token."""
        parts = [""]
        for part in CONTROL.split(text):
            if part in self._special:
                parts += [part, ""]
            else:
                parts[-1] += part
        spelled = (
            f"<[{self._special[p]}]>" if p in self._special else quoted(p) for p in parts if p
        )
        return " ".join(spelled)

    def is_special(self, marker: str) -> bool:
        """Whether it starts with a special token, which no terminal matches."""
        return bool((first := CONTROL.match(marker)) and first[0] in self._special)

    def until(self, terminal: str, marker: str) -> str:
        """Text and then a marker. The lexer never backtracks, so text must end at the first."""
        if self.is_special(marker):
            return f"{self.terminal(terminal)}? {self.markup(marker)}"
        return self._named("rule{}[lazy]", f"{self.terminal(terminal)} {quoted(marker)}")

    def without(self, terminal: str, markers: Iterable[str], before: str = ANY_TEXT) -> str:
        """The terminal's texts, less those in which a marker comes after `before`."""
        plain = (marker for marker in markers if not self.is_special(marker))
        return " & ".join([terminal, *(f"~({before} {quoted(m)} {ANY_TEXT})" for m in plain)])

    def json(self, schema: Mapping[str, Any], options: Mapping[str, Any]) -> str:
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def either(choices: Iterable[str]) -> str:
    if not (found := list(choices)):
        raise ValueError("no value fits it")
    return f"({' | '.join(found)})"


def optional(expression: str) -> str:
    return f"({expression})?"


def repeated(item: str, separator: str, least: int = 0, most: int | None = None) -> str:
    if most == 0:
        return '""'
    count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
    items = item if most == 1 else f"{item} ({separator} {item}){count}"
    return f"({items})" if least else optional(items)


def members(
    lark: Lark, items: Sequence[tuple[str, bool]], separator: str, other: str | None = None
) -> str:
    """Each item once at most, with whether it is required, and any number of `other`.

    Any order is allowed, or a model that wrote a later key first would lose the ones before it.
    The rule's parameter has a bit for each item that has come.
    """
    if not items:
        return repeated(f"({other})", separator) if other else '""'
    if len(items) > MAX_UNORDERED:
        return _in_order(lark, items, separator, other)
    ranked = [lark.rule(item) for item, _ in sorted(items, key=lambda item: not item[1])]
    required, rest = sum(is_required for _, is_required in items), lark.declare("::_")
    later = [f'"" %if is_ones([0:{required}])' if required else '""']
    first = [] if required else ['""']
    for bit, item in enumerate(ranked):
        later.append(f"{separator} {item} {rest}::set_bit({bit}) %if bit_clear({bit})")
        first.append(f"{item} {rest}::{1 << bit:#x}")
    if other:
        later.append(f"{separator} {lark.rule(other)} {rest}::_")
        first.append(f"{lark.rule(other)} {rest}::0x0")
    lark.define(f"{rest}::_", " | ".join(later))
    return lark.rule(" | ".join(first))


def _in_order(
    lark: Lark, items: Sequence[tuple[str, bool]], separator: str, other: str | None
) -> str:
    first = rest = '""'  # the items from here on: if none came before, and if one did
    if other:
        first = lark.rule(repeated(f"({other})", separator))
        rest = lark.rule(f"({separator} ({other}))*")
    for item, is_required in reversed(items):
        taken = f"{item} {rest}"
        first = lark.rule(taken if is_required else f"{taken} | {first}")
        rest = lark.rule(f"{separator} {taken}" if is_required else f"{separator} {taken} | {rest}")
    return first
