"""The targets, by name. Nothing of one is imported until it is used."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rbln_cli.errors import RblnError

if TYPE_CHECKING:
    from rbln_cli.artifact.reader import Artifact
    from rbln_cli.engine.job import Runner


@dataclass(frozen=True)
class RuntimeOptions:
    """Choices made at load, which an artifact does not record."""

    threads: int | None = None


@dataclass(frozen=True)
class Target:
    build: str  # a subclass of compiler.build.Build
    open: str  # a function from an Artifact and RuntimeOptions to a Runner


_TARGETS = {"cpu": Target("compiler.graph_build.GraphBuild", "targets.cpu.executor.open_engine")}


def find(name: str) -> Target:
    if name not in _TARGETS:
        raise RblnError(f"this release has no target {name}; --target cpu runs the same recipe")
    return _TARGETS[name]


def automatic() -> str:
    return "cpu"


def resolve(dotted: str) -> Any:
    module, _, name = dotted.rpartition(".")
    return getattr(import_module(f"rbln_cli.{module}"), name)


def open_runner(artifact: "Artifact", options: RuntimeOptions) -> "Runner":
    return resolve(find(artifact.manifest.target).open)(artifact, options)
