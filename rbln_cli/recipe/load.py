"""Finds a recipe and resolves it for one target.

Later layers win: the top of the file, its `language_model:`, its section for the target, then each
`--set`. A null removes what an earlier layer set.
"""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec

from rbln_cli.errors import RecipeError, suggest
from rbln_cli.hub.client import folder_or_hub_id
from rbln_cli.recipe.reader import read_assignment, read_yaml
from rbln_cli.recipe.schema import BASE_NAMES, Recipe, RecipeFile, TargetName
from rbln_cli.textfile import read_text, user_path
from rbln_cli.units import parse_budget

MAX_RECIPE_CHARACTERS = 256_000
_ALIASES = {"tensor_parallel_size": "num_devices", "vision_model": "vision_tower"}

Layer = dict[str, Any]


def shipped_recipes() -> dict[str, Path]:
    here = Path(__file__).parent
    folder = here / "shipped" if (here / "shipped").is_dir() else here.parents[1] / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_recipe(name: str | os.PathLike[str]) -> Path:
    """A recipe file, or else the shipped recipe of that name."""
    path, shipped = user_path(name, RecipeError), shipped_recipes()
    stem = str(name).removesuffix(".yaml")
    if path.is_file() and path.suffix in (".safetensors", ".bin"):
        raise RecipeError(f"{path} is only a checkpoint's weights; name its folder, {path.parent}")
    if path.exists() and not path.is_dir():
        return path
    if stem in shipped:
        return shipped[stem]
    if path.is_dir():
        raise RecipeError(f"{path} is a folder; a recipe is a YAML file with 'model: {path}'")
    raise RecipeError(
        f"there is no file {path}, and no shipped recipe of that name; {suggest(stem, shipped)}"
    )


def load_recipe(
    path: Path,
    assignments: Sequence[str] = (),
    auto: Callable[[], str] = lambda: "cpu",
    text: str | None = None,
) -> Recipe:
    """`auto` picks the target when the recipe does not. `text` stands for the file's."""
    text = text or read_text(path, MAX_RECIPE_CHARACTERS, RecipeError)
    sources = [(read_yaml(text, str(path), RecipeFile), path.absolute().parent)]
    sources += [(read_assignment(item, RecipeFile), Path.cwd()) for item in assignments]

    targets = [source["target"] for source, _ in sources if "target" in source]
    target = targets[-1] if targets and targets[-1] in get_args(TargetName) else auto()
    merged: Layer = {}
    try:
        for source, folder in sources:
            for layer in (source, (source.get("targets") or {}).get(target) or {}):
                layer = _resolve_paths(_resolve_aliases(layer), folder)
                # Both keys size the KV cache, so a layer that sets one unsets the other.
                if layer.get("memory_budget") and layer.get("kvcache_num_blocks"):
                    raise ValueError("give kvcache_num_blocks or memory_budget, not both")
                if layer.get("memory_budget"):
                    merged.pop("kvcache_num_blocks", None)
                if layer.get("kvcache_num_blocks"):
                    merged.pop("memory_budget", None)
                merged = _merge(merged, layer)
        _check(merged)
        _normalize_sizes(merged)
        merged.setdefault("output", str(Path.cwd() / "artifacts" / path.stem))
        return msgspec.convert(merged | {"target": target}, Recipe)
    except ValueError as error:  # msgspec's errors too
        raise RecipeError(f"{path}: {error}") from None


def _merge(below: Layer, above: Layer) -> Layer:
    merged = dict(below)
    for key, value in above.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            earlier = merged.get(key)
            earlier = _without_conflicts(key, earlier, value) if isinstance(earlier, dict) else {}
            merged[key] = _merge(earlier, value)
        else:
            merged[key] = value
    return merged


def _without_conflicts(section: str, below: Layer, above: Layer) -> Layer:
    """`weights` and `bits` both choose the weights' format, so setting one unsets the other."""
    exclusive = ("weights", "bits") if section == "quantization" else ()
    if not any(above.get(key) for key in exclusive):
        return below
    return {key: value for key, value in below.items() if key not in exclusive}


