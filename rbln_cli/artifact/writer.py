"""Writes an artifact so that its folder always holds a whole one: the old, or the new.

The new one is built beside the destination, under a lock, and synced. The two are then swapped
atomically or, where the system cannot, by two renames; `recover` undoes a crash between those.
"""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from rbln_cli import platform
from rbln_cli.artifact.manifest import MANIFEST, File, Manifest, listed_files
from rbln_cli.errors import ArtifactError, listing
from rbln_cli.progress import SILENT, Progress

_IGNORED = (".DS_Store", "Thumbs.db")  # file managers leave these in any folder that they show


def _beside(path: Path, suffix: str) -> Path:
    return path.parent / f".{path.name}.rbln-{suffix}"


def _is_half_swapped(path: Path) -> bool:
    return not path.exists() and _beside(path, "old").is_dir()


def recover(path: Path) -> None:
    if _is_half_swapped(path):
        clear_leftovers(path, SILENT)


def clear_leftovers(path: Path, progress: Progress) -> None:
    """Clears up after a compile that was killed, even if it left the artifact up to date."""
    if any(_beside(path, suffix).exists() for suffix in ("new", "old", "lock")):
        with suppress(OSError), locked(path, progress):
            pass


@contextmanager
def locked(path: Path, progress: Progress = SILENT) -> Iterator[None]:
    """Keeps other compiles away from `path`, and clears up after any that was killed."""
    with _exclusive(path, "lock", progress):
        try:
            _tidy(path)
            yield
        finally:
            with suppress(OSError):
                _tidy(path)


@contextmanager
def reserved(path: Path, progress: Progress = SILENT) -> Iterator[None]:
    """Lets one recipe at a time compile a shared output and open it. The compile may run in
    another process, so this lock is not the one that `locked` takes."""
    with ExitStack() as stack:
        with suppress(OSError):  # the compile will say what is wrong with the folder
            stack.enter_context(_exclusive(path, "turn", progress))
        yield


@contextmanager
def _exclusive(path: Path, suffix: str, progress: Progress) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = _beside(path, suffix)
    while True:
        with lock.open("a") as file:
            if not platform.lock_file(file, wait=False):
                progress.note(f"Waiting for another compile of {path}")
                platform.lock_file(file, wait=True)
            if platform.is_deleted(file):
                continue  # its last holder removed it
            try:
                yield
                return
            finally:
                with suppress(OSError):
                    lock.unlink()


def _tidy(path: Path) -> None:
    if _is_half_swapped(path):
        _beside(path, "old").rename(path)
    for suffix in ("new", "old"):
        if _beside(path, suffix).exists():
            shutil.rmtree(_beside(path, suffix))


def check_replaceable(path: Path) -> None:
    """Refuses a destination that holds anything a compile did not write."""
    if not path.exists():
        return
    if not path.is_dir():
        raise ArtifactError(f"{path} is a file; choose another output folder")
    listed, others = _contents(path)
    if listed is None and any(entry.name not in _IGNORED for entry in path.iterdir()):
        raise ArtifactError(
            f"{path} exists and is not an artifact, so it is left alone; choose another output, "
            "or remove it yourself"
        )
    if others:
        raise ArtifactError(
            f"{path} holds files that a compile did not write and would remove: "
            f"{listing(others)}; move them, or choose another output"
        )


def check_removable(path: Path) -> None:
    listed, others = _contents(path)
    if listed is None:
        raise ArtifactError(f"{path} is not an artifact, so it is left alone")
    if others:
        raise ArtifactError(
            f"{path} holds files that a compile did not write: {listing(others)}; move them first"
        )
    if Path.cwd().is_relative_to(path):
        raise ArtifactError(f"{path} holds the current directory; leave it first")


def remove(path: Path, progress: Progress) -> None:
    """The folder is moved away in one step, and `locked` clears it up."""
    with locked(path, progress):
        check_removable(path)
        path.rename(_beside(path, "new"))


def _contents(path: Path) -> tuple[Iterable[str] | None, set[str]]:
    """The files that its manifest lists, or None if it has none; and the files that it does not."""
    try:
        listed = listed_files((path / MANIFEST).read_bytes())
    except OSError:
        listed = None
    if listed is None:
        return None, set()
    entries = (entry for entry in path.rglob("*") if entry.name not in _IGNORED)
    files = (entry for entry in entries if entry.is_symlink() or not entry.is_dir())
    return listed, {file.relative_to(path).as_posix() for file in files} - {MANIFEST, *listed}


class Staging:
    """The next artifact, while it is being written. Use it under `locked`."""

    def __init__(self, destination: Path) -> None:
        self.destination = destination
        self.folder = _beside(destination, "new")
        self.folder.mkdir()
        self.files: dict[str, File] = {}

    def _place(self, name: str) -> Path:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def write(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        digest = hashlib.sha256()
        with self._place(name).open("xb") as file:
            for piece in pieces:
                digest.update(piece)
                file.write(piece)
            platform.sync_file(file)
            self.files[name] = File(size_bytes=file.tell(), sha256=digest.hexdigest())

    def write_json(self, name: str, content: Any) -> None:
        self.write(name, [msgspec.json.format(msgspec.json.encode(content)), b"\n"])

    def adopt(self, name: str, path: Path) -> None:
        """Moves in a file that another program wrote on the same disk."""
        with path.rename(self._place(name)).open("rb") as file:
            platform.sync_file(file)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            self.files[name] = File(size_bytes=file.tell(), sha256=digest)

    def keep(self, name: str, entry: File) -> None:
        """Reuses a file of the artifact that is being replaced."""
        try:
            self._place(name).hardlink_to(self.destination / name)
            self.files[name] = entry
        except OSError:
            with (self.destination / name).open("rb") as file:
                self.write(name, iter(lambda: file.read(1 << 22), b""))

    def commit(self, manifest: Manifest) -> Manifest:
        manifest = msgspec.structs.replace(manifest, files=dict(sorted(self.files.items())))
        try:  # a record's limits are checked only as it is decoded
            msgspec.json.decode(msgspec.json.encode(manifest), type=Manifest)
        except msgspec.ValidationError as error:
            raise ArtifactError(
                f"the artifact would pass a limit: {error}; lower the recipe's sizes"
            ) from None
        self.write_json(MANIFEST, manifest)
        for folder, _, _ in os.walk(self.folder):
            platform.sync_folder(Path(folder))
        check_replaceable(self.destination)
        if not self.destination.exists():
            self.folder.rename(self.destination)
        elif not platform.swap_folders(self.folder, self.destination):
            self.destination.rename(_beside(self.destination, "old"))
            self.folder.rename(self.destination)
        with suppress(OSError):  # it is in place; a crash now could only bring the old one back
            platform.sync_folder(self.destination.parent)
        return manifest
