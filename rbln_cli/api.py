"""The ways in from Python. The commands use them too."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from rbln_cli import refs
from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import RblnError
from rbln_cli.progress import SILENT, Progress
from rbln_cli.refs import Ref
from rbln_cli.targets import RuntimeOptions
from rbln_cli.tasks.base.model import LoadedModel
from rbln_cli.tasks.base.task import task_of

if TYPE_CHECKING:
    from rbln_cli.compiler.pipeline import Outcome
    from rbln_cli.hub.push import Pushed
    from rbln_cli.tasks import AnyModel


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
    """Compiles a recipe, a shipped one or a checkpoint, unless its artifact is up to date.

    `overrides` are the command's `--set`: `{"quantization.weights": "int8"}`, or `key=value` texts.
    """
    from rbln_cli.compiler.pipeline import compile_recipe

    wanted = "a YAML file's path or a shipped recipe's name, with any other keys in overrides="
    _expect("recipe", recipe, _is_path(recipe), wanted)
    _expect("output", output, output is None or _is_path(output), "a folder's path")
    _expect("target", target, isinstance(target, str | None), "a name, such as 'cpu'")
    _check_progress(progress)
    flags = {"output": output and os.fspath(output), "target": target}
    flags = {key: value for key, value in flags.items() if value}
    resolved = refs.read_recipe(
        recipe, _assignments(overrides) + _assignments(flags), progress, force
    )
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
) -> "AnyModel":
    """Opens an artifact. A recipe or a checkpoint is compiled first, if its artifact is missing
    or stale, and `hf:org/name[@revision]` is downloaded.

    Its class follows the artifact's task: `Model` for chat, `Embedder` for embed, and so on.
    `threads` is for cpu, `device` for cuda, and it and the next three for npu. A target refuses
    the others'.
    """
    for name, number in (("threads", threads), ("timeout", timeout)):
        _expect(name, number, isinstance(number, Integral | None), "a whole number")
    is_device = isinstance(device, str | None) or _are_ids(device)
    _expect("device", device, is_device, "a device's name, or a list of ids")
    is_map = isinstance(device_map, Mapping) and all(map(_are_ids, device_map.values()))
    _expect("device_map", device_map, device_map is None or is_map, "a dict of lists of ids")
    options = RuntimeOptions(threads, device, device_map, activate_profiler, timeout)
    return cast("AnyModel", load_artifact(_open(ref, progress), options, progress))


def load_artifact(
    artifact: Artifact, options: RuntimeOptions, progress: Progress
) -> LoadedModel[Any]:
    model = task_of(artifact).model_class(artifact, options, progress)
    for name in model.adapters.all_merged:
        progress.note(f"Adapter '{name}' is merged into it, and always on")
    for caveat in (*artifact.manifest.caveats, *model.runner.describe().get("warnings", ())):
        if progress is SILENT:
            warnings.warn(caveat, stacklevel=3)
        progress.note(caveat)
    return model


def push(ref: Ref, repo: str, *, private: bool = False, progress: Progress = SILENT) -> "Pushed":
    """Uploads an artifact and a model card to the hub's repository `org/name`, in one commit.

    `ref` is as for `load`. `private` makes a new repository private, and refuses a public one.
    """
    from rbln_cli.hub import push as hub_push

    _expect("repo", repo, isinstance(repo, str), "a name like 'org/name'")
    repo = hub_push.check_destination(repo)  # before a compile that may take minutes
    artifact = _open(ref, progress, needs_manifest=True)
    task = task_of(artifact)
    example = task.vision_card if artifact.manifest.vision and task.vision_card else task.card
    return hub_push.push(artifact, example, repo, private, progress)


def _open(ref: Ref | None, progress: Progress, needs_manifest: bool = False) -> Artifact:
    _expect("ref", ref, ref is None or _is_path(ref), "the path of an artifact or a recipe")
    _check_progress(progress)
    if not isinstance(ref, str | Path | None):
        from rbln_cli.compiler.pipeline import Outcome

        if isinstance(ref, Outcome) and ref.status != "dry_run":
            return _open_outcome(ref, progress)
    return refs.open_artifact(ref, partial(compile, progress=progress), progress, needs_manifest)


def _open_outcome(outcome: "Outcome", progress: Progress) -> Artifact:
    """Another recipe may have replaced the output since `compile` returned."""
    from rbln_cli.compiler.pipeline import compile_recipe

    artifact, name = Artifact(outcome.path), refs.display_path(outcome.path)
    if artifact.manifest.recipe != outcome.manifest.recipe:
        compile_again = partial(compile_recipe, outcome.recipe, progress=progress)
        artifact = refs.open_compiled(outcome.recipe, name, compile_again, progress)
    progress.note(f"Using {name} (target {artifact.manifest.target})")
    return artifact


def _assignments(overrides: Any) -> list[str]:
    wanted = "a dict, or a list of 'key=value' texts"
    if isinstance(overrides, Mapping):
        try:
            return [
                f"{key}={json.dumps(value, default=str, ensure_ascii=False)}"
                for key, value in overrides.items()
            ]
        except (TypeError, ValueError) as error:
            raise RblnError(f"overrides must hold what a recipe's YAML could: {error}") from None
    is_list = isinstance(overrides, Iterable) and not isinstance(overrides, str)
    texts = list(overrides) if is_list else []
    _expect("overrides", overrides, is_list and all(isinstance(t, str) for t in texts), wanted)
    return texts


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and isinstance(os.fspath(value), str)


def _are_ids(value: object) -> bool:
    ids = value if isinstance(value, Sequence) else [value]
    return all(isinstance(id, Integral) for id in ids)


def _check_progress(progress: object) -> None:
    fits = hasattr(progress, "note") and hasattr(progress, "task")
    _expect("progress", progress, fits and not isinstance(progress, type), "an rbln_cli.Progress")


def _expect(name: str, value: object, fits: bool, wanted: str) -> None:
    if not fits:
        raise RblnError(f"{name} must be {wanted}; not {value!r:.60}")
