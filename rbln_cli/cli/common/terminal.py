"""All that reaches the user's screen. stdout carries the result; everything else goes to stderr."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from rbln_cli.outfile import CONTROLS
from rbln_cli.progress import Progress
from rbln_cli.units import format_bytes

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32}
BAR_DELAY_SECONDS = 0.25  # work that ends sooner shows no bar


def escape_controls(text: str) -> str:
    """Control characters made visible, so that no text can steer a terminal."""
    return CONTROLS.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)


def escape_json_controls(text: str) -> str:
    """The same for JSON, whose control characters all lie inside strings."""
    unsafe = CONTROLS if sys.stdout.encoding == "utf-8" else re.compile(r"[^ -~]")
    return unsafe.sub(lambda match: json.dumps(match[0])[1:-1].replace("\x7f", r"\u007f"), text)


def is_screen(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def styled(text: str, style: str, stream: TextIO | None = None) -> str:
    plain = os.environ.get("NO_COLOR") or not is_screen(stream or sys.stdout)
    return (
        escape_controls(text) if plain else f"\x1b[{_STYLES[style]}m{escape_controls(text)}\x1b[0m"
    )


def print_note(message: str) -> None:
    print(styled(message, "dim", sys.stderr), file=sys.stderr, flush=True)


def print_error(message: str) -> None:
    print(
        styled("error:", "red", sys.stderr), escape_controls(message), file=sys.stderr, flush=True
    )


def print_json(record: Any, stream: TextIO | None = None) -> None:
    """One line, in ASCII, so that no locale or line splitter can damage it."""
    print(json.dumps(record), file=stream or sys.stdout, flush=True)


def print_table(
    rows: Sequence[Sequence[object]], header: Sequence[str] = (), right: int = 0
) -> None:
    """The last `right` columns hold numbers."""
    cells = [
        [escape_controls(str(cell)) for cell in row]
        for row in ([header, *rows] if header else rows)
    ]
    if header:  # a column with nothing to say is left out
        used = [index for index in range(len(header)) if any(row[index] for row in cells[1:])]
        right = sum(index >= len(header) - right for index in used)
        cells = [[row[index] for index in used] for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        aligned = [
            cell.rjust(width) if index >= len(row) - right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        line = "  ".join(aligned).rstrip()
        print(styled(line, "bold") if header and number == 0 else line)


class TerminalProgress(Progress):
    def __init__(self, bars: bool = True) -> None:
        self._bars = bars and is_screen(sys.stderr)

    def note(self, message: str) -> None:
        print_note(message)

    @contextmanager
    def task(
        self, label: str, total: float | None = None, unit: str = ""
    ) -> Iterator[Callable[[float], None]]:
        if not self._bars:
            yield lambda done: None
            return
        started = time.monotonic()
        bar = None if total else _start_bar(label, total)

        def update(done: float) -> None:
            nonlocal bar
            if bar is None and time.monotonic() - started > BAR_DELAY_SECONDS:
                bar = _start_bar(label, total)
            if bar:
                bar.update(bar.task_ids[0], completed=done, count=_count(done, total, unit))

        try:
            yield update
        finally:
            if bar:
                bar.stop()


def _count(done: float, total: float | None, unit: str) -> str:
    if not unit:
        return ""
    show = format_bytes if unit == "bytes" else "{:,.0f}".format
    count = f"{show(done)} of {show(total)}" if total else show(done)
    return count if unit == "bytes" else f"{count} {unit}"


def _start_bar(label: str, total: float | None) -> Any:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[count]}"),
        progress.TimeRemainingColumn(compact=True) if total else progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=5,
    )
    bar.add_task(escape_controls(label), total=total, count="")
    bar.start()
    return bar
