"""`rbln run --input`."""

import hashlib
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import typer

from rbln_cli.artifact.reader import Artifact
from rbln_cli.cli import batch_output, batch_record
from rbln_cli.cli.batch_output import Kept
from rbln_cli.cli.batch_record import Entry, Inputs, JobRecord, fields_of
from rbln_cli.cli.common.destination import check_not_input, is_array_file
from rbln_cli.cli.common.terminal import TerminalProgress, aside
from rbln_cli.errors import RblnError
from rbln_cli.targets import RuntimeOptions
from rbln_cli.tasks.base.encoder import EncoderModel
from rbln_cli.tasks.batch_file import Answered, Line, fingerprint, parse_line, read_lines, run_lines
from rbln_cli.tasks.chat import Model
from rbln_cli.textfile import as_text, user_path

SHOWN_ERRORS = 5
_OUTPUT_STARTS = (b'{"id": ', b"\x93NUMPY")


class Batch:
    """One job: its input, and whatever of its output is already there."""

    def __init__(
        self,
        artifact: Artifact,
        name: str,
        output: Path | None,
        flags: dict[str, Any],
        resume: bool,
    ) -> None:
        self._artifact, self._flags = artifact, flags
        self._name, self._path = name, user_path("/dev/stdin" if name == "-" else name)
        self._folder = Path() if name == "-" else self._path.parent
        self._is_file = name != "-" and self._path.is_file()
        self._output = output = None if str(output) == "-" else output and user_path(output)
        self._as_array = is_array_file(output, artifact.manifest.task, ["embed"])
        self._inputs = Inputs(artifact, self._folder)
        self._inputs.check_adapter(flags.get("adapter"), Path())
        # Never closed: a thread may still be waiting on it when the command ends.
        self._kept = Kept(read_lines(as_text(self._open())))
        self._total, input_hash = self._survey()
        self._record: JobRecord | None = None
        self._entries: deque[Entry] = deque()  # of lines that are read, and not yet answered
        with ExitStack() as stack:
            if output and (output.is_file() or not output.exists()):
                self._check_output(output)
                stack.enter_context(batch_record.lock(output))
                self._record = JobRecord(output, artifact, flags, self._inputs)
            if resume and not (output and self._record):
                raise RblnError("--resume continues a file; name it with -o FILE")
            if resume and output and self._record and output.exists() and output.stat().st_size:
                self._resume(output, self._record, input_hash)
            self._lock = stack.pop_all()
        self._lines = self._noted(self._kept.rest)

    def _open(self) -> BinaryIO:
        try:
            return os.fdopen(os.dup(0), "rb") if self._name == "-" else self._path.open("rb")
        except OSError as error:
            raise RblnError(f"cannot read {self._path}: {error.strerror}") from None

    def _read_again(self) -> Iterator[Line]:
        with as_text(self._open()) as stream:
            yield from read_lines(stream)

    def _survey(self) -> tuple[int | None, str | None]:
        """How many lines there are, and their hash. A pipe can be read only once."""
        if not self._is_file:
            return None, None
        count, digest = 0, hashlib.sha256()
        for line in self._read_again():
            count += 1
            digest.update(ascii(line).encode())
        if self._artifact.manifest.task == "depth":
            self._check_depth_maps()
        return count, digest.hexdigest()

    def _check_output(self, output: Path) -> None:
        """Refuses the input itself, or a file that a line names, before it is emptied."""
        if not output.exists():
            return
        check_not_input(output, [self._path])
        lines: Iterable[Line] = ()
        if self._is_file:
            lines = self._read_again()
        elif not _looks_like_output(output):  # only then is a pipe read to its end beforehand
            lines = list(self._kept.rest)
            self._kept = Kept(iter(lines))
        for line in lines:
            check_not_input(output, self._inputs.files(fields_of(line)))

    def _check_depth_maps(self) -> None:
        """One line's map must not be written over another line's photo."""
        writers = {}
        for line in self._read_again():
            if isinstance(name := fields_of(line).get("output"), str) and os.path.isfile(name):  # noqa: PTH113
                writers[Path(name).resolve()] = line[0]
        for line in self._read_again() if writers else ():
            for photo in self._inputs.files(fields_of(line)):
                if (writer := writers.get(photo.resolve(), line[0])) != line[0]:
                    raise RblnError(
                        f"{photo} is the photo of line {line[0]}, and line {writer} would "
                        "overwrite it; give that line another output"
                    )

    def _resume(self, output: Path, record: JobRecord, input_hash: str | None) -> None:
        def count_rows(line: Line) -> int:
            return parse_line(line).rows(self._flags, self._folder)

        lines = self._kept.rest
        with record.checking(input_hash, self._as_array) as check:
            if self._as_array:
                self._kept = batch_output.kept_rows(output, lines, count_rows, check)
            else:
                self._kept = batch_output.kept_records(output, lines, check)
        aside(f"Resuming {output} after {self._kept.lines:,} lines")

    def _noted(self, lines: Iterator[Line]) -> Iterator[Line]:
        """Hashes what each line names as the line is read, which is just before the model does."""
        for line in lines:
            if self._is_file:  # whoever feeds a pipe may mean to follow an adapter's training
                self._inputs.check_adapter(self._flags.get("adapter"), Path())
                self._inputs.check_adapter(fields_of(line).get("adapter"))
            if self._record:
                self._entries.append(self._inputs.entry(line))
            yield line

    def run_here(self, model: Model | EncoderModel[Any], defaults: dict[str, Any]) -> None:
        with self._lock:
            self._write(run_lines(model, self._lines, self._folder, defaults, not self._is_file))

    def run_on_ray(self, address: str, runtime: RuntimeOptions, workers: int | None) -> None:
        from rbln_cli import cluster

        artifact, progress = self._artifact, TerminalProgress()
        job = cluster.Job(
            artifact.ref, fingerprint(artifact), runtime, Path.cwd(), self._folder, self._flags
        )
        source = (self._path, self._kept.last_line) if self._is_file else self._lines
        answers = cluster.run_on_cluster(address, artifact, job, source, workers, progress)
        with self._lock, closing(answers):
            first = list(islice(answers, 1))  # a cluster that fails leaves the output alone
            every: Iterator[Answered] = chain(first, answers)
            if self._is_file:  # Ray reads the file itself, so its lines are noted as they return
                every = (answer for answer, _ in zip(every, self._lines, strict=False))
            self._write(every)

    def _write(self, answers: Iterator[Answered]) -> None:
        kept, output = self._kept, self._output
        # Records on the screen are progress enough, and a bar would cut through them.
        progress = TerminalProgress(bars=output is not None or not sys.stdout.isatty())
        writer: Callable[..., Any] = batch_output.array if self._as_array else batch_output.records
        started, done, failed, tokens, cut = time.monotonic(), kept.lines, kept.failed, 0, 0
        with (
            writer(output, self._path, kept) as write,
            self._record.writing() if self._record else nullcontext() as add_entry,
            progress.task("Answering", self._total, "lines") as update,
        ):
            for answered in answers:
                if add_entry:
                    essence = batch_output.essence(answered.record, self._as_array)
                    add_entry(self._entries.popleft().answered(essence))
                write(answered)
                update(done := done + 1)
                record = answered.record
                tokens += record.get("usage", {}).get("completion_tokens", 0)
                cut += record.get("finish_reason") == "length"
                if "error" in record and (failed := failed + 1) <= kept.failed + SHOWN_ERRORS:
                    aside(f"{self._name}: {record['error']}")
        seconds = time.monotonic() - started
        rate = f"{(done - kept.lines) / seconds:,.1f} lines/s"
        rate = f"{tokens / seconds:,.0f} tokens/s" if tokens else rate
        short = f"; the token limit cut off {cut:,}" if cut else ""
        aside(f"Answered {done - failed:,} of {done:,} lines in {seconds:.1f} s ({rate}){short}")
        if failed:
            raise typer.Exit(1)


def _looks_like_output(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(8)
    return not start or start.startswith(_OUTPUT_STARTS)
