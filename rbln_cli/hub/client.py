"""Lists and downloads the files of a repository on the hub, or finds them in a local folder.

`list_files` asks the hub once, and any number of `download`s then come from that one commit.
Code outside `hub/` takes all that it needs for checkpoints and adapters from this module.
"""

import io
import re
import shutil
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO

from rbln_cli.errors import RecipeError
from rbln_cli.hub import cache
from rbln_cli.hub.cache import Location as Location
from rbln_cli.hub.cache import cached_snapshot as cached_snapshot
from rbln_cli.hub.cache import check_download as check_download
from rbln_cli.hub.errors import Action, hub_errors
from rbln_cli.hub.errors import UnreachableError as UnreachableError
from rbln_cli.progress import SILENT, Progress
from rbln_cli.textfile import user_path
from rbln_cli.units import format_bytes

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
TIMEOUT_SECONDS = 20
LARGE_BYTES = 50 << 20


@dataclass(frozen=True)
class Folder:
    """Files that are on this machine."""

    path: Path
    names: list[str]
    commit: str | None = None
    cached: Location | None = None  # set if the download cache stands in for the hub

    def download(self, names: list[str], progress: Progress = SILENT) -> "Folder":
        """Only narrows the names, since the files are here already."""
        return replace(self, names=names)

    def size_bytes(self, names: list[str]) -> int:
        return sum((self.path / name).stat().st_size for name in names)

    @contextmanager
    def open(self, name: str, start: int = 0) -> Iterator[BinaryIO]:
        with (self.path / name).open("rb") as file:
            file.seek(start)
            yield file

    def may_be_uncached(self, name: str) -> bool:
        """True if the cache lacks this file, and the repository has it or may have it."""
        if self.cached is None or (self.path / name).exists():
            return False
        return cache.may_exist(self.cached, str(self.commit), name)


class Repository:
    """The files of one commit on the hub. Making one asks the hub where the revision points."""

    def __init__(
        self, location: Location, action: Action = "fetch", timeout: float = TIMEOUT_SECONDS
    ) -> None:
        from huggingface_hub import HfApi

        with hub_errors(location, action):
            info = HfApi().model_info(location.name, revision=location.revision, timeout=timeout)
        self.location = location
        self.commit = info.sha
        self._action = action
        self._all_names = [file.rfilename for file in info.siblings or ()]
        in_subfolder = (name for name in self._all_names if name.startswith(location.prefix))
        self.names = sorted(name.removeprefix(location.prefix) for name in in_subfolder)
        self._downloaded: dict[str, Path] = {}

    def size_bytes(self, names: list[str]) -> int:
        """The hub is asked about each file that is not here yet."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        location, total = self.location, 0
        for name in names:
            if (path := self._cached_path(name)).exists():
                total += path.stat().st_size
                continue
            url = hf_hub_url(location.name, location.prefix + name, revision=self.commit)
            with hub_errors(location, self._action):
                total += get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS).size or 0
        return total

    @contextmanager
    def open(self, name: str, start: int = 0) -> Iterator[BinaryIO]:
        """A file from `start` on, of which no more is fetched than is read."""
        if (path := self._cached_path(name)).exists() and not self.location.force_download:
            with Folder(path.parent, []).open(path.name, start) as file:
                yield file
        else:
            with closing(self._stream(name, start)) as chunks:
                yield io.BufferedReader(_Chunks(chunks))

    def _stream(self, name: str, start: int) -> Generator[bytes, None, None]:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
        )

        location = self.location
        url = hf_hub_url(location.name, location.prefix + name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
        request = get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_SECONDS)
        with hub_errors(location, self._action), request as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return
            hf_raise_for_status(response)
            unwanted = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else start
            for chunk in response.iter_bytes():
                if len(chunk) > unwanted:
                    yield chunk[unwanted:]
                unwanted = max(0, unwanted - len(chunk))

    def _cached_path(self, name: str) -> Path:
        snapshot = cache.cache_folder(self.location) / "snapshots" / str(self.commit)
        return snapshot / (self.location.prefix + name)

    def announce(self, names: list[str], progress: Progress) -> None:
        """Gives the size of a large download, and refuses one that its disk cannot hold."""
        location, folder = self.location, cache.cache_folder(self.location)
        missing = [n for n in names if location.force_download or not self._cached_path(n).exists()]
        if (size := self.size_bytes(missing)) < LARGE_BYTES:
            return
        # Another commit may have the same files, and an earlier try may have left parts of them.
        here = sum(blob.stat().st_size for blob in folder.glob("blobs/*"))
        if folder.exists() and size - here > (free := shutil.disk_usage(folder).free):
            raise RecipeError(
                f"{location.name} is {format_bytes(size)}, and the disk of {folder.parent} has "
                f"{format_bytes(free)}; free some space, or set HF_HOME to another disk"
            )
        progress.note(f"Downloading {format_bytes(size)} of {location.name} to {folder.parent}")

    def download(self, names: list[str], progress: Progress = SILENT) -> Folder:
        """Skips files that an earlier call downloaded, and records the commit for offline use."""
        folder = Path()
        for name in names:
            if name not in self._downloaded:
                force = self.location.force_download
                self._downloaded[name] = self.download_file(name, force, progress)
            folder = self._downloaded[name].parents[name.count("/")]
        if names and self.commit:
            cache.record_listing(self.location, self.commit, self._all_names)
            cache.record_commit(self.location, self.commit)
        return Folder(folder, names, self.commit)

    def download_file(self, name: str, force: bool, progress: Progress) -> Path:
        from huggingface_hub import hf_hub_download

        location = self.location
        with hub_errors(location, self._action), download_bar(progress, name) as bar:
            path = hf_hub_download(
                location.name,
                location.prefix + name,
                revision=self.commit or location.revision,  # a branch may move between two files
                cache_dir=location.cache_dir,
                force_download=force,
                tqdm_class=bar,
            )
        return Path(path)


class _Chunks(io.RawIOBase):
    """A response's body as a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._left = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._left))
        buffer[:count], self._left = self._left[:count], self._left[count:]
        return count


