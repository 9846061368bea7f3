"""Finds and reads a pipeline's LoRA, which is one file. Every tensor is used or named."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rbln_cli import lfs
from rbln_cli.artifact.lora import CONFIG, WEIGHTS, Lora, Update
from rbln_cli.artifact.tensors import Array, is_float, read_metadata, to_float32
from rbln_cli.checkpoint import peft
from rbln_cli.checkpoint.files import read_tensors, reading
from rbln_cli.checkpoint.pipeline.lora_names import LayerNames, split_name
from rbln_cli.errors import RecipeError, listing, suggest
from rbln_cli.hub import client as hub
from rbln_cli.models.diffusion.config import UNetConfig
from rbln_cli.progress import Progress
from rbln_cli.textfile import parse_json, read_json

_USUAL_NAMES = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin", *WEIGHTS)
_METADATA_KEY = "lora_adapter_metadata"  # under which diffusers saves PEFT's config
_UNREAD = "text_encoder.projection"  # kohya's scripts can train it for XL


def fetch_lora(location: hub.Location, weight_name: str | None, progress: Progress) -> Path:
    """`location` is the file itself, or a folder or a repository that holds it."""
    path = Path(location.name)
    if path.is_absolute() and path.is_file():
        if weight_name not in (None, path.name):
            raise RecipeError(f"{path} is a file, so it has no {weight_name}; remove weight_name")
        return path
    found = hub.list_files(location, progress)
    files = [name for name in found.names if name.endswith((".safetensors", ".bin"))]
    if weight_name and weight_name not in files:
        raise RecipeError(f"{location.name} has no {weight_name}; {suggest(weight_name, files)}")
    usual = [name for name in _USUAL_NAMES if name in files][:1]
    candidates = [weight_name] if weight_name else usual or files
    if not candidates:
        raise RecipeError(f"{location.name} is not a LoRA: it has no .safetensors file")
    if len(candidates) > 1:
        raise RecipeError(
            f"{location.name} has several files of weights, {listing(files, 10)}; choose one with "
            "the adapter's weight_name, or name each part of one LoRA as an adapter of its own"
        )
    (name,) = candidates
    beside = name.replace(Path(name).name, CONFIG)
    names = [name, beside] if Path(name).name in WEIGHTS and beside in found.names else [name]
    return found.download(names, progress).path / name


def peft_role(path: Path, names: Iterable[str]) -> str:
    """PEFT saves one module's adapter, and does not say whose. A folder's name tells XL's apart."""
    if not any("encoder.layers." in name for name in names):
        return "unet"
    return "text_encoder_2" if path.parent.name == "text_encoder_2" else "text_encoder"


def read_lora(
    name: str, path: Path, shapes: Mapping[str, tuple[int, ...]], unet: UNetConfig, factor: float
) -> Lora:
    """`shapes` are those of the pipeline's matrices and convolutions, by our name for the layer."""

    def refuse(cause: str) -> RecipeError:
        return RecipeError(f"adapter '{name}' {cause}")

    tensors, settings = _open(path)
    names = {key: split_name(key) for key in tensors}
    if others := [key for key, parts in names.items() if parts is None]:
        raise refuse(
            f"has tensors that are not those of a plain LoRA: {listing(others, 3)}; DoRA, LoHa, "
            "LoKr and embeddings are not supported, so merge it into the pipeline with its trainer"
        )
    if not tensors:
        raise refuse("has no tensors; save it again")
    layer_names = LayerNames([*shapes, _UNREAD], unet)
    role = peft_role(path, tensors)
    layers = {key: layer_names.find(parts[0], role) for key, parts in names.items() if parts}
    if unknown := [key for key, layer in layers.items() if layer is None]:
        raise refuse(
            f"changes layers that this pipeline lacks: {listing(unknown, 3)}; check that it was "
            "trained on this version of Stable Diffusion"
        )
    by_layer: dict[str, dict[str, Array]] = {}
    for key, parts in names.items():
        assert parts
        found = by_layer.setdefault(str(layers[key]), {})
        if parts[1] in found:
            raise refuse(f"holds {key} twice, under two names; save it again")
        found[parts[1]] = tensors[key]

    updates, notes = {}, []
    if len(by_layer) > 1 and _UNREAD in by_layer:
        del by_layer[_UNREAD]
        notes.append(f"Adapter '{name}' changes {_UNREAD} too, which no image depends on")
    for layer, found in by_layer.items():
        if layer == _UNREAD:
            raise refuse(f"changes only {layer}, which no image depends on; remove it")
        if not {"down", "up"} <= found.keys():
            raise refuse(f"lacks one of the two matrices for {layer}; save it again")
        down, up = found["down"], found["up"]
        if not _fits(down, up, shapes[layer]):
            raise refuse(
                f"does not fit this pipeline: for {layer}, which is {list(shapes[layer])}, it has "
                f"{list(down.shape)} and {list(up.shape)}; use the model that it was trained on"
            )
        config = _config_for(layer, settings)
        if cause := peft.unsupported_config(config):
            raise refuse(f"{cause}; fuse it with diffusers, and compile the result")
        try:
            scale = _scale(layer, len(down), found.get("alpha"), config)
        except (re.error, ArithmeticError, AttributeError, TypeError, ValueError) as error:
            raise refuse(f"has a bad rank, alpha or pattern for {layer}: {error}") from None
        down, up = down.reshape(len(down), -1), up.reshape(len(up), -1)
        updates[layer] = Update(down, up, scale * factor)
        if not updates[layer].is_finite:
            raise refuse(f"holds NaN or infinity for {layer}; train or download it again")
    return Lora(updates, name, notes=notes)


def _open(path: Path) -> tuple[dict[str, Array], dict[str, Any]]:
    """The tensors, and any of PEFT's settings, whose keys may start with a role."""
    _, *config = peft.lora_files(path)
    lfs.refuse_pointers([path], RecipeError)
    tensors = read_tensors(path)
    with reading(path):
        metadata = read_metadata(path) if path.suffix == ".safetensors" else {}
    if config:
        return tensors, read_json(config[0], 1 << 24, RecipeError)
    stored = metadata.get(_METADATA_KEY, "{}")
    return tensors, parse_json(stored, f"the metadata of {path}", RecipeError)


def _config_for(layer: str, settings: dict[str, Any]) -> dict[str, Any]:
    prefix = f"{layer.partition('.')[0]}."
    own = {
        key: value for key, value in settings.items() if key.startswith(prefix) or "." not in key
    }
    return {key.removeprefix(prefix): value for key, value in own.items()}


def _fits(down: Array, up: Array, shape: tuple[int, ...]) -> bool:
    """A convolution of one pixel may stand for a linear, and a linear for it."""
    if not (down.ndim > 1 and up.ndim > 1 and down.size and is_float(down) and is_float(up)):
        return False
    rank = len(down)
    takes_inputs = down.shape[1] == shape[1] and down.size == rank * math.prod(shape[1:])
    return takes_inputs and up.shape[:2] == (shape[0], rank) and up.size == shape[0] * rank


def _scale(layer: str, rank: int, alpha: Array | None, config: dict[str, Any]) -> float:
    if alpha is not None:
        return to_float32(alpha).item() / rank
    if not config:
        return 1.0
    role, _, module = layer.partition(".")
    module = module if role == "unet" else f"text_model.{module}"
    return peft.lora_scale(config, module, rank)
