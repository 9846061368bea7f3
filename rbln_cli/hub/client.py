"""Turns a hub id into a local folder, with errors that say what to do."""

import json
import os
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rbln_cli.errors import RecipeError
from rbln_cli.progress import SILENT, Progress
from rbln_cli.textfile import keep, user_path

Choose = Callable[[list[str]], list[str]]  # from the names that a repository has, to those wanted
Action = Literal["download", "upload"]
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
WITHOUT_XET = "set HF_HUB_DISABLE_XET=1 to use plain HTTP"
TIMEOUT_SECONDS = 20
_LISTINGS = "rbln-listings"  # in a repository's cache: the names of each commit's files


class UnreachableError(RecipeError):
    """The files are not here and cannot be fetched now."""


@dataclass(frozen=True)
class Location:
    name: str  # a hub id, or an absolute path
    revision: str | None = None
    subfolder: str | None = None
    cache_dir: str | None = None
    force_download: bool = False
    local_files_only: bool = False


@dataclass(frozen=True)
class Folder:
    path: Path
    names: list[str]  # the chosen files
    commit: str | None = None
    cached: Location | None = None  # set if the download cache stands in for the hub

    def cannot_tell(self, name: str) -> bool:
        """True if the cache lacks this file, and the repository has it or may have it."""
        if self.cached is None or (self.path / name).exists():
            return False
        repository, name = cache_folder(self.cached), _root(self.cached) + name
        if (repository / ".no_exist" / str(self.commit) / name).exists():
            return False
        for listings in (_LISTINGS, "trees"):  # ours, and that of the client's snapshot_download
            with suppress(OSError, ValueError, KeyError, TypeError):
                listing = json.loads((repository / listings / f"{self.commit}.json").read_bytes())
                return name in listing["files"]
        return True


def folder_or_hub_id(name: str, folder: Path) -> str:
    """An absolute path if the name exists under `folder` or can only be a path; else the name."""
    path = folder / user_path(name, RecipeError)
    if HUB_ID.fullmatch(name) and not path.exists():
        return name
    return str(path.resolve())


def fetch(location: Location, choose: Choose, progress: Progress = SILENT) -> Folder:
    if Path(location.name).is_absolute():
        path = Path(location.name, location.subfolder or "")
        if not path.is_dir():
            state = (
                "is a file; name the folder that holds it" if path.exists() else "does not exist"
            )
            raise UnreachableError(f"{path} {state}")
        return Folder(path, choose(_list(path)))
    from huggingface_hub import HfApi, constants

    if location.local_files_only or constants.HF_HUB_OFFLINE:
        return _cached(location, choose)
    try:
        with hub_errors(location):
            info = HfApi().model_info(
                location.name, revision=location.revision, timeout=TIMEOUT_SECONDS
            )
    except UnreachableError:
        if location.force_download:
            raise
        folder = _cached(location, choose)
        progress.note(f"The hub is out of reach; using the cached copy of {location.name}")
        return folder
    return _download(location, info, choose, progress)


def _list(path: Path) -> list[str]:
    files = [*path.glob("*"), *path.glob("*/*")]
    return sorted(file.relative_to(path).as_posix() for file in files if file.is_file())


def _root(location: Location) -> str:
    return f"{location.subfolder.strip('/')}/" if location.subfolder else ""


def cache_folder(location: Location) -> Path:
    from huggingface_hub import constants

    cache = Path(location.cache_dir or constants.HF_HUB_CACHE).expanduser()
    return cache / f"models--{location.name.replace('/', '--')}"


def cached_snapshot(location: Location) -> Path:
    """Where the revision's files were last put, if anywhere. The folder's name is the commit."""
    repository, commit = cache_folder(location), location.revision or "main"
    if (reference := repository / "refs" / commit).is_file():
        commit = reference.read_text(errors="replace").strip()
    return repository / "snapshots" / commit


def record_commit(location: Location, commit: str) -> None:
    """Leads the revision to this commit offline. The client does not, when asked by commit."""
    if cached_snapshot(location).name != commit:
        keep(cache_folder(location) / "refs" / (location.revision or "main"), commit)


def check_download(path: Path, sha256: str) -> None:
    """The hub's client checks only a file's size, but it names a large one by its hash."""
    blob = path.resolve()
    if blob.parent.name == "blobs" and len(blob.name) == len(sha256) and blob.name != sha256:
        raise RecipeError(
            f"the download of {path.name} is damaged: {blob} does not have the hub's hash; delete "
            "it, and compile again"
        )


def _cached(location: Location, choose: Choose) -> Folder:
    snapshot = cached_snapshot(location)
    path = snapshot / (location.subfolder or "")
    if not path.is_dir():
        raise UnreachableError(
            f"{location.name} is not a folder here, is not in the download cache, and the hub is "
            "out of reach or switched off; check the name, the network, HF_HUB_OFFLINE and "
            "local_files_only"
        )
    return Folder(path, choose(_list(path)), snapshot.name, location)


def _download(location: Location, info: Any, choose: Choose, progress: Progress) -> Folder:
    from huggingface_hub import hf_hub_download

    root = _root(location)
    listed = [file.rfilename for file in info.siblings or ()]
    names = choose(sorted(name.removeprefix(root) for name in listed if name.startswith(root)))
    folder = Path()
    for name in names:
        with hub_errors(location), download_bar(progress, name) as bar:
            path = hf_hub_download(
                location.name,
                root + name,
                revision=info.sha or location.revision,  # a branch may move between two files
                cache_dir=location.cache_dir,
                force_download=location.force_download,
                tqdm_class=bar,
            )
        folder = Path(path).parents[name.count("/")]
    if names and info.sha:
        listing = cache_folder(location) / _LISTINGS / f"{info.sha}.json"
        keep(listing, json.dumps({"files": listed}))
        record_commit(location, info.sha)
    return Folder(folder, names, info.sha)


