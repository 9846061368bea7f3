"""Enforces the parts of a JSON Schema that llguidance gets wrong.

llguidance may allow the very number that a bound excludes, and counts a repeated key as two
properties. Both are prevented here, and the finished reply is validated in case it misses more.
"""

import json
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import jsonschema  # type: ignore[import-untyped, unused-ignore]
import referencing

_BOUND = re.compile("(min|max)(imum|Length|Items|Properties)|exclusiveM(in|ax)imum|multipleOf")
_DATA = ("const", "enum", "default", "examples")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")  # their keys are not keywords
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_DIGITS = 15  # llguidance may round a number that has more
_SMALLEST_STEP = 1e-20  # the float after 0 has 324 digits, and a bound is spelled out in a regex


def normalize(node: Any, key: str = "") -> Any:
    """The same schema, with bounds that llguidance enforces. A bound of "3" can only mean 3."""
    if _BOUND.fullmatch(key) and isinstance(node, str) and _NUMBER.fullmatch(node):
        return json.loads(node)
    if key in _DATA or not isinstance(node, list | dict):
        return node
    if isinstance(node, list):
        return list(map(normalize, node))
    if key in _NAMED:
        return {name: normalize(item) for name, item in node.items()}
    schema = {name: normalize(item, name) for name, item in node.items()}
    _tighten(schema, "exclusiveMinimum", "minimum", 1)
    _tighten(schema, "exclusiveMaximum", "maximum", -1)
    return schema


def _tighten(schema: dict[str, Any], exclusive: str, inclusive: str, sign: int) -> None:
    """llguidance may allow an exclusive bound that lies between its range and zero, so this adds
    an inclusive bound just inside it."""
    if isinstance(schema.get(exclusive), bool):  # as draft 4 spells it
        is_exclusive = schema.pop(exclusive)
        if is_exclusive and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    bound, other = schema.get(exclusive), schema.get(inclusive, -sign * math.inf)
    if not (isinstance(bound, int | float) and isinstance(other, int | float)):
        return
    if 0 <= sign * bound < 10 ** (_DIGITS - 1):
        inside = Context(_DIGITS).next_plus(Decimal(str(abs(bound)))) if bound else _SMALLEST_STEP
        schema[inclusive] = sign * max(float(inside), sign * other)


def _multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[Exception]:
    """Checks in decimal, since 0.07 is not a multiple of 0.01 as floats."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def _pattern(validator: Any, pattern: str, value: Any, _: Any) -> Iterator[Exception]:
    """One that Python cannot read is left to the grammar, and the rest is still checked."""
    with suppress(re.error, FutureWarning):
        if validator.is_type(value, "string") and not re.search(pattern, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


_Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {"multipleOf": _multiple_of, "pattern": _pattern}
)


def find_violation(schema: dict[str, Any], text: bytes) -> str | None:
    """Says how a finished reply breaks its schema, if it does."""
    schema = {key: value for key, value in schema.items() if key != "$schema"}
    try:
        validator = _Validator(schema, registry=referencing.Registry())  # which fetches nothing
        with warnings.catch_warnings(action="error", category=FutureWarning):  # of [[:alpha:]]
            error = next(validator.iter_errors(json.loads(text)), None)
    except Exception:  # jsonschema cannot read it, as for an older draft's form
        return None
    return error and f"at {error.json_path}, {error.message}"


class KeyTracker(NamedTuple):
    """Follows JSON text, and knows the keys of each object that is still open."""

    seen: tuple[frozenset[str], ...] = ()
    string: bytes | None = None  # the open string, of which only a key's bytes are kept
    is_escaped: bool = False
    is_key: bool = False
    nesting: bytes = b""  # the brackets that are still open

    def repeating_suffixes(self) -> list[bytes]:
        """Each text that would complete the open key as one that its object already has."""
        if not self.is_key or self.string is None:
            return []
        spelled = (json.dumps(key, ensure_ascii=False)[1:-1].encode() for key in self.seen[-1])
        return [key[len(self.string) :] for key in spelled if key.startswith(self.string)]

    def after(self, text: bytes) -> "KeyTracker | None":
        """None if the text repeats a key."""
        seen, string, is_escaped, is_key, nesting = self
        for byte in (text[at : at + 1] for at in range(len(text))):
            if string is not None and (is_escaped or byte != b'"'):
                if is_key:
                    string += byte
                is_escaped = byte == b"\\" and not is_escaped
            elif string is not None:
                if is_key:
                    key = json.loads(b'"%b"' % string)
                    if key in seen[-1]:
                        return None
                    seen = (*seen[:-1], seen[-1] | {key})
                string, is_key = None, False
            elif byte == b'"':
                string = b""
            elif byte in b"{[":
                seen, nesting, is_key = (*seen, frozenset()), nesting + byte, byte == b"{"
            elif byte in b"}]":
                seen, nesting, is_key = seen[:-1], nesting[:-1], False
            elif byte == b",":
                is_key = nesting.endswith(b"{")
        return KeyTracker(seen, string, is_escaped, is_key, nesting)
