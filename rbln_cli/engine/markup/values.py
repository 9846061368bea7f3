"""Grammars for a tool's arguments, from its JSON Schema, in each syntax.

They enforce types, required and unknown keys, enums, lengths, patterns and the bounds of numbers.
Any other keyword is left to the validation of the finished call.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from rbln_cli.engine.markup.format import Schema
from rbln_cli.engine.markup.lark import ANY_TEXT, Lark, either, members, quoted, regex, repeated
from rbln_cli.engine.markup.schemas import branches

# Models differ in whether they put a space after a separator.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
JSON_OPTIONS |= {"lenient": True, "coerce_one_of": True}
NULL, BOOLEAN = "/None|null/", "/[Tt]rue|[Ff]alse/"  # templates may write these as Python does
QUOTE = '<|"|>'
END_OF_PARAMETER = "</parameter>"
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_PLAIN_OBJECT |= {"title", "description", "$schema"}


class _Values:
    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark, self._root = lark, root

    def _json(self, schema: Any) -> str:
        """A part of the root, whose references must still lead into it."""
        schema = {} if schema is True else schema
        if "$ref" in json.dumps(schema):
            text = json.dumps({**schema, "$defs": {"root": self._root}})
            schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._lark.json(schema, JSON_OPTIONS)

    def _text(self, schema: Schema, closer: str) -> str:
        terminal = f"/(?s:.){{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}/"
        if pattern := schema.get("pattern"):
            terminal += f" & {regex(_whole(pattern))}"
        return self._lark.terminal(self._lark.without(terminal, [closer]))

    def _other_key(self, schema: Schema, unsafe: str) -> str:
        listed = (f"~{quoted(name)}" for name in schema.get("properties", ()))
        return self._lark.terminal(" & ".join([f"/[^{unsafe}]{{1,128}}/", *listed]))

    def _properties(self, schema: Schema, unsafe: str) -> Iterator[tuple[str, Any, bool]]:
        """Each one's name and schema, and whether it is required."""
        required, listed = schema.get("required", ()), schema.get("properties", {})
        for name, part in (listed | {key: True for key in required if key not in listed}).items():
            if not name or re.search(f"[{unsafe}]", name):
                raise ValueError(f"this model cannot write the name {name!r:.40} in a call")
            if part is not False:
                yield name, part, name in required


