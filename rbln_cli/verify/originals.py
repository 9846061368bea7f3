"""Finds the checkpoint and the adapter that an artifact was made from.

Files are chosen more widely than in checkpoint/find.py, on purpose: the reference has to see any
file that the compile wrongly passed over.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from rbln_cli.artifact import lora
from rbln_cli.checkpoint.find import fetch_weights, open_source
from rbln_cli.checkpoint.source import is_gguf
from rbln_cli.errors import RblnError
from rbln_cli.hub import client as hub
from rbln_cli.progress import Progress
from rbln_cli.tasks.base.model import LoadedModel
from rbln_cli.verify.widened import save_widened

_SETTINGS = re.compile(r"[^/]+\.(json|jinja|txt|model)|(additional_chat_templates|\d+_\w+)/[^/]+")
_WEIGHTS = (r"model[^/]*\.safetensors", r"pytorch_model[^/]*\.bin")  # the first kind that is there


class Checkpoint(NamedTuple):
    folder: Path  # of the files that were compiled
    loadable: Path  # the same, or else a plain copy of a quantized checkpoint


@contextmanager
def located(model: LoadedModel[Any], name: str | None) -> Iterator[hub.Location]:
    """The checkpoint that --source names, or else the one that was compiled. Fetch it inside."""
    recorded = model.manifest.source
    if not (name or recorded.model):
        raise RblnError("this folder does not record its checkpoint; name it with --source")
    if name:
        location = hub.Location(hub.folder_or_hub_id(name, Path.cwd()))
    else:
        subfolder = model.manifest.recipe.get("subfolder")
        location = hub.Location(recorded.model, recorded.revision, subfolder)
    try:
        yield location
    except hub.UnreachableError as error:
        raise RblnError(f"verify needs the checkpoint: {error}. Name it with --source") from None


@contextmanager
def open_checkpoint(model: LoadedModel[Any], name: str | None, dtype: str) -> Iterator[Checkpoint]:
    gguf_file = None if name else model.manifest.recipe.get("gguf_file")
    with located(model, name) as location:
        source = open_source(location, gguf_file, None, model.progress)
        if not source.has("config.json"):
            raise RblnError(f"{location.name} has no config.json; name a checkpoint with --source")
        is_gguf_file = any(map(is_gguf, source.weight_files))
        if is_gguf_file or (model.manifest.target != "npu" and source.is_quantized):
            source, plain = fetch_weights(source, model.progress), None
        else:
            plain = _fetch(location, model.progress).path
    if plain:
        yield Checkpoint(plain, plain)
        return
    with TemporaryDirectory() as folder:
        with model.progress.task("Widening the checkpoint"):
            save_widened(source, Path(folder), dtype)
        yield Checkpoint(source.path, Path(folder))


def find_adapter(model: LoadedModel[Any], name: str) -> Path | None:
    """None if it is in the artifact, and the folder that it came from is not here."""
    if name not in model.manifest.adapters:
        place = hub.folder_or_hub_id(name, Path.cwd())
    else:
        place = model.manifest.recipe.get("adapters", {}).get(name, {}).get("path")
    try:
        folder = _fetch(hub.Location(place), model.progress) if place else None
    except RblnError:
        if name not in model.manifest.adapters:
            raise
        return None
    return folder.path if folder and lora.CONFIG in folder.names else None


def _fetch(location: hub.Location, progress: Progress) -> hub.Folder:
    def choose(names: list[str]) -> list[str]:
        matches = ([name for name in names if re.fullmatch(pattern, name)] for pattern in _WEIGHTS)
        weights: list[str] = next(filter(None, matches), [])
        weights += [name for name in lora.WEIGHTS if name in names][:1]
        return [name for name in names if _SETTINGS.fullmatch(name)] + weights

    return hub.fetch(location, choose, progress)
