"""Where a repository's files lie in huggingface_hub's download cache, and what we record there."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rbln_cli.errors import RecipeError
from rbln_cli.textfile import keep

_LISTINGS = "rbln-listings"  # in a repository's cache: the names of each commit's files


@dataclass(frozen=True)
class Location:
    name: str  # a hub id, or an absolute path
    revision: str | None = None
    subfolder: str | None = None
    cache_dir: str | None = None
    force_download: bool = False
    local_files_only: bool = False

    @property
    def prefix(self) -> str:
        """What comes before a file's name in the repository."""
        return f"{self.subfolder.strip('/')}/" if self.subfolder else ""


def cache_folder(location: Location) -> Path:
    from huggingface_hub import constants

    cache = Path(location.cache_dir or constants.HF_HUB_CACHE).expanduser()
    return cache / f"models--{location.name.replace('/', '--')}"


def cached_snapshot(location: Location) -> Path:
    """Where the revision's files were last put, if anywhere. The folder's name is the commit."""
    repository = cache_folder(location)
    commit = location.revision or "main"
    if (reference := repository / "refs" / commit).is_file():
        commit = reference.read_text(errors="replace").strip()
    return repository / "snapshots" / commit


def record_commit(location: Location, commit: str) -> None:
    """Points the revision at this commit, which a download by commit does not do."""
    if cached_snapshot(location).name != commit:
        keep(cache_folder(location) / "refs" / (location.revision or "main"), commit)


def record_listing(location: Location, commit: str, names: list[str]) -> None:
    keep(cache_folder(location) / _LISTINGS / f"{commit}.json", json.dumps({"files": names}))


def may_exist(location: Location, commit: str, name: str) -> bool:
    """False only if the cache shows that the commit has no such file."""
    repository = cache_folder(location)
    if (repository / ".no_exist" / commit / (location.prefix + name)).exists():
        return False
    for listings in (_LISTINGS, "trees"):  # ours, and that of snapshot_download
        with suppress(OSError, ValueError, KeyError, TypeError):
            listing = json.loads((repository / listings / f"{commit}.json").read_bytes())
            return location.prefix + name in listing["files"]
    return True


def check_download(path: Path, sha256: str) -> None:
    """huggingface_hub checks only a file's size, but it names a large file by its hash."""
    blob = path.resolve()
    if blob.parent.name == "blobs" and len(blob.name) == len(sha256) and blob.name != sha256:
        raise RecipeError(
            f"the download of {path.name} is damaged: {blob} does not have the hub's hash; delete "
            "it, and compile again"
        )
