"""Finds and hashes the files that a batch's flags and lines name, for its journal's entries."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from rbln_cli.artifact import lora
from rbln_cli.artifact.reader import Artifact
from rbln_cli.checkpoint import peft
from rbln_cli.errors import RblnError
from rbln_cli.progress import Progress
from rbln_cli.prompt.folders import pages_in
from rbln_cli.recipe.schema import BASE_NAMES
from rbln_cli.tasks.base.adapters import Adapters
from rbln_cli.tasks.batch.lines import Line, decode_line, input_paths, resolve_path
from rbln_cli.textfile import user_path

DIGITS = 16  # of each hash in an entry
MISSING = "-" * DIGITS  # in place of the hash of files, when one of them is missing


class JournalEntry(NamedTuple):
    text: str
    files: str
    answer: str = MISSING

    def answered(self, content: bytes | None) -> "JournalEntry":
        return self._replace(answer=hashlib.sha256(content or b"").hexdigest()[:DIGITS])

    def encode(self) -> bytes:
        return f"{self.text} {self.files} {self.answer}\n".encode()


class InputFiles:
    """`folder` is that of the batch's input."""

    def __init__(self, artifact: Artifact, folder: Path, progress: Progress) -> None:
        self._folder, self._own_adapters = folder, {*artifact.manifest.adapters, *BASE_NAMES}
        self._adapters = Adapters(artifact, progress)
        self._adapter_folder = cache(self._find_adapter)
        self._first_seen: dict[str, str] = {}

    def files(self, fields: Mapping[str, Any], folder: Path | None = None) -> list[Path]:
        """Missing files are listed too. A folder of pages stands for its images."""
        folder, found = folder or self._folder, []
        for name in input_paths(fields):
            with suppress(RblnError, OSError):  # the line itself will fail
                path = user_path(resolve_path(name, folder))
                found += (sorted(pages_in(path)) if path.is_dir() else []) or [path]
        return found + self._adapter_files(fields.get("adapter"), folder)

    def entry(self, line: Line) -> JournalEntry:
        files = self.files(decode_line(line).fields)
        return JournalEntry(_hash(ascii(line.text)), combined_hash(files))

    def check_adapter(self, name: object, folder: Path | None = None) -> None:
        """A model reads an adapter again once it is saved over, and one job must not mix two."""
        if files := self._adapter_files(name, folder or self._folder):
            digest = combined_hash(files)
            if self._first_seen.setdefault(str(name), digest) != digest:
                raise RblnError(
                    f"adapter '{name}' was saved over during this job; copy it to a folder that "
                    "training leaves alone, and run the job again from its start"
                )

    def _adapter_files(self, name: object, folder: Path) -> list[Path]:
        if type(name) not in (str, int) or not name or str(name) in self._own_adapters:
            return []
        place = self._adapter_folder(resolve_path(str(name), folder))
        try:
            return peft.adapter_files(place)
        except (RblnError, OSError):
            return [place / lora.WEIGHTS[0]]

    def _find_adapter(self, name: str) -> Path:
        try:
            return self._adapters.folder(name)
        except (RblnError, OSError):
            return Path(name)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:DIGITS]


def combined_hash(paths: Iterable[Path]) -> str:
    digests = []
    for path in paths:
        try:
            status = path.stat()
            if path.is_file():  # reading a pipe would take what it holds
                stamp = (status.st_ino, status.st_size, status.st_ctime_ns)
                digests.append(_hash_file(path, stamp))
        except (OSError, ValueError):
            return MISSING
    return _hash(" ".join(digests))


@lru_cache(maxsize=4096)
def _hash_file(path: Path, stamp: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
