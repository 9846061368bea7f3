"""Parses OpenAI's request bodies into `TaskRequest`s, and refuses what would not be honoured.

`model.parse` takes a string as a file path in three fields: an image, an adapter and a schema. No
string from a client may reach any of them.
"""

import json
from collections.abc import Collection
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

import msgspec
from msgspec import Meta, Struct

from rbln_cli.errors import suggest
from rbln_cli.prompt.images.loading import ImageLoader, other_medium
from rbln_cli.prompt.messages import OTHER_MEDIA, Message, parts_of, read_messages
from rbln_cli.sampling import Sampling, explain
from rbln_cli.server import bodies, limits
from rbln_cli.server.limits import ApiError
from rbln_cli.tasks.base.request import TaskRequest
from rbln_cli.tasks.chat import Model

TopLogprobs = Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Positive = Annotated[int, Meta(ge=1)]
Stop = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARACTERS)]
Input = str | list[int]
StructT = TypeVar("StructT", bound=Struct)

COMPLETION_TOKENS = 16  # OpenAI's default max_tokens for /v1/completions
# The sampling settings that OpenAI spells as we do. Only their types are checked here, strictly, so
# that a quoted number is refused; `model.parse` checks their ranges.
_SHARED_SETTINGS = {
    key: hint
    for key, hint in get_type_hints(Sampling).items()
    if key not in ("max_new_tokens", "stop", "logprobs")
}

# Unsupported parameters that clients send by default, and the values at which they are accepted.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "store": (False,),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "tools": ([],),
    "tool_choice": ("none",),
    "parallel_tool_calls": (False,),
    "include_obfuscation": (False,),
    "tool_calls": ([],),
    "annotations": ([],),
    "detail": ("auto", "high"),
}


def _with_shared_settings(base: type[StructT]) -> Any:
    fields = [(key, hint, None) for key, hint in _SHARED_SETTINGS.items()]
    return msgspec.defstruct(base.__name__, fields, bases=(base,), kw_only=True)


class OpenAIRequest(Struct, kw_only=True):
    model: str | None = None
    user: str | None = None  # a label with no effect


@_with_shared_settings
class GenerationRequest(OpenAIRequest, kw_only=True):
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    n: Positive = 1
    stream: bool = False
    stream_options: dict[str, Any] = {}
    response_format: dict[str, Any] = {}
    stop: Stop | Annotated[list[Stop], Meta(max_length=limits.MAX_STOPS)] | None = None

    def to_task_requests(self, model: Model, adapter: str | None) -> list[TaskRequest]:
        """One for each prompt. This is slow if there are images to decode."""
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ; give one", "max_tokens")
        settings = {key: getattr(self, key) for key in _SHARED_SETTINGS} | {
            "max_new_tokens": self.max_tokens or self.max_completion_tokens,
            "logprobs": self._num_top_logprobs(),
            "stop": self.stop or None,
            "json_schema": _parse_schema(self.response_format or {"type": "text"}),
            "adapter": adapter,
        }
        if isinstance(self, CompletionRequest) and not settings["max_new_tokens"]:
            settings["max_new_tokens"] = model.recipe_generation.max_new_tokens or COMPLETION_TOKENS
        prompts = self._prompt_fields()
        if (count := len(prompts) * self.n) > limits.MAX_CHOICES:
            raise ApiError(f"{count:,} choices are past the limit of {limits.MAX_CHOICES}", "n")
        return [model.parse(settings | prompt) for prompt in prompts]

    def _num_top_logprobs(self) -> int | None:
        raise NotImplementedError

    def _prompt_fields(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def has_images(self) -> bool:
        return False

    def has_schema(self) -> bool:
        return self.response_format.get("type", "text") != "text"

    def has_schema_description(self) -> bool:
        named = self.response_format.get("json_schema")
        return isinstance(named, dict) and bool(named.get("description"))

    def includes_usage(self) -> bool:
        return _convert(self.stream_options, _StreamOptions, "stream_options.").include_usage


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    max_image_tokens: Positive | None = None

    def _num_top_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self.top_logprobs if self.logprobs else None

    def _prompt_fields(self) -> list[dict[str, Any]]:
        return [
            {"messages": _parse_messages(self.messages), "max_image_tokens": self.max_image_tokens}
        ]

    def has_images(self) -> bool:
        return any(part.get("type") == "image_url" for part in parts_of(self.messages))


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: Any
    logprobs: TopLogprobs | None = None

    def _num_top_logprobs(self) -> int | None:
        return self.logprobs

    def _prompt_fields(self) -> list[dict[str, Any]]:
        return [
            {"prompt": item, "raw": True} if isinstance(item, str) else {"prompt_token_ids": item}
            for item in _parse_inputs(self.prompt, "prompt", limits.MAX_CHOICES)
        ]


class EmbeddingRequest(OpenAIRequest, kw_only=True):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None

    def inputs(self) -> list[Input]:
        return _parse_inputs(self.input, "input", limits.MAX_EMBEDDINGS)


class _StreamOptions(Struct):
    include_usage: bool = False


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = {}


class _NamedSchema(Struct):
    schema: dict[str, Any]
    name: str = ""
    description: str = ""
    strict: bool = True  # the schema is enforced either way


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[dict[str, Any]], Meta(max_length=limits.MAX_MESSAGES)]
    name: Annotated[str, Meta(max_length=limits.MAX_NAME_CHARACTERS)] | None = None