@contextmanager
def download_bar(progress: Progress, name: str) -> Iterator[Any]:
    """A tqdm class, which is what the hub client reports to, that reports to `progress`.

    Over Xet the client makes two bars, for the bytes received and the bytes written. They share
    one task, which shows whichever is ahead.
    """
    from tqdm import tqdm

    with ExitStack() as stack:
        bars: list[Any] = []
        reports: list[Callable[[float], None]] = []

        class Bar(tqdm):  # type: ignore[type-arg]
            def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
                super().__init__(total=total, disable=True)
                self.done, self.size = initial, total
                bars.append(self)
                if not reports:
                    task = progress.task(f"Downloading {name}", total, "bytes")
                    reports.append(stack.enter_context(task))

            def update(self, n: Any = 1) -> None:
                self.done += n
                done = max(bar.done for bar in bars)
                reports[0](min(done, self.size or done))

        yield Bar


def _is_outage(fault: BaseException) -> bool:
    from huggingface_hub.errors import HfHubHTTPError

    if isinstance(fault, HfHubHTTPError):
        return fault.response.status_code >= 500 or fault.response.status_code == 429
    return any(kind.__name__ == "TransportError" for kind in type(fault).__mro__)


def _describe(fault: BaseException) -> str:
    """One line, less the token and the signatures in URLs: servers and libraries quote both."""
    from huggingface_hub import get_token

    text = getattr(fault, "server_message", None) or str(fault) or type(fault).__name__
    if token := get_token():
        text = text.replace(token, "<token>")
    text = re.sub(r"Bearer .*", "<token>", text)  # a header may be quoted with escapes
    return " ".join(re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", text).split()).rstrip(".")


def quiet_client() -> None:
    from huggingface_hub.utils import logging

    if "HF_HUB_VERBOSITY" not in os.environ:
        logging.set_verbosity_error()


def _gate_advice(name: str) -> str:
    return f"accept its licence at https://huggingface.co/{name}, then {LOG_IN}"


class Failure(NamedTuple):
    message: str
    is_outage: bool = False  # the hub refused nothing, so a cached copy may stand in for it


def explain(raised: Exception, location: Location, action: Action) -> Failure:
    """Whatever the hub client raised, as one line with a way out."""
    from huggingface_hub import errors

    # The client wraps a refusal in errors of its own, which blame the network.
    name, fault = location.name, raised
    while isinstance(fault.__cause__, Exception):
        if isinstance(fault, errors.HfHubHTTPError) or _is_outage(fault):
            break
        fault = fault.__cause__
    if isinstance(fault, errors.GatedRepoError):
        return Failure(f"{name} is gated: {_gate_advice(name)}")
    if isinstance(fault, errors.RevisionNotFoundError):
        return Failure(
            f"{name} has no revision '{location.revision or 'main'}'; name one of its branches, "
            "tags or commits"
        )
    failed = f"the {action} of {name} failed: {_describe(fault)}"
    # Xet raises built-in exceptions, so only the place tells its failures from the others.
    if any("xet" in frame.f_code.co_name for frame, _ in traceback.walk_tb(raised.__traceback__)):
        return Failure(f"{failed}; check the network and the disk, or {WITHOUT_XET}", True)
    if isinstance(fault, errors.HfHubHTTPError):
        status = fault.response.status_code
        advice = _advice(name, action, status)
        return Failure(f"{failed} (HTTP {status}); {advice}", _is_outage(fault))
    if _is_outage(fault):
        return Failure(f"{failed}; check the network and try again", True)
    return Failure(f"{failed}; check the disk and the network, and try again")


def _advice(name: str, action: Action, status: int) -> str:
    from huggingface_hub import get_token

    if status == 429:
        return "the hub is limiting requests, so wait and try again"
    if status >= 500:
        return "check the network and try again"
    if action == "upload":
        return {
            401: f"the token is not valid; {LOG_IN}",
            403: f"the token may be read-only; use one with write access to {name}",
            404: f"check that {name.partition('/')[0]} is your user or one of your organisations",
            412: "someone changed the repository meanwhile; push again",
        }.get(status, "put that right, and push again")
    if status == 403 and get_token():
        return (
            "the token may not read it. A fine-grained token needs access to gated repositories, "
            "or to this one if it is private; allow that at https://huggingface.co/settings/tokens"
        )
    return f"check the name. If it is gated or private, {LOG_IN}"


@contextmanager
def hub_errors(location: Location) -> Iterator[None]:
    """Turns whatever the hub client raises into a RecipeError. Keep our own code outside."""
    from huggingface_hub import errors

    quiet_client()
    name = location.name
    try:
        yield
    except errors.HFValidationError:
        raise RecipeError(f"{name} is neither a folder here nor a hub id like org/name") from None
    except Exception as raised:
        if type(raised) is errors.RepositoryNotFoundError:  # a gated one is a subclass
            raise RecipeError(
                f"{name} is not a folder here, and the hub refused it (HTTP "
                f"{raised.response.status_code}). Check the name. If the model is gated or "
                f"private, {_gate_advice(name)}"
            ) from None
        failure = explain(raised, location, "download")
        raise (UnreachableError if failure.is_outage else RecipeError)(failure.message) from None
