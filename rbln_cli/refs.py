"""Resolves a REF: an artifact, a recipe or a shipped one, a checkpoint, `hf:org/name`, or none."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rbln_cli import model_names, targets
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


def read_recipe(
    name: Ref, assignments: Sequence[str] = (), progress: Progress = SILENT, anew: bool = False
) -> "Recipe":
    """A checkpoint gets settings that suit this machine. `anew` chooses them again."""
    from rbln_cli.recipe.load import find_recipe, load_recipe

    if checkpoint := model_names.parse(name):
        recipe = checkpoint.recipe(assignments, progress, anew)
        progress.note(checkpoint.describe(recipe))
        return recipe
    return load_recipe(find_recipe(name), assignments, targets.automatic)


def open_artifact(
    ref: Ref | None,
    compile: Callable[[Ref], object],
    progress: Progress = SILENT,
    needs_manifest: bool = False,
) -> Artifact:
    """`compile` is called with a recipe whose artifact is missing or stale. `needs_manifest`
    refuses a folder that optimum-rbln made."""
    found = _resolve(ref, progress)
    if isinstance(found, model_names.ModelName):
        recipe, name, was_compiled = found.recipe((), progress, anew=False), found.given, False

        def compile_checkpoint() -> None:
            nonlocal was_compiled
            compile(name)
            was_compiled = True

        artifact = open_compiled(recipe, name, compile_checkpoint, progress)
        if not was_compiled:  # a compile has said this already
            progress.note(found.describe(recipe))
    elif isinstance(found, Path):
        artifact = Artifact(found) if needs_manifest else _open_folder(found)
    else:
        name, recipe = found
        artifact = open_compiled(recipe, name, lambda: compile(name), progress)
    progress.note(f"Using {display_path(artifact.path)} (target {artifact.manifest.target})")
    return artifact


def find_artifact(ref: Ref | None, progress: Progress = SILENT) -> Path:
    """The artifact's folder as it stands, for a command that never compiles."""
    found = _resolve(ref, progress)
    if isinstance(found, model_names.ModelName):
        return _recipe_output(found.given, found.bare_recipe(), SILENT)
    return found if isinstance(found, Path) else _recipe_output(*found, progress)


def summarize_vendor_folder(path: Path, config: dict[str, Any]) -> dict[str, Any]:
    from rbln_cli.targets.npu.summary import summarize

    return summarize(path, None, config)


def _resolve(
    ref: Ref | None, progress: Progress
) -> "Path | model_names.ModelName | tuple[str, Recipe]":
    """An artifact's folder, a checkpoint, or a recipe with its name."""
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
    if checkpoint := model_names.parse(ref):
        return checkpoint
    if path.is_dir():
        return path
    if os.fspath(ref).startswith(pull.PREFIX) and not path.exists():
        return pull.fetch(pull.parse(os.fspath(ref)), progress)
    try:
        return os.fspath(ref), read_recipe(ref)
    except RecipeError as error:
        if path.suffix == ".gguf":
            raise ArtifactError(f"{path} does not exist; check its name") from None
        if path.exists() or not (built := state.ARTIFACTS / path).is_dir():
            raise
        raise ArtifactError(f"there is no {path}; did you mean {built}?") from error


def _open_folder(path: Path) -> Artifact:
    if (config := read_vendor_config(path)) is None:
        return Artifact(path)
    from rbln_cli.targets.npu.vendor_artifact import VendorArtifact

    return VendorArtifact(path, config)


def open_compiled(
    recipe: "Recipe", name: str, compile: Callable[[], object], progress: Progress
) -> Artifact:
    """The recipe's own artifact. If it must be compiled again, the reason is noted first.

    Another recipe may share the output and replace it at any moment, so the artifact that was
    checked is returned, and must not be opened again by its path.
    """
    from rbln_cli.compiler.pipeline import find_usable
    from rbln_cli.compiler.staleness import recipe_change

    output = Path(recipe.output or "")
    if isinstance(found := find_usable(recipe, progress), Artifact):
        found.path = output  # as the recipe spells it, with no link resolved
        return found
    with reserved(output.resolve(), progress):
        # The process that held the lock before may have compiled this very recipe.
        if isinstance(found := find_usable(recipe, progress), Artifact):
            found.path = output
            return found
        cause = found
        for _ in range(COMPILE_ATTEMPTS):
            if output.exists():
                progress.note(f"Compiling {name} again, because {cause}")
            compile()
            artifact = Artifact(output)
            if (change := recipe_change(artifact.manifest, recipe)) is None:
                return artifact
            cause = change
    raise ArtifactError(
        f"other compiles keep replacing {display_path(output)}; give {name} another output"
    )


def _recipe_output(name: str, recipe: "Recipe", progress: Progress) -> Path:
    """`--set` may have changed any of the recipe's keys in the artifact, but not its model."""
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
        raise ArtifactError(f"{missing}, and {display_path(output)} holds {model}; {advice}")
    if change:
        progress.note(f"{display_path(output)} is not as {name} would compile it: {change}")
    return output


def read_vendor_config(path: Path) -> dict[str, Any] | None:
    """The rbln_config.json of a folder that optimum-rbln itself made; None for any other."""
    if (path / MANIFEST).exists() or not (path / VENDOR_CONFIG).is_file():
        return None
    config = read_json(path / VENDOR_CONFIG, 1 << 26, ArtifactError)
    return config if config.keys() & {"optimum_rbln_version", "_meta"} else None


def display_path(path: Path) -> str:
    """A path as the user would type it."""
    if isinstance(path, Snapshot):
        return pull.format_ref(path.repo, path.name)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
