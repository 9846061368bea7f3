"""The journal beside a batch's output says what made it, so that two jobs are never mixed.

`.<output>.job` opens with a line of JSON for the artifact and the flags. Each line that has been
answered then has an entry: hashes of its text, of the files that it names, and of its answer.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from rbln_cli.artifact import state
from rbln_cli.artifact.manifest import MANIFEST
from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import RblnError
from rbln_cli.progress import Progress
from rbln_cli.tasks.batch.inputs import MISSING, InputFiles, JournalEntry, combined_hash
from rbln_cli.tasks.batch.lines import Line
from rbln_cli.tasks.batch.output import cannot_resume
from rbln_cli.textfile import read_json


def fingerprint(artifact: Artifact) -> str:
    """Stands for all of an artifact that can change an answer, its recipe's defaults included."""
    if artifact.has(MANIFEST):
        return hashlib.sha256(artifact.read(MANIFEST)).hexdigest()
    # A folder that optimum-rbln made lists no hashes of its own.
    found = state.hash_files(artifact.path / name for name in artifact.manifest.files)
    return hashlib.sha256(" ".join(sorted(found.values())).encode()).hexdigest()


def lock(output: Path) -> ExitStack:
    """Keeps other jobs off an output, until the stack is closed or the process ends."""
    from filelock import FileLock, Timeout

    stack = ExitStack()
    try:
        stack.enter_context(FileLock(_beside(output, "lock"), timeout=0))
    except Timeout:
        raise RblnError(
            f"another job is writing {output}; wait until it ends, or choose another output"
        ) from None
    except OSError:  # the output may be writable where its folder is not
        pass
    return stack


def _beside(output: Path, suffix: str) -> Path:
    output = output.resolve()
    return output.with_name(f".{output.name}.{suffix}")


class Journal:
    def __init__(
        self,
        output: Path,
        artifact: Artifact,
        flags: Mapping[str, Any],
        inputs: InputFiles,
        progress: Progress,
    ) -> None:
        self._output, self._artifact, self._inputs = output, artifact, inputs
        self._progress = progress
        self._path = _beside(output, "job")
        flags_text = json.dumps(flags, sort_keys=True, default=str)
        self._flags = hashlib.sha256(flags_text.encode()).hexdigest()
        self._header = {  # these keys are stored, so they cannot be reworded
            "artifact": fingerprint(artifact),
            "set of flags": self._flags,
            "adapter or picture under the name that a flag gives": combined_hash(
                inputs.files(flags, Path())
            ),
        }
        self._kept_bytes = 0
        self._unchecked = 0  # answers that name a file which is gone
        self._unrecorded: list[JournalEntry] = []  # kept lines that the journal lacked

    @contextmanager
    def checking(self, input_hash: str | None, is_array: bool) -> Iterator[Callable[..., None]]:
        """Gives a function to call with each line that is kept, and its stable content."""
        with ExitStack() as stack:
            file = stack.enter_context(self._path.open("rb")) if self._path.exists() else None
            if file:
                self._check_header(file)
            has_marker = not file and self._check_marker(input_hash)
            yield lambda line, content: self._check_line(file, line, content, is_array)
        if self._unchecked:
            self._progress.note(
                f"{self._unchecked:,} answered lines name a file that is gone, so none of their "
                "files is checked"
            )
        if self._unrecorded and not has_marker:
            self._progress.note(
                f"There is no record of what made {len(self._unrecorded):,} of the answers in "
                f"{self._output}, so only their ids are checked"
            )

    def _check_header(self, file: BinaryIO) -> None:
        try:
            before = dict(json.loads(file.readline(1 << 10)))
        except (ValueError, TypeError):
            raise cannot_resume(self._output, f"{self._path} is damaged") from None
        self._compare(before, self._header)
        self._kept_bytes = file.tell()

    def _check_marker(self, input_hash: str | None) -> bool:
        """Release 0.1 kept a marker instead, and only while its job was unfinished. True if there
        is one, and it covers the input."""
        try:
            before = read_json(_beside(self._output, "unfinished"), 1 << 10)
        except RblnError:
            return False
        now = {"artifact": self._artifact.digest, "input": input_hash, "set of flags": self._flags}
        self._compare(before, {key: own for key, own in now.items() if own and before.get(key)})
        return bool(input_hash and before.get("input"))

    def _compare(self, before: Mapping[str, Any], now: Mapping[str, str]) -> None:
        for key, digest in now.items():
            if before.get(key) != digest:
                raise cannot_resume(self._output, f"it was begun with another {key}")

    def _check_line(
        self, file: BinaryIO | None, line: Line, content: bytes | None, is_array: bool
    ) -> None:
        now, failed = self._inputs.entry(line).answered(content), content is None
        stored = file.read(len(now.encode())) if file else b""
        if len(stored) < len(now.encode()):
            self._unrecorded.append(now)
            return
        self._kept_bytes += len(stored)
        text, _, rest = stored.decode(errors="replace").rstrip().partition(" ")
        files, _, answer = rest.partition(" ")
        if text != now.text:
            cause = f"it was begun with another input, which differs at line {line.number}"
            raise cannot_resume(self._output, cause)
        if answer != now.answer:
            cause = f"something else has written over its answer to line {line.number}"
            raise cannot_resume(self._output, cause)
        self._unchecked += now.files == MISSING and not failed
        # Deleting a line's files leaves its answer right, and a failed line has no answer to
        # spoil. But the rows of an array are counted from the files, and must not shift.
        excused = (failed or now.files == MISSING) and not is_array
        if files != now.files and not excused:
            cause = f"an adapter, schema or image of line {line.number} has changed since"
            raise cannot_resume(self._output, cause)

    @contextmanager
    def writing(self) -> Iterator[Callable[[JournalEntry], object]]:
        """Add a line's entry before its answer, so that no answer is without one."""
        try:
            file = self._path.open("ab", buffering=0)
        except OSError as error:
            if self._path.exists():
                raise RblnError(f"cannot write {self._path}: {error.strerror}") from None
            self._progress.note(
                f"Cannot write {self._path}, so --resume will have only ids to go by"
            )
            yield lambda entry: None
            return
        with file:
            file.truncate(self._kept_bytes)
            header = b"" if self._kept_bytes else json.dumps(self._header).encode() + b"\n"
            file.write(header + b"".join(entry.encode() for entry in self._unrecorded))
            with suppress(OSError):
                _beside(self._output, "unfinished").unlink()

            yield lambda entry: file.write(entry.encode())
