"""Compiles a recipe, unless its artifact is up to date. Finding that out imports no torch."""

import errno
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from rbln_cli import hub, targets
from rbln_cli.artifact import lora, manifest, state
from rbln_cli.artifact.reader import Artifact
from rbln_cli.artifact.writer import Staging, check_replaceable, clear_leftovers, locked
from rbln_cli.compiler.source import Source, find_adapters, find_source
from rbln_cli.errors import ArtifactError, RblnError
from rbln_cli.graph import Graph
from rbln_cli.progress import SILENT, Progress
from rbln_cli.recipe.schema import Recipe
from rbln_cli.units import format_bytes
from rbln_cli.version import __version__

if TYPE_CHECKING:
    from rbln_cli.compiler.build import Build

# These say where files are and how they are fetched, not what the artifact is.
_UNRECORDED = ("output", "cache_dir", "force_download", "local_files_only")


@dataclass(frozen=True)
class Outcome:
    """It can stand for its path, as in `load(compile(recipe))`."""

    status: Literal["compiled", "up_to_date", "dry_run"]
    path: Path
    manifest: manifest.Manifest
    vendor_config: dict[str, Any]
    graphs: dict[str, dict[str, Graph]]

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
        build.amend(recipe=_record(recipe), source=_origin(settings_only, {}, None))
        return Outcome("dry_run", output, build.manifest, build.vendor_config, build.graphs)

    try:
        clear_leftovers(output, progress)
        if not force and (current := _current(recipe, output, settings_only, adapters, progress)):
            state.remember_artifact(output)
            return _outcome("up_to_date", current)
        build = _plan(recipe, settings_only, adapters, progress)
        build.check_tools()
        source = find_source(recipe, weights=True, progress=progress)
        origin = _origin(source, adapters, progress)
        with locked(output, progress):
            old = None if force else _intact(output, progress)
            same_weights = (
                old
                and old.manifest.target == recipe.target
                and _weight_inputs(old.manifest.source) == _weight_inputs(origin)
            )
            if build.declared_dtype and not same_weights:
                _check_room(output, build.manifest)
            staging = Staging(output)
            build.write(source, staging, old.manifest if old and same_weights else None, progress)
            build.amend(recipe=_record(recipe), source=origin)
            staging.commit(build.manifest)
            outcome = _outcome("compiled", Artifact(output))
    except OSError as fault:
        advice = {
            errno.ENOSPC: "free some space, or choose another output",
            errno.EDQUOT: "free some space, or choose another output",
        }.get(fault.errno or 0, "check that path, or choose another output")
        place = f" ({fault.filename})" if fault.filename else ""
        raise ArtifactError(
            f"cannot compile into {output}: {fault.strerror or fault}{place}; {advice}"
        ) from None
    state.remember_artifact(output)
    return outcome


def is_usable(recipe: Recipe, progress: Progress = SILENT) -> bool:
    """Whether the recipe's artifact matches the files that are here. The network is left alone."""
    output, offline = _output(recipe), msgspec.structs.replace(recipe, local_files_only=True)
    if not output.exists():
        return False
    try:
        source, adapters = find_source(offline, weights=False), find_adapters(offline)
        return _current(offline, output, source, adapters, progress) is not None
    except hub.UnreachableError:
        old = _intact(output, progress)
        if usable := old is not None and old.manifest.recipe == _record(recipe):
            progress.note(f"The sources of {output} are not here; using it as it was compiled")
        return usable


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


def _record(recipe: Recipe) -> dict[str, Any]:
    record = msgspec.json.decode(msgspec.json.encode(recipe))
    return {key: value for key, value in record.items() if key not in _UNRECORDED}


def _origin(
    source: Source, adapters: dict[str, Path], progress: Progress | None
) -> manifest.Source:
    """Without `progress`, nothing is hashed."""

    def hashes(paths: list[Path]) -> dict[str, str]:
        found = state.hash_files(paths, progress) if progress else {}
        for path, digest in found.items():
            hub.check_download(path, digest)
        return {path.name: found[path] for path in sorted(found)}

    return manifest.Source(
        model=source.name,
        revision=source.folder.commit,
        files=hashes([source.path / name for name in source.folder.names]),
        adapters={name: hashes(lora.adapter_files(folder)) for name, folder in adapters.items()},
    )


def _weight_inputs(origin: manifest.Source) -> dict[str, str]:
    starts = ("config.json", "model", "pytorch_model", "tokenizer")  # int4 calibrates on text
    return {name: digest for name, digest in origin.files.items() if name.startswith(starts)}


def _intact(output: Path, progress: Progress) -> Artifact | None:
    """The artifact at `output`, if this release wrote it and every file is as it was written."""
    try:
        artifact = Artifact(output)
        files = artifact.manifest.files
        found = state.hash_files([output / name for name in files], progress)
    except (RblnError, OSError):
        return None
    whole = all(found[output / name] == entry.sha256 for name, entry in files.items())
    return artifact if whole and artifact.manifest.rbln_version == __version__ else None


def _current(
    recipe: Recipe, output: Path, source: Source, adapters: dict[str, Path], progress: Progress
) -> Artifact | None:
    old = _intact(output, progress)
    if not old or old.manifest.recipe != _record(recipe):
        return None
    if old.manifest.source.revision != source.folder.commit:
        return None
    source = find_source(recipe, weights=True, progress=progress)
    return old if old.manifest.source == _origin(source, adapters, progress) else None


def _outcome(status: Literal["compiled", "up_to_date"], artifact: Artifact) -> Outcome:
    config = artifact.json(manifest.VENDOR_CONFIG)
    return Outcome(status, artifact.path, artifact.manifest, config, artifact.all_graphs())
