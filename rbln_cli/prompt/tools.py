"""The tools that a request offers, and the options of its chat template."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from rbln_cli.errors import RequestError, suggest

MAX_TOOLS = 512
CHOICES = ("auto", "none", "required")
_NAME = re.compile(r"[\w./-]{1,128}", re.ASCII)
_KEYS = {"type", "name", "description", "strict", "return", "response"}  # besides parameters
_EXAMPLE = '{"type": "function", "function": {"name": "...", "parameters": {...}}}'


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]  # a JSON Schema
    given: dict[str, Any]  # which is what the template gets


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # of the one tool that is required


@dataclass(frozen=True)
class TemplateOptions:
    tools: tuple[Tool, ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    continues: bool = False  # the reply goes on with the last message


class _Parameters(msgspec.Struct):
    type: Literal["object"] = "object"
    properties: dict[str, dict[str, Any] | bool] = {}
    required: list[str] = []


def read_tools(raw: Any) -> tuple[Tool, ...]:
    if not isinstance(raw, list | tuple):
        raise RequestError(f"tools must be a list like [{_EXAMPLE}]")
    if len(raw) > MAX_TOOLS:
        raise RequestError(f"{len(raw):,} tools are past the limit of {MAX_TOOLS}")
    tools: dict[str, Tool] = {}
    for number, given in enumerate(raw):
        tool = given if isinstance(given, Tool) else _read_tool(given, f"tools[{number}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise RequestError(f"two tools are called '{tool.name}'; rename one")
    return tuple(tools.values())


def _read_tool(given: Any, place: str) -> Tool:
    if callable(given):
        raise RequestError(
            f"{place} is a function, and rbln never runs one; give its schema, as "
            "transformers.utils.get_json_schema makes it"
        )
    try:
        given = json.loads(json.dumps(given, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{place} is not JSON: {error}") from None
    if isinstance(given, dict) and (kind := given.get("type", "function")) != "function":
        raise RequestError(f"{place} has the type {kind!r:.40}, and only 'function' is supported")
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict):
        raise RequestError(f"{place} must be like {_EXAMPLE}")
    name, parameters = function.get("name"), function.get("parameters") or {"properties": {}}
    if "parameters" not in function and (others := function.keys() - _KEYS):
        raise RequestError(
            f"{place} has no 'parameters', and has '{min(others)[:40]}'; rename it, or remove it"
        )
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise RequestError(f"{place} needs a name of up to 128 letters, digits and any of _-./")
    try:
        msgspec.convert(parameters, _Parameters)
    except msgspec.ValidationError as error:
        raise RequestError(
            f"the parameters of '{name}' must be a JSON Schema of type object: {error}"
        ) from None
    return Tool(name, parameters, given)


def read_tool_choice(raw: Any) -> ToolChoice:
    """A mode, a tool's name, or OpenAI's object that names one."""
    if raw in CHOICES:
        return ToolChoice(raw)
    if isinstance(raw, str):
        return ToolChoice("required", raw)
    function = raw.get("function") if isinstance(raw, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise RequestError(
            'tool_choice must be auto, none, required, or {"type": "function", "function": '
            '{"name": "..."}}'
        )
    return ToolChoice("required", function["name"])


def callable_tools(tools: tuple[Tool, ...], choice: ToolChoice) -> tuple[Tool, ...]:
    if choice.mode == "required" and not tools:
        raise RequestError("tool_choice asks for a call, and there are no tools; give some")
    if choice.name is None:
        return tools
    if not (named := tuple(tool for tool in tools if tool.name == choice.name)):
        known = [*CHOICES, *(tool.name for tool in tools)]
        raise RequestError(f"tool_choice names no tool; {suggest(choice.name[:128], known)}")
    return named
