"""Compiles a recipe, unless its artifact is up to date. Finding that out imports no torch."""

import errno
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from rbln_cli import targets
from rbln_cli.artifact import manifest, state
from rbln_cli.artifact.reader import Artifact
from rbln_cli.artifact.writer import Staging, check_replaceable, clear_leftovers, locked
from rbln_cli.checkpoint.source import Source, find_adapters, find_source
from rbln_cli.compiler import staleness
from rbln_cli.errors import ArtifactError, RblnError, RecipeError
from rbln_cli.graph import Graph
from rbln_cli.hub import client as hub
from rbln_cli.progress import SILENT, Progress
from rbln_cli.recipe.schema import Recipe
from rbln_cli.units import format_bytes
from rbln_cli.version import __version__

if TYPE_CHECKING:
    from rbln_cli.compiler.build import Build


@dataclass(frozen=True)
class Outcome:
    """It can stand for its path, as in `load(compile(recipe))`."""

    status: Literal["compiled", "up_to_date", "dry_run"]
    path: Path
    manifest: manifest.Manifest
    vendor_config: dict[str, Any]
    graphs: dict[str, dict[str, Graph]]
    recipe: Recipe

    def summary(self) -> dict[str, Any]:
        """What `rbln inspect --json` prints."""
        summarize = targets.resolve(targets.find(self.manifest.target).summarize)
        return summarize(self.path, self.manifest, self.vendor_config, self.graphs)

    def __fspath__(self) -> str:
        return str(self.path)


def compile_recipe(
    recipe: Recipe, force: bool = False, dry_run: bool = False, progress: Progress = SILENT
) -> Outcome:
    targets.find(recipe.target)
    output = _output(recipe)
    check_replaceable(output)
    settings_only = find_source(recipe, weights=False, progress=progress)
    assert settings_only.architecture  # refuses before any weights are downloaded
    adapters = find_adapters(recipe, progress)
    if dry_run:
        build = _plan(recipe, settings_only, adapters, progress)
        unhashed = manifest.Provenance(
            model=settings_only.name, revision=settings_only.folder.commit
        )
        build.amend(recipe=staleness.record(recipe), source=unhashed)
        return Outcome("dry_run", output, build.manifest, build.vendor_config, build.graphs, recipe)

    try:
        clear_leftovers(output, progress)
        current = None if force else _current(recipe, output, settings_only, adapters, progress)
        if current:
            state.remember_artifact(output)
            return _outcome("up_to_date", current, recipe)
        planned = staleness.origin(settings_only, adapters, progress)
        build = _plan(recipe, settings_only, adapters, progress)
        build.check_tools()
        source = find_source(recipe, weights=True, progress=progress)
        origin = staleness.origin(source, adapters, progress)
        with locked(output, progress):
            old = None if force else _intact(output, progress)
            same_weights = (
                old.manifest
                if isinstance(old, Artifact)
                and staleness.has_same_weights(old.manifest, recipe, origin)
                else None
            )
            if build.declared_dtype and not same_weights:
                _check_room(output, build.manifest)
            staging = Staging(output)
            build.write(source, staging, same_weights, progress)
            # The hashes must be of what was read, or a mix of two saves would pass as up to date.
            read = msgspec.structs.replace(planned, files=origin.files | planned.files)
            if change := staleness.source_change(
                read, staleness.origin(source, adapters, progress)
            ):
                raise RecipeError(f"during the compile, {change}; compile again once it is saved")
            build.amend(recipe=staleness.record(recipe), source=origin)
            staging.commit(build.manifest)
            outcome = _outcome("compiled", Artifact(output), recipe)
    except OSError as error:
        advice = {
            errno.ENOSPC: "free some space, or choose another output",
            errno.EDQUOT: "free some space, or choose another output",
        }.get(error.errno or 0, "check that path, or choose another output")
        place = f" ({error.filename})" if error.filename else ""
        raise ArtifactError(
            f"cannot compile into {output}: {error.strerror or error}{place}; {advice}"
        ) from None
    state.remember_artifact(output)
    return outcome


