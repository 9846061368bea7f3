"""Finds and fetches the files that a compile reads: the checkpoint's and the adapters'."""

import re
from itertools import groupby
from pathlib import Path
from typing import Any

from rbln_cli import errors, lfs
from rbln_cli.artifact import lora
from rbln_cli.checkpoint import peft
from rbln_cli.checkpoint.quantized.layouts import GPTQ_FILE, MODELOPT_FILE
from rbln_cli.checkpoint.source import (
    OTHER_VOCABULARIES,
    SENTENCE_CONFIGS,
    TOKENIZER_FILES,
    Source,
    is_gguf,
    preferred_weight_files,
)
from rbln_cli.errors import RecipeError
from rbln_cli.hub import client as hub
from rbln_cli.progress import SILENT, Progress
from rbln_cli.recipe.schema import Recipe

_SETTINGS_FILES = {
    *("config.json", "generation_config.json", "custom_generate/generate.py", lora.CONFIG),
    *("merges.txt", *TOKENIZER_FILES, *peft.PROMPT_FILES),
    *("modules.json", "config_sentence_transformers.json", *SENTENCE_CONFIGS),
    *(MODELOPT_FILE, GPTQ_FILE),
}
# The settings of sentence-transformers' steps, and templates under other names.
_OTHER_SETTINGS = (
    r"(\d+_[^/]*|[^/]*(pool|normal|dense)[^/]*)/config\.json|additional_chat_templates/[^/]+"
)
_STEP_WEIGHTS = r"(\d+_[^/]*|[^/]*dense[^/]*)/(model\.safetensors|pytorch_model\.bin)"


def _step_weights(names: list[str]) -> list[str]:
    """Those of sentence-transformers' steps, of one kind for each."""
    found = (name for name in sorted(names) if re.fullmatch(_STEP_WEIGHTS, name, re.IGNORECASE))
    return [next(files) for _, files in groupby(found, lambda name: name.partition("/")[0])]


def _location(recipe: Recipe, name: str, **fields: Any) -> hub.Location:
    return hub.Location(
        name,
        cache_dir=recipe.cache_dir,
        force_download=bool(recipe.force_download),
        local_files_only=bool(recipe.local_files_only),
        **fields,
    )


def find_source(recipe: Recipe, progress: Progress = SILENT) -> Source:
    """Lists the checkpoint's files, and fetches its settings and tokenizer but not its weights."""
    return open_source(
        _location(recipe, recipe.model, revision=recipe.revision, subfolder=recipe.subfolder),
        recipe.gguf_file,
        recipe.task,
        progress,
        recipe.variant,
    )


def open_source(
    location: hub.Location,
    gguf_file: str | None,
    task: str | None,
    progress: Progress,
    variant: str | None = None,
) -> Source:
    name, path = location.name, Path(location.name)
    if path.is_absolute() and is_gguf(name) and not path.is_dir():
        if not path.exists():
            raise hub.UnreachableError(f"{path} does not exist")
        location, gguf_file = hub.Location(str(path.parent)), path.name
    listing = hub.list_files(location, progress)
    if "model_index.json" in listing.names and not gguf_file:
        from rbln_cli.checkpoint.pipeline.source import PipelineSource, is_settings

        folder = _download(listing, list(filter(is_settings, listing.names)), progress)
        return PipelineSource(name, folder, task, listing, variant)
    if variant:
        raise RecipeError(f"variant is for a diffusers pipeline, and {name} is not one; remove it")
    if gguf_file := gguf_file or _only_gguf(name, listing.names):
        from rbln_cli.checkpoint.gguf.source import GgufSource

        return GgufSource(name, listing, gguf_file, task)
    unneeded = OTHER_VOCABULARIES if "tokenizer.json" in listing.names else ()
    names = [name for name in listing.names if _is_settings(name) and name not in unneeded]
    return Source(name, _download(listing, names, progress), task, listing)


def _only_gguf(model: str, names: list[str]) -> str | None:
    """The file to take, where there are no weights but GGUF's. A vision tower has its own."""
    files = [n for n in names if is_gguf(n) and not re.search(r"mmproj|-(?!00001)\d{5}-of-", n)]
    if preferred_weight_files(names) or not files:
        return None
    if len(files) > 1:
        example = next((file for file in files if "q8_0" in file.lower()), files[0])
        raise RecipeError(
            f"{model} has several GGUF files: {errors.listing(files, 30)}; name one, as in "
            f"{model}/{example} for a command, or 'gguf_file: {example}' in a recipe"
        )
    return files[0]


def fetch_weights(source: Source, progress: Progress = SILENT) -> Source:
    """The same checkpoint, at the same commit, with its weight files too."""
    assert source.listing
    weights = source.weight_files
    if isinstance(source.listing, hub.Repository):
        source.listing.announce(weights, progress)
    steps = _step_weights(source.listing.names) if source.has("modules.json") else []
    names = source.folder.names + weights + steps
    return source.with_folder(_download(source.listing, names, progress))


def _is_settings(name: str) -> bool:
    return name in _SETTINGS_FILES or bool(re.fullmatch(_OTHER_SETTINGS, name, re.IGNORECASE))


def _download(listing: hub.Listing, names: list[str], progress: Progress) -> hub.Folder:
    folder = listing.download(names, progress)
    unread = "tokenizer.model" if "tokenizer.json" in names else None
    lfs.refuse_pointers((folder.path / name for name in names if name != unread), RecipeError)
    return folder


def find_adapters(recipe: Recipe, task: str, progress: Progress = SILENT) -> dict[str, Path]:
    """Each one's PEFT folder or, for a pipeline, its file."""
    found = {}
    for name, adapter in recipe.adapters.items():
        location = _location(recipe, adapter.path)
        if task == "text-to-image":
            from rbln_cli.checkpoint.pipeline.lora import fetch_lora

            found[name] = fetch_lora(location, adapter.weight_name, progress)
        elif adapter.weight_name:
            raise RecipeError(f"adapters.{name}.weight_name is for a pipeline's LoRA; remove it")
        else:
            found[name] = peft.fetch_adapter(location, progress)
    return found
