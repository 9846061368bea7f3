"""One batch job: checks its input and its output, resumes it, runs it and writes the results."""

import hashlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from rbln_cli import platform
from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import RblnError, listing
from rbln_cli.outfile import check_not_input, is_array_file
from rbln_cli.progress import Progress
from rbln_cli.targets import RuntimeOptions
from rbln_cli.tasks.base.model import LoadedModel
from rbln_cli.tasks.base.request import TaskRequest
from rbln_cli.tasks.base.task import task_of
from rbln_cli.tasks.batch.folder import folder_lines, is_document
from rbln_cli.tasks.batch.inputs import InputFiles, JournalEntry
from rbln_cli.tasks.batch.journal import Journal, fingerprint, lock
from rbln_cli.tasks.batch.lines import Line, count_embeddings, decode_line, read_lines
from rbln_cli.tasks.batch.output import (
    Resumed,
    array_writer,
    kept_records,
    kept_rows,
    record_writer,
    stable_content,
)
from rbln_cli.tasks.batch.run import LineResult, run_lines
from rbln_cli.tasks.batch.table import Table
from rbln_cli.textfile import as_text, user_path

SHOWN_LINES = 5  # of those that failed, and of those that were truncated
_OUTPUT_STARTS = (b'{"id": ', b'"id",', b"\x93NUMPY")


