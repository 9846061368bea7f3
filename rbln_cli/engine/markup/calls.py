"""Reads a tool call in each family's syntax. `grammar.py` makes sure that it is well formed."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from rbln_cli.engine.markup.format import HARMONY, ReplyFormat, Schema
from rbln_cli.engine.markup.schemas import TYPES, branches

_NAME = r"(?P<name>[\w./-]+)"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Call(NamedTuple):
    name: str
    arguments: str  # JSON
    end: int  # in the text that it was read from


# Gives the first whole call in a text, if there is one yet.
CallParser = Callable[[str, ReplyFormat], Call | None]


class Syntax(NamedTuple):
    opener: str
    read: CallParser


def _json_after(head: str) -> CallParser:
    """For arguments in JSON. `head` matches from the tool's name up to them."""

    def read(text: str, format: ReplyFormat) -> Call | None:
        if found := re.search(head, text):
            try:
                end = json.JSONDecoder().raw_decode(text, found.end())[1]
            except (ValueError, RecursionError):
                return None
            return Call(found["name"], text[found.end() : end], end)
        return None

    return read


def _read_gemma(text: str, format: ReplyFormat) -> Call | None:
    quote, closer = format.marked('<|"|>'), format.marked("<tool_call|>")
    if closer not in text or not (found := re.search(f"call:{_NAME}", text)):
        return None
    arguments, end = "", found.end()
    for index, part in enumerate(text[end:].split(quote)):
        if index % 2:
            arguments += json.dumps(part, ensure_ascii=False)
        else:
            bare, is_closed, _ = part.partition(closer)
            values = re.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", bare)
            arguments += re.sub(r"(?<=[{,])([^:,{}\[\]]+):", _as_json_key, values)
            if is_closed:
                return Call(found["name"], arguments, end + len(bare + closer))
        end += len(part + quote)
    return None


def _as_json_key(key: re.Match[str]) -> str:
    return f"{json.dumps(key[1], ensure_ascii=False)}:"


def _read_xml(text: str, format: ReplyFormat) -> Call | None:
    if "</function>" not in text or not (found := re.search(f"<function={_NAME}>\n", text)):
        return None
    parameter = re.compile("<parameter=([^>]+)>\n(.*?)\n?</parameter>\n", re.DOTALL)
    end, values = found.end(), {}
    while next_one := parameter.match(text, end):
        values[next_one[1]], end = next_one[2], next_one.end()
    if not text.startswith("</function>", end):
        return None
    schema = format.tools[found["name"]]
    pairs = (
        f"{json.dumps(key, ensure_ascii=False)}: {_as_json_value(value, key, schema)}"
        for key, value in values.items()
    )
    return Call(found["name"], f"{{{', '.join(pairs)}}}", end)


def _as_json_value(text: str, key: str, root: Schema) -> str:
    """A text stands bare, so only the schema can tell 5 from "5"."""
    parts = (
        branch.get("properties", {}).get(key, branch.get("additionalProperties", True))
        for branch in branches(root, root)
    )
    choices = [choice for part in parts for choice in branches(part, root)]
    types = {choice["type"] for choice in choices}
    if "number" in types:
        types.add("integer")
    spelled = _PYTHON_WORDS.get(text, text)
    try:
        kind = TYPES[type(json.loads(spelled, parse_constant=str))]
    except (ValueError, RecursionError):
        kind = "string"
    is_text = kind == "string" or {"type": "string", "const": text} in choices
    if is_text or (kind not in types and "string" in types):
        return json.dumps(text, ensure_ascii=False)
    return spelled


_read_named = _json_after(f'"name": "{_NAME}", "(?:arguments|parameters)": ')
SYNTAXES = {
    "hermes": Syntax("<tool_call>", _read_named),
    "qwen_xml": Syntax("<tool_call>", _read_xml),
    "llama3": Syntax("<|python_tag|>", _read_named),
    "mistral": Syntax("[TOOL_CALLS]", _json_after(rf"CALLS\]\W? ?{_NAME}[^{{]*(?=\{{)")),
    "mistral_list": Syntax("[TOOL_CALLS]", _read_named),
    "granite": Syntax("<|tool_call|>", _read_named),
    "gemma4": Syntax("<|tool_call>", _read_gemma),
    HARMONY: Syntax("to=functions.", _json_after(rf"to=functions\.{_NAME}[^{{]*(?=\{{)")),
}


def bare_openers(format: ReplyFormat) -> dict[str, str]:
    """Llama 3 may write a call with no marker, as its whole reply. These start one, by its tool."""
    heads = ("{", '{"type": "function", ') if format.syntax == "llama3" else ()
    return {f'{head}"name": "{name}",': name for head in heads for name in format.tools}