Listing = Folder | Repository  # either has `names`, `commit`, `size_bytes`, `open` and `download`


def folder_or_hub_id(name: str, folder: Path) -> str:
    """An absolute path if the name exists under `folder` or can only be a path; else the name."""
    path = folder / user_path(name, RecipeError)
    if (
        HUB_ID.fullmatch(name)
        and not path.exists()
        and path.suffix not in (".gguf", ".safetensors")
    ):
        return name
    return local_path(path)


def local_path(path: Path) -> str:
    """A file keeps its own name: in a download cache it is a link to one that has none."""
    return str(path.parent.resolve() / path.name if path.is_file() else path.resolve())


def list_files(location: Location, progress: Progress = SILENT) -> Listing:
    """Lists a local folder, a repository on the hub or, when offline, its cached copy."""
    if Path(location.name).is_absolute():
        return _local_folder(Path(location.name, location.subfolder or ""))
    from huggingface_hub import constants

    if location.local_files_only or constants.HF_HUB_OFFLINE:
        return _cached_folder(location)
    try:
        return Repository(location)
    except UnreachableError:
        if location.force_download:
            raise
        folder = _cached_folder(location)
        progress.note(f"The hub is out of reach; using the cached copy of {location.name}")
        return folder


def fetch(
    location: Location, choose: Callable[[list[str]], list[str]], progress: Progress = SILENT
) -> Folder:
    """Lists the files, and downloads those that `choose` picks from their names."""
    listing = list_files(location, progress)
    return listing.download(choose(listing.names), progress)


def _local_folder(path: Path) -> Folder:
    if not path.exists():
        raise UnreachableError(f"{path} does not exist")
    if not path.is_dir():
        raise UnreachableError(f"{path} is a file; name the folder that holds it")
    files = (file for file in (*path.glob("*"), *path.glob("*/*")) if file.is_file())
    return Folder(path, sorted(file.relative_to(path).as_posix() for file in files))


def _cached_folder(location: Location) -> Folder:
    snapshot = cached_snapshot(location)
    path = snapshot / (location.subfolder or "")
    if not path.is_dir():
        raise UnreachableError(
            f"{location.name} is not a folder here, is not in the download cache, and the hub is "
            "out of reach or switched off; check the name, the network, HF_HUB_OFFLINE and "
            "local_files_only" + (", and spell a commit in full" if location.revision else "")
        )
    return replace(_local_folder(path), commit=snapshot.name, cached=location)


@contextmanager
def download_bar(progress: Progress, name: str) -> Iterator[Any]:
    """A tqdm class for huggingface_hub to report to, which passes the reports to `progress`.

    Over Xet there are two bars, for the bytes received and the bytes written. They share one
    task, which shows whichever is ahead.
    """
    from tqdm import tqdm

    bars: list[Any] = []
    with ExitStack() as stack:

        class Bar(tqdm):  # type: ignore[type-arg]
            def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
                super().__init__(total=total, disable=True)
                self.done, self.size = initial, total
                if not bars:
                    task = progress.task(f"Downloading {name}", total, "bytes")
                    self.report = stack.enter_context(task)
                bars.append(self)

            def update(self, n: Any = 1) -> None:
                self.done += n
                done = max(bar.done for bar in bars)
                bars[0].report(min(done, self.size or done))

        yield Bar
