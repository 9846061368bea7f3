"""Pushes an artifact to the hub in one commit, which touches only what a push has written."""

import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Literal

from rbln_cli.artifact.manifest import MANIFEST, listed_files
from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import ArtifactError, listing
from rbln_cli.hub import pull
from rbln_cli.hub.card import CARD, is_unedited, write_card
from rbln_cli.hub.client import TIMEOUT_SECONDS, Location
from rbln_cli.hub.errors import LOG_IN, hub_errors
from rbln_cli.hub.published import published_files
from rbln_cli.platform import Buffer
from rbln_cli.progress import Progress

if TYPE_CHECKING:
    from huggingface_hub import HfApi

# What a repository may hold and still count as empty.
_BOILERPLATE = re.compile(r"\.gitattributes|README\.md|(LICEN[CS]E|NOTICE)(\.md|\.txt)?")
_WEIGHTS = (".safetensors", ".bin", ".gguf", ".onnx", ".pt", ".pth", ".h5", ".msgpack")


@dataclass(frozen=True)
class Pushed:
    status: Literal["pushed", "up_to_date"]
    ref: str  # hf:org/name@commit
    repo: str
    commit: str
    url: str
    private: bool
    size_bytes: int


def check_destination(name: str) -> str:
    """The repository's id, unless a push is bound to fail. The network is left alone."""
    from huggingface_hub import constants, get_token

    if not pull.is_repo(repo := name.removeprefix(pull.PREFIX)):
        raise ArtifactError(f"cannot push to '{name}'; name a repository as org/name")
    if constants.HF_HUB_OFFLINE:
        raise ArtifactError("cannot push while HF_HUB_OFFLINE is set; unset it")
    if not get_token():
        raise ArtifactError(f"a push needs a token with write access; {LOG_IN}")
    return repo


def push(
    artifact: Artifact, example: tuple[str, str], repo: str, private: bool, progress: Progress
) -> Pushed:
    from huggingface_hub import HfApi, get_token

    token = get_token() or ""
    files = published_files(artifact, token, progress)
    size_bytes = sum(map(len, files.values()))
    api = HfApi(token=token)
    with _uploading(repo):
        api.create_repo(repo, private=private or None, exist_ok=True)
        info = api.model_info(repo, timeout=TIMEOUT_SECONDS)
    if private and not info.private:
        raise ArtifactError(
            f"{repo} exists and is public, so nothing was pushed; make it private in its settings "
            "on the hub, choose another name, or drop --private"
        )

    remote = {file.rfilename for file in info.siblings or ()}
    stored = {name: _read(api, repo, name, info.sha) for name in (MANIFEST, CARD) if name in remote}
    earlier = _earlier_push(repo, remote, stored.get(MANIFEST), set(files))
    if CARD not in stored or is_unedited(stored[CARD]):
        files[CARD] = write_card(artifact.manifest, example, repo, size_bytes)
    else:
        files.pop(CARD, None)
        progress.note(
            f"Keeping the {CARD} of {repo}, which someone has edited; delete it there and push "
            "again for a generated card"
        )
    commit = _commit(api, repo, info.sha, files, earlier - files.keys() - {CARD}, progress)
    return Pushed(
        status="up_to_date" if commit == info.sha else "pushed",
        ref=pull.format_ref(repo, commit),
        repo=repo,
        commit=commit,
        url=f"{api.endpoint}/{repo}",
        private=bool(info.private),
        size_bytes=size_bytes,
    )


def _read(api: "HfApi", repo: str, name: str, commit: str | None) -> bytes:
    """Bypasses the user's cache, where a lone manifest would look like an interrupted download."""
    with TemporaryDirectory(prefix="rbln-") as cache, _uploading(repo):
        return Path(api.hf_hub_download(repo, name, revision=commit, cache_dir=cache)).read_bytes()


def _earlier_push(repo: str, remote: set[str], manifest: bytes | None, new: set[str]) -> set[str]:
    """The files that a push may replace or remove. Refuses to put any other at risk."""
    listed = listed_files(manifest) if manifest else None
    if listed is None:
        listed, others = set(), {name for name in remote if not _BOILERPLATE.fullmatch(name)}
    else:  # a checkpoint saved over an artifact has made the configs and the tokenizer its own
        others = {name for name in remote - listed if name.endswith(_WEIGHTS)}
    if others:
        raise ArtifactError(
            f"{repo} holds {listing(others)} and is not an artifact, so it is left alone; push to "
            "another name"
        )
    if others := (remote & new) - listed - {MANIFEST}:
        raise ArtifactError(
            f"{repo} holds files that no push wrote and this one would replace: "
            f"{listing(others)}; move them, or push to another name"
        )
    return listed & remote


def _commit(
    api: "HfApi",
    repo: str,
    parent: str | None,
    files: dict[str, Buffer],
    stale: set[str],
    progress: Progress,
) -> str:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    streams = {name: _Stream(content) for name, content in files.items()}
    with progress.task("Preparing the upload"), _uploading(repo):
        added = [CommitOperationAdd(name, stream) for name, stream in streams.items()]  # type: ignore[arg-type]
    removed = [CommitOperationDelete(name) for name in sorted(stale)]
    total = sum(map(len, files.values()))
    with progress.task("Uploading", total, "bytes") as update, _uploading(repo):
        for stream in streams.values():  # not earlier, since each was read once to hash it
            stream.watch(lambda: update(sum(each.sent for each in streams.values())))
        # With `parent_commit`, the hub refuses if the repository has changed since we listed it.
        commit = api.create_commit(
            repo, [*added, *removed], commit_message="Push an rbln artifact", parent_commit=parent
        )
    return str(commit.oid)


@contextmanager
def _uploading(repo: str) -> Iterator[None]:
    """Maps errors, and hides the bars that huggingface_hub would draw, on a terminal or not."""
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    if shown := not are_progress_bars_disabled():
        disable_progress_bars()
    try:
        with hub_errors(Location(repo), "push"):
            yield
    finally:
        if shown:
            enable_progress_bars()


class _Stream(io.BufferedIOBase):
    """Mapped bytes as a file. Given a path, the client could read what a later compile put there
    and not what was checked."""

    def __init__(self, content: Buffer) -> None:
        self._content = content
        self._position = self.sent = 0
        self._report: Callable[[], None] = lambda: None

    def watch(self, report: Callable[[], None]) -> None:
        self.sent, self._report = 0, report

    def read(self, size: int | None = -1) -> bytes:
        end = len(self._content) if size is None or size < 0 else self._position + size
        piece = bytes(self._content[self._position : end])
        self._position += len(piece)
        self.sent = max(self.sent, self._position)
        self._report()
        return piece

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: len(self._content)}
        self._position = origins[whence] + offset
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
