"""Shows a reply as it comes: its text on stdout, and its thinking, dimmed, on stderr."""

import json
import sys
from collections.abc import Callable, Iterable
from typing import TextIO

from rbln_cli.cli.common.terminal import escape_json_controls, styled
from rbln_cli.engine.markup.parser import Reasoning
from rbln_cli.engine.reply_stream import Piece, ToolCall


def print_pieces(pieces: Iterable[Piece], out: TextIO, escape: Callable[[str], str]) -> None:
    """Each call is a line of JSON. What is printed always ends with a newline."""
    last, is_thinking = "", False
    for piece in pieces:
        if isinstance(piece, Reasoning):
            print(styled(piece.text, "dim", sys.stderr), end="", file=sys.stderr, flush=True)
            is_thinking = True
            continue
        if is_thinking:
            print("\n", file=sys.stderr, flush=True)
            is_thinking = False
        if isinstance(piece, ToolCall):
            name, arguments = json.dumps(piece.function.name), piece.function.arguments
            line = escape_json_controls(f'{{"name": {name}, "arguments": {arguments}}}')
            last = f"\n{line}\n" if last and not last.endswith("\n") else f"{line}\n"
            print(last, end="", file=out, flush=True)
        elif piece:
            last = piece
            print(escape(piece), end="", file=out, flush=True)
    if is_thinking:
        print(file=sys.stderr, flush=True)
    if not last.endswith("\n"):
        print(file=out, flush=True)
