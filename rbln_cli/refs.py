"""Resolves a REF: an artifact folder, a recipe, a shipped recipe's name, `hf:org/name`, or none."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path, PosixPath
from typing import TYPE_CHECKING, Any

from rbln_cli import targets
from rbln_cli.artifact import state
from rbln_cli.artifact.manifest import MANIFEST, VENDOR_CONFIG
from rbln_cli.artifact.reader import Artifact, Snapshot
from rbln_cli.artifact.writer import recover, reserved
from rbln_cli.errors import ArtifactError, RecipeError
from rbln_cli.hub import pull
from rbln_cli.progress import SILENT, Progress
from rbln_cli.textfile import read_json, user_path

if TYPE_CHECKING:
    from rbln_cli.recipe.schema import Recipe

Ref = str | os.PathLike[str]
COMPILE_ATTEMPTS = 5


class Opened(PosixPath):
    """A recipe's output, with the artifact that was found there. Another recipe may share the
    output and replace it at any moment, so it must not be opened again by its path."""

    artifact: Artifact


def read_recipe(name: Ref, assignments: Sequence[str] = ()) -> "Recipe":
    from rbln_cli.recipe.load import find_recipe, load_recipe

    return load_recipe(find_recipe(name), assignments, targets.automatic)


def find_artifact(
    ref: Ref | None, compile: Callable[[Ref], object] | None = None, progress: Progress = SILENT
) -> Path:
    """`compile` is called with a recipe whose artifact is missing or stale."""
    if isinstance(ref, Snapshot | Opened):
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
    if os.fspath(ref).startswith(pull.PREFIX) and not path.exists():
        return pull.fetch(pull.parse(os.fspath(ref)), progress)
    try:
        recipe = read_recipe(ref)
    except RecipeError as error:
        if path.exists() or not (built := Path("artifacts", path)).is_dir():
            raise
        raise ArtifactError(f"there is no {path}; did you mean {built}?") from error
    if compile:
        return compiled(recipe, os.fspath(ref), lambda: compile(ref), progress)
    return _as_it_stands(recipe, os.fspath(ref), progress)


def compiled(
    recipe: "Recipe", name: str, compile: Callable[[], object], progress: Progress
) -> Path:
    """The recipe's own artifact. If it must be compiled again, the reason is noted first."""
    from rbln_cli.compiler.pipeline import find_usable
    from rbln_cli.compiler.staleness import recipe_change

    output = Path(recipe.output or "")
    if isinstance(found := find_usable(recipe, progress), Artifact):
        return opened(output, found)
    with reserved(output.resolve(), progress):
        # Whoever had the turn before may have compiled this very recipe.
        if isinstance(found := find_usable(recipe, progress), Artifact):
            return opened(output, found)
        cause = found
        for _ in range(COMPILE_ATTEMPTS):
            if output.exists():
                progress.note(f"Compiling {name} again, because {cause}")
            compile()
            artifact = Artifact(output)
            if (change := recipe_change(artifact.manifest, recipe)) is None:
                return opened(output, artifact)
            cause = change
    raise ArtifactError(
        f"other compiles keep replacing {shown(output)}; give {name} another output"
    )


def opened(output: Path, artifact: Artifact) -> Opened:
    artifact.path = output
    path = Opened(output)
    path.artifact = artifact
    return path


def _as_it_stands(recipe: "Recipe", name: str, progress: Progress) -> Path:
    """For a command that only looks. `--set` may have changed keys, but not whose model it is."""
    from rbln_cli.compiler.staleness import recipe_change

    output, change = Path(recipe.output or ""), None
    missing = f"{name} has not been compiled"
    advice = f"run `rbln compile {name}`, or add --dry-run to see what it would make"
    if not output.exists():
        raise ArtifactError(f"{missing}; {advice}")
    model = recipe.model
    with suppress(ArtifactError):  # whoever opens it will say what is wrong
        manifest = Artifact(output, manifest_only=True).manifest
        model, change = manifest.recipe.get("model", model), recipe_change(manifest, recipe)
    moved = Path(model).is_absolute() and not Path(model).exists()
    if model != recipe.model and not moved:
        raise ArtifactError(f"{missing}, and {shown(output)} holds {model}; {advice}")
    if change:
        progress.note(f"{shown(output)} is not as {name} would compile it: {change}")
    return output


def open_artifact(path: Path, progress: Progress) -> Artifact:
    if isinstance(path, Opened):
        artifact = path.artifact
    elif (config := vendor_made(path)) is None:
        artifact = Artifact(path)
    else:
        from rbln_cli.targets.npu.vendor_artifact import VendorArtifact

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
        return pull.spell(path.repo, path.name)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
