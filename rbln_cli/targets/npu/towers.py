"""Passes one tile through the vendor's vision models."""

from typing import Any

import torch

from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.errors import RequestError
from rbln_cli.prompt.record import Tile
from rbln_cli.targets.npu.device import Tensors, numbered, submodule


def encode_image(tower: Any, tile: Tile) -> Outputs:
    """All that a tower on its own gives."""
    return {name: rows.float().numpy() for name, rows in _look(tower, tile).items()}


def image_features(model: Any, tile: Tile) -> Floats:
    """The rows that a tile gives a language model."""
    name, pixels = type(model).__name__, _pixels(tile)
    if name.startswith("RBLNLlavaNext"):
        return _llava_rows(model, tile).float().numpy()
    if name.startswith("RBLNIdefics3"):  # it has an axis of tiles, and drops one of exact zeros
        pixels = pixels[None] if pixels.any() else pixels[None] + 1e-4
    return model.get_image_features(pixels)[0].float().numpy()


def _pixels(tile: Tile) -> torch.Tensor:
    return torch.from_numpy(tile.values()).permute(2, 0, 1)[None].contiguous()


def _look(tower: Any, tile: Tile) -> Tensors:
    options = tower.rbln_config
    pixels = _pixels(tile).to(options.dtype).repeat(options.batch_size, 1, 1, 1)
    if type(tower).__name__.startswith("RBLNDepthAnything"):
        return {"predicted_depth": tower.model[0](pixels)[0].reshape(-1, 1)}
    resized = options.interpolate_pos_encoding
    try:
        found = dict(tower(pixels, return_dict=True, interpolate_pos_encoding=resized))
    except IndexError:
        if not options.output_attentions:
            raise
        raise RequestError(
            "this tower was compiled for output_attentions, but over an attention that gives no "
            "attention weights; compile it with `rbln compile`"
        ) from None
    states = numbered("hidden_states", found.pop("hidden_states", None))
    weights = numbered("attentions", found.pop("attentions", None))
    # From [heads, rows, keys] to a row for each query, with its heads side by side.
    by_row = {name: layer[0].transpose(0, 1).flatten(1) for name, layer in weights.items()}
    return {name: torch.atleast_2d(own[0]) for name, own in (states | found).items()} | by_row


def _llava_rows(model: Any, tile: Tile) -> torch.Tensor:
    """Each patch's, and then the one that ends a line. The vendor's own method takes whole
    images, and assumes that the tower has a class token."""
    config, found = model.config, _look(submodule(model, "vision_tower"), tile)
    states = [rows for name, rows in found.items() if name.startswith("hidden_states.")]
    chosen = config.vision_feature_layer
    joined = torch.cat([states[i] for i in ([chosen] if isinstance(chosen, int) else chosen)], 1)
    patches = joined[1:] if config.vision_feature_select_strategy == "default" else joined
    projected = model.model[0](patches[None].to(model.rbln_config.dtype).contiguous())[0]
    return torch.cat([projected, model.image_newline[None]])
