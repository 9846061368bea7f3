"""`rbln run --input`."""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import typer

from rbln_cli.artifact.reader import Artifact
from rbln_cli.cli import batch_output
from rbln_cli.cli.batch_output import Kept, Marker
from rbln_cli.cli.destination import check_not_input, is_array_file
from rbln_cli.cli.terminal import TerminalProgress, aside
from rbln_cli.errors import RblnError
from rbln_cli.targets import RuntimeOptions
from rbln_cli.tasks.batch_file import Answered, read_lines, run_lines
from rbln_cli.tasks.model import Model
from rbln_cli.tasks.reading import Reading
from rbln_cli.textfile import as_text, user_path

SHOWN_ERRORS = 5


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
        # Never closed: a thread may still be waiting on it when the command ends.
        self._kept = Kept(lines := read_lines(as_text(self._open())))
        self._total, digest = self._survey()
        self._marker = None
        if output and (output.is_file() or not output.exists()):
            check_not_input(output, [self._path])
            self._marker = Marker(output, artifact.digest, digest, flags)
        if resume and not (output and self._marker):
            raise RblnError("--resume continues a file; name it with -o FILE")
        if resume and output and self._marker and output.exists() and output.stat().st_size:
            self._marker.check()
            self._kept = (
                batch_output.kept_rows(output, lines, flags)
                if self._as_array
                else batch_output.kept_records(output, lines)
            )
            aside(f"Resuming {output} after {self._kept.lines:,} lines")

    def _open(self) -> BinaryIO:
        try:
            return os.fdopen(os.dup(0), "rb") if self._name == "-" else self._path.open("rb")
        except OSError as fault:
            raise RblnError(f"cannot read {self._path}: {fault.strerror}") from None

    def _survey(self) -> tuple[int | None, str | None]:
        """How many lines there are, and their hash. A pipe can be read only once."""
        if not self._is_file:
            return None, None
        count, digest = 0, hashlib.sha256()
        with as_text(self._open()) as stream:
            for count, line in enumerate(read_lines(stream), 1):  # noqa: B007
                digest.update(ascii(line).encode())
        return count, digest.hexdigest()

    def run_here(self, model: Model | Reading[Any], defaults: dict[str, Any]) -> None:
        self._write(run_lines(model, self._kept.rest, self._folder, defaults, not self._is_file))

    def run_on_ray(self, address: str, runtime: RuntimeOptions, workers: int | None) -> None:
        from rbln_cli import cluster

        artifact, progress = self._artifact, TerminalProgress()
        job = cluster.Job(
            artifact.ref, artifact.digest, runtime, Path.cwd(), self._folder, self._flags
        )
        source = (self._path, self._kept.last_line) if self._is_file else self._kept.rest
        answers = cluster.run_on_cluster(address, artifact, job, source, workers, progress)
        with closing(answers):
            first = list(islice(answers, 1))  # a cluster that fails leaves the output alone
            self._write(chain(first, answers))

    def _write(self, answers: Iterator[Answered]) -> None:
        kept, output = self._kept, self._output
        # Records on the screen are progress enough, and a bar would cut through them.
        progress = TerminalProgress(bars=output is not None or not sys.stdout.isatty())
        writer: Callable[..., Any] = batch_output.array if self._as_array else batch_output.records
        started, done, failed, tokens, cut = time.monotonic(), kept.lines, kept.failed, 0, 0
        with (
            writer(output, self._path, kept) as write,
            self._marker.set() if self._marker else nullcontext(),
            progress.task("Answering", self._total, "lines") as update,
        ):
            for answered in answers:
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
