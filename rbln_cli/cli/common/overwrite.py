"""Keeps `rbln run -o` off every file that the command reads."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rbln_cli import platform
from rbln_cli.artifact.manifest import MANIFEST
from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import RblnError
from rbln_cli.hub import client as hub
from rbln_cli.outfile import check_not_input
from rbln_cli.prompt.folders import images_in
from rbln_cli.textfile import user_path

# What PEFT and a tokenizer save. Other files in an adapter's folder may well be earlier results.
_ADAPTER_FILES = (
    "adapter_config.json",
    "adapter_model.*",
    "added_tokens.json",
    "chat_template.*",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer*",
)


def check_output(
    output: Path | None,
    paths: Sequence[str],
    ref: str | None,
    adapter: str | None,
    artifact: Artifact,
) -> None:
    """`paths` are the files, and the folders of pages, that flags name."""
    if output is None or str(output) == "-" or not (output := user_path(output)).is_file():
        return
    inputs = [platform.STDIN, artifact.path / MANIFEST, *_recipe(ref)]
    inputs += [artifact.path / name for name in artifact.manifest.files]
    for name in paths:
        with suppress(RblnError):  # a schema or an image may be given whole, in place of a path
            path = user_path(name)
            inputs += [path, *images_in(path)]
    source = artifact.manifest.source
    if Path(source.model).is_absolute():  # the next stale check reads the checkpoint
        subfolder = artifact.manifest.recipe.get("subfolder") or ""
        inputs += [Path(source.model, subfolder, name) for name in source.files]
    adapters = [
        entry.get("path") for entry in artifact.manifest.recipe.get("adapters", {}).values()
    ]
    for name in filter(None, [adapter, *adapters]):
        inputs += _adapter_files(name)
    check_not_input(output, inputs)


def _recipe(ref: str | None) -> list[Path]:
    from rbln_cli.recipe.load import find_recipe

    try:
        return [find_recipe(ref or os.environ.get("RBLN_ARTIFACT", ""))]
    except RblnError:
        return []


def _adapter_files(name: str) -> Iterator[Path]:
    folder = user_path(name)
    if not folder.is_dir() and "/" in name and hub.HUB_ID.fullmatch(name):
        folder = hub.cached_snapshot(hub.Location(name))
    for pattern in _ADAPTER_FILES:
        yield from folder.glob(pattern)
