"""The ways in from Python. The commands use them too."""

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rbln_cli import refs
from rbln_cli.artifact.reader import Artifact
from rbln_cli.progress import SILENT, Progress
from rbln_cli.refs import Ref
from rbln_cli.targets import RuntimeOptions
from rbln_cli.tasks.task import task_class

if TYPE_CHECKING:
    from rbln_cli.artifact.upload import Pushed
    from rbln_cli.compiler.pipeline import Outcome


def compile(
    recipe: Ref,
    *,
    output: Ref | None = None,
    target: str | None = None,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    force: bool = False,
    dry_run: bool = False,
    progress: Progress = SILENT,
) -> "Outcome":
    """Compiles a recipe file or a shipped recipe, unless its artifact is up to date.

    `overrides` are the command's `--set`: `{"quantization.weights": "int8"}`, or `key=value` texts.
    """
    from rbln_cli.compiler.pipeline import compile_recipe

    def assignments(values: Mapping[str, Any]) -> list[str]:
        return [f"{k}={json.dumps(v, default=str, ensure_ascii=False)}" for k, v in values.items()]

    flags = {key: value for key, value in (("output", output), ("target", target)) if value}
    changes = assignments(overrides) if isinstance(overrides, Mapping) else list(overrides)
    resolved = refs.read_recipe(recipe, changes + assignments(flags))
    return compile_recipe(resolved, force, dry_run, progress)


def load(
    ref: Ref | None = None,
    *,
    threads: int | None = None,
    device: Sequence[int] | str | None = None,
    device_map: Mapping[str, Sequence[int]] | None = None,
    activate_profiler: bool | None = None,
    timeout: int | None = None,
    progress: Progress = SILENT,
) -> Any:
    """Opens an artifact. A recipe is compiled first, if its artifact is missing or stale, and
    `hf:org/name[@revision]` is downloaded.

    Its class follows the artifact's task: `Model` for chat, `Embedder` for embed, and so on.
    `threads` is for cpu, `device` for cuda, and it and the next three for npu. A target refuses
    the others'.
    """
    path = refs.find_artifact(ref, lambda recipe: compile(recipe, progress=progress), progress)
    artifact = refs.open_artifact(path, progress)
    options = RuntimeOptions(threads, device, device_map, activate_profiler, timeout)
    model = task_class(artifact.manifest.task)(artifact, options, progress)
    if model.adapters.merged:
        progress.note(f"Adapter '{model.adapters.merged}' is merged into it, and always on")
    for caveat in artifact.manifest.caveats:
        if progress is SILENT:
            warnings.warn(caveat, stacklevel=2)
        progress.note(caveat)
    return model


def push(ref: Ref, repo: str, *, private: bool = False, progress: Progress = SILENT) -> "Pushed":
    """Uploads an artifact and a model card to the hub's repository `org/name`, in one commit.

    `ref` is as for `load`. `private` makes a new repository private, and refuses a public one.
    """
    from rbln_cli.artifact import upload

    repo = upload.check_destination(repo)  # before a compile that may take minutes
    path = refs.find_artifact(ref, lambda recipe: compile(recipe, progress=progress), progress)
    artifact = Artifact(path)
    progress.note(f"Using {refs.shown(path)} (target {artifact.manifest.target})")
    return upload.push(artifact, repo, private, progress)
