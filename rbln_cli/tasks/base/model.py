"""What every loaded artifact has, whatever its task."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

import msgspec

from rbln_cli import platform, targets
from rbln_cli.artifact.manifest import MANIFEST
from rbln_cli.artifact.reader import Artifact
from rbln_cli.engine.protocols import BaseRunner
from rbln_cli.errors import RblnError, RequestError
from rbln_cli.progress import SILENT, Progress
from rbln_cli.recipe.schema import Generation
from rbln_cli.tasks import TASK_NAMES, find_task
from rbln_cli.tasks.base.adapters import Adapters
from rbln_cli.tasks.base.request import EMPTY_REQUEST, TaskRequest
from rbln_cli.tasks.base.task import task_of

T = TypeVar("T")
RunnerT = TypeVar("RunnerT", bound=BaseRunner)
# An item of a batch: a request, the error of one that did not parse, or None while the source has
# nothing ready, which lets the requests in progress advance.
BatchItem = TaskRequest | RequestError | None
MAX_NOTES = 64  # different notes about requests; each is given once


class WrongTaskError(RequestError, AttributeError):
    """A method of another task was called."""


class LoadedModel(Generic[RunnerT]):
    """Threads may share one."""

    def __init__(
        self,
        artifact: Artifact,
        options: targets.RuntimeOptions = targets.RuntimeOptions(),  # noqa: B008
        progress: Progress = SILENT,
    ) -> None:
        artifact = artifact.share()
        self.artifact, self.manifest, self.progress = artifact, artifact.manifest, progress
        self.task = task_of(artifact)
        self.adapters = Adapters(artifact, progress)
        self._notes_given: set[str] = set()
        self.defaults: dict[str, Any] = self.manifest.recipe.get("generation", {})
        try:
            _ = self.recipe_generation
        except msgspec.ValidationError as error:
            raise artifact.damaged(MANIFEST, error) from None
        self._open()
        platform.release_freed_memory()
        self._runner: RunnerT | None = cast(RunnerT, targets.open_runner(artifact, options))
        self._lock = threading.RLock()

    def _open(self) -> None:
        """Reads what the task needs from the artifact."""

    def _note_once(self, *notes: str) -> None:
        """A program that listens to no progress gets each as a warning."""
        for note in notes:
            if note not in self._notes_given and len(self._notes_given) < MAX_NOTES:
                self._notes_given.add(note)
                self.progress.note(note)
                if self.progress is SILENT:
                    warnings.warn(note, stacklevel=3)

    def parse(
        self, fields: Mapping[str, Any], defaults: TaskRequest = EMPTY_REQUEST
    ) -> TaskRequest:
        """Refuses any field that the task does not take, and parses the others."""
        raise NotImplementedError

    def prepare_defaults(self, defaults: TaskRequest) -> TaskRequest:
        """`defaults` are a command's flags, which a batch's lines or piped text then add to. This
        finds any error in them once, before those are read."""
        self.adapters.find(defaults.adapter)
        return defaults

    def run_requests(self, requests: Iterable[BatchItem]) -> Iterator[Any]:
        """Yields each request's result or its RequestError, in order. It reads little ahead."""
        raise NotImplementedError

    @property
    def recipe_generation(self) -> Generation:
        """`defaults`, which a program may change, as a typed record."""
        return msgspec.convert(self.defaults, Generation)

    @property
    def runner(self) -> RunnerT:
        if self._runner is None:
            raise RblnError("this model has been closed; load it again")
        return self._runner

    def close(self) -> None:
        """Frees the caches, the threads and the files, and whatever was loaded on first use."""
        self._runner = None
        self.artifact.close()
        self.adapters = Adapters(self.artifact, self.progress)
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(self, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

        def __getattr__(self, name: str) -> object:
            classes = (find_task(task).model_class for task in TASK_NAMES)
            if name.startswith("_") or not any(callable(getattr(c, name, None)) for c in classes):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            raise WrongTaskError(
                f"this artifact's task is {self.task.name}; call {self.task.method}(), not {name}()"
            )


def result_or_error(function: Callable[..., T], *arguments: Any) -> T | RequestError:
    """So that one bad request leaves the rest of its batch running."""
    try:
        return function(*arguments)
    except RequestError as error:
        return error.with_traceback(None)  # whose frames would keep the request's images alive
