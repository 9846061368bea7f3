"""Reads OpenAI's requests into ours. Whatever would not be honoured is refused.

`Model` takes a text for a path in three places: an image, an adapter and a schema. No text from a
client reaches any of them.
"""

import json
from collections.abc import Collection
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from rbln_cli.errors import suggest
from rbln_cli.prompt.images.loading import ImageLoader
from rbln_cli.prompt.messages import Message, parts_of, read_messages
from rbln_cli.sampling import SAMPLING_KEYS, explain
from rbln_cli.server import bodies, limits
from rbln_cli.server.limits import ApiError

TopLogprobs = Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Positive = Annotated[int, Meta(ge=1)]
Stop = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARACTERS)]
Input = str | list[int]

# Clients send these unasked. Each is taken at the values that ask for nothing.
_IDLE: dict[str, tuple[Any, ...]] = {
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


class Question(Struct, kw_only=True):
    model: str | None = None
    user: str | None = None  # a label, which asks for nothing


class Generation(Question, kw_only=True):
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    n: Positive = 1
    stream: bool = False
    stream_options: dict[str, Any] = {}
    response_format: dict[str, Any] = {}
    stop: Stop | Annotated[list[Stop], Meta(max_length=limits.MAX_STOPS)] | None = None
    # `Model` checks these.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    speculate: bool | None = None

    @property
    def num_top_logprobs(self) -> int | None:
        raise NotImplementedError

    def sources(self) -> list[dict[str, Any]]:
        """The fields that make each prompt."""
        raise NotImplementedError

    @property
    def has_images(self) -> bool:
        return False

    @property
    def has_schema(self) -> bool:
        return self.response_format.get("type", "text") != "text"

    @property
    def describes_schema(self) -> bool:
        named = self.response_format.get("json_schema")
        return isinstance(named, dict) and bool(named.get("description"))

    @property
    def includes_usage(self) -> bool:
        return _read(self.stream_options, _StreamOptions, "stream_options.").include_usage

    def settings(self) -> dict[str, Any]:
        lengths = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(lengths) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ; give one", "max_tokens")
        return {key: getattr(self, key, None) for key in SAMPLING_KEYS} | {
            "max_new_tokens": next(iter(lengths), None),
            "logprobs": self.num_top_logprobs,
            "stop": self.stop or None,
            "json_schema": _schema(self.response_format or {"type": "text"}),
        }


class ChatQuestion(Generation, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @property
    def num_top_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self.top_logprobs if self.logprobs else None

    @property
    def has_images(self) -> bool:
        return any(part.get("type") == "image_url" for part in parts_of(self.messages))

    def sources(self) -> list[dict[str, Any]]:
        return [{"messages": _messages(self.messages)}]


class TextQuestion(Generation, kw_only=True):
    prompt: Any
    logprobs: TopLogprobs | None = None

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs

    def sources(self) -> list[dict[str, Any]]:
        return [
            {"prompt": one, "raw": True} if isinstance(one, str) else {"prompt_token_ids": one}
            for one in _inputs(self.prompt, "prompt", limits.MAX_CHOICES)
        ]


class EmbeddingQuestion(Question, kw_only=True):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None

    def inputs(self) -> list[Input]:
        return _inputs(self.input, "input", limits.MAX_EMBEDDINGS)


class _StreamOptions(Struct):
    include_usage: bool = False


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = {}


class _NamedSchema(Struct):
    schema: dict[str, Any]
    name: str = ""
    description: str = ""
    strict: bool = True  # it always is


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


Kind = TypeVar("Kind", bound=Struct)


def read_question(body: bytes, kind: type[Kind]) -> Kind:
    return _read(bodies.parse(body), kind)


def _read(given: dict[str, Any], kind: type[Kind], place: str = "") -> Kind:
    """A null counts as left out."""
    given = {key: value for key, value in given.items() if value is not None}
    for key in given.keys() - kind.__struct_fields__:
        if given[key] not in _IDLE.get(key, ()):
            raise _not_honoured(place, key, kind.__struct_fields__)
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        named = str(error).rpartition("`$.")[2] if "`$." in str(error) else str(error).split("`")[1]
        param = place + named.rstrip("`")
        cause = explain(error) if "`$." in str(error) else "it is missing"
        raise ApiError(f"{param}: {cause}", param) from None


def _not_honoured(place: str, key: str, known: Collection[str]) -> ApiError:
    way = f"drop it, or {suggest(key[:100], known).replace('did you mean', 'use').rstrip('?')}"
    if key in _IDLE:
        way = f"drop it, or set it to {json.dumps(_IDLE[key][0])}"
    param = place + key[:100]
    return ApiError(f"{param} is not supported; {way}", param, code="unsupported_parameter")


def _schema(given: dict[str, Any]) -> dict[str, Any] | None:
    form = _read(given, _Format, "response_format.")
    if form.type == "json_schema":
        return _read(form.json_schema, _NamedSchema, "response_format.json_schema.").schema
    if form.json_schema:
        raise ApiError("a json_schema needs the type 'json_schema'", "response_format.type")
    return {"type": "object"} if form.type == "json_object" else None


def _inputs(given: Any, param: str, most: int) -> list[Input]:
    def is_one(item: Any) -> bool:
        return isinstance(item, str) or (
            isinstance(item, list) and all(type(id) is int for id in item)
        )

    found = [given] if is_one(given) else given
    if isinstance(found, list) and len(found) > most:
        raise ApiError(f"{param} has {len(found):,} entries, and the limit is {most:,}", param)
    if not given or not isinstance(found, list) or not all(map(is_one, found)):
        raise ApiError(f"{param} must be a text, a list of token ids, or a list of those", param)
    return found


def _messages(given: list[dict[str, Any]]) -> list[Message]:
    checked = []
    for number, fields in enumerate(given):
        fields.pop("parsed", None)  # the openai package's own reading of `content`
        message = _read(fields, _Message, place := f"messages[{number}].")
        parts = [] if isinstance(message.content, str) else message.content
        parts = [_part(part, f"{place}content[{i}].") for i, part in enumerate(parts)]
        role = "system" if message.role == "developer" else message.role
        checked.append({"role": role, "content": parts or message.content, "name": message.name})
    return read_messages(checked, (), ImageLoader(limits.MAX_IMAGES, limits.MAX_PIXELS))


def _part(given: dict[str, Any], place: str) -> dict[str, str]:
    if given.get("type") not in ("text", "image_url"):
        raise ApiError(f"{place}type must be 'text' or 'image_url'", f"{place}type")
    if given["type"] == "text":
        return {"type": "text", "text": _read(given, _Text, place).text}
    url = _read(given, _Image, place).image_url
    url = url if isinstance(url, str) else _read(url, _Url, f"{place}image_url.").url
    if not url.startswith("data:"):
        raise ApiError(
            "an image must be a data: URL, as in data:image/png;base64,...; this server fetches "
            "no URL and reads no file",
            f"{place}image_url",
        )
    return {"type": "image", "url": url}
