"""A conversation, read from the shapes that transformers and OpenAI's clients use."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rbln_cli.errors import RequestError, suggest
from rbln_cli.prompt.picture import Album, Picture

ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | Picture, ...]

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def pictures(self) -> list[Picture]:
        return [part for part in self.parts if isinstance(part, Picture)]


def parts_of(given: Any) -> Iterator[Any]:
    """The parts of messages that have yet to be checked."""
    for message in given if isinstance(given, list | tuple) else ():
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list | tuple):
            yield from (part for part in content if isinstance(part, Mapping))


def read_messages(given: Any, pictures: Sequence[Picture], album: Album) -> list[Message]:
    """`pictures` fill the image parts that name none. With no such parts, they open the first
    user message, so that a longer conversation still starts the same way."""
    if not isinstance(given, list | tuple) or not given:
        raise RequestError('messages must be a list like [{"role": "user", "content": "Hello"}]')
    album.check_count(sum(part.get("type") != "text" for part in parts_of(given)))
    spare = list(pictures)

    def read_part(part: Any) -> str | Picture:
        if isinstance(part, str):
            return part
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "text" and isinstance(part.get("text"), str):
            return part["text"]
        if kind not in ("image", "image_url"):
            raise RequestError(
                "each part of a message needs the type 'text', with a text, or 'image'"
            )
        named = [
            part[key] for key in ("image", "path", "url", "image_url") if part.get(key) is not None
        ]
        if named:
            return album.read(
                named[0].get("url", "") if isinstance(named[0], Mapping) else named[0]
            )
        if not spare:
            raise RequestError(
                f"the messages have more image parts than the {len(pictures)} images"
            )
        return spare.pop(0)

    def read_message(message: Any) -> Message:
        if isinstance(message, Message):
            return message
        content = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(content, str | list | tuple):
            raise RequestError(
                "each message needs a role, and a content of text or a list of parts"
            )
        if (role := message.get("role")) not in ROLES:
            raise RequestError(f"unknown role {role!r}; {suggest(str(role), ROLES)}")
        return Message(
            role, (content,) if isinstance(content, str) else tuple(map(read_part, content))
        )

    messages = [read_message(message) for message in given]
    if spare:
        first = next((i for i, message in enumerate(messages) if message.role == "user"), None)
        if len(spare) < len(pictures) or first is None:
            raise RequestError(f"the messages have no place for {len(spare)} of the images")
        messages[first] = Message("user", (*spare, *messages[first].parts))
    return messages
