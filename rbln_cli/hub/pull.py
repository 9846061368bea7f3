"""Resolves `hf:org/name[@revision]` to a checked snapshot in the hub's cache.

A revision is turned into a commit once, and every file is asked for by that commit. The cache's
record of where the revision points moves only when all the files match the manifest, so a download
that stops leaves the last whole artifact in use.
"""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from rbln_cli.artifact import state
from rbln_cli.artifact.manifest import MANIFEST, Manifest, listed_files
from rbln_cli.artifact.reader import Artifact, Snapshot
from rbln_cli.errors import ArtifactError, listing
from rbln_cli.hub.cache import Location, cache_folder, cached_snapshot, record_commit
from rbln_cli.hub.client import HUB_ID, TIMEOUT_SECONDS, Repository
from rbln_cli.hub.errors import WITHOUT_XET, UnreachableError, hub_errors
from rbln_cli.progress import SILENT, Progress

PREFIX = "hf:"
_CACHED_TIMEOUT_SECONDS = 3  # how long to wait for the hub when there is a cached copy
_SHA1 = re.compile("[0-9a-f]{40}")
_REVISION = re.compile(r"[^\s/.\0][^\s/\0]*(/[^\s/.\0][^\s/\0]*)*")  # it names a file in the cache


def format_ref(repo: str, revision: str | None = None) -> str:
    return PREFIX + repo + (f"@{revision}" if revision else "")


def is_repo(name: str) -> bool:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return "/" in name and bool(HUB_ID.fullmatch(name))


def parse(ref: str) -> Location:
    repo, at, revision = ref.removeprefix(PREFIX).partition("@")
    if not is_repo(repo) or (at and not _REVISION.fullmatch(revision)):
        raise ArtifactError(
            f"'{ref}' is not a path here or a hub REF; write hf:org/name or hf:org/name@revision"
        )
    return Location(repo, revision or None)


def fetch(location: Location, progress: Progress = SILENT) -> Snapshot:
    from huggingface_hub import constants

    ref = format_ref(location.name, location.revision)
    cached = Snapshot(cached_snapshot(location))
    is_cached = bool(_SHA1.fullmatch(cached.name)) and (cached / MANIFEST).exists()
    if constants.HF_HUB_OFFLINE:
        problem = "HF_HUB_OFFLINE is set; unset it"
    elif is_cached and cached.name == location.revision and not _bad_files(cached, progress):
        return cached  # a commit cannot change, so the hub has nothing to add
    else:
        timeout = _CACHED_TIMEOUT_SECONDS if is_cached else TIMEOUT_SECONDS
        try:
            return _download(Repository(location, "pull", timeout), ref, progress)
        except UnreachableError as error:
            problem = str(error)
    if not is_cached:
        raise ArtifactError(f"{ref} is not in the download cache, and {problem}")
    if names := _bad_files(cached, progress):
        raise ArtifactError(
            f"the cached copy of {ref} needs {listing(names)} downloaded again (damaged or "
            f"missing), and {problem}"
        )
    if WITHOUT_XET in problem:  # Xet may fail every time, and keep the update away for good
        progress.note(f"Using the cached copy of {ref}, since {problem}")
    elif not constants.HF_HUB_OFFLINE:
        progress.note(f"The hub is out of reach; using the cached copy of {ref}")
    return cached


def _download(repository: Repository, ref: str, progress: Progress) -> Snapshot:
    location, commit = repository.location, repository.commit or ""
    if MANIFEST not in repository.names:
        raise _not_an_artifact(location.name)
    if not _SHA1.fullmatch(commit):
        raise ArtifactError(f"the hub named no commit for {ref}; check HF_ENDPOINT")
    snapshot = Snapshot(cache_folder(location), "snapshots", commit)

    def download_until_sound(find_bad_files: Callable[[], list[str]]) -> None:
        # It takes two tries, since huggingface_hub links a new name to a cached blob unchecked.
        for is_retry in (False, True):
            if not (names := find_bad_files()):
                return
            # A file that appears after this line is the work of another process, and is sound.
            damaged = {name for name in names if (snapshot / name).exists()}
            if damaged:
                progress.note(f"Downloading {listing(damaged)} again: the cached copy is damaged")
            for name in names:
                if is_retry:  # the link itself may be wrong, and a download would keep it
                    with hub_errors(location, "pull"):
                        (snapshot / name).unlink(missing_ok=True)
                repository.download_file(name, name in damaged, progress)
            state.settle()
        if names := find_bad_files():
            raise ArtifactError(
                f"{listing(names)} of {ref} arrived with the wrong hash; try again, and check any "
                "proxy or HF_ENDPOINT. If it persists, the owner must push the artifact again"
            )

    download_until_sound(lambda: _bad_manifest(snapshot))
    if absent := _manifest(snapshot).files.keys() - repository.names:
        raise ArtifactError(
            f"{ref} lacks {listing(absent)}, which its manifest lists; its owner must push it again"
        )
    download_until_sound(lambda: _bad_files(snapshot, progress))
    record_commit(location, commit)
    return snapshot


def _not_an_artifact(repo: str) -> ArtifactError:
    return ArtifactError(
        f"{format_ref(repo)} is not an artifact: it has no {MANIFEST} from rbln. If it is a "
        f"checkpoint, write `model: {repo}` in a recipe, and compile that"
    )


def _manifest(snapshot: Snapshot) -> Manifest:
    if listed_files((snapshot / MANIFEST).read_bytes()) is None:
        raise _not_an_artifact(snapshot.repo)
    return Artifact(snapshot, manifest_only=True).manifest


def _bad_manifest(snapshot: Snapshot) -> list[str]:
    """No file holds the manifest's hash, but the cache names each blob by git's hash of it."""
    blob = (snapshot / MANIFEST).resolve()
    if not blob.is_file():
        return [MANIFEST]
    content = blob.read_bytes()
    digest = hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False)
    return [MANIFEST] if _SHA1.fullmatch(blob.name) and digest.hexdigest() != blob.name else []


def _bad_files(snapshot: Snapshot, progress: Progress) -> list[str]:
    """The files that are missing or do not match their hashes."""
    from huggingface_hub import constants

    if names := _bad_manifest(snapshot):
        return names
    files = _manifest(snapshot).files
    # Hashes are recorded by blob, which commits share, and outside a cache that may be read-only.
    blobs = {name: Path(snapshot, name).resolve() for name in files}
    records = Path(constants.HF_ASSETS_CACHE, "rbln", snapshot.repo).expanduser()
    hashes = state.hash_files(filter(Path.is_file, blobs.values()), progress, records)
    return [name for name, file in files.items() if hashes.get(blobs[name]) != file.sha256]
