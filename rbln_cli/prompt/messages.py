"""A conversation, read from the shapes that transformers and OpenAI's clients use."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from rbln_cli.errors import RequestError, suggest
from rbln_cli.prompt.images.loading import ImageLoader, LoadedImage
from rbln_cli.prompt.images.sources import other_medium

ROLES = ("system", "user", "assistant", "tool")
IMAGE_KEYS = ("image", "path", "url", "image_url")
# Where other programs attach things to a message. A template would ignore them.
_ATTACHMENTS = ("image", "images", "audio", "video", "videos", "files", "attachments")
OTHER_MEDIA = dict.fromkeys(("video", "video_url", "input_video"), "video")
OTHER_MEDIA |= dict.fromkeys(("audio", "audio_url", "input_audio"), "audio")


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | LoadedImage, ...]
    has_parts: bool | None = None  # whether its content was a list; None if we made the message
    fields: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as `name`
    unused_keys: tuple[str, ...] = ()  # of its parts, which nothing reads

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def nonempty_fields(self) -> list[str]:
        """Clients send empty fields unasked, so those do not count."""
        return [name for name, value in self.fields.items() if value not in ("", [], {})]

    @property
    def images(self) -> list[LoadedImage]:
        return [part for part in self.parts if isinstance(part, LoadedImage)]


def parts_of(messages: Any) -> Iterator[Any]:
    """The content parts of messages that have not been validated."""
    for message in messages if isinstance(messages, list | tuple) else ():
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list | tuple):
            yield from (part for part in content if isinstance(part, Mapping))


def read_messages(raw: Any, images: Sequence[LoadedImage], loader: ImageLoader) -> list[Message]:
    """`images` fill the image parts that name none. With no such parts, they open the first
    user message, so that a longer conversation still starts the same way."""
    if not isinstance(raw, list | tuple) or not raw:
        raise RequestError('messages must be a list like [{"role": "user", "content": "Hello"}]')
    loader.check_count(sum(part.get("type") != "text" for part in parts_of(raw)))
    unplaced = list(images)

    def read_part(part: Any) -> Sequence[str | LoadedImage]:
        if isinstance(part, str):
            return [part]
        kind = str(part.get("type")) if isinstance(part, Mapping) else ""
        is_text = kind == "text" and isinstance(part.get("text"), str)
        if kind in OTHER_MEDIA:
            raise RequestError(other_medium(OTHER_MEDIA[kind], f"a part of type '{kind}'"))
        if not is_text and kind not in ("image", "image_url"):
            raise RequestError(
                "each part of a message needs the type 'text', with a text, or 'image'"
            )
        keys = [key for key in IMAGE_KEYS if part.get(key) is not None]
        if part.get("text"):
            keys.append("text")
        if len(keys) > 1 or (keys and is_text != (keys[0] == "text")):
            raise RequestError(
                f"a part of type '{kind}' cannot hold {' and '.join(keys)}; give each text and "
                "each image a part of its own"
            )
        if is_text:
            return [part["text"]]
        if keys:
            image = part[keys[0]]
            return loader.read(image.get("url", "") if isinstance(image, Mapping) else image)
        if not unplaced:
            raise RequestError(f"the messages have more image parts than the {len(images)} images")
        pages = [unplaced.pop(0)]
        while unplaced and unplaced[0].page > 1:
            pages.append(unplaced.pop(0))
        return pages

    def read_message(message: Any) -> Message:
        if isinstance(message, Message):
            return message
        if hasattr(message, "model_dump"):  # as the openai package gives a reply
            message = message.model_dump(exclude_none=True)
        content = message.get("content") if isinstance(message, Mapping) else None
        may_be_empty = isinstance(message, Mapping) and message.get("role") in ("assistant", "tool")
        if content is None and may_be_empty:
            content = ""  # as beside calls
        if not isinstance(content, str | list | tuple):
            raise RequestError(
                "each message needs a role, and a content of text or a list of parts"
            )
        if (role := message.get("role")) not in ROLES:
            raise RequestError(f"unknown role {role!r}; {suggest(str(role), ROLES)}")
        if isinstance(content, str):
            return Message(role, (content,), False, _fields(message))
        parts = tuple(item for part in content for item in read_part(part))
        keys = {key for part in parts_of([message]) for key in part if part[key] is not None}
        unused = {str(key) for key in keys.difference(("type", "text", *IMAGE_KEYS))}
        return Message(role, parts, True, _fields(message), tuple(sorted(unused)))

    messages = [read_message(message) for message in raw]
    if unplaced:
        first = next((i for i, message in enumerate(messages) if message.role == "user"), None)
        if len(unplaced) < len(images) or first is None:
            raise RequestError(f"the messages have no place for {len(unplaced)} of the images")
        parts = (*unplaced, *messages[first].parts)
        messages[first] = replace(messages[first], parts=parts, has_parts=True)
    return messages


def _fields(message: Mapping[str, Any]) -> dict[str, Any]:
    """As in transformers, a null counts as left out."""
    fields = {k: v for k, v in message.items() if v is not None and k not in ("role", "content")}
    for key in _ATTACHMENTS:
        if key in fields and not (isinstance(fields[key], list) and not fields[key]):
            raise RequestError(
                f"a message cannot have '{key}'; images go in its content, as parts like "
                '{"type": "image", "path": "cat.jpg"}'
            )
    try:
        fields = msgspec.json.decode(msgspec.json.encode(fields)) if fields else {}
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"a message's fields must be JSON values: {error}") from None
    if fields.get("tool_calls") == []:  # some templates take any such key for a call
        del fields["tool_calls"]
    if isinstance(calls := fields.get("tool_calls"), list):
        for call in calls:
            _parse_arguments(call.get("function", call) if isinstance(call, dict) else None)
    return fields


def _parse_arguments(function: Any) -> None:
    """OpenAI's clients give a call's arguments as JSON text, and templates expect a mapping."""
    if isinstance(function, dict) and isinstance(text := function.get("arguments"), str):
        with suppress(ValueError, RecursionError):
            function["arguments"] = json.loads(text or "{}")
