"""Standard input, as the text that a task works on."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rbln_cli import platform
from rbln_cli.cli.common.terminal import print_note
from rbln_cli.errors import RequestError
from rbln_cli.prompt.preprocessor import MAX_PROMPT_CHARACTERS
from rbln_cli.textfile import read_stream

NAME = "standard input"


def is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read_all() -> str:
    if sys.stdin is None:
        return ""
    return read_stream(sys.stdin.buffer, NAME, MAX_PROMPT_CHARACTERS, RequestError)


def read() -> str | None:
    """None if it is a terminal, closed or blank."""
    text = "" if is_terminal() else read_all()
    return text.removesuffix("\n") if text.strip() else None


def is_named_by(name: str) -> bool:
    """As /dev/stdin names it, or the path of the file that it is redirected from."""
    try:
        return platform.STDIN.samefile(name)
    except (OSError, ValueError):
        return False


@contextmanager
def left_unread(advice: str) -> Iterator[None]:
    """Notes any input that is waiting. It looks again afterwards, since a writer may be slow."""
    note = f"Standard input is not read; {advice}, or silence this with < /dev/null"
    if noted := platform.has_unread_bytes(sys.stdin):
        print_note(note)
    yield
    if not noted and platform.has_unread_bytes(sys.stdin):
        print_note(note)
