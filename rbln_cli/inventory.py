"""The recipes and artifacts that `rbln list` shows, and their removal."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rbln_cli import refs
from rbln_cli.artifact import state, writer
from rbln_cli.artifact.manifest import MANIFEST
from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import ArtifactError, RblnError
from rbln_cli.hub import pull
from rbln_cli.progress import Progress
from rbln_cli.recipe.load import load_recipe, shipped_recipes


def recipes() -> list[dict[str, Any]]:
    """A YAML file of the current directory counts if it reads as a recipe."""
    own = {path.name: path for path in sorted([*Path().glob("*.yaml"), *Path().glob("*.yml")])}
    found = []
    for name, path in (own | shipped_recipes()).items():
        with suppress(RblnError):
            model = load_recipe(path).model
            record = {"name": name, "path": str(path.absolute()), "model": model}
            found.append(record | {"shipped": name not in own})
    return found


def artifacts() -> list[dict[str, Any]]:
    """Those under artifacts/, and the last that was compiled, wherever that is."""
    paths = sorted(state.ARTIFACTS.glob("[!.]*"))
    if (last := state.last_artifact()) and last.resolve() not in map(Path.resolve, paths):
        paths.append(last)
    return [_describe(path) for path in paths if (path / MANIFEST).is_file()]


def _describe(path: Path) -> dict[str, Any]:
    record = {"name": path.name, "artifact": str(path), "path": str(path.absolute())}
    sized = record | {"size_bytes": _size_bytes(path)}
    try:
        manifest = Artifact(path, manifest_only=True).manifest
    except ArtifactError as error:
        return sized | {"error": str(error)}
    modules = manifest.modules.values()
    formats = (f"{m.budget.mean_bits:.2f} bits" if m.budget else m.format for m in modules)
    facts = {"model": manifest.source.model, "task": manifest.task, "target": manifest.target}
    return sized | facts | {"weights": ", ".join(dict.fromkeys(formats))}


def _size_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def remove(names: Sequence[str], progress: Progress) -> Iterator[tuple[str, int]]:
    """Yields each one's path and size as it goes."""
    paths = (_removable(name) for name in names)
    for path in dict.fromkeys(path.parent.resolve() / path.name for path in paths):
        if path.is_symlink():
            progress.note(f"{refs.display_path(path)} is a link, and {path.resolve()} stays")
            path.unlink()
            yield refs.display_path(path), 0
            continue
        size_bytes = _size_bytes(path)
        state.forget_artifact(path)
        writer.remove(path, progress)
        yield refs.display_path(path), size_bytes


def _removable(name: str) -> Path:
    if not name:  # as from a variable that is not set, which must not mean the default REF
        raise ArtifactError("a REF is empty; name the artifact to remove")
    if name.startswith(pull.PREFIX) and not Path(name).exists():
        raise ArtifactError(
            f"{name} lies in the hub's download cache; remove it with `hf cache rm`"
        )
    try:
        path = refs.find_artifact(name)
    except RblnError as error:  # whose advice is for a command that would use it
        cause = str(error).partition("; ")[0]
        raise ArtifactError(f"{cause}; `rbln list` shows the artifacts that are here") from None
    writer.check_removable(path.resolve())
    return path
