"""Settles the size of the images that a vision tower takes, which every target shares."""

import math

from rbln_cli.checkpoint.assets import image_settings
from rbln_cli.checkpoint.processor_config import stored_image_settings
from rbln_cli.checkpoint.source import Source
from rbln_cli.errors import RecipeError
from rbln_cli.models.family import PatchEncoder, TorchModel
from rbln_cli.prompt.images.processors import make_image_processor
from rbln_cli.prompt.images.processors.base import PatchProcessor, final_size
from rbln_cli.recipe.schema import Recipe

# A tower that takes any shape has room for this many tokens, unless the recipe asks for more.
USUAL_IMAGE_TOKENS = 4096


def resize_tower(recipe: Recipe, source: Source, model: TorchModel) -> None:
    """Gives the tower the recipe's image size or, if it takes any, the image processor's."""
    if model.vision is None:
        return
    if isinstance(model.vision, PatchEncoder):
        _set_image_budget(recipe, source, model, model.vision)
        return
    size, tower = recipe.image_size, model.vision.tower
    if size is None and model.interpolation == "always":
        size = final_size(stored_image_settings(source) | (recipe.image or {}))
    if size is None or size == tower.size:
        return
    trained = "{} by {}".format(*tower.size)
    if model.interpolation == "never":
        raise RecipeError(f"this model's tower takes {trained} pixels; leave image_size out")
    if model.interpolation == "when asked" and not recipe.interpolate_pos_encoding:
        raise RecipeError(
            f"this tower was trained on {trained} pixels; for another image_size, set "
            "interpolate_pos_encoding: true"
        )
    patch = tower["patches"].size
    if min(size) < patch or (predicts_pixels(model) and any(side % patch for side in size)):
        valid = [max(patch, round(side / patch) * patch) for side in size]
        raise RecipeError(f"image_size must be whole patches of {patch} pixels, such as {valid}")
    model.resize_tower(size)


def _set_image_budget(
    recipe: Recipe, source: Source, model: TorchModel, tower: PatchEncoder
) -> None:
    """By default an image leaves half of the context for text."""
    assert model.decoder
    if recipe.image_size:
        raise RecipeError(
            "this model's images keep their own shape; set max_image_tokens, not image_size"
        )
    options = recipe.image or {}
    own_keys: list[str] = [key for key in ("max_pixels", "max_soft_tokens") if key in options]
    if isinstance(options.get("size"), dict) and "longest_edge" in options["size"]:
        own_keys.append("size.longest_edge")
    if recipe.max_image_tokens and own_keys:
        raise RecipeError(
            f"max_image_tokens and image.{own_keys[0]} both limit an image's size; keep only "
            "max_image_tokens"
        )
    processor = make_image_processor(tower.spec, image_settings(source, recipe, tower.spec))
    assert isinstance(processor, PatchProcessor)
    length = recipe.max_seq_len or model.decoder.config.max_positions
    least, limit = processor.min_budget, tower.token_limit or math.inf
    room = max(least, min(USUAL_IMAGE_TOKENS, length, tower.token_limit or length))
    default = recipe.max_image_tokens or max(least, min(processor.own_budget(), room, length // 2))
    if default < least:
        raise RecipeError(f"max_image_tokens must be {least} or more for this model")
    if recipe.max_image_tokens and processor.fit_budget(default) >= length:
        model.notes.append(
            f"An image of max_image_tokens {default} would not fit max_seq_len {length}, and its "
            "prompt would be refused; lower the first, or raise the second"
        )
    if processor.fit_budget(default) > limit:
        raise RecipeError(
            f"an image of more tokens than this model's sliding window is not supported; set "
            f"max_image_tokens to {limit} or less"
        )
    tower.set_budget(processor.fit_budget(default), processor.fit_budget(max(default, room)))


def predicts_pixels(model: TorchModel) -> bool:
    """Whether the model has a dense prediction (DPT) head, which gives a value for each pixel."""
    return model.vision is not None and model.vision.spec.processor == "dpt"
