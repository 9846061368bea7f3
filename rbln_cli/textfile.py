"""Text as people save it: UTF-8, UTF-16 or UTF-32, with or without a BOM, with any line ending."""

import codecs
import io
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from rbln_cli.errors import RblnError, RequestError

PATH_BYTES, NAME_BYTES = 4000, 255
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def user_path(name: str | os.PathLike[str], error: type[RblnError] = RequestError) -> Path:
    """`~` is the home folder. A `~name` that is nobody's stays as it is, as in a shell."""
    spelt = (text := os.fspath(name)).encode(errors="replace")
    if b"\0" in spelt or len(spelt) > PATH_BYTES or max(map(len, spelt.split(b"/"))) > NAME_BYTES:
        raise error(f"{text[:60]!r} cannot be a path: it is too long, or holds a NUL")
    return Path(os.path.expanduser(text))  # noqa: PTH111


def as_text(stream: BinaryIO) -> TextIO:
    """Decodes a stream as it is read. Bad bytes survive as surrogates: see `is_valid`."""
    buffered = stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(stream)  # type: ignore[type-var]
    head = buffered.peek(4)[:4]
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and len(head) >= 2 and head[:2].count(0) == 1:
        encoding = "utf-16-le" if head[1] == 0 else "utf-16-be"
    errors = "surrogateescape" if encoding == "utf-8-sig" else "replace"
    return io.TextIOWrapper(buffered, encoding, errors)


def is_valid(text: str) -> bool:
    """False if the text holds bytes that were not UTF-8, or half of a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def read_stream(stream: BinaryIO, name: str, limit: int, error: type[RblnError] = RblnError) -> str:
    text = as_text(stream).read(limit + 1)
    if len(text) > limit:
        raise error(f"{name} is longer than the limit of {limit:,} characters")
    if not is_valid(text) or "\0" in text:
        raise error(f"{name} is not UTF-8 or UTF-16 text; save it as UTF-8")
    return text


def read_text(path: Path, limit: int, error: type[RblnError] = RblnError) -> str:
    try:
        with path.open("rb") as stream:
            return read_stream(stream, str(path), limit, error)
    except OSError as fault:
        raise error(f"cannot read {path}: {fault.strerror}") from None


def read_json(path: Path, limit: int, error: type[RblnError] = RblnError) -> dict[str, Any]:
    return parse_json(read_text(path, limit, error), str(path), error)


def parse_json(text: str, name: str, error: type[RblnError] = RblnError) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as fault:
        raise error(f"{name} is not valid JSON: {fault}") from None
    if not isinstance(found, dict):
        raise error(f"{name} must be a JSON object, in braces")
    return found


def keep(path: Path, text: str) -> None:
    """Replaces a small file in one step, if its folder can be written."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        try:
            draft.write_text(text)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
