"""Standard input, as the text that a task works on."""

import sys

from rbln_cli.errors import RequestError
from rbln_cli.prompt.preparer import MAX_PROMPT_CHARACTERS
from rbln_cli.textfile import read_stream


def is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read() -> str | None:
    """None if it is a terminal, closed or blank."""
    if sys.stdin is None or is_terminal():
        return None
    text = read_stream(sys.stdin.buffer, "standard input", MAX_PROMPT_CHARACTERS, RequestError)
    return text.removesuffix("\n") if text.strip() else None
