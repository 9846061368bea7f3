"""A batch's records as CSV, whose cells stay text in a spreadsheet."""

import csv
import io
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rbln_cli.outfile import CONTROLS, open_output, spreadsheet_text
from rbln_cli.tasks.base.task import Task
from rbln_cli.tasks.batch.lines import Line, decode_line
from rbln_cli.tasks.batch.output import Check, Resumed, Write, cannot_resume


class Table:
    def __init__(self, task: Task) -> None:
        self._header, self._more_cells = ["id", *task.columns, "error"], task.more_cells

    def cells(self, record: Mapping[str, Any]) -> list[str]:
        values = {**record, **record.get("usage", {})}
        if self._more_cells and "error" not in record:
            values |= self._more_cells(record)
        return [_cell(values.get(column)) for column in self._header]

    def stable_content(self, cells: Sequence[str]) -> bytes | None:
        return None if cells[-1] else json.dumps(cells).encode()

    @contextmanager
    def writer(self, output: Path | None, source: Path, kept: Resumed) -> Iterator[Write]:
        with open_output(output, [source], kept.size) as out:

            def write(cells: Sequence[str]) -> None:
                text = _row(cells)
                if out is sys.stdout:  # which may end on a terminal
                    text = CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
                print(text, end="", file=out, flush=True)

            if not kept.size:
                write(self._header)
            yield lambda result: write(self.cells(result.record))

    def kept_rows(self, path: Path, lines: Iterator[Line], check: Check) -> Resumed:
        kept, rows = Resumed(lines), _whole_rows(path)
        header, kept.size = next(rows, (self._header, 0))
        if header != self._header or not (kept.size or _is_cut(path, self._header)):
            raise cannot_resume(path, "it is not this task's CSV")
        for cells, size in rows:
            if (line := next(lines, None)) is None:
                raise cannot_resume(path, "it has more rows than the input has lines")
            if len(cells) != len(header) or cells[0] != _cell(decode_line(line).id):
                raise cannot_resume(path, f"its row {kept.lines + 1} is not for line {line.number}")
            check(line, self.stable_content(cells))
            kept.count(line, size, bool(cells[-1]))
        return kept


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return spreadsheet_text(value.encode(errors="backslashreplace").decode())


def _row(cells: Sequence[str]) -> str:
    """Every cell is quoted, since some spreadsheets split a row at semicolons too."""
    csv.writer(text := io.StringIO(), lineterminator="\n", quoting=csv.QUOTE_ALL).writerow(cells)
    return text.getvalue()


def _is_cut(path: Path, header: Sequence[str]) -> bool:
    whole = _row(header).encode()
    return path.stat().st_size < len(whole) and whole.startswith(path.read_bytes())


def _whole_rows(path: Path) -> Iterator[tuple[list[str], int]]:
    """Each row's cells and its size. One that was cut off as it was written is left out."""
    csv.field_size_limit(sys.maxsize)
    row, quotes = b"", 0
    with path.open("rb") as file:
        for text in file:
            row, quotes = row + text, quotes + text.count(b'"')
            if text.endswith(b"\n") and quotes % 2 == 0:
                rows = csv.reader(io.StringIO(row.decode(errors="replace"), newline=""))
                yield next(rows, []), len(row)
                row = b""
