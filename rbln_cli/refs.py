"""Resolves a REF: an artifact folder, a recipe, a shipped recipe's name, `hf:org/name`, or none."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rbln_cli import targets
from rbln_cli.artifact import remote, state
from rbln_cli.artifact.manifest import MANIFEST, VENDOR_CONFIG
from rbln_cli.artifact.reader import Artifact, Snapshot
from rbln_cli.artifact.writer import recover
from rbln_cli.errors import ArtifactError, RecipeError
from rbln_cli.progress import SILENT, Progress
from rbln_cli.textfile import read_json, user_path

if TYPE_CHECKING:
    from rbln_cli.recipe.schema import Recipe

Ref = str | os.PathLike[str]


def read_recipe(name: Ref, assignments: Sequence[str] = ()) -> "Recipe":
    from rbln_cli.recipe.load import find_recipe, load_recipe

    return load_recipe(find_recipe(name), assignments, targets.automatic)


def find_artifact(
    ref: Ref | None, compile: Callable[[Ref], object] | None = None, progress: Progress = SILENT
) -> Path:
    """`compile` is called with a recipe whose artifact is missing or stale."""
    if isinstance(ref, Snapshot):
        return ref
    ref = ref or os.environ.get("RBLN_ARTIFACT")
    if not ref:
        if (last := state.last_artifact()) is None:
            raise ArtifactError(
                "nothing has been compiled from this directory; name an artifact or a recipe, set "
                "RBLN_ARTIFACT, or start with `rbln compile smolvlm.yaml`"
            )
        return last
    path = user_path(ref, ArtifactError)
    recover(path)
    if path.is_dir():
        return path
    if os.fspath(ref).startswith(remote.PREFIX) and not path.exists():
        return remote.fetch(remote.parse(os.fspath(ref)), progress)
    try:
        recipe = read_recipe(ref)
    except RecipeError as fault:
        if path.exists() or not (built := Path("artifacts", path)).is_dir():
            raise
        raise ArtifactError(f"there is no {path}; did you mean {built}?") from fault
    if compile:
        from rbln_cli.compiler.pipeline import is_usable

        if not is_usable(recipe, progress):
            compile(ref)
    if not Path(recipe.output or "").exists():
        raise ArtifactError(
            f"{ref} has not been compiled; run `rbln compile {ref}`, or add --dry-run to see what "
            "it would make"
        )
    return Path(recipe.output or "")


def open_artifact(path: Path, progress: Progress) -> Artifact:
    if (config := vendor_made(path)) is None:
        artifact = Artifact(path)
    else:
        from rbln_cli.compiler.npu.foreign import VendorArtifact

        artifact = VendorArtifact(path, config)
    progress.note(f"Using {shown(path)} (target {artifact.manifest.target})")
    return artifact


def vendor_made(path: Path) -> dict[str, Any] | None:
    """The rbln_config.json of a folder that optimum-rbln itself made; None for any other."""
    if (path / MANIFEST).exists() or not (path / VENDOR_CONFIG).is_file():
        return None
    config = read_json(path / VENDOR_CONFIG, 1 << 26, ArtifactError)
    return config if config.keys() & {"optimum_rbln_version", "_meta"} else None


def shown(path: Path) -> str:
    """A path as the user would type it."""
    if isinstance(path, Snapshot):
        return remote.spell(path.repo, path.name)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