def find_usable(recipe: Recipe, progress: Progress = SILENT) -> Artifact | str:
    """The recipe's artifact if it matches the files that are here, or else why it does not. The
    network is left alone."""
    output, offline = _output(recipe), msgspec.structs.replace(recipe, local_files_only=True)
    old = _of_recipe(recipe, output, progress, any_release=True)
    if isinstance(old, str):
        return old
    recorded, whole = old.manifest.source, True
    try:
        now = staleness.origin(find_source(offline, weights=True), {}, progress)
    except hub.UnreachableError:
        now, whole = recorded, False
    adapters = dict(recorded.adapters)
    for name, adapter in recipe.adapters.items():
        try:
            folders = find_adapters(msgspec.structs.replace(offline, adapters={name: adapter}))
            adapters |= staleness.adapter_hashes(folders, progress)
        except hub.UnreachableError:
            whole = False
    if change := staleness.source_change(recorded, msgspec.structs.replace(now, adapters=adapters)):
        return change
    if not whole:
        progress.note(f"The sources of {output} are not here; using it as it was compiled")
        return old
    return _other_release(old) or old


def _output(recipe: Recipe) -> Path:
    output = Path(recipe.output or "").resolve()
    if Path.cwd().is_relative_to(output):
        raise ArtifactError(
            f"the output {output} holds the current directory, and a compile replaces its whole "
            "output; choose a folder of its own, such as artifacts/model"
        )
    return output


def _plan(recipe: Recipe, source: Source, adapters: dict[str, Path], progress: Progress) -> "Build":
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with progress.task("Planning the graphs"):
        build: Build = targets.resolve(targets.find(recipe.target).build)(recipe, source, adapters)
    for note in build.notes:
        progress.note(note)
    return build


def _check_room(output: Path, planned: manifest.Manifest) -> None:
    needed = sum(module.weights_bytes for module in planned.modules.values())
    if needed > (free := shutil.disk_usage(output.parent).free):
        raise ArtifactError(
            f"{output} needs {format_bytes(needed)}, and its disk has {format_bytes(free)}; free "
            "some space, or choose another output"
        )


def _other_release(artifact: Artifact) -> str | None:
    version = artifact.manifest.rbln_version
    return (
        None
        if version == __version__
        else f"rbln {version} made the artifact, and this is {__version__}"
    )


def _intact(output: Path, progress: Progress, any_release: bool = False) -> Artifact | str:
    """The artifact at `output`, if this release wrote it and every file is as it was written.
    Otherwise, what is wrong with it."""
    try:
        artifact = Artifact(output)
        if not any_release and (cause := _other_release(artifact)):
            return cause
        files = artifact.manifest.files
        found = state.hash_files([output / name for name in files], progress)
    except (RblnError, OSError) as error:
        return str(error).partition("; ")[0]
    damaged = [name for name, entry in files.items() if found[output / name] != entry.sha256]
    return f"the artifact's {damaged[0]} is damaged" if damaged else artifact


def _of_recipe(
    recipe: Recipe, output: Path, progress: Progress, any_release: bool = False
) -> Artifact | str:
    old = _intact(output, progress, any_release)
    return old if isinstance(old, str) else staleness.recipe_change(old.manifest, recipe) or old


def _current(
    recipe: Recipe, output: Path, source: Source, adapters: dict[str, Path], progress: Progress
) -> Artifact | None:
    old = _of_recipe(recipe, output, progress)
    if isinstance(old, str) or old.manifest.source.revision != source.folder.commit:
        return None
    source = find_source(recipe, weights=True, progress=progress)
    return old if old.manifest.source == staleness.origin(source, adapters, progress) else None


def _outcome(
    status: Literal["compiled", "up_to_date"], artifact: Artifact, recipe: Recipe
) -> Outcome:
    config = artifact.json(manifest.VENDOR_CONFIG)
    return Outcome(status, artifact.path, artifact.manifest, config, artifact.all_graphs(), recipe)
