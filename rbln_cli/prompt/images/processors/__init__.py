"""The registry of image processors, each of which cuts an image into a vision tower's tiles."""

import msgspec
import numpy as np

from rbln_cli.artifact.manifest import Vision
from rbln_cli.errors import suggest
from rbln_cli.prompt.images.processors import (
    blip2,
    clip,
    dpt,
    gemma3,
    gemma4,
    idefics3,
    llava_next,
    qwen_vl,
    siglip,
)
from rbln_cli.prompt.images.processors.base import ImageProcessor, Options, PatchProcessor, Tokens

IMAGE_PROCESSORS: dict[str, type[ImageProcessor]] = {
    "blip2": blip2.Blip2Processor,
    "clip": clip.ClipProcessor,
    "colpali": siglip.SiglipProcessor,
    "dpt": dpt.DptProcessor,
    "gemma3": gemma3.Gemma3Processor,
    "gemma4": gemma4.Gemma4Processor,
    "idefics3": idefics3.Idefics3Processor,
    "llava_next": llava_next.LlavaNextProcessor,
    "qwen_vl": qwen_vl.QwenVlProcessor,
    "siglip": siglip.SiglipProcessor,
}


def make_image_processor(vision: Vision, options: Options) -> ImageProcessor:
    """Raises ValueError if the options are malformed or do not suit the tower."""
    if vision.processor not in IMAGE_PROCESSORS:
        raise ValueError(f"the processor '{vision.processor}' is unknown")
    kind = IMAGE_PROCESSORS[vision.processor]
    if issubclass(kind, PatchProcessor) != bool(vision.patches):
        raise ValueError(f"the processor '{vision.processor}' does not suit the tower")
    options = {key: value for key, value in options.items() if value is not None}
    image_processor = msgspec.convert(kind.default_options(vision) | options, kind, strict=False)
    image_processor.check(vision)
    if not np.all(np.abs(image_processor.image_std) > 0):
        raise ValueError("image_std cannot be 0")
    return image_processor


def resolve_options(vision: Vision, stored: Options, overrides: Options) -> Options:
    """The checkpoint's options under the recipe's, with the defaults written out."""
    kind = IMAGE_PROCESSORS[vision.processor]
    stored = kind.fit_options(stored, vision)
    for key in overrides:
        if key not in kind.__struct_fields__:
            raise ValueError(f"unknown option '{key}'; {suggest(key, kind.__struct_fields__)}")
    return stored | msgspec.to_builtins(make_image_processor(vision, stored | overrides))


def control_tokens(vision: Vision, tokens: Tokens) -> list[str]:
    has_image_tokens = vision.image_token_id is not None
    return IMAGE_PROCESSORS[vision.processor].control_tokens(tokens) if has_image_tokens else []
