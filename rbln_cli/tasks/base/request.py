"""The one request. Flags, batch lines, the server and Python all give fields under the same names,
and `parse_request` checks them once. Everything after it trusts the `TaskRequest`."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Annotated, Any

import msgspec
from numpy.typing import ArrayLike

from rbln_cli.engine.grammar import MAX_SCHEMA_CHARACTERS
from rbln_cli.errors import RequestError
from rbln_cli.prompt.attachments import Attachment, read_file
from rbln_cli.prompt.images.loading import ImageInput, ImageLoader
from rbln_cli.prompt.messages import Message, read_messages
from rbln_cli.prompt.pages import Pages, Ranges, parse_ranges
from rbln_cli.prompt.tools import Tool, ToolChoice, read_tool_choice, read_tools
from rbln_cli.sampling import (
    SETTING_TYPES,
    GuidanceScale,
    SamplingFields,
    Search,
    Steps,
    parse_setting,
    parse_value,
)
from rbln_cli.textfile import parse_json, read_json, read_text, user_path

MAX_FILES = 1024
AdapterName = str | PathLike[str]  # a name from the recipe, a PEFT folder or a hub id


@dataclass(frozen=True, kw_only=True, eq=False)
class TaskRequest:
    """Each task takes some of these. Only a model can check ids and embeddings, so they are kept
    as given. Images are decoded when they are needed, except those in `messages`."""

    prompt: str | None = None
    system: str | None = None
    messages: tuple[Message, ...] | None = None
    raw: bool = False
    text: tuple[str, ...] = ()
    context: str | None = None
    truncate: bool = False
    prompt_name: str | None = None
    dimensions: int | None = None
    images: tuple[ImageInput, ...] = ()
    files: tuple[Attachment, ...] = ()
    pages: Ranges | None = None  # already applied to `images` and `files`
    max_image_tokens: int | None = None
    prompt_token_ids: ArrayLike | None = None
    token_type_ids: ArrayLike | None = None
    position_ids: ArrayLike | None = None
    inputs_embeds: ArrayLike | None = None
    adapter: AdapterName | None = None
    json_schema: dict[str, Any] | None = None
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()  # noqa: RUF009
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    splits_reasoning: bool = False  # keep it apart from the text, even if no setting asks
    negative_prompt: str | None = None
    steps: int | None = None
    guidance_scale: float | None = None
    output: str | None = None
    sampling: Search = Search()  # with the settings of beam search  # noqa: RUF009


EMPTY_REQUEST = TaskRequest()


class Settings(SamplingFields, total=False):
    """The keyword arguments that shape a reply. None leaves one to the artifact."""

    system: str | None
    adapter: AdapterName | None
    json_schema: (
        Mapping[str, Any] | type | str | PathLike[str] | None
    )  # or a pydantic model or file
    tools: Sequence[Mapping[str, Any]] | str | PathLike[str] | None  # or the file that holds them
    tool_choice: str | Mapping[str, Any] | None  # auto, none, required, or a tool's name
    parallel_tool_calls: bool | None
    max_image_tokens: int | None  # for each image, where images keep their own shape


class Inputs(Settings, total=False):
    """The keyword arguments of `generate`. Give a prompt, or one of the next three."""

    messages: Sequence[Mapping[str, Any] | Message] | None
    prompt_token_ids: Sequence[int] | None  # taken as they are, with no BOS added
    inputs_embeds: ArrayLike | None  # [tokens, hidden_size]
    images: Sequence[ImageInput] | None
    files: Sequence[str | PathLike[str]] | None  # texts or PDFs, which go before the prompt
    pages: str | Sequence[int] | None  # of each PDF or TIFF, as in "1-3,7"
    continue_final_message: bool | None  # the reply goes on with the last of the messages
    raw: bool | None  # the prompt skips the chat template, and may spell control tokens


class Request(Inputs, total=False):
    """The fields of one request to `generate_batch`."""

    prompt: str | None


def inlined(fields: Mapping[str, Any], request: TaskRequest) -> dict[str, Any]:
    """The fields that gave the request, with the schema and the tools in place of their files."""
    contents = {"json_schema": request.json_schema, "tools": [t.given for t in request.tools]}
    return {key: contents.get(key, value) for key, value in fields.items() if value is not None}


def parse_request(fields: Mapping[str, Any], defaults: TaskRequest = EMPTY_REQUEST) -> TaskRequest:
    """The keys must be known ones. A field that is None is unset, even if `defaults` has it."""
    parsed, sampling = {}, {}
    for key, value in fields.items():
        if key in SETTING_TYPES:
            sampling[key] = parse_setting(key, value)
        elif value is None:
            parsed[key] = getattr(EMPTY_REQUEST, key)
        else:
            parsed[key] = _PARSERS[key](key, value) if key in _PARSERS else value
    pages = parsed.get("pages", defaults.pages)
    if pages and "images" in parsed:
        parsed["images"] = tuple(Pages(image, pages) for image in parsed["images"])
    if "files" in parsed:
        parsed["files"] = tuple(read_file(name, pages) for name in parsed["files"])
    if parsed.get("messages") is not None:
        loader = ImageLoader(ranges=pages)  # its limits count all of a request's images together
        images = loader.read_all(parsed.get("images", defaults.images))
        parsed["messages"] = tuple(read_messages(parsed["messages"], images, loader))
        parsed["images"] = ()
    parsed["sampling"] = msgspec.structs.replace(defaults.sampling, **sampling)
    return replace(defaults, **parsed)


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{key} must be text, not {type(value).__name__}")
    return value


def _boolean(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise RequestError(f"{key} must be true or false")
    return value


def _count(key: str, value: Any) -> int:
    """The chat's /set gives a number as text."""
    try:
        return msgspec.convert(value, Annotated[int, msgspec.Meta(ge=1)], strict=False)
    except msgspec.ValidationError:
        raise RequestError(f"{key} must be a whole number, 1 or more, not {value!r:.40}") from None