def _resolve_aliases(source: Layer) -> Layer:
    """Rewrites optimum-rbln's keys and sections as ours."""
    layer = {key: value for key, value in source.items() if key not in ("target", "targets")}
    for section in ("vlm", "language_model", "text_model"):
        for key, value in (layer.pop(section, None) or {}).items():
            both_mappings = isinstance(value, dict) and isinstance(layer.get(key), dict)
            layer[key] = (
                _without_conflicts(key, layer[key], value) | value if both_mappings else value
            )
    for alias, key in _ALIASES.items():
        if alias in layer:
            value = layer.pop(alias)
            if layer.setdefault(key, value) != value:
                raise ValueError(f"{alias} is another name for {key}, and they differ; keep one")
    for key in ("image_size", "interpolate_pos_encoding"):
        if key in (layer.get("vision_tower") or {}):
            layer[key] = layer["vision_tower"].pop(key)
    if layer.get("adapters"):
        layer["adapters"] = {
            name: {"path": entry} if isinstance(entry, str) else entry
            for name, entry in layer["adapters"].items()
        }
    entries = (layer.get("lora_config") or {}).pop("adapters", None) or []
    for entry in sorted(filter(None, entries), key=lambda entry: entry.get("lora_int_id") or 0):
        name = entry.get("lora_name")
        adapters = layer.get("adapters") or {}
        if not name or not entry.get("lora_path"):
            raise ValueError("each of lora_config.adapters needs lora_name and lora_path")
        if name in adapters:
            raise ValueError(f"two adapters are called '{name}'; rename one")
        adapter = {"path": entry["lora_path"], "scaling_factor": entry.get("scaling_factor")}
        layer["adapters"] = adapters | {name: adapter}
    return layer


def _resolve_paths(layer: Layer, folder: Path) -> Layer:
    for key in ("output", "cache_dir"):
        if layer.get(key):
            layer[key] = os.path.normpath(folder / user_path(layer[key], RecipeError))
    if layer.get("model"):
        layer["model"] = folder_or_hub_id(layer["model"], folder)
    for adapter in (layer.get("adapters") or {}).values():
        if adapter and adapter.get("path"):
            adapter["path"] = folder_or_hub_id(adapter["path"], folder)
    return layer


def _normalize_sizes(recipe: Layer) -> None:
    if isinstance(lengths := recipe.get("max_seq_len"), list):
        if not lengths or None in lengths:
            raise ValueError("max_seq_len takes a length, or a list of them")
        recipe |= {"max_seq_len": max(lengths), "buckets": sorted(set(lengths))}
    if isinstance(size := recipe.get("image_size"), int):
        recipe["image_size"] = [size, size]
    elif size is not None and len(size) != 2:
        raise ValueError("image_size takes a side, or [height, width]")


def _check(recipe: Layer) -> None:
    if "model" not in recipe:
        raise ValueError("it names no model; add 'model: <hub id or folder>'")
    if {"weights", "bits"} <= recipe.get("quantization", {}).keys():
        raise ValueError("give quantization.weights or quantization.bits, not both")
    if "memory_budget" in recipe:
        try:
            parse_budget(recipe["memory_budget"], 1)
        except ValueError as error:
            raise ValueError(f"memory_budget: {error}") from None
    for name, adapter in recipe.get("adapters", {}).items():
        if name in BASE_NAMES:
            raise ValueError(f"'{name}' stands for the model with no adapter; rename the adapter")
        if not re.fullmatch(r"\w[\w. +-]{0,63}", name):
            raise ValueError(f"'{name}' cannot name an adapter; use letters, digits, '-' and '_'")
        if "path" not in adapter:
            raise ValueError(f"adapter '{name}' has no path; give it a PEFT folder or hub id")
