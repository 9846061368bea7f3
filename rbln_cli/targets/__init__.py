"""The targets, by name. Nothing of one is imported until it is used."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from rbln_cli.errors import RblnError, suggest
from rbln_cli.recipe import RUNTIME_KEYS

if TYPE_CHECKING:
    from rbln_cli.artifact.reader import Artifact
    from rbln_cli.compiler.plan import Backend
    from rbln_cli.engine.protocols import BaseRunner


@dataclass(frozen=True)
class RuntimeOptions:
    """Choices that are made when an artifact is loaded, not when it is compiled."""

    threads: int | None = None
    device: Sequence[int] | str | None = None
    device_map: Mapping[str, Sequence[int]] | None = None
    activate_profiler: bool | None = None
    timeout: int | None = None


@dataclass(frozen=True)
class Target:
    backend: Callable[[], "Backend[Any]"]  # gives the target's steps of a compile
    open: Callable[["Artifact", RuntimeOptions], "BaseRunner"]
    # From a path, a manifest, the vendor's config and the graphs to what `inspect` prints.
    summarize: Callable[..., dict[str, Any]]
    options: tuple[str, ...]  # the RuntimeOptions that it honours
    takes_new_adapters: bool  # without a compile
    resource: str  # Ray's name for the hardware


def _graph_backend() -> "Backend[Any]":
    from rbln_cli.compiler.graph_backend import BACKEND

    return BACKEND


def _npu_backend() -> "Backend[Any]":
    from rbln_cli.targets.npu.compile import BACKEND

    return BACKEND


def _open_cpu(artifact: "Artifact", options: RuntimeOptions) -> "BaseRunner":
    from rbln_cli.targets.cpu import executor

    return executor.open_runner(artifact, options)


def _open_cuda(artifact: "Artifact", options: RuntimeOptions) -> "BaseRunner":
    from rbln_cli.targets.cuda import executor

    return executor.open_runner(artifact, options)


def _open_npu(artifact: "Artifact", options: RuntimeOptions) -> "BaseRunner":
    from rbln_cli.targets.npu.run import loader

    return loader.open_runner(artifact, options)


def _summarize_graphs(*arguments: Any) -> dict[str, Any]:
    from rbln_cli.artifact.summary import summarize

    return summarize(*arguments)


def _summarize_npu(*arguments: Any) -> dict[str, Any]:
    from rbln_cli.targets.npu.summary import summarize

    return summarize(*arguments)


_TARGETS = {
    "cpu": Target(
        backend=_graph_backend,
        open=_open_cpu,
        summarize=_summarize_graphs,
        options=("threads",),
        takes_new_adapters=True,
        resource="CPU",
    ),
    "cuda": Target(
        backend=_graph_backend,
        open=_open_cuda,
        summarize=_summarize_graphs,
        options=("device",),
        takes_new_adapters=True,
        resource="GPU",
    ),
    "npu": Target(
        backend=_npu_backend,
        open=_open_npu,
        summarize=_summarize_npu,
        options=RUNTIME_KEYS,
        takes_new_adapters=False,
        resource="RBLN",
    ),
}


def find(name: str) -> Target:
    if name not in _TARGETS:
        raise RblnError(f"this release has no target {name}; {suggest(name, _TARGETS)}")
    return _TARGETS[name]


def automatic() -> str:
    from rbln_cli.targets.npu import sdk

    return "npu" if sdk.devices() else "cpu"


def open_runner(artifact: "Artifact", options: RuntimeOptions) -> "BaseRunner":
    name = artifact.manifest.target
    target = find(name)
    for field in fields(options):
        if getattr(options, field.name) is not None and field.name not in target.options:
            flag = field.name.replace("_", "-")
            raise RblnError(f"target {name} cannot honour --{flag}; drop it")
    return target.open(artifact, options)
