"""Checks a body's fields against a record, and refuses any that would not be honoured."""

import json
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from rbln_cli.errors import suggest
from rbln_cli.sampling import explain
from rbln_cli.server import bodies
from rbln_cli.server.limits import ApiError

StructT = TypeVar("StructT", bound=Struct)

# These only label a request, or advise a provider's cache, so any value is accepted.
_LABELS = {"user", "safety_identifier", "metadata", "cache_control", "priority"}
_LABELS |= {"prompt_cache_key", "prompt_cache_retention"}
# Unsupported parameters that clients send by default, and the values at which they are accepted.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "store": (False,),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "include_obfuscation": (False,),
    "annotations": ([],),
    "max_chunks_per_doc": (1,),
    "return_embeddings": (False,),
    "detail": ("auto", "high"),
}


def parse_body(pieces: list[bytes], struct: type[StructT]) -> StructT:
    return convert(bodies.parse(b"".join(pieces)), struct)


def convert(fields: dict[str, Any], struct: type[StructT], prefix: str = "") -> StructT:
    """A null counts as left out. `prefix` is the path of `fields` in the body, for `param`."""
    fields = {key: value for key, value in fields.items() if value is not None}
    for key in fields.keys() - struct.__struct_fields__ - _LABELS:
        if fields[key] not in _NEUTRAL_VALUES.get(key, ()):
            raise _unsupported(prefix, key, struct.__struct_fields__)
    try:
        return msgspec.convert(fields, struct)
    except msgspec.ValidationError as error:
        _, has_path, path = str(error).rpartition("`$.")
        if has_path:
            param, cause = prefix + path.rstrip("`"), explain(error)
        else:  # "Object missing required field `name`"
            param, cause = prefix + str(error).split("`")[1], "it is missing"
        raise ApiError(f"{param}: {cause}", param) from None


def _unsupported(prefix: str, key: str, known: Collection[str]) -> ApiError:
    advice = suggest(key[:100], known).replace("did you mean", "use").rstrip("?")
    if key in _NEUTRAL_VALUES:
        advice = f"set it to {json.dumps(_NEUTRAL_VALUES[key][0])}"
    param = prefix + key[:100]
    message = f"{param} is not supported; drop it, or {advice}"
    return ApiError(message, param, code="unsupported_parameter")
