"""Text as people save it: UTF-8, UTF-16 or UTF-32, with or without a BOM, with any line ending."""

import codecs
import io
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from rbln_cli.errors import RblnError, RequestError

PATH_BYTES, NAME_BYTES = 4000, 255
PIECE_CHARACTERS = 1 << 16
# Ranges of code points. The alphabets are those whose high byte in UTF-16 is a control character.
_ALPHABETS = ((0x370, 0x6FF), (0xE00, 0xE7F))
_KANA, _IDEOGRAPHS = ((0x3041, 0x30FF),), ((0x4E00, 0x9FFF),)
_PUNCTUATION = ((0x9, 0x7E), (0x2010, 0x2027), (0x3000, 0x301F), (0xFF01, 0xFFEF))


def user_path(name: str | os.PathLike[str], error: type[RblnError] = RequestError) -> Path:
    """`~` is the home folder. A `~name` that is nobody's stays as it is, as in a shell."""
    text = os.fspath(name)
    raw = text.encode(errors="replace")
    if b"\0" in raw or len(raw) > PATH_BYTES or max(map(len, raw.split(b"/"))) > NAME_BYTES:
        raise error(f"{text[:60]!r} cannot be a path: it is too long, or holds a NUL")
    return Path(os.path.expanduser(text))  # noqa: PTH111


def as_text(stream: BinaryIO, keep_open: bool = False) -> TextIO:
    """Decodes a stream as it is read. Bad bytes survive as surrogates: see `is_valid`."""
    buffered = stream if isinstance(stream, io.BufferedIOBase) else io.BufferedReader(stream)  # type: ignore[type-var]
    head = buffered.read(2)
    if not head.isascii() or 0 in head:  # ASCII needs no more, so a short line does not wait
        head += buffered.read(2)
    codecs.register_error("rbln-escape", _escape)
    whole = io.BufferedReader(_Rejoined(head, buffered, keep_open))
    return io.TextIOWrapper(whole, json.detect_encoding(head), "rbln-escape")


def _escape(error: Any) -> tuple[str, int]:
    """As `surrogateescape`, which gives up on UTF-16's bytes below 128."""
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: io.BufferedIOBase, keep_open: bool) -> None:
        self._head, self._rest, self._keep_open = io.BytesIO(head), rest, keep_open

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._head.read(len(buffer)) or self._rest.read1(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def close(self) -> None:
        super().close()
        if not self._keep_open:
            self._rest.close()


def is_valid(text: str) -> bool:
    """False if the text holds bytes that were not UTF-8, or half of a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def read_stream(stream: BinaryIO, name: str, limit: int, error: type[RblnError] = RblnError) -> str:
    decoder = as_text(stream, keep_open=True)
    text = decoder.read(limit + 1)
    if len(text) > limit and not text.startswith("%PDF-"):
        raise error(f"{name} is longer than the limit of {limit:,} characters")
    _check_text(text, name, decoder.encoding, error)
    return text


def read_pieces(path: Path, error: type[RblnError] = RequestError) -> Iterator[str]:
    """A file of any length, a piece at a time."""
    try:
        with as_text(path.open("rb")) as decoder:
            encoding: str | None = decoder.encoding
            while piece := decoder.read(PIECE_CHARACTERS):
                _check_text(piece, str(path), encoding, error)
                encoding = None
                yield piece
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from None


def _check_text(text: str, name: str, encoding: str | None, error: type[RblnError]) -> None:
    """`encoding` is given only with a file's start."""
    if encoding and text.startswith("%PDF-"):
        raise error(f"{name} is a PDF, not text; give it to `rbln run --file`, or use pdftotext")
    if not is_valid(text):
        raise error(f"{name} is not UTF-8 or UTF-16 text; save it as UTF-8")
    if "\0" in text:
        raise error(f"{name} has NULs, so it is not UTF-8 or UTF-16 text; save it as UTF-8 text")
    if encoding and _is_ambiguous(text[:256], encoding):
        raise error(f"{name} seems to be UTF-16 with no BOM; save it as UTF-8, or with a BOM")


def _is_ambiguous(start: str, encoding: str) -> bool:
    """UTF-16 with no BOM is known by an ASCII character at its start. Japanese has none, and its
    bytes can pass for ASCII, or for UTF-16 in the other byte order."""

    def count(text: str, ranges: tuple[tuple[int, int], ...]) -> int:
        return sum(low <= code <= high for code in map(ord, text) for low, high in ranges)

    for other in {"utf-16-le", "utf-16-be"} - {encoding}:
        text = start.encode(encoding).decode(other, "replace")
        is_japanese = count(text, _KANA) > 1 and count(text, _IDEOGRAPHS) > 0
        is_readable = count(text, _ALPHABETS + _KANA + _IDEOGRAPHS + _PUNCTUATION) == len(text)
        if is_readable and (is_japanese or count(text, _ALPHABETS) > 1):
            return True
    return False


def read_text(path: Path, limit: int, error: type[RblnError] = RblnError) -> str:
    try:
        with path.open("rb") as stream:
            return read_stream(stream, str(path), limit, error)
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from None


def read_json(path: Path, limit: int, error: type[RblnError] = RblnError) -> dict[str, Any]:
    return parse_json(read_text(path, limit, error), str(path), error)


def parse_json(text: str, name: str, error: type[RblnError] = RblnError) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise error(f"{name} is not valid JSON: {cause}") from None
    if not isinstance(content, dict):
        raise error(f"{name} must be a JSON object, in braces")
    return content


def keep(path: Path, text: str) -> None:
    """Replaces a small file atomically, and does nothing if it cannot be written."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        try:
            draft.write_text(text)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
