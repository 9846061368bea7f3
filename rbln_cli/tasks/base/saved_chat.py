"""A chat as one JSON file, images included."""

import base64
import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from rbln_cli import platform
from rbln_cli.errors import RequestError
from rbln_cli.prompt.images.loading import ImageLoader, LoadedImage, load_pages
from rbln_cli.prompt.messages import Message, read_messages
from rbln_cli.textfile import read_json

FORMAT = "rbln-chat"
FORMAT_VERSION = 2  # the newest that can be read
MAX_CHARACTERS = 1 << 30
# Each question has an answer. While that calls tools, their results and another answer follow.
_ORDER = re.compile("(user (calls (tool )+)*assistant )*(user (calls (tool )+)*calls )?")


class _Function(msgspec.Struct):
    name: str


class _Call(msgspec.Struct):
    id: str
    function: _Function


def write(path: Path, settings: dict[str, Any], messages: list[Message]) -> None:
    def part(content: str | LoadedImage) -> dict[str, str]:
        if isinstance(content, str):
            return {"type": "text", "text": content}
        encoded = base64.b64encode(content.to_bytes()).decode()
        return {"type": "image", "url": f"data:application/octet-stream;base64,{encoded}"}

    if path.exists() and not _is_replaceable(path):
        raise RequestError(
            f"{path} exists and is not a saved chat, so it is left alone; choose another name"
        )
    if not _is_in_order(messages):  # it could not be loaded again
        raise RequestError(
            "a saved chat's messages must alternate, user then assistant; give a system prompt as "
            "the setting `system`"
        )
    record = {
        "format": FORMAT,
        # Release 0.1.0 would drop a message's fields.
        "format_version": 2 if any(message.fields for message in messages) else 1,
        "settings": settings,
        "messages": [
            {"role": m.role, "content": list(map(part, m.parts)), **m.fields} for m in messages
        ],
    }
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            json.dump(record, file, ensure_ascii=False, indent=1, default=_plain)
            platform.sync_file(file)
        draft.replace(path)
    except OSError as error:
        raise RequestError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if draft.exists():
            draft.unlink()


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else os.fspath(value)


def _is_replaceable(path: Path) -> bool:
    try:
        empty = path.is_file() and path.stat().st_size == 0
        return empty or read_json(path, MAX_CHARACTERS, RequestError).get("format") == FORMAT
    except RequestError:
        return False


class _DataUrlLoader(ImageLoader):
    def read(self, given: Any) -> list[LoadedImage]:
        if not isinstance(given, str) or not given.startswith("data:"):
            raise RequestError("a saved chat holds its images itself, as data: URLs")
        return load_pages(given)  # a long chat may hold more than a request may


def read(path: Path) -> tuple[dict[str, Any], list[Message]]:
    record = read_json(path, MAX_CHARACTERS, RequestError)
    version, settings = record.get("format_version"), record.get("settings", {})
    version = int(version[:9]) if isinstance(version, str) and version.isdecimal() else version
    if (
        record.get("format") != FORMAT
        or not isinstance(version, int)
        or not isinstance(settings, dict)
    ):
        raise RequestError(f"{path} is not a saved chat; /save writes one")
    if version > FORMAT_VERSION:
        raise RequestError(
            f"{path} has format version {version}, and this rbln reads up to version "
            f"{FORMAT_VERSION}; upgrade rbln"
        )

    given = record.get("messages")
    try:
        messages = (
            [] if given == [] else read_messages(given, (), _DataUrlLoader(max_images=sys.maxsize))
        )
    except RequestError as error:
        raise RequestError(f"{path} is damaged: {error}") from None
    if not _is_in_order(messages):
        raise RequestError(f"{path} is damaged: its messages must alternate, user then assistant")
    # The file has lists of parts, whatever shape the chat gave its template.
    return settings, [replace(message, has_parts=None) for message in messages]


def _is_in_order(messages: list[Message]) -> bool:
    roles = ("calls " if _has_calls(message) else f"{message.role} " for message in messages)
    return bool(_ORDER.fullmatch("".join(roles)))


def _has_calls(message: Message) -> bool:
    if (calls := message.fields.get("tool_calls")) is None:
        return False
    try:
        msgspec.convert(calls, list[_Call])
    except msgspec.ValidationError as error:
        raise RequestError(f"a saved chat's tool_calls are damaged: {error}") from None
    return message.role == "assistant"
