"""Passes one tile through the vendor's vision models."""

import torch
import torch.nn.functional as F

from rbln_cli.errors import RequestError
from rbln_cli.prompt.inputs import Tile
from rbln_cli.targets.npu.run.device import Tensors, VendorModel, family_of, numbered, submodule


def tower_outputs(tower: VendorModel, tile: Tile) -> Tensors:
    """All that a tower on its own gives."""
    options = tower.rbln_config
    pixels = _pixels(tile).to(options.dtype).repeat(options.batch_size, 1, 1, 1)
    if family_of(tower).tower == "depth":
        return {"predicted_depth": tower.model[0](pixels)[0].reshape(-1, 1)}
    interpolates = options.interpolate_pos_encoding
    try:
        result = dict(tower(pixels, return_dict=True, interpolate_pos_encoding=interpolates))
    except IndexError:
        if not options.output_attentions:
            raise
        raise RequestError(
            "this tower was compiled for output_attentions, but over an attention that gives no "
            "attention weights; compile it with `rbln compile`"
        ) from None
    states = numbered("hidden_states", result.pop("hidden_states", None))
    attentions = numbered("attentions", result.pop("attentions", None))
    outputs = {name: torch.atleast_2d(tensor[0]) for name, tensor in (states | result).items()}
    # From [heads, rows, keys] to a row for each query, with its heads side by side.
    return outputs | {name: t[0].transpose(0, 1).flatten(1) for name, t in attentions.items()}


def image_features(model: VendorModel, tile: Tile) -> torch.Tensor:
    """The rows that a multimodal model's tower and projector give its language model."""
    kind = family_of(model).tower
    if kind == "layer_concat":
        return _project_layers(model, tile).float()
    if kind == "patch_grid":
        return _encode_grid(submodule(model, "visual"), tile).float()
    if kind == "patch_positions":
        return _encode_positions(model, tile).float()
    pixels = _pixels(tile)
    if kind == "tile_axis":  # the vendor takes a tile of exact zeros for padding, and drops it
        pixels = pixels[None] if pixels.any() else pixels[None] + 1e-4
    return model.get_image_features(pixels)[0].float()


def _pixels(tile: Tile) -> torch.Tensor:
    return torch.from_numpy(tile.values()).permute(2, 0, 1)[None].contiguous()


def _encode_grid(tower: VendorModel, tile: Tile) -> torch.Tensor:
    """Qwen's row for each token: the last layer's features, and then each deepstack layer's."""
    assert tile.patches and tile.grid
    (rows, columns), size, merge = tile.grid, tile.patches.size, tile.patches.merge
    pixels = torch.from_numpy(tile.values()).view(rows, merge, size, columns, merge, size, 3)
    # A token's patches are consecutive, and each is [3, frames, size, size].
    patches = pixels.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, size, size)
    frames = patches.repeat(1, 1, tower.config.temporal_patch_size, 1, 1).flatten(1)
    try:
        result = tower(frames, torch.tensor([[1, rows * merge, columns * merge]]))
    except ValueError as error:
        if not str(error).startswith("Required seq_len"):
            raise
        raise RequestError(
            f"an image of {columns} by {rows} tokens is too long for the NPU's tower, which pads "
            "each of its windows; crop it, or give the request a lower max_image_tokens"
        ) from None
    return torch.cat([result[0], *result[1]], 1) if isinstance(result, tuple) else result


def _encode_positions(model: VendorModel, tile: Tile) -> torch.Tensor:
    """Gemma 4 takes patches in reading order, each with its column and row, or -1 for padding."""
    assert tile.patches and tile.grid
    size, merge = tile.patches.size, tile.patches.merge
    height, width = (side * merge for side in tile.grid)
    pixels = torch.from_numpy(tile.values()).view(height, size, width, size, 3)
    patches = pixels.transpose(1, 2).reshape(height * width, -1)
    positions = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
    buckets = submodule(model, "vision_tower").rbln_config.get_max_patches()
    padding = (0, 0, 0, min(n for n in buckets if n >= len(patches)) - len(patches))
    return model.get_image_features(
        F.pad(patches, padding)[None], F.pad(positions, padding, value=-1)[None]
    )


def _project_layers(model: VendorModel, tile: Tile) -> torch.Tensor:
    """LLaVA-NeXT's row for each patch, and then its image_newline. The vendor's own method takes
    whole images, and assumes that the tower has a class token."""
    outputs = tower_outputs(submodule(model, "vision_tower"), tile)
    states = [rows for name, rows in outputs.items() if name.startswith("hidden_states.")]
    layers = model.config.vision_feature_layer
    if isinstance(layers, int):
        layers = [layers]
    patches = torch.cat([states[layer] for layer in layers], 1)
    if model.config.vision_feature_select_strategy == "default":
        patches = patches[1:]
    projected = model.model[0](patches[None].to(model.rbln_config.dtype).contiguous())[0]
    return torch.cat([projected, model.image_newline[None]])