def _whole(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a grammar's must match the whole text."""
    flags = match[0] if (match := re.match(r"\(\?[a-z]+\)", pattern)) else ""  # as in (?i)
    branches = map(_whole_branch, _branches(pattern.removeprefix(flags)))
    return f"(?:{flags}{'|'.join(branches)})"


def _branches(pattern: str) -> list[str]:
    """Splits it at each | that is outside any group, since each branch has its own anchors."""
    branches, depth = [""], 0
    for atom in re.findall(r"\\.|\[(?:\\.|[^]])*]|.", pattern, re.DOTALL):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and depth == 0:
            branches.append("")
        else:
            branches[-1] += atom
    return branches


def _whole_branch(pattern: str) -> str:
    is_anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
    before, after = "" if pattern.startswith("^") else "(?s:.*)", "" if is_anchored else "(?s:.*)"
    inner = (pattern[:-1] if is_anchored else pattern).removeprefix("^")
    return f"{before}(?:{inner}){after}"


def _is_any_text(schema: Schema) -> bool:
    limits = {"const", "minLength", "maxLength", "pattern"}
    return schema["type"] == "string" and limits.isdisjoint(schema)


def _other_values(schema: Schema) -> Any:
    """The schema of keys that are not listed, or False. By default, only if none is listed."""
    return schema.get("additionalProperties", not schema.get("properties"))


class JsonValues(_Values):
    def arguments(self) -> str:
        """llguidance would fix the order of the keys, so a plain object's are spelled out here."""
        root = self._root
        if root.get("additionalProperties") is not False or not root.keys() <= _PLAIN_OBJECT:
            return self._lark.json(root, JSON_OPTIONS)
        items = [
            (f'{quoted(quoted(name) + ":")} " "? {self._json(part)}', is_required)
            for name, part, is_required in self._properties(root, r"\0")
        ]
        return f'"{{" {members(self._lark, items, "/, ?/")} "}}"'


class GemmaValues(_Values):
    """As in {city:<|"|>Oslo<|"|>,days:[1,2]}."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        super().__init__(lark, root)
        self._rules: dict[str, str] = {}

    def value(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._rules:
            self._rules[key] = self._lark.declare()
            choices = map(self._branch, branches(schema, self._root))
            self._lark.define(self._rules[key], either(choices))
        return self._rules[key]

    def _branch(self, schema: Schema) -> str:
        if "const" in schema:
            return self._constant(schema["const"])
        if schema["type"] == "string":
            quote, text = self._lark.markup(QUOTE), self._text(schema, QUOTE)
            is_special = self._lark.is_special(QUOTE)  # for which `until` would allow no text too
            return (
                f"{quote} {text} {quote}"
                if is_special
                else f"{quote} {self._lark.until(text, QUOTE)}"
            )
        if schema["type"] == "array":
            return f'"[" {self._items(schema)} "]"'
        if schema["type"] == "object":
            return f'"{{" {self._members(schema)} "}}"'
        return NULL if schema["type"] == "null" else self._json(schema)

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            quote = self._lark.markup(QUOTE)
            return f"{quote} {quoted(value)} {quote}"
        if isinstance(value, list):
            return self._branch({"type": "array", "prefixItems": [{"const": v} for v in value]})
        if isinstance(value, dict):
            fixed = {name: {"const": item} for name, item in value.items()}
            schema = {"properties": fixed, "required": [*fixed], "additionalProperties": False}
            return self._branch({"type": "object", **schema})
        return NULL if value is None else quoted(json.dumps(value))

    def _items(self, schema: Schema) -> str:
        if "prefixItems" in schema:
            return ' "," '.join(map(self.value, schema["prefixItems"]))
        item = self.value(schema.get("items", True))
        return repeated(item, '","', schema.get("minItems", 0), schema.get("maxItems"))

    def _members(self, schema: Schema) -> str:
        unsafe, other = r":,{}\[\]<", None
        if (others := _other_values(schema)) is not False:
            other = f'{self._other_key(schema, unsafe)} ":" {self.value(others)}'
        items = [
            (f"{quoted(f'{name}:')} {self.value(part)}", is_required)
            for name, part, is_required in self._properties(schema, unsafe)
        ]
        return members(self._lark, items, '","', other)


class XmlValues(_Values):
    """As in <parameter=city>, Oslo and </parameter>, each on its line. A text stands bare, and a
    list or an object is JSON."""

    def arguments(self) -> str:
        return either(map(self._parameters, branches(self._root, self._root)))

    def _parameters(self, schema: Schema) -> str:
        unsafe, other = r">\n", None
        if (others := _other_values(schema)) is not False:
            other = f'"<parameter=" {self._other_key(schema, unsafe)} ">\\n" {self._value(others)}'
        items = [
            (" ".join(['"<parameter="', quoted(f"{name}>\n"), self._value(part)]), is_required)
            for name, part, is_required in self._properties(schema, unsafe)
        ]
        return members(self._lark, items, "", other)

    def _value(self, schema: Any) -> str:
        found = list(branches(schema, self._root))
        if any(map(_is_any_text, found)):  # every other value spells such a text too
            found = [{"type": "string"}]
        return f'{either(map(self._branch, found))} "\\n"'

    def _branch(self, schema: Schema) -> str:
        end = f'"\\n"? {quoted(END_OF_PARAMETER)}'
        if "const" in schema:
            value = schema["const"]
            return f"{quoted(value if isinstance(value, str) else json.dumps(value))} {end}"
        if schema["type"] == "string":
            text = self._text(schema, END_OF_PARAMETER)  # a model may leave the last newline out
            return self._lark.until(
                f'{text} "\\n" | {text} & ~({ANY_TEXT} "\\n")', END_OF_PARAMETER
            )
        if schema["type"] == "boolean":
            return f"{BOOLEAN} {end}"
        return f"{NULL} {end}" if schema["type"] == "null" else f"{self._json(schema)} {end}"
