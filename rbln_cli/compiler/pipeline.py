"""Compiles a recipe, unless its artifact is up to date.

Finding that out must not import torch, so `plan` and the backends are imported only when needed.
"""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from msgspec import structs

from rbln_cli import targets
from rbln_cli.artifact import format1, state
from rbln_cli.artifact.manifest import VENDOR_CONFIG, Manifest, Provenance
from rbln_cli.artifact.reader import Artifact
from rbln_cli.artifact.writer import Staging, check_replaceable, clear_leftovers, locked
from rbln_cli.checkpoint.find import fetch_weights, find_adapters, find_source
from rbln_cli.checkpoint.source import Source
from rbln_cli.compiler import staleness
from rbln_cli.errors import ArtifactError, RecipeError, require_extra
from rbln_cli.graph import Graph
from rbln_cli.hub import client as hub
from rbln_cli.progress import SILENT, Progress
from rbln_cli.recipe.schema import Recipe
from rbln_cli.units import format_bytes

if TYPE_CHECKING:
    from rbln_cli.compiler.plan import Backend, Plan

Status = Literal["compiled", "up_to_date", "dry_run"]


@dataclass(frozen=True)
class Outcome:
    """The result of a compile. It can be used as a path, as in `load(compile(recipe))`."""

    status: Status
    path: Path
    manifest: Manifest
    vendor_config: dict[str, Any]
    graphs: dict[str, dict[str, Graph]]
    recipe: Recipe

    def summary(self) -> dict[str, Any]:
        """What `rbln inspect --json` prints."""
        summarize = targets.find(self.manifest.target).summarize
        return summarize(self.path, self.manifest, self.vendor_config, self.graphs)

    def __fspath__(self) -> str:
        return str(self.path)


def compile_recipe(
    recipe: Recipe, force: bool = False, dry_run: bool = False, progress: Progress = SILENT
) -> Outcome:
    targets.find(recipe.target)  # refuses an unknown one
    output = _output(recipe)
    check_replaceable(output)
    source = find_source(recipe, progress)
    task = source.family.task  # refuses an unknown model before anything more is downloaded
    adapters = find_adapters(recipe, task, progress)
    if dry_run:
        _, plan = _plan(recipe, source, adapters, progress)
        unhashed = Provenance(model=source.name, revision=source.folder.commit)
        manifest = _stamp(plan.manifest, plan, unhashed)
        return Outcome("dry_run", output, manifest, plan.vendor_config, plan.graphs, recipe)

    with _explaining_os_errors(output):
        clear_leftovers(output, progress)
        if not force and (current := _up_to_date(recipe, output, source, adapters, progress)):
            for caveat in current.manifest.caveats:
                progress.note(caveat)
            return _finish("up_to_date", current, recipe)

        # Each file is hashed before it is read, and again at the end. Otherwise a mix of two saves
        # of a checkpoint could pass as up to date.
        before_plan = staleness.provenance(source, adapters, progress)
        backend, plan = _plan(recipe, source, adapters, progress)
        backend.check_tools(plan)

        source = fetch_weights(source, progress)
        provenance = staleness.provenance(source, adapters, progress)
        as_read = structs.replace(before_plan, files=provenance.files | before_plan.files)
        with locked(output, progress):
            from rbln_cli.compiler.plan import WeightSources, open_checkpoint

            old = None if force else _with_same_weights(recipe, output, provenance, progress)
            if plan.base.declared_dtype and not old:
                _check_disk_space(output, plan.manifest)
            plan, tensors = open_checkpoint(backend, plan, source)
            kept = staleness.weights_to_keep(old, plan.manifest)
            kept_budget = old.modules["decoder"].budget if old and "decoder" in kept else None
            weights = WeightSources(source, tensors, kept, kept_budget)
            plan, weights = backend.calibrate(plan, weights, progress)

            staging = Staging(output)
            manifest = backend.write(plan, weights, staging, progress)

            at_end = staleness.provenance(source, adapters, progress)
            if change := staleness.source_change(as_read, at_end):
                raise RecipeError(f"during the compile, {change}; compile again once it is saved")
            staging.commit(_stamp(manifest, plan, provenance))
            return _finish("compiled", Artifact(output), recipe)


