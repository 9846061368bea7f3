"""Paths as people type them, or drag them into a terminal."""

import re
import shlex
from itertools import islice
from urllib.parse import unquote

from rbln_cli.errors import RequestError
from rbln_cli.prompt.folders import IMAGE_SUFFIXES
from rbln_cli.textfile import PATH_BYTES, user_path

MAX_MENTIONS, MAX_WORDS = 20, 12  # that are tried: a pasted listing may hold thousands


def _exists(name: str) -> bool:
    try:
        return user_path(name).exists()
    except (OSError, RequestError):
        return False


def _from_url(word: str) -> str:
    return unquote(word.removeprefix("file://")) if word.startswith("file://") else word


def dragged_paths(text: str) -> list[str]:
    """Paths as terminals paste them: bare, quoted, backslash-escaped, or as file:// URLs."""
    try:
        words = list(map(_from_url, shlex.split(text)))
    except ValueError:  # an apostrophe in a bare path
        words = [_from_url(text)]
    if _exists(text):  # one bare path with spaces in it
        return [text]
    return words if len(words) == 1 or any(map(_exists, words)) else [text]


def mentioned_images(text: str) -> list[str]:
    """The image files here that a sentence names."""
    found = []
    suffixes = re.finditer(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", text, re.IGNORECASE)
    for suffix in islice(suffixes, MAX_MENTIONS):
        before = text[max(0, suffix.end() - PATH_BYTES) : suffix.end()]
        starts = [gap.end() for gap in re.finditer(r"""^|[\s"'`(\[<@:=,]""", before)]
        spellings = [before[start:] for start in starts[-MAX_WORDS:]]
        unescaped = [_from_url(re.sub(r"\\(.)", r"\1", spelling)) for spelling in spellings]
        if name := next(filter(_exists, unescaped), None):
            found.append(name)
    return found
