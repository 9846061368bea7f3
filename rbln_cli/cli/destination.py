"""Where a command's result goes: stdout, or the file that `-o` names."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from rbln_cli.errors import RblnError


@contextmanager
def destination(path: Path | None, inputs: Sequence[Path] = ()) -> Iterator[TextIO]:
    if path is None or str(path) == "-":
        yield sys.stdout
        return
    path = path.expanduser()
    if path.is_file() and any(other.exists() and path.samefile(other) for other in inputs):
        raise RblnError(f"{path} is an input, and would be overwritten; choose another output")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("w", encoding="utf-8")
    except OSError as fault:
        raise RblnError(f"cannot write {path}: {fault.strerror}") from None
    with file:
        yield file