def find_usable(recipe: Recipe, progress: Progress = SILENT) -> Artifact | str:
    """Returns the recipe's artifact if it matches the files on this machine, or else the reason
    why it does not. It never uses the network."""
    output = _output(recipe)
    artifact = staleness.open_intact(output, progress, any_release=True)
    if isinstance(artifact, str):
        return artifact
    if change := staleness.recipe_change(artifact.manifest, recipe):
        return change
    offline = structs.replace(recipe, local_files_only=True)
    recorded = artifact.manifest.source
    has_all_sources = True
    try:
        now = staleness.provenance(fetch_weights(find_source(offline)), {}, progress)
    except hub.UnreachableError:
        now = recorded
        has_all_sources = False
    adapters = dict(recorded.adapters)
    for name, adapter in recipe.adapters.items():
        try:
            alone = structs.replace(offline, adapters={name: adapter})
            folders = find_adapters(alone, artifact.manifest.task)
            adapters |= staleness.adapter_hashes(folders, progress)
        except hub.UnreachableError:
            has_all_sources = False
    if change := staleness.source_change(recorded, structs.replace(now, adapters=adapters)):
        return change
    if not has_all_sources:
        progress.note(f"The sources of {output} are not here; using it as it was compiled")
        return artifact
    return staleness.release_change(artifact) or artifact


def _output(recipe: Recipe) -> Path:
    output = Path(recipe.output or "").resolve()
    if Path.cwd().is_relative_to(output):
        raise ArtifactError(
            f"the output {output} holds the current directory, and a compile replaces its whole "
            "output; choose a folder of its own, such as artifacts/model"
        )
    return output


def _up_to_date(
    recipe: Recipe, output: Path, source: Source, adapters: dict[str, Path], progress: Progress
) -> Artifact | None:
    old = staleness.open_intact(output, progress)
    if isinstance(old, str) or staleness.recipe_change(old.manifest, recipe):
        return None
    if old.manifest.source.revision != source.folder.commit:  # spares fetching the weights
        return None
    now = staleness.provenance(fetch_weights(source, progress), adapters, progress)
    return old if old.manifest.source == now else None


def _plan(
    recipe: Recipe, source: Source, adapters: dict[str, Path], progress: Progress
) -> tuple["Backend[Any]", "Plan"]:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # read as transformers is imported
    with progress.task("Planning the graphs"):
        backend = targets.find(recipe.target).backend()
        if source.components:
            require_extra("diffusers", "A pipeline", "diffusers", error=RecipeError)
            from rbln_cli.compiler.diffusion import plan_pipeline

            plan = backend.plan(plan_pipeline(recipe, source, adapters))
        else:
            from rbln_cli.compiler.plan import plan_model

            plan = backend.plan(plan_model(recipe, source, adapters))
    for note in plan.notes():
        progress.note(note)
    return backend, plan


def _with_same_weights(
    recipe: Recipe, output: Path, provenance: Provenance, progress: Progress
) -> Manifest | None:
    """The manifest of the artifact being replaced, if its packed weights may be worth keeping."""
    old = staleness.open_intact(output, progress)
    if isinstance(old, str) or not staleness.has_same_weights(old.manifest, recipe, provenance):
        return None
    return old.manifest


def _check_disk_space(output: Path, planned: Manifest) -> None:
    needed = sum(module.weights_bytes for module in planned.modules.values())
    free = shutil.disk_usage(output.parent).free
    if needed > free:
        raise ArtifactError(
            f"{output} needs {format_bytes(needed)}, and its disk has {format_bytes(free)}; free "
            "some space, or choose another output"
        )


def _stamp(manifest: Manifest, plan: "Plan", source: Provenance) -> Manifest:
    """Records what the artifact was made from, and the oldest format that can hold it."""
    recipe = staleness.recorded_recipe(plan.base.recipe)
    manifest = structs.replace(manifest, recipe=recipe, source=source)
    graphs = [graph for by_name in plan.graphs.values() for graph in by_name.values()]
    return structs.replace(manifest, format_version=format1.needed_version(manifest, graphs))


def _finish(status: Status, artifact: Artifact, recipe: Recipe) -> Outcome:
    config = artifact.json(VENDOR_CONFIG)
    state.remember_artifact(artifact.path)
    return Outcome(status, artifact.path, artifact.manifest, config, artifact.all_graphs(), recipe)


@contextmanager
def _explaining_os_errors(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = "free some space" if is_full else "check that path"
        place = f" ({error.filename})" if error.filename else ""
        raise ArtifactError(
            f"cannot compile into {output}: {error.strerror or error}{place}; {advice}, or choose "
            "another output"
        ) from None
