"""A request, as a line of a batch file or the keyword arguments of `generate` spell it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, TypedDict

import msgspec
from numpy.typing import ArrayLike

from rbln_cli.engine.grammar import MAX_SCHEMA_CHARACTERS
from rbln_cli.errors import RequestError, suggest
from rbln_cli.prompt.builder import PromptBuilder
from rbln_cli.prompt.images.loading import ImageInput, ImageLoader
from rbln_cli.prompt.messages import Message, read_messages
from rbln_cli.prompt.record import Prompt
from rbln_cli.sampling import SAMPLING_KEYS, Sampling, read_sampling
from rbln_cli.textfile import parse_json, read_json, user_path

DESCRIBE = "Describe this image."
_SOURCES = ("prompt", "messages", "prompt_token_ids", "inputs_embeds")


class Settings(TypedDict, total=False):
    """How a reply is made. `Sampling` describes the rest; None leaves a setting to the artifact."""

    system: str | None
    adapter: str | PathLike[str] | None  # a name from the recipe, a PEFT folder or a hub id
    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    speculate: bool | None
    logprobs: int | None
    json_schema: Mapping[str, Any] | str | PathLike[str] | None  # or the file that holds it


class Inputs(Settings, total=False):
    """Give a prompt, or one of the next three."""

    messages: Sequence[Mapping[str, Any] | Message] | None
    prompt_token_ids: Sequence[int] | None  # taken as they are, with no BOS added
    inputs_embeds: ArrayLike | None  # [tokens, hidden_size]
    images: Sequence[ImageInput] | None
    raw: bool | None  # the prompt skips the chat template, and may spell control tokens


class Request(Inputs, total=False):
    prompt: str | None


def given_fields(request: Mapping[str, Any]) -> dict[str, Any]:
    for key in request:
        if key not in Request.__annotations__:
            raise RequestError(f"unknown field '{key}'; {suggest(key, Request.__annotations__)}")
    fields = {key: value for key, value in request.items() if value is not None}
    for key in ("prompt", "system"):
        if not isinstance(fields.get(key, ""), str):
            raise RequestError(f"{key} must be text, not {type(fields[key]).__name__}")
    if not isinstance(fields.get("raw", False), bool):
        raise RequestError("raw must be true or false")
    if "json_schema" in fields:
        fields["json_schema"] = read_schema(fields["json_schema"])
    return fields


def read_schema(given: Any) -> dict[str, Any]:
    if isinstance(given, str) and given.lstrip().startswith("{"):
        return parse_json(given, "json_schema", RequestError)
    if isinstance(given, str | PathLike):
        return read_json(user_path(given), MAX_SCHEMA_CHARACTERS, RequestError)
    if not isinstance(given, Mapping):
        raise RequestError("json_schema must be a JSON Schema in braces, or a file that holds one")
    return dict(given)


def resolve_sampling(checkpoint: Sampling, samples: bool, *layers: Mapping[str, Any]) -> Sampling:
    """Later layers win. A checkpoint that does not sample is greedy, unless a layer asks to."""
    asked = {
        k: v for layer in layers for k, v in layer.items() if k in SAMPLING_KEYS and v is not None
    }
    if not samples and not asked.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        asked["temperature"] = 0
    checked = read_sampling(asked)
    return msgspec.structs.replace(checkpoint, **{key: getattr(checked, key) for key in asked})


def build_prompt(builder: PromptBuilder, fields: Mapping[str, Any], system: str | None) -> Prompt:
    """`system` is the artifact's own, for a request that has none."""
    images = (loader := ImageLoader()).read_all(fields.get("images", ()))
    sources = [key for key in _SOURCES if key in fields]
    if len(sources) > 1 or not (sources or images):
        found = f"not {' and '.join(sources)}" if sources else "and this one has none"
        raise RequestError(f"a request has one of prompt, messages or prompt_token_ids, {found}")

    def noting_system(prompt: Prompt) -> Prompt:
        note = f"The system prompt has no effect beside {sources[0]}, which are the whole prompt"
        return replace(prompt, notes=(note,)) if fields.get("system") else prompt

    if "prompt_token_ids" in fields:
        return noting_system(builder.from_ids(fields["prompt_token_ids"], images))
    if "inputs_embeds" in fields:
        if images:
            raise RequestError("inputs_embeds is the whole prompt, and takes no images")
        return noting_system(builder.from_embeddings(fields["inputs_embeds"]))
    if "messages" in fields:
        messages = read_messages(fields["messages"], images, loader)
    elif fields.get("raw"):
        if fields.get("system"):
            raise RequestError("a raw prompt has no template to put a system prompt in; drop one")
        return builder.from_raw_text(fields.get("prompt", ""), images)
    else:
        messages = [
            Message("user", (*images, fields.get("prompt", DESCRIBE if builder.template else "")))
        ]
    notes = ["raw has no effect on messages, which need the template"] if fields.get("raw") else []
    system = fields.get("system", system)
    if system and messages[0].role != "system":
        messages.insert(0, Message("system", (system,)))
    elif fields.get("system"):
        notes.append("The messages have their own system prompt, which is used instead")
    prompt = builder.from_messages(messages)
    return replace(prompt, notes=(*prompt.notes, *notes))
