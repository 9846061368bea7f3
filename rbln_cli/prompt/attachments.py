"""The text of a file that a request names: a text file, or a PDF."""

import io
from collections.abc import Sequence
from os import PathLike
from typing import BinaryIO, NamedTuple

from rbln_cli.errors import RequestError
from rbln_cli.prompt import pdf
from rbln_cli.prompt.folders import IMAGE_SUFFIXES
from rbln_cli.prompt.images.sources import MAX_FILE_BYTES, refuse_other_media
from rbln_cli.prompt.pages import Ranges
from rbln_cli.prompt.preprocessor import MAX_PROMPT_CHARACTERS
from rbln_cli.textfile import read_stream, user_path

MAX_TEXT_BYTES = 8 * (MAX_PROMPT_CHARACTERS + 1)  # as many lines would take, in UTF-32 with CRLF
SHOWN_PAGES = 8


class Attachment(NamedTuple):
    name: str
    text: str  # less its last newline, as a piped prompt is
    note: str | None = None  # on what the text lacks


def read_file(path: str | PathLike[str], ranges: Ranges | None = None) -> Attachment:
    name = str(path)
    if name.startswith(("http://", "https://")):
        raise RequestError(f"{name} is a URL, and files are not fetched; download it first")
    if (path := user_path(name)).suffix.lower() in IMAGE_SUFFIXES:
        raise RequestError(f"{name} is an image, and --file takes text; pass it with --image")
    try:
        with path.open("rb") as stream:
            return read_attachment(stream, name, ranges)
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from None
    except RequestError:
        refuse_other_media(name)
        raise


def read_attachment(stream: BinaryIO, name: str, ranges: Ranges | None) -> Attachment:
    content = stream.read(MAX_TEXT_BYTES)
    if pdf.is_pdf(content):
        if len(content) == MAX_TEXT_BYTES:
            content += stream.read(MAX_FILE_BYTES + 1 - len(content))
        if len(content) > MAX_FILE_BYTES:
            raise RequestError(f"{name} is larger than the limit of 1 GB for a PDF; split it")
        return _from_pdf(pdf.extract_text(content, name, ranges, MAX_PROMPT_CHARACTERS), name)
    if name.lower().endswith(".pdf"):
        raise RequestError(
            f"{name} is not a PDF, despite its name; download it again, or rename it"
        )
    text = read_stream(io.BytesIO(content), name, MAX_PROMPT_CHARACTERS, RequestError)
    if not text.strip():
        raise RequestError(f"{name} holds no text; check it, or leave it out")
    note = f"{name} is text and has no pages, so all of it is read" if ranges else None
    return Attachment(name, text.removesuffix("\n"), note)


def _from_pdf(pages: dict[int, str], name: str) -> Attachment:
    blank = [str(number) for number, text in pages.items() if not text.strip()]
    listed = ", ".join(blank[:SHOWN_PAGES]) + (" and more" if blank[SHOWN_PAGES:] else "")
    if len(blank) == len(pages):
        raise RequestError(
            f"{name} holds no text on page {listed}; if it is a scan, pass it with --image to a "
            "vision model"
        )
    note = f"{name} has no text on page {listed}; if that is a scan, --image shows it to the model"
    text = "\n\n".join(filter(None, map(str.strip, pages.values())))
    return Attachment(name, text, note if blank else None)


def as_message(files: Sequence[Attachment], prompt: str | None, raw: bool = False) -> str:
    """The files and then the prompt. Several files are headed by their names, so that the prompt
    can refer to them. A raw prompt gets only the newlines between its parts."""
    named = len(files) > 1 and not raw
    parts = [f"File: {file.name}\n{file.text}" if named else file.text for file in files]
    if prompt:
        parts.append(prompt)
    return ("\n" if raw else "\n\n").join(parts)
