"""`rbln run --input`."""

import os
import sys
import time
from pathlib import Path
from typing import Any

import typer

from rbln_cli.cli.destination import destination
from rbln_cli.cli.terminal import TerminalProgress, aside, print_json
from rbln_cli.errors import RblnError
from rbln_cli.tasks.batch_file import run_lines
from rbln_cli.tasks.model import Model
from rbln_cli.textfile import as_text

SHOWN_ERRORS = 5


def run_batch(model: Model, name: str, output: Path | None, defaults: dict[str, Any]) -> None:
    path = Path("/dev/stdin" if name == "-" else name).expanduser()
    try:
        # Never closed: a thread may still be waiting on it when the command ends.
        stream = as_text(os.fdopen(os.dup(0), "rb") if name == "-" else path.open("rb"))
    except OSError as fault:
        raise RblnError(f"cannot read {path}: {fault.strerror}") from None
    # Records on the screen are progress enough, and a bar would cut through them.
    progress = TerminalProgress(bars=output is not None or not sys.stdout.isatty())
    total = None
    if name != "-" and path.is_file():
        with as_text(path.open("rb")) as counted:
            total = sum(piece.count("\n") for piece in iter(lambda: counted.read(1 << 20), ""))

    started, done, failed, tokens = time.monotonic(), 0, 0, 0
    with destination(output, [path]) as out, progress.task("Answering", total, "lines") as update:
        for record in run_lines(model, stream, path.parent if name != "-" else Path(), defaults):
            print_json(record, out)
            update(done := done + 1)
            if "error" not in record:
                tokens += record["usage"]["completion_tokens"]
            elif (failed := failed + 1) <= SHOWN_ERRORS:
                aside(f"{name}: {record['error']}")
    seconds = time.monotonic() - started
    aside(
        f"Answered {done - failed:,} of {done:,} lines in {seconds:.1f} s "
        f"({tokens / seconds:,.0f} tokens/s)"
    )
    if failed:
        raise typer.Exit(1)
