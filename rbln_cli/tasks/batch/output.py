"""A batch's output, as records or as an array, and how much of it --resume keeps."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rbln_cli.errors import RblnError
from rbln_cli.outfile import array_file, open_output
from rbln_cli.progress import Progress
from rbln_cli.tasks.batch.lines import Line, decode_line
from rbln_cli.tasks.batch.run import LineResult

Write = Callable[[LineResult], None]
Check = Callable[[Line, bytes | None], None]  # takes a line that is kept, and its `stable_content`


def stable_content(record: Mapping[str, Any], as_array: bool) -> bytes | None:
    """The part of a record that is the same when it is read back. None for an error."""
    if "error" in record:
        return None
    if as_array:
        return np.array(record["embeddings"], "<f4").tobytes()
    kept = {key: value for key, value in record.items() if key not in ("id", "usage", "timings")}
    return json.dumps(kept, sort_keys=True).encode()


@dataclass
class Resumed:
    """The part of an output that an earlier run finished, and the lines that are left."""

    rest: Iterator[Line]
    size: int = 0  # in bytes of records, or rows of an array
    last_line: int = 0
    lines: int = 0
    failed: int = 0

    def count(self, line: Line, size: int, failed: bool) -> None:
        self.size += size
        self.last_line = line.number
        self.lines += 1
        self.failed += failed


def kept_records(path: Path, lines: Iterator[Line], check: Check = lambda *_: None) -> Resumed:
    kept = Resumed(lines)
    with path.open("rb") as file:
        for text in file:
            if not text.endswith(b"\n") and text[:7] == b'{"id": '[: len(text)]:
                break  # it was cut off as it was written
            if (line := next(lines, None)) is None:
                raise cannot_resume(path, "it has more records than the input has lines")
            try:
                record = json.loads(text)
                same = json.dumps(record["id"]) == json.dumps(decode_line(line).id)
            except (ValueError, KeyError, TypeError, RecursionError):
                same = False
            if not same or not text.endswith(b"\n"):
                raise cannot_resume(
                    path, f"its record {kept.lines + 1} is not for line {line.number}"
                )
            check(line, stable_content(record, as_array=False))
            kept.count(line, len(text), "error" in record)
    return kept


def kept_rows(
    path: Path, lines: Iterator[Line], count_rows: Callable[[Line], int], check: Check
) -> Resumed:
    kept = Resumed(lines)
    try:
        rows = np.load(path, mmap_mode="r")
    except (ValueError, EOFError):
        raise cannot_resume(path, "it is not a whole .npy file") from None
    if rows.ndim != 2 or rows.dtype != "<f4":
        raise cannot_resume(path, "it does not hold rows of float32")
    for line in lines:
        if kept.size + (count := count_rows(line)) > len(rows):
            kept.rest = itertools.chain([line], lines)
            return kept
        failed = bool(np.isnan(rows[kept.size, 0]))
        check(line, None if failed else rows[kept.size : kept.size + count].tobytes())
        kept.count(line, count, failed)
    if kept.size < len(rows):
        raise cannot_resume(path, "it has more rows than the input asks for")
    return kept


def cannot_resume(path: Path, cause: str) -> RblnError:
    return RblnError(
        f"cannot resume {path}: {cause}; choose another output, or drop --resume to start again"
    )


@contextmanager
def record_writer(output: Path | None, source: Path, kept: Resumed) -> Iterator[Write]:
    with open_output(output, [source], kept.size) as out:
        yield lambda result: print(json.dumps(result.record), file=out, flush=True)


@contextmanager
def array_writer(output: Path, source: Path, kept: Resumed, progress: Progress) -> Iterator[Write]:
    """A line that fails gets rows of NaN, so that the rows after it keep their places."""
    width = np.load(output, mmap_mode="r").shape[1] if kept.size else 0
    with array_file(output, progress, [source], (kept.size, width)) as add:

        def write(result: LineResult) -> None:
            nonlocal width
            if "embeddings" in result.record:
                rows = np.array(result.record["embeddings"], np.float32)
            else:
                rows = np.full((result.missing[0], width or result.missing[1]), np.nan)
            if width not in (0, rows.shape[1]):
                raise RblnError(
                    f"{output} has rows of {width} numbers, and a line asks for {rows.shape[1]}; "
                    "give all lines the same dimensions, or write JSON Lines"
                )
            width = rows.shape[1]
            add(rows)

        yield write
        if not width:  # an input with no lines still gives a file that numpy can load
            add(np.empty((0, 0)))
