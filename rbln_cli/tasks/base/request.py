"""The one request. Flags, batch lines, the server and Python all give fields under the same names,
and `parse_request` checks them once. Everything after it trusts the `TaskRequest`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Annotated, Any

import msgspec
from numpy.typing import ArrayLike

from rbln_cli.engine.grammar import MAX_SCHEMA_CHARACTERS
from rbln_cli.errors import RequestError
from rbln_cli.prompt.images.loading import ImageInput, ImageLoader
from rbln_cli.prompt.messages import Message, read_messages
from rbln_cli.sampling import SETTING_TYPES, SamplingFields, Search, parse_setting
from rbln_cli.textfile import parse_json, read_json, user_path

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
    images: tuple[ImageInput, ...] = ()
    max_image_tokens: int | None = None
    prompt_token_ids: ArrayLike | None = None
    token_type_ids: ArrayLike | None = None
    position_ids: ArrayLike | None = None
    inputs_embeds: ArrayLike | None = None
    adapter: AdapterName | None = None
    json_schema: dict[str, Any] | None = None
    output: str | None = None
    sampling: Search = Search()  # with the settings of beam search  # noqa: RUF009


EMPTY_REQUEST = TaskRequest()


class Settings(SamplingFields, total=False):
    """The keyword arguments that shape a reply. None leaves one to the artifact."""

    system: str | None
    adapter: AdapterName | None
    json_schema: Mapping[str, Any] | str | PathLike[str] | None  # or the file that holds it
    max_image_tokens: int | None  # for each image, where images keep their own shape


class Inputs(Settings, total=False):
    """The keyword arguments of `generate`. Give a prompt, or one of the next three."""

    messages: Sequence[Mapping[str, Any] | Message] | None
    prompt_token_ids: Sequence[int] | None  # taken as they are, with no BOS added
    inputs_embeds: ArrayLike | None  # [tokens, hidden_size]
    images: Sequence[ImageInput] | None
    raw: bool | None  # the prompt skips the chat template, and may spell control tokens


class Request(Inputs, total=False):
    """The fields of one request to `generate_batch`."""

    prompt: str | None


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
    if parsed.get("messages") is not None:
        loader = ImageLoader()  # its limits count all of a request's images together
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
    texts = _one_or_many(key, value)
    if not all(isinstance(text, str) for text in texts):
        raise RequestError(f"{key} must be text, or a list of texts")
    return texts


def _adapter(key: str, value: Any) -> AdapterName:
    if type(value) is int:  # an adapter called 2024
        return str(value)
    if value and not isinstance(value, str | PathLike):
        raise RequestError(f"{key} must be a name or a folder, not {value!r}")
    return value or ""


def _json_schema(key: str, value: Any) -> dict[str, Any]:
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
    "raw": _boolean,
    "truncate": _boolean,
    "text": _texts,
    "images": _one_or_many,
    "max_image_tokens": _count,
    "adapter": _adapter,
    "json_schema": _json_schema,
    "output": lambda key, value: str(value),
}