def _one_or_many(key: str, value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _texts(key: str, value: Any) -> tuple[str, ...]:
    texts = _one_or_many(key, value.tolist() if hasattr(value, "tolist") else value)  # numpy's
    if not all(isinstance(text, str) for text in texts):
        raise RequestError(f"{key} must be text, or a list of texts")
    return texts


def _paths(key: str, value: Any) -> tuple[Any, ...]:
    paths = _one_or_many(key, value)
    if len(paths) > MAX_FILES or not all(isinstance(path, str | PathLike) for path in paths):
        raise RequestError(f"{key} must be a path, or a list of up to {MAX_FILES:,} paths")
    return paths


def _adapter(key: str, value: Any) -> AdapterName:
    if type(value) is int:  # an adapter called 2024
        return str(value)
    if value and not isinstance(value, str | PathLike):
        raise RequestError(f"{key} must be a name or a folder, not {value!r}")
    return value or ""


def _tools(key: str, value: Any) -> tuple[Tool, ...]:
    """A file may hold the list, one tool, or a request's body with the list under `tools`."""
    if not isinstance(value, str | PathLike):
        return read_tools(value)
    name, text = key, str(value)
    if not text.lstrip().startswith(("[", "{")):
        name, text = text, read_text(user_path(value), MAX_SCHEMA_CHARACTERS, RequestError)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not valid JSON: {error}") from None
    return read_tools(content.get("tools", [content]) if isinstance(content, dict) else content)


def _json_schema(key: str, value: Any) -> dict[str, Any]:
    if hasattr(value, "model_json_schema"):  # a pydantic model
        return value.model_json_schema()
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return parse_json(value, key, RequestError)
    if isinstance(value, str | PathLike):
        return read_json(user_path(value), MAX_SCHEMA_CHARACTERS, RequestError)
    if not isinstance(value, Mapping):
        raise RequestError(f"{key} must be a JSON Schema in braces, or a file that holds one")
    return dict(value)


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "prompt": _text,
    "system": _text,
    "context": _text,
    "prompt_name": _text,
    "dimensions": _count,
    "raw": _boolean,
    "truncate": _boolean,
    "text": _texts,
    "images": _one_or_many,
    "files": _paths,
    "pages": lambda key, value: parse_ranges(value),
    "max_image_tokens": _count,
    "adapter": _adapter,
    "json_schema": _json_schema,
    "tools": _tools,
    "tool_choice": lambda key, value: read_tool_choice(value),
    "parallel_tool_calls": _boolean,
    "continue_final_message": _boolean,
    "negative_prompt": _text,
    "steps": partial(parse_value, Steps),
    "guidance_scale": partial(parse_value, GuidanceScale),
    "output": lambda key, value: str(value),
}