class _Text(Struct):
    type: Literal["text"]
    text: str


class _Image(Struct):
    type: str
    image_url: str | dict[str, Any]


class _Url(Struct):
    url: str


def parse_body(pieces: list[bytes], struct: type[StructT]) -> StructT:
    return _convert(bodies.parse(b"".join(pieces)), struct)


def _convert(fields: dict[str, Any], struct: type[StructT], prefix: str = "") -> StructT:
    """A null counts as left out. `prefix` is the path of `fields` in the body, for `param`."""
    fields = {key: value for key, value in fields.items() if value is not None}
    for key in fields.keys() - struct.__struct_fields__:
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


def _parse_schema(fields: dict[str, Any]) -> dict[str, Any] | None:
    response_format = _convert(fields, _ResponseFormat, "response_format.")
    if response_format.type == "json_schema":
        prefix = "response_format.json_schema."
        return _convert(response_format.json_schema, _NamedSchema, prefix).schema
    if response_format.json_schema:
        raise ApiError("a json_schema needs the type 'json_schema'", "response_format.type")
    return {"type": "object"} if response_format.type == "json_object" else None


def _parse_inputs(value: Any, param: str, limit: int) -> list[Input]:
    items = [value] if _is_input(value) else value
    if isinstance(items, list) and len(items) > limit:
        raise ApiError(f"{param} has {len(items):,} entries, and the limit is {limit:,}", param)
    if not value or not isinstance(items, list) or not all(map(_is_input, items)):
        raise ApiError(f"{param} must be a text, a list of token ids, or a list of those", param)
    return items


def _is_input(item: Any) -> bool:
    return isinstance(item, str) or (isinstance(item, list) and all(type(id) is int for id in item))


def _parse_messages(messages: list[dict[str, Any]]) -> list[Message]:
    checked = []
    for number, fields in enumerate(messages):
        fields.pop("parsed", None)  # the openai package adds this parsed copy of `content`
        prefix = f"messages[{number}]."
        message = _convert(fields, _Message, prefix)
        content = message.content
        if isinstance(content, list):
            content = [_parse_part(p, f"{prefix}content[{i}].") for i, p in enumerate(content)]
        role = "system" if message.role == "developer" else message.role
        checked.append({"role": role, "content": content, "name": message.name})
    return read_messages(checked, (), ImageLoader(limits.MAX_IMAGES, limits.MAX_PIXELS))


def _parse_part(fields: dict[str, Any], prefix: str) -> dict[str, str]:
    if (kind := str(fields.get("type"))) in OTHER_MEDIA:
        raise ApiError(other_medium(OTHER_MEDIA[kind], prefix.rstrip(".")), f"{prefix}type")
    if kind not in ("text", "image_url"):
        raise ApiError(f"{prefix}type must be 'text' or 'image_url'", f"{prefix}type")
    if fields["type"] == "text":
        return {"type": "text", "text": _convert(fields, _Text, prefix).text}
    url = _convert(fields, _Image, prefix).image_url
    url = url if isinstance(url, str) else _convert(url, _Url, f"{prefix}image_url.").url
    if not url.startswith("data:"):
        raise ApiError(
            "an image must be a data: URL, as in data:image/png;base64,...; this server fetches "
            "no URL and reads no file",
            f"{prefix}image_url",
        )
    return {"type": "image", "url": url}