class Batch:
    """`name` is a file's or a folder's, or - for standard input.
    `flags` are the defaults of every line."""

    def __init__(
        self,
        artifact: Artifact,
        name: str,
        output: Path | None,
        flags: dict[str, Any],
        resume: bool,
        progress: Progress,
        as_csv: bool = False,
    ) -> None:
        self._artifact, self._flags, self._progress = artifact, flags, progress
        self._task = task = task_of(artifact)
        self._name, self._path = name, platform.STDIN if name == "-" else user_path(name)
        self._folder = Path() if name == "-" else self._path.parent
        self._is_file = name != "-" and self._path.is_file()
        self._output = output = user_path(output) if output and str(output) != "-" else None
        self._as_array = is_array_file(output, task.name, task.gives_embeddings)
        if as_csv and self._as_array:
            raise RblnError(f"{output} would be an array, and --csv writes a table; drop one")
        if output and output.suffix.lower() == ".png" and "output" in task.fields:
            raise RblnError(
                f"with --input, -o takes the records, so {output} would not be an image; name a "
                '.jsonl file, and name each image with its line\'s "output"'
            )
        if output and output.suffix.lower() == ".csv" and not as_csv:
            progress.note(f"{output} will hold JSON Lines; pass --csv for a table")
        self._table = Table(task) if as_csv else None
        self._listed: list[Line] | None = None  # a folder's lines
        if name != "-" and self._path.is_dir():
            self._folder, self._listed = self._path, self._list_folder()
        elif self._is_file and is_document(self._path):
            self._is_file, self._listed = False, self._list_folder()
        self._can_reread = self._is_file or self._listed is not None
        self._inputs = InputFiles(artifact, self._folder, progress)
        self._inputs.check_adapter(flags.get("adapter"), Path())
        # Never closed: a thread may still be waiting on it when the command ends.
        self._kept = Resumed(
            iter(self._listed) if self._listed else read_lines(as_text(self._open()))
        )
        self._total, input_hash = self._count_and_hash()
        self._journal: Journal | None = None
        self._written: set[Path] = set()  # by the lines that --resume keeps
        self._entries: deque[JournalEntry] = deque()  # of lines that are read, and not yet answered
        with ExitStack() as stack:
            if output and (output.is_file() or not output.exists()):
                self._check_output(output)
                stack.enter_context(lock(output))
                self._journal = Journal(output, artifact, flags, self._inputs, progress)
            if resume and not (output and self._journal):
                raise RblnError("--resume continues a file; name it with -o FILE")
            if resume and output and self._journal and output.exists() and output.stat().st_size:
                self._resume(output, self._journal, input_hash)
            self._lock = stack.pop_all()
        self._lines = self._hashed(self._kept.rest)

    def _list_folder(self) -> list[Line]:
        if "images" in self._flags:
            raise RblnError(f"each line's image comes from {self._path}; drop --image")
        as_images, pages = bool(self._artifact.manifest.vision), self._flags.get("pages")
        if not (as_images or self._task.takes_files):
            raise RblnError(
                f"the task {self._task.name} reads no files, so {self._path} cannot be its input; "
                "name a JSON Lines file"
            )
        return folder_lines(self._path, as_images, pages, self._output, self._progress)

    def _open(self) -> BinaryIO:
        try:
            return os.fdopen(os.dup(0), "rb") if self._name == "-" else self._path.open("rb")
        except OSError as error:
            raise RblnError(f"cannot read {self._path}: {error.strerror}") from None

    def _read_again(self) -> Iterator[Line]:
        if self._listed:
            yield from self._listed
            return
        with as_text(self._open()) as stream:
            yield from read_lines(stream)

    def _count_and_hash(self) -> tuple[int | None, str | None]:
        """How many lines there are, and their hash. A pipe can be read only once."""
        if not self._can_reread:
            return None, None
        count, digest = 0, hashlib.sha256()
        for line in self._read_again():
            count += 1
            digest.update(ascii(tuple(line)).encode())
        if "output" in self._task.fields:
            self._check_line_outputs()
        return count, digest.hexdigest()

    def _check_output(self, output: Path) -> None:
        """Refuses the input itself, or a file that a line names, before it is emptied."""
        if not output.exists():
            return
        check_not_input(output, [self._path])
        if output.resolve().parent == self._path.resolve() and not _looks_like_output(output):
            # It may be an input that the listing left out, such as a scan with no suffix.
            check_not_input(output, [output])
        lines: Iterable[Line] = ()
        if self._can_reread:
            lines = self._read_again()
        elif not _looks_like_output(output):  # only then is a pipe read to its end beforehand
            lines = list(self._kept.rest)
            self._kept = Resumed(iter(lines))
        for line in lines:
            check_not_input(output, self._inputs.files(decode_line(line).fields))

    def _check_line_outputs(self) -> None:
        """One line's output must not be written over another line's output, or over its photo."""
        writers: dict[Path, int] = {}
        for line in self._read_again():
            if isinstance(name := decode_line(line).fields.get("output"), str):
                try:
                    path = user_path(name).resolve()
                except (RblnError, ValueError):  # the line itself will fail
                    continue
                if (writer := writers.setdefault(path, line.number)) != line.number:
                    raise RblnError(
                        f"lines {writer} and {line.number} would both write {name}; give one of "
                        "them another output"
                    )
        for line in self._read_again() if writers else ():
            for photo in self._inputs.files(decode_line(line).fields):
                if (writer := writers.get(photo.resolve(), line.number)) != line.number:
                    raise RblnError(
                        f"{photo} is the photo of line {line.number}, and line {writer} would "
                        "overwrite it; give that line another output"
                    )

    def _resume(self, output: Path, journal: Journal, input_hash: str | None) -> None:
        def count_rows(line: Line) -> int:
            return count_embeddings(decode_line(line).fields, self._flags, self._folder)

        lines = self._kept.rest
        with journal.checking(input_hash, self._as_array) as check_entry:

            def check(line: Line, content: bytes | None) -> None:
                check_entry(line, content)
                name = decode_line(line).fields.get("output") if content else None
                if isinstance(name, str):
                    self._written.add(user_path(name).resolve())

            if self._as_array:
                self._kept = kept_rows(output, lines, count_rows, check)
            elif self._table:
                self._kept = self._table.kept_rows(output, lines, check)
            else:
                self._kept = kept_records(output, lines, check)
        self._progress.note(f"Resuming {output} after {self._kept.lines:,} lines")
        if gone := [str(path) for path in self._written if not path.exists()]:
            self._progress.note(f"Answered lines wrote files that are gone: {listing(gone)}")

    def _hashed(self, lines: Iterator[Line]) -> Iterator[Line]:
        """Hashes what each line names as the line is read, which is just before the model does."""
        for line in lines:
            if self._can_reread:  # whoever feeds a pipe may mean to follow an adapter's training
                self._inputs.check_adapter(self._flags.get("adapter"), Path())
                self._inputs.check_adapter(decode_line(line).fields.get("adapter"))
            if self._journal:
                self._entries.append(self._inputs.entry(line))
            yield line

    def run(self, model: LoadedModel[Any], defaults: TaskRequest) -> int:
        """Gives the number of lines that failed. `defaults` are the flags, parsed."""
        with self._lock:
            lines, is_pipe = self._lines, not self._can_reread
            return self._write(
                run_lines(model, lines, self._folder, self._flags, defaults, is_pipe, self._written)
            )

    def run_on_ray(
        self,
        address: str,
        workers: int | None,
        load: Callable[..., LoadedModel[Any]],
        options: RuntimeOptions,
    ) -> int:
        """Each worker calls `load`, which is `rbln_cli.load`."""
        from rbln_cli.tasks.batch.cluster import WorkerSpec, run_on_cluster

        artifact = self._artifact
        digest = fingerprint(artifact)
        spec = WorkerSpec(
            load, artifact.ref, digest, options, Path.cwd(), self._folder, self._flags
        )
        source = (self._path, self._kept.last_line) if self._is_file else self._lines
        returned = run_on_cluster(address, artifact, spec, source, workers, self._progress)
        with self._lock, closing(returned):
            first = list(islice(returned, 1))  # a cluster that fails leaves the output alone
            results: Iterator[LineResult] = chain(first, returned)
            if self._is_file:  # Ray reads the file itself, so its lines are hashed as they return
                results = (result for result, _ in zip(results, self._lines, strict=False))
            return self._write(results)

    def _write(self, results: Iterator[LineResult]) -> int:
        kept, output, progress, table = self._kept, self._output, self._progress, self._table
        if output and self._as_array:
            writer = array_writer(output, self._path, kept, progress)
        elif table:
            writer = table.writer(output, self._path, kept)
        else:
            writer = record_writer(output, self._path, kept)
        started = time.monotonic()
        done, failed = kept.lines, kept.failed
        tokens = cut = truncated = 0
        with (
            writer as write,
            self._journal.writing() if self._journal else nullcontext() as add_entry,
            progress.task("Answering", self._total, "lines") as update,
        ):
            for result in results:
                record = result.record
                if add_entry:
                    if table:
                        content = table.stable_content(table.cells(record))
                    else:
                        content = stable_content(record, self._as_array)
                    add_entry(self._entries.popleft().answered(content))
                write(result)
                done += 1
                update(done)
                tokens += record.get("usage", {}).get("completion_tokens", 0)
                cut += record.get("finish_reason") == "length"
                if record.get("truncated"):
                    truncated += 1
                    if truncated <= SHOWN_LINES:
                        progress.note(f"{self._name}: --truncate cut a text of id {record['id']!r}")
                if "error" in record:
                    failed += 1
                    if failed - kept.failed <= SHOWN_LINES:
                        progress.note(f"{self._name}: {record['error']}")
        seconds = time.monotonic() - started
        rate = f"{(done - kept.lines) / seconds:,.1f} lines/s"
        rate = f"{tokens / seconds:,.0f} tokens/s" if tokens else rate
        summary = f"Answered {done - failed:,} of {done:,} lines in {seconds:.1f} s ({rate})"
        new = " of the new ones" if kept.lines else ""
        if cut:
            summary += f"; the token limit cut off {cut:,}{new}"
        if truncated:
            summary += f"; --truncate cut {truncated:,}{new}"
        progress.note(summary)
        return failed


def _looks_like_output(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(8)
    return not start or start.startswith(_OUTPUT_STARTS)
