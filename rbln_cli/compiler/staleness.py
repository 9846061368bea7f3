"""What an artifact records of its recipe and its sources, and how those differ from today's."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from rbln_cli.artifact import manifest, state
from rbln_cli.checkpoint import peft
from rbln_cli.checkpoint.source import Source
from rbln_cli.errors import listing
from rbln_cli.hub import client as hub
from rbln_cli.progress import Progress
from rbln_cli.recipe.schema import Recipe

# These say where files are and how they are fetched, not what the artifact is.
_UNRECORDED = ("output", "cache_dir", "force_download", "local_files_only")
# Packed weights are kept only when nothing but these has changed. A module's format is compared
# as it is written, and the checkpoint by its hashes.
_KEYS_APART_FROM_WEIGHTS = {
    *("model", "revision", "subfolder", "quantization", "adapters", "lora_config"),
    *("max_seq_len", "buckets", "enc_max_seq_len", "dec_max_seq_len"),
    *("batch_size", "decoder_batch_sizes", "prefill_chunk_size", "image_prefill_chunk_size"),
    *("kvcache_block_size", "kvcache_num_blocks", "memory_budget"),
    *("generation", "bench", "pooling", "normalize"),
}
_FILES_APART_FROM_WEIGHTS = {"generation_config.json", "chat_template.jinja", "chat_template.json"}


def recorded_recipe(recipe: Recipe) -> dict[str, Any]:
    found = msgspec.json.decode(msgspec.json.encode(recipe))
    return {key: value for key, value in found.items() if key not in _UNRECORDED}


def provenance(
    source: Source, adapters: Mapping[str, Path], progress: Progress
) -> manifest.Provenance:
    paths = [source.path / name for name in source.folder.names]
    return manifest.Provenance(
        model=source.name,
        revision=source.folder.commit,
        files=_hashes(source.path, paths, progress),
        adapters=adapter_hashes(adapters, progress),
    )


def adapter_hashes(adapters: Mapping[str, Path], progress: Progress) -> dict[str, dict[str, str]]:
    return {
        name: _hashes(folder, peft.adapter_files(folder), progress)
        for name, folder in adapters.items()
    }


def _hashes(folder: Path, paths: list[Path], progress: Progress) -> dict[str, str]:
    found = state.hash_files(paths, progress)
    for path, digest in found.items():
        hub.check_download(path, digest)
    return {path.relative_to(folder).as_posix(): found[path] for path in sorted(found)}


def recipe_change(old: manifest.Manifest, recipe: Recipe) -> str | None:
    """Each key that differs, with both values."""

    def shown(value: object) -> str:
        return "unset" if value is None else json.dumps(value, ensure_ascii=False)

    changes = [
        f"{key} is {shown(now)} in the recipe and {shown(before)} in the artifact"
        for key, before, now in _differences(old.recipe, recorded_recipe(recipe))
    ]
    return "; ".join(changes) or None


def source_change(old: manifest.Provenance, new: manifest.Provenance) -> str | None:
    if old.revision != new.revision:
        return f"{new.model} is at commit {new.revision}, and the artifact is of {old.revision}"
    if names := [name for name, _, _ in _differences(old.files, new.files)]:
        return f"{listing(names)} changed in {new.model}"
    for adapter in sorted({*old.adapters, *new.adapters}):
        before, now = old.adapters.get(adapter, {}), new.adapters.get(adapter, {})
        if names := [name for name, _, _ in _differences(before, now)]:
            return f"{listing(names)} changed in adapter '{adapter}'"
    return None


def has_same_weights(old: manifest.Manifest, recipe: Recipe, new: manifest.Provenance) -> bool:
    keys = {
        key.partition(".")[0] for key, _, _ in _differences(old.recipe, recorded_recipe(recipe))
    }
    names = {name for name, _, _ in _differences(old.source.files, new.files)}
    return keys <= _KEYS_APART_FROM_WEIGHTS and names <= _FILES_APART_FROM_WEIGHTS


def packed_weights_to_keep(
    old: manifest.Manifest, new: manifest.Manifest
) -> dict[str, manifest.File]:
    """By role, the weights files that packing would only repeat. Assumes `has_same_weights`."""
    kept = {}
    for role, module in new.modules.items():
        path = module.path(manifest.WEIGHTS)
        if role in old.modules and path in old.files and _packing(old, role) == _packing(new, role):
            kept[role] = old.files[path]
    return kept


def _packing(artifact: manifest.Manifest, role: str) -> tuple[object, ...]:
    module = artifact.modules[role]
    # A quantized tower keeps some of its matrices in the model's dtype.
    dtype = artifact.dtype if role == "vision" else None
    return artifact.architecture, module.folder, module.format, module.weights_bytes, dtype


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Dotted keys, each with its old value and its new one."""
    for key in sorted({*old, *new}):
        before, now = old.get(key), new.get(key)
        if before == now:
            continue
        inner = []
        if isinstance(before, dict | None) and isinstance(now, dict | None):
            found = _differences(before or {}, now or {})
            inner = [(f"{key}.{name}", first, second) for name, first, second in found]
        yield from inner or [(key, before, now)]
