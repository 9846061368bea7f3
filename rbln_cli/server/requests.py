"""Parses OpenAI's request bodies into `TaskRequest`s, and refuses what would not be honoured.

`model.parse` takes a string as a file path in some fields: images, files, an adapter, a schema and
tools. No string from a client may reach any of them.
"""

from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from msgspec import Meta, Struct

from rbln_cli.prompt.messages import parts_of
from rbln_cli.sampling import Sampling
from rbln_cli.server import limits
from rbln_cli.server.fields import StructT, convert
from rbln_cli.server.limits import ApiError
from rbln_cli.server.messages import parse_messages
from rbln_cli.tasks.base.request import TaskRequest
from rbln_cli.tasks.chat import Model

TopLogprobs = Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Positive = Annotated[int, Meta(ge=1)]
Stop = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARACTERS)]
Input = str | list[int]

COMPLETION_TOKENS = 16  # OpenAI's default max_tokens for /v1/completions
# The sampling settings that OpenAI spells as we do. Only their types are checked here, strictly, so
# that a quoted number is refused; `model.parse` checks their ranges.
_SHARED_SETTINGS = {
    key: hint
    for key, hint in get_type_hints(Sampling).items()
    if key not in ("max_new_tokens", "stop", "logprobs")
}
_CHAT_FIELDS = (
    *("max_image_tokens", "tools", "tool_choice", "parallel_tool_calls"),
    *("chat_template_kwargs", "continue_final_message"),
)


def _with_shared_settings(base: type[StructT]) -> Any:
    fields = [(key, hint, None) for key, hint in _SHARED_SETTINGS.items()]
    return msgspec.defstruct(base.__name__, fields, bases=(base,), kw_only=True)


class OpenAIRequest(Struct, kw_only=True):
    model: str | None = None


@_with_shared_settings
class GenerationRequest(OpenAIRequest, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    max_completion_tokens: Positive | None = None
    n: Positive = 1
    stream: bool = False
    stream_options: dict[str, Any] = {}
    response_format: dict[str, Any] = {}
    stop: Stop | Annotated[list[Stop], Meta(max_length=limits.MAX_STOPS)] | None = None
    skip_special_tokens: bool | None = None  # vLLM's opposite of keep_special_tokens

    def to_task_requests(self, model: Model, adapter: str | None) -> list[TaskRequest]:
        """One for each prompt. This is slow if there are images to decode."""
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ; give one", "max_tokens")
        if self.max_tokens == 0 and not self.echoes():
            raise ApiError("max_tokens must be 1 or more, unless echo is true", "max_tokens")
        settings = {key: getattr(self, key) for key in _SHARED_SETTINGS} | {
            "max_new_tokens": self.max_tokens or self.max_completion_tokens,
            "logprobs": self._num_top_logprobs(),
            "stop": self.stop or None,
            "json_schema": _parse_schema(self.response_format or {"type": "text"}),
            "adapter": adapter,
        }
        if self.skip_special_tokens is not None and settings["keep_special_tokens"] is None:
            settings["keep_special_tokens"] = not self.skip_special_tokens
        if self.max_tokens == 0:  # a job takes at least one token, which the response leaves out
            settings["max_new_tokens"] = 1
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

    def echoes(self) -> bool:
        return False

    def has_schema(self) -> bool:
        return self.response_format.get("type", "text") != "text"

    def has_schema_description(self) -> bool:
        named = self.response_format.get("json_schema")
        return isinstance(named, dict) and bool(named.get("description"))

    def includes_usage(self) -> bool:
        return convert(self.stream_options, _StreamOptions, "stream_options.").include_usage


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    max_image_tokens: Positive | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Annotated[str, Meta(max_length=limits.MAX_NAME_CHARACTERS)] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def _num_top_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self.top_logprobs if self.logprobs else None

    def _prompt_fields(self) -> list[dict[str, Any]]:
        if self.add_generation_prompt == self.continue_final_message:
            message = "add_generation_prompt is the opposite of continue_final_message; drop it"
            raise ApiError(message, "add_generation_prompt")
        fields = {key: getattr(self, key) for key in _CHAT_FIELDS}
        if effort := self.reasoning_effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
            fields["chat_template_kwargs"] = variables | (fields["chat_template_kwargs"] or {})
        return [fields | {"messages": parse_messages(self.messages)}]

    def has_schema(self) -> bool:
        return bool(self.tools) or super().has_schema()

    def has_images(self) -> bool:
        return any(part.get("type") == "image_url" for part in parts_of(self.messages))


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: Any
    logprobs: TopLogprobs | None = None
    echo: bool = False

    def echoes(self) -> bool:
        return self.echo

    def _num_top_logprobs(self) -> int | None:
        return self.logprobs

    def _prompt_fields(self) -> list[dict[str, Any]]:
        return [
            {"prompt": item, "raw": True} if isinstance(item, str) else {"prompt_token_ids": item}
            for item in parse_inputs(self.prompt, "prompt", limits.MAX_CHOICES)
        ]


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


def _parse_schema(fields: dict[str, Any]) -> dict[str, Any] | None:
    response_format = convert(fields, _ResponseFormat, "response_format.")
    if response_format.type == "json_schema":
        prefix = "response_format.json_schema."
        return convert(response_format.json_schema, _NamedSchema, prefix).schema
    if response_format.json_schema:
        raise ApiError("a json_schema needs the type 'json_schema'", "response_format.type")
    return {"type": "object"} if response_format.type == "json_object" else None


def parse_inputs(value: Any, param: str, limit: int) -> list[Input]:
    items = [value] if _is_input(value) else value
    if isinstance(items, list) and len(items) > limit:
        raise ApiError(f"{param} has {len(items):,} entries, and the limit is {limit:,}", param)
    if not value or not isinstance(items, list) or not all(map(_is_input, items)):
        raise ApiError(f"{param} must be a text, a list of token ids, or a list of those", param)
    return items


def _is_input(item: Any) -> bool:
    return isinstance(item, str) or (isinstance(item, list) and all(type(id) is int for id in item))
