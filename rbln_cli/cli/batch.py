"""`rbln run --input`."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import typer

from rbln_cli.cli.destination import array_file, destination, is_array_file
from rbln_cli.cli.terminal import TerminalProgress, aside, print_json
from rbln_cli.errors import RblnError
from rbln_cli.tasks.batch_file import run_lines
from rbln_cli.tasks.model import Model
from rbln_cli.tasks.reading import Reading
from rbln_cli.textfile import as_text

SHOWN_ERRORS = 5


def run_batch(
    model: Model | Reading[Any], name: str, output: Path | None, defaults: dict[str, Any]
) -> None:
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
    as_array = is_array_file(output, model.manifest.task, ["embed"])
    writer = _rows_of(output, path) if output and as_array else _records_of(output, path)
    with writer as write, progress.task("Answering", total, "lines") as update:
        for record in run_lines(model, stream, path.parent if name != "-" else Path(), defaults):
            write(record)
            update(done := done + 1)
            tokens += record.get("usage", {}).get("completion_tokens", 0)
            if "error" in record and (failed := failed + 1) <= SHOWN_ERRORS:
                aside(f"{name}: {record['error']}")
    seconds = time.monotonic() - started
    rate = f"{tokens / seconds:,.0f} tokens/s" if tokens else f"{done / seconds:,.1f} lines/s"
    aside(f"Answered {done - failed:,} of {done:,} lines in {seconds:.1f} s ({rate})")
    if failed:
        raise typer.Exit(1)


@contextmanager
def _records_of(output: Path | None, source: Path) -> Iterator[Callable[[dict[str, Any]], None]]:
    with destination(output, [source]) as out:
        yield lambda record: print_json(record, out)


@contextmanager
def _rows_of(output: Path, source: Path) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A line that fails gets a row of NaN, so that the rows after it keep their places."""
    missed, width = 0, 0

    def write(record: dict[str, Any]) -> None:
        nonlocal missed, width
        rows = np.array(record.get("embeddings", ()), np.float32)
        missed, width = missed + (not len(rows)), rows.shape[-1] or width
        if width:
            add(np.vstack([np.full((missed, width), np.nan), rows.reshape(-1, width)]))
            missed = 0

    with array_file(output, [source]) as add:
        yield write
