"""What an artifact records of its recipe and its sources, and whether those have changed."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from rbln_cli.artifact import state
from rbln_cli.artifact.manifest import WEIGHTS, File, Manifest, Provenance
from rbln_cli.artifact.reader import Artifact
from rbln_cli.checkpoint import peft
from rbln_cli.checkpoint.source import Source
from rbln_cli.errors import RblnError, listing
from rbln_cli.hub import client as hub
from rbln_cli.progress import Progress
from rbln_cli.recipe.schema import Recipe
from rbln_cli.version import __version__

# These say where files are and how they are fetched, not what the artifact is.
_UNRECORDED = ("output", "cache_dir", "force_download", "local_files_only")
# Packed weights are kept only when nothing but these has changed. `weights_to_keep` compares each
# module's format, and the checkpoint is compared by its hashes.
_KEYS_APART_FROM_WEIGHTS = {
    *("model", "revision", "subfolder", "gguf_file", "quantization", "adapters", "lora_config"),
    *("max_seq_len", "buckets", "enc_max_seq_len", "dec_max_seq_len"),
    *("batch_size", "decoder_batch_sizes", "prefill_chunk_size", "image_prefill_chunk_size"),
    *("kvcache_block_size", "kvcache_num_blocks", "memory_budget", "state_snapshots"),
    "max_image_tokens",
    *("generation", "bench", "pooling", "normalize", "scheduler", "scheduler_config"),
}
_FILES_APART_FROM_WEIGHTS = {"generation_config.json", "chat_template.jinja", "chat_template.json"}


def recorded_recipe(recipe: Recipe) -> dict[str, Any]:
    keys = msgspec.json.decode(msgspec.json.encode(recipe))
    return {key: value for key, value in keys.items() if key not in _UNRECORDED}


def provenance(source: Source, adapters: Mapping[str, Path], progress: Progress) -> Provenance:
    return Provenance(
        model=source.name,
        revision=source.folder.commit,
        files=_hashes(source.path, [source.path / name for name in source.names], progress),
        adapters=adapter_hashes(adapters, progress),
    )


def adapter_hashes(adapters: Mapping[str, Path], progress: Progress) -> dict[str, dict[str, str]]:
    def hashes(path: Path) -> dict[str, str]:
        if path.is_file():
            return _hashes(path.parent, peft.lora_files(path), progress)
        return _hashes(path, peft.adapter_files(path), progress)

    return {name: hashes(path) for name, path in adapters.items()}


def _hashes(folder: Path, paths: list[Path], progress: Progress) -> dict[str, str]:
    digests = state.hash_files(paths, progress)
    for path, digest in digests.items():
        hub.check_download(path, digest)
    return {path.relative_to(folder).as_posix(): digests[path] for path in sorted(digests)}


def open_intact(output: Path, progress: Progress, any_release: bool = False) -> Artifact | str:
    """The artifact, if this release wrote it and no file has changed since; else the reason."""
    try:
        artifact = Artifact(output)
        if not any_release and (change := release_change(artifact)):
            return change
        files = artifact.manifest.files
        digests = state.hash_files([output / name for name in files], progress)
    except (RblnError, OSError) as error:
        return str(error).partition("; ")[0]
    damaged = [name for name, entry in files.items() if digests[output / name] != entry.sha256]
    return f"the artifact's {damaged[0]} is damaged" if damaged else artifact


def release_change(artifact: Artifact) -> str | None:
    version = artifact.manifest.rbln_version
    if version == __version__:
        return None
    return f"rbln {version} made the artifact, and this is {__version__}"


def recipe_change(old: Manifest, recipe: Recipe) -> str | None:
    """Names each key that differs, with both of its values."""

    def shown(value: object) -> str:
        return "unset" if value is None else json.dumps(value, ensure_ascii=False)

    changes = [
        f"{key} is {shown(now)} in the recipe and {shown(before)} in the artifact"
        for key, before, now in _differences(old.recipe, recorded_recipe(recipe))
    ]
    return "; ".join(changes) or None


def source_change(old: Provenance, new: Provenance) -> str | None:
    if old.revision != new.revision:
        return f"{new.model} is at commit {new.revision}, and the artifact is of {old.revision}"
    if names := _changed(old.files, new.files):
        return f"{listing(names)} changed in {new.model}"
    for adapter in sorted({*old.adapters, *new.adapters}):
        if names := _changed(old.adapters.get(adapter, {}), new.adapters.get(adapter, {})):
            return f"{listing(names)} changed in adapter '{adapter}'"
    return None


def has_same_weights(old: Manifest, recipe: Recipe, new: Provenance) -> bool:
    keys = set(_changed(old.recipe, recorded_recipe(recipe)))
    names = set(_changed(old.source.files, new.files))
    return keys <= _KEYS_APART_FROM_WEIGHTS and names <= _FILES_APART_FROM_WEIGHTS


def weights_to_keep(old: Manifest | None, new: Manifest) -> dict[str, File]:
    """By role, the files of `old`, which `has_same_weights`, that packing would only repeat."""
    kept: dict[str, File] = {}
    if old is None or any(a.merged for each in (old, new) for a in each.adapters.values()):
        return kept
    for role, module in new.modules.items():
        file = old.files.get(module.path(WEIGHTS)) if role in old.modules else None
        if file and _packing(old, role) == _packing(new, role):
            kept[role] = file
    return kept


def _packing(manifest: Manifest, role: str) -> tuple[object, ...]:
    module = manifest.modules[role]
    # A quantized tower or UNet has some matrices in the dtype.
    dtype = None if role in ("decoder", "text") else manifest.dtype
    if module.budget:  # its size is known only after calibration, and its routers are in the dtype
        return manifest.architecture, module.folder, module.budget.bits, manifest.dtype
    return manifest.architecture, module.folder, module.format, module.weights_bytes, dtype


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key in sorted({*old, *new}) if old.get(key) != new.get(key)]


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yields each dotted key that differs, with its old value and its new one."""
    for key in _changed(old, new):
        before, now = old.get(key), new.get(key)
        inner = []
        if isinstance(before, dict | None) and isinstance(now, dict | None):
            nested = _differences(before or {}, now or {})
            inner = [(f"{key}.{name}", first, second) for name, first, second in nested]
        yield from inner or [(key, before, now)]
