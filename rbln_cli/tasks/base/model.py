"""What every loaded artifact has, whatever its task."""

import threading
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, cast

from rbln_cli import platform, targets
from rbln_cli.artifact.reader import Artifact
from rbln_cli.engine.protocols import Device
from rbln_cli.errors import RblnError, RequestError
from rbln_cli.progress import SILENT, Progress
from rbln_cli.tasks.base.adapters import Adapters

Runs = TypeVar("Runs", bound=Device)
_CLASSES = {
    "chat": "chat.Model",
    "embed": "embed.Embedder",
    "classify": "embed.Classifier",
    "retrieve": "retrieve.Retriever",
    "fill-mask": "spans.MaskFiller",
    "answer": "spans.Answerer",
    "summarize": "summarize.Summarizer",
    "depth": "depth.DepthEstimator",
}
_METHODS = {"generate", "generate_batch", "stream", "chat", "forward", "embed", "encode"}
_METHODS |= {"classify", "retrieve", "fill_mask", "answer", "summarize", "depth"}


class WrongTaskError(RequestError, AttributeError):
    """A method of another task was called."""


class LoadedModel(Generic[Runs]):
    """Threads may share one."""

    USAGE: ClassVar[str]  # the flags of a right call to `rbln run`
    METHOD: ClassVar[str]
    FIELDS: ClassVar[tuple[str, ...]]  # that a request may have

    def __init__(
        self,
        artifact: Artifact,
        options: targets.RuntimeOptions = targets.RuntimeOptions(),  # noqa: B008
        progress: Progress = SILENT,
    ) -> None:
        artifact = artifact.share()
        self.artifact, self.manifest, self.progress = artifact, artifact.manifest, progress
        self.adapters = Adapters(artifact, progress)
        self.defaults: dict[str, Any] = self.manifest.recipe.get("generation", {})
        self._open()
        platform.release_freed_memory()
        self._runner: Runs | None = cast(Runs, targets.open_runner(artifact, options))
        self._lock = threading.RLock()

    def _open(self) -> None:
        """Reads what the task needs from the artifact."""

    @property
    def runner(self) -> Runs:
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

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in _METHODS:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            raise WrongTaskError(
                f"this artifact's task is {self.manifest.task}; call {self.METHOD}(), not {name}()"
            )


def task_class(task: str) -> Any:
    return targets.resolve(f"tasks.{_CLASSES[task]}")
