"""Resolves `hf:org/name[@revision]` to a checked snapshot in the hub's cache.

A revision is turned into a commit once, and every file is asked for by that commit. The cache's
note of where the revision points moves only when all the files match the manifest, so a download
that stops leaves the last whole artifact in use.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rbln_cli.artifact import state
from rbln_cli.artifact.manifest import MANIFEST, Manifest
from rbln_cli.artifact.reader import Artifact, Snapshot
from rbln_cli.errors import ArtifactError, listing
from rbln_cli.hub import client as hub
from rbln_cli.progress import SILENT, Progress

PREFIX = "hf:"
_PATIENCE_SECONDS = 3  # how long to wait for the hub, when the cache can stand in for it
_SHA1 = re.compile("[0-9a-f]{40}")
_REVISION = re.compile(r"[^\s/.\0][^\s/\0]*(/[^\s/.\0][^\s/\0]*)*")  # it names a file in the cache


class OutageError(ArtifactError):
    """The hub gave no answer, so the cache may stand in for it."""


def spell(repo: str, revision: str | None = None) -> str:
    return PREFIX + repo + (f"@{revision}" if revision else "")


def is_repo(name: str) -> bool:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return "/" in name and bool(hub.HUB_ID.fullmatch(name))


def parse(ref: str) -> hub.Location:
    repo, at, revision = ref.removeprefix(PREFIX).partition("@")
    if not is_repo(repo) or (at and not _REVISION.fullmatch(revision)):
        raise ArtifactError(
            f"'{ref}' is not a path here or a hub REF; write hf:org/name or hf:org/name@revision"
        )
    return hub.Location(repo, revision or None)


def listed_files(manifest: bytes) -> set[str] | None:
    """What a manifest of any release lists; None if it is some other program's manifest.json."""
    with suppress(ValueError, RecursionError, KeyError, TypeError, AttributeError):
        if "rbln_version" in (content := json.loads(manifest)):
            return set(content["files"].keys())
    return None


def fetch(location: hub.Location, progress: Progress = SILENT) -> Snapshot:
    from huggingface_hub import constants

    cached, ref = Snapshot(hub.cached_snapshot(location)), spell(location.name, location.revision)
    present = bool(_SHA1.fullmatch(cached.name)) and (cached / MANIFEST).exists()
    if constants.HF_HUB_OFFLINE:
        problem = "HF_HUB_OFFLINE is set; unset it"
    elif present and cached.name == location.revision and not _unusable(cached, progress):
        return cached  # a commit cannot change, so the hub has nothing to add
    else:
        try:
            return _download(location, present, progress)
        except OutageError as error:
            problem = str(error)
    if not present:
        raise ArtifactError(f"{ref} is not in the download cache, and {problem}")
    if names := _unusable(cached, progress):
        raise ArtifactError(
            f"the cached copy of {ref} needs {listing(names)} downloaded again (damaged or "
            f"missing), and {problem}"
        )
    if hub.WITHOUT_XET in problem:  # it may fail every time, and keep the update away for good
        progress.note(f"Using the cached copy of {ref}, since {problem}")
    elif not constants.HF_HUB_OFFLINE:
        progress.note(f"The hub is out of reach; using the cached copy of {ref}")
    return cached


def _download(location: hub.Location, present: bool, progress: Progress) -> Snapshot:
    from huggingface_hub import HfApi, hf_hub_download

    repo, ref = location.name, spell(location.name, location.revision)
    with client_errors(location, "download"):
        timeout = _PATIENCE_SECONDS if present else hub.TIMEOUT_SECONDS
        info = HfApi().model_info(repo, revision=location.revision, timeout=timeout)
    held = {file.rfilename for file in info.siblings or ()}
    if MANIFEST not in held:
        raise _not_an_artifact(repo)
    if not _SHA1.fullmatch(commit := info.sha or ""):
        raise ArtifactError(f"the hub named no commit for {ref}; check HF_ENDPOINT")
    snapshot = Snapshot(hub.cache_folder(location), "snapshots", commit)

    def mend(faulty: Callable[[], list[str]]) -> None:
        # Twice, since the client links a new name to a blob that it has, damaged or not.
        for again in (False, True):
            if not (names := faulty()):
                return
            # Decided now: a file that appears later is the work of another process, and sound.
            damaged = {name for name in names if (snapshot / name).exists()}
            if damaged:
                progress.note(f"Downloading {listing(damaged)} again: the cached copy is damaged")
            for name in names:
                with client_errors(location, "download"), hub.download_bar(progress, name) as bar:
                    if again:  # the link itself may be at fault, and the client would keep it
                        (snapshot / name).unlink(missing_ok=True)
                    hf_hub_download(
                        repo, name, revision=commit, force_download=name in damaged, tqdm_class=bar
                    )
            state.settle()
        if names := faulty():
            raise ArtifactError(
                f"{listing(names)} of {ref} arrived with the wrong hash; try again, and check any "
                "proxy or HF_ENDPOINT. If it persists, the owner must push the artifact again"
            )

    mend(lambda: _unusable_manifest(snapshot))
    if absent := _manifest(snapshot).files.keys() - held:
        raise ArtifactError(
            f"{ref} lacks {listing(absent)}, which its manifest lists; its owner must push it again"
        )
    mend(lambda: _unusable(snapshot, progress))
    hub.record_commit(location, commit)
    return snapshot


def _not_an_artifact(repo: str) -> ArtifactError:
    return ArtifactError(
        f"{spell(repo)} is not an artifact: it has no {MANIFEST} from rbln. If it is a checkpoint, "
        f"write `model: {repo}` in a recipe, and compile that"
    )


def _manifest(snapshot: Snapshot) -> Manifest:
    if listed_files((snapshot / MANIFEST).read_bytes()) is None:
        raise _not_an_artifact(snapshot.repo)
    return Artifact(snapshot, manifest_only=True).manifest


def _unusable_manifest(snapshot: Snapshot) -> list[str]:
    """No file holds the manifest's hash, but the cache names each blob by git's hash of it."""
    blob = (snapshot / MANIFEST).resolve()
    if not blob.is_file():
        return [MANIFEST]
    content = blob.read_bytes()
    digest = hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False)
    return [MANIFEST] if _SHA1.fullmatch(blob.name) and digest.hexdigest() != blob.name else []


def _unusable(snapshot: Snapshot, progress: Progress) -> list[str]:
    """The files that are missing or do not match their hashes."""
    from huggingface_hub import constants

    if names := _unusable_manifest(snapshot):
        return names
    files = _manifest(snapshot).files
    # Hashes are noted by blob, which commits share, and outside a cache that may be read-only.
    blobs = {name: Path(snapshot, name).resolve() for name in files}
    notes = Path(constants.HF_ASSETS_CACHE, "rbln", snapshot.repo).expanduser()
    found = state.hash_files(filter(Path.is_file, blobs.values()), progress, notes)
    return [name for name, file in files.items() if found.get(blobs[name]) != file.sha256]


@contextmanager
def client_errors(location: hub.Location, action: hub.Action) -> Iterator[None]:
    """Turns whatever the hub client raises into an ArtifactError. Keep our own code outside."""
    hub.quiet_client()
    try:
        yield
    except Exception as raised:  # its transports, HTTP and Xet, share no base class
        failure = hub.explain(raised, location, action)
        raise (OutageError if failure.is_outage else ArtifactError)(failure.message) from None
