"""Where a command's result goes: stdout, or the file that `-o` names."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from rbln_cli.errors import RblnError
from rbln_cli.progress import Progress
from rbln_cli.textfile import user_path

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which could steer a terminal
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")  # full-width signs too


def spreadsheet_text(text: str) -> str:
    """A spreadsheet would run a text that starts like a formula, so that gets an apostrophe."""
    return f"'{text}" if _FORMULA.match(text) else text


@contextmanager
def open_output(
    path: Path | None, inputs: Sequence[Path] = (), kept_bytes: int = 0
) -> Iterator[TextIO]:
    if path is None or str(path) == "-":
        yield sys.stdout
        return
    with _opened(path, inputs, "a" if kept_bytes else "w", encoding="utf-8") as file:
        if kept_bytes:
            file.truncate(kept_bytes)
        yield file


def check_not_input(path: Path, inputs: Sequence[Path]) -> None:
    if path.is_file() and any(other.exists() and path.samefile(other) for other in inputs):
        raise RblnError(f"{path} is an input, and would be overwritten; choose another output")


def _opened(path: Path, inputs: Sequence[Path], mode: str, **options: Any) -> Any:
    check_not_input(path := user_path(path), inputs)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open(mode, **options)
    except OSError as error:
        raise RblnError(f"cannot write {path}: {error.strerror}") from None


def is_array_file(path: Path | None, task: str, has_array: bool) -> bool:
    if path is None or path.suffix.lower() != ".npy":
        return False
    if not has_array:
        raise RblnError(
            f"the task {task} gives no array here to write to {path}; use a .jsonl file"
        )
    return True


@contextmanager
def array_file(
    path: Path, progress: Progress, inputs: Sequence[Path] = (), kept: tuple[int, int] = (0, 0)
) -> Iterator[Callable[[Any], None]]:
    """Gives a function that adds rows to a .npy file, which is whole at every moment.

    `kept` is the shape of what stays of the file that is there.
    """
    from numpy.lib import format

    with _opened(path, inputs, "r+b" if kept[0] else "wb") as file:
        shape = kept

        def write_header(shape: tuple[int, int]) -> None:
            file.seek(0)  # it is padded, and keeps its length as the count grows
            format.write_array_header_1_0(
                file, {"descr": "<f4", "fortran_order": False, "shape": shape}
            )
            file.flush()

        def add(rows: Any) -> None:
            nonlocal shape
            if not shape[0]:
                write_header((0, rows.shape[1]))
            file.seek(0, os.SEEK_END)
            file.write(rows.astype("<f4").tobytes())
            shape = (shape[0] + len(rows), rows.shape[1])
            write_header(shape)

        if kept[0]:
            write_header(kept)
            file.truncate(file.tell() + 4 * kept[0] * kept[1])
        yield add
    progress.note(f"Wrote {shape[0]:,} rows of {shape[1]:,} numbers to {path}")
