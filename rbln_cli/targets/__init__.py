"""The targets, by name. Nothing of one is imported until it is used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rbln_cli.errors import RblnError, suggest

if TYPE_CHECKING:
    from rbln_cli.artifact.reader import Artifact
    from rbln_cli.engine.protocols import Device

RUNTIME_KEYS = ("device", "device_map", "activate_profiler", "timeout")  # a recipe may hold these


@dataclass(frozen=True)
class RuntimeOptions:
    """Choices made at load."""

    threads: int | None = None
    device: Sequence[int] | str | None = None
    device_map: Mapping[str, Sequence[int]] | None = None
    activate_profiler: bool | None = None
    timeout: int | None = None

    def over_recipe(self, recipe: Mapping[str, Any]) -> "RuntimeOptions":
        """With the recipe's values for those left out, and every device id in a list."""
        if isinstance(self.device, str):
            raise RblnError(f"an NPU is named by its id, such as 0 or 0,1; not '{self.device}'")
        stored = {**recipe.get("rbln_config", {}), **recipe}
        own = {key: getattr(self, key) for key in RUNTIME_KEYS}
        found: dict[str, Any] = {
            key: stored.get(key) if value is None else value for key, value in own.items()
        }
        placed = {name: _ids(ids) for name, ids in (found["device_map"] or {}).items()}
        found |= {"device": _ids(found["device"]), "device_map": placed}
        return replace(self, **found)


def _ids(given: Any) -> Any:
    return [given] if isinstance(given, int) else given


@dataclass(frozen=True)
class Target:
    build: str  # a subclass of compiler.build.Build
    open: str  # a function from an Artifact and RuntimeOptions to what runs its task
    summarize: str  # a function that gives `inspect` its record
    options: tuple[str, ...]  # the RuntimeOptions that it honours
    takes_new_adapters: bool  # without a compile
    resource: str  # what Ray calls the thing that it runs on


_TARGETS = {
    "cpu": Target(
        build="compiler.graph_build.GraphBuild",
        open="targets.cpu.executor.open_runner",
        summarize="artifact.summary.summarize",
        options=("threads",),
        takes_new_adapters=True,
        resource="CPU",
    ),
    "cuda": Target(
        build="compiler.graph_build.GraphBuild",
        open="targets.cuda.executor.open_runner",
        summarize="artifact.summary.summarize",
        options=("device",),
        takes_new_adapters=True,
        resource="GPU",
    ),
    "npu": Target(
        build="targets.npu.build.NpuBuild",
        open="targets.npu.loader.open_runner",
        summarize="targets.npu.summary.summarize",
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


def resolve(dotted: str) -> Any:
    module, _, name = dotted.rpartition(".")
    return getattr(import_module(f"rbln_cli.{module}"), name)


def open_runner(artifact: "Artifact", options: RuntimeOptions) -> "Device":
    name = artifact.manifest.target
    for field in fields(options):
        if getattr(options, field.name) is not None and field.name not in find(name).options:
            raise RblnError(
                f"target {name} cannot honour --{field.name.replace('_', '-')}; drop it"
            )
    return resolve(find(name).open)(artifact, options)
