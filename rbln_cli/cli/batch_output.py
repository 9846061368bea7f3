"""A batch's output, as records or as an array, and how an interrupted one is taken up again."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rbln_cli.cli.destination import array_file, destination
from rbln_cli.cli.terminal import print_json
from rbln_cli.errors import RblnError
from rbln_cli.tasks.batch_file import Answered, Line, parse_line
from rbln_cli.textfile import read_json

Write = Callable[[Answered], None]


@dataclass
class Kept:
    """The part of an output that an earlier run finished, and the lines that are left."""

    rest: Iterator[Line]
    size: int = 0  # in bytes of records, or rows of an array
    last_line: int = 0
    lines: int = 0
    failed: int = 0

    def count(self, line: Line, size: int, failed: bool) -> None:
        self.size, self.last_line = self.size + size, line[0]
        self.lines, self.failed = self.lines + 1, self.failed + failed


def kept_records(path: Path, lines: Iterator[Line]) -> Kept:
    kept = Kept(lines)
    with path.open("rb") as file:
        for text in file:
            if not text.endswith(b"\n") and text[:7] == b'{"id": '[: len(text)]:
                break  # it was cut off as it was written
            if (line := next(lines, None)) is None:
                raise _foreign(path, "it has more records than the input has lines")
            try:
                record = json.loads(text)
                same = json.dumps(record["id"]) == json.dumps(parse_line(line).id)
            except (ValueError, KeyError, TypeError, RecursionError):
                same = False
            if not same or not text.endswith(b"\n"):
                raise _foreign(path, f"its record {kept.lines + 1} is not for line {line[0]}")
            kept.count(line, len(text), "error" in record)
    return kept


def kept_rows(path: Path, lines: Iterator[Line], defaults: Mapping[str, Any]) -> Kept:
    kept = Kept(lines)
    try:
        rows = np.load(path, mmap_mode="r")
    except (ValueError, EOFError):
        raise _foreign(path, "it is not a whole .npy file") from None
    if rows.ndim != 2 or rows.dtype != "<f4":
        raise _foreign(path, "it does not hold rows of float32")
    for line in lines:
        if kept.size + (count := parse_line(line).rows(defaults)) > len(rows):
            kept.rest = itertools.chain([line], lines)
            return kept
        kept.count(line, count, bool(np.isnan(rows[kept.size, 0])))
    if kept.size < len(rows):
        raise _foreign(path, "it has more rows than the input asks for")
    return kept


def _foreign(path: Path, cause: str) -> RblnError:
    return RblnError(
        f"cannot resume {path}: {cause}; choose another output, or drop --resume to start again"
    )


@contextmanager
def records(output: Path | None, source: Path, kept: Kept) -> Iterator[Write]:
    with destination(output, [source], kept.size) as out:
        yield lambda answered: print_json(answered.record, out)


@contextmanager
def array(output: Path, source: Path, kept: Kept) -> Iterator[Write]:
    """A line that fails gets rows of NaN, so that the rows after it keep their places."""
    missed, width = 0, np.load(output, mmap_mode="r").shape[1] if kept.size else 0

    def write(answered: Answered) -> None:
        nonlocal missed, width
        rows = np.array(answered.record.get("embeddings", ()), np.float32)
        missed, width = missed + answered.rows - len(rows), rows.shape[-1] or width
        if width:
            add(np.vstack([np.full((missed, width), np.nan), rows.reshape(-1, width)]))
            missed = 0

    with array_file(output, [source], (kept.size, width)) as add:
        yield write


class Marker:
    """Lies beside an unfinished output and says what made it, so that two jobs are never mixed."""

    def __init__(self, output: Path, artifact: str, input: str | None, flags: object) -> None:
        self._output, self._path = output, output.with_name(f".{output.name}.unfinished")
        spelt = json.dumps(flags, sort_keys=True, default=str).encode()
        self._job = {"artifact": artifact, "input": input}
        self._job["set of flags"] = hashlib.sha256(spelt).hexdigest()

    def check(self) -> None:
        try:
            before = read_json(self._path, 1 << 10)
        except RblnError:
            return  # the ids are all that there is to go by
        for key, digest in self._job.items():
            if digest and before.get(key) not in (None, digest):
                raise _foreign(self._output, f"it was begun with another {key}")

    @contextmanager
    def set(self) -> Iterator[None]:
        """It stays if the job does not end."""
        with suppress(OSError):  # the output may be writable where its folder is not
            self._path.write_text(json.dumps(self._job))
        yield
        with suppress(OSError):
            self._path.unlink()
