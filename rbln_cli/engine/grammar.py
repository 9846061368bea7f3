"""Holds a reply to a JSON Schema. llguidance says which tokens may come next."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from rbln_cli.engine.job import Floats
from rbln_cli.errors import RequestError, require_extra

if TYPE_CHECKING:
    import llguidance

MAX_SCHEMA_CHARACTERS = 1_000_000
KEPT_SCHEMAS = 32
# A small model that may pad its JSON can do so until the token limit, so the layout is fixed.
_LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
# A schema can ask for these itself, and would then get replies that break it.
_STRICT: Any = {"lenient": False, "coerce_one_of": False}
_BOUNDS = {
    end + kind for end in ("min", "max") for kind in ("imum", "Length", "Items", "Properties")
}
_BOUNDS |= {"exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_DATA = ("const", "enum")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")


class Constraint:
    """One reply's place in its schema."""

    def __init__(self, matcher: "llguidance.LLMatcher") -> None:
        self._matcher = matcher

    def masked(self, logits: Floats) -> Floats:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        return np.where(allowed, logits, np.float32(-np.inf))

    def advance(self, token: int) -> bool:
        """True once the value is whole, and nothing can be added to it."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"the JSON Schema could not be followed: {_cause(self._matcher)}")


class Grammars:
    """Compiles schemas for one vocabulary, and keeps the latest."""

    def __init__(self, definition: str, vocab_size: int, end_ids: Sequence[int]) -> None:
        """`definition` is a tokenizer.json, and `vocab_size` covers it and the logits."""
        require_extra("schema", "a JSON Schema", "llguidance")
        import llguidance

        try:
            self._vocabulary = llguidance.LLTokenizer(
                definition, vocab_size, [*end_ids] or None, llguidance.LLTokenizer.json_slices()
            )
        except ValueError as fault:
            raise RequestError(f"this model's tokenizer cannot follow a schema: {fault}") from None
        self._compiled = lru_cache(KEPT_SCHEMAS)(self._compile)

    def constraint(self, schema: Mapping[str, Any]) -> Constraint:
        try:
            text = json.dumps(_unquoted(schema), allow_nan=False)
        except (TypeError, ValueError, RecursionError) as fault:
            raise RequestError(f"json_schema is not JSON: {fault}") from None
        if len(text) > MAX_SCHEMA_CHARACTERS:
            raise RequestError(
                f"the JSON Schema is longer than the limit of {MAX_SCHEMA_CHARACTERS:,} characters"
            )
        return Constraint(self._compiled(text).deep_copy())

    def _compile(self, schema: str) -> "llguidance.LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, _LAYOUT, _STRICT)
        except ValueError as fault:
            raise _unsupported(str(fault)) from None
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise _unsupported(_cause(matcher))
        if warnings := matcher.get_grammar_warnings():
            raise _unsupported(warnings[0])
        return matcher


def _unquoted(node: Any, key: str = "") -> Any:
    """A bound that is written "3" can only mean 3."""
    if key in _BOUNDS and isinstance(node, str) and _NUMBER.fullmatch(node):
        return json.loads(node)
    if isinstance(node, Mapping) and key not in _DATA:
        named = key in ("properties", "$defs", "definitions")  # its keys are not keywords
        return {name: _unquoted(item, "" if named else name) for name, item in node.items()}
    return list(map(_unquoted, node)) if isinstance(node, list) and key not in _DATA else node


def _cause(matcher: "llguidance.LLMatcher") -> str:
    return matcher.get_error().partition("\n")[0][:300].rstrip(". ")


def _unsupported(cause: str) -> RequestError:
    return RequestError(f"the JSON Schema is not supported: {cause}; change or drop that part")
