"""Reads a tool's JSON Schema as a list of alternatives, each of one type."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from rbln_cli.engine.markup.format import Schema

MAX_DEPTH = 32  # of references and alternatives that come before any type
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")  # lookarounds, backreferences, word boundaries
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
TYPES |= {list: "array", dict: "object"}


def closed(parameters: Schema) -> Schema:
    """A call has only the arguments that its tool lists, unless the schema speaks of others."""
    schema = {"type": "object", **parameters}
    is_composed = schema.keys() & {"patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
    lists_all = "properties" in schema and {*schema.get("required", ())} <= {*schema["properties"]}
    if lists_all and not is_composed:
        schema.setdefault("additionalProperties", False)
    return schema


def enforceable(node: Any) -> Any:
    """Less the patterns that no grammar can follow, which are left to the validation of a call."""
    if isinstance(node, list):
        return list(map(enforceable, node))
    if not isinstance(node, dict):
        return node
    is_hard = isinstance(pattern := node.get("pattern"), str) and _NOT_REGULAR.search(pattern)
    return {k: enforceable(v) for k, v in node.items() if not (is_hard and k == "pattern")}


def branches(schema: Any, root: Schema, depth: int = 0) -> Iterator[Schema]:
    """Each has one `type`, and a `const` in place of an `enum`."""
    if depth > MAX_DEPTH:
        raise ValueError("it refers to itself, or nests too deeply")
    if schema is False:
        return
    schema = {} if schema is True else dict(schema)
    if parts := [*schema.pop("allOf", ()), *_referred(schema.pop("$ref", None), root)]:
        for part in parts:
            schema = _merged(schema, part)
        yield from branches(schema, root, depth + 1)
    elif choices := schema.pop("anyOf", None) or schema.pop("oneOf", None):
        for choice in choices:
            if choice is not False:
                yield from branches(_merged(schema, choice), root, depth + 1)
    elif "const" in schema or "enum" in schema:
        for value in [schema["const"]] if "const" in schema else schema["enum"]:
            yield {"type": TYPES[type(value)], "const": value}
    else:
        kinds = schema.get("type") or _implied_types(schema)
        for kind in [kinds] if isinstance(kinds, str) else kinds:
            yield schema | {"type": kind}


def _implied_types(schema: Schema) -> list[str]:
    if "properties" in schema:
        return ["object"]
    return ["array"] if "items" in schema else [t for t in TYPES.values() if t != "integer"]


def _referred(reference: str | None, root: Schema) -> list[Any]:
    if reference is None:
        return []
    if reference != "#" and not reference.startswith("#/"):
        raise ValueError(f"$ref must lead into the same schema, and {reference!r:.60} does not")
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        found = found[int(step) if isinstance(found, list) else step]
    return [found]


def _merged(schema: Schema, other: Any) -> Schema:
    other = other if isinstance(other, dict) else {}
    merged = schema | other
    if "properties" in merged:
        merged["properties"] = schema.get("properties", {}) | other.get("properties", {})
    if "required" in merged:
        merged["required"] = [*schema.get("required", ()), *other.get("required", ())]
    return merged
