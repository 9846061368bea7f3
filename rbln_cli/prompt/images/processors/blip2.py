"""BLIP-2: SigLIP's steps, and the image's tokens come before the BOS token."""

from rbln_cli.artifact.manifest import Vision
from rbln_cli.prompt.images.processors.base import Channels, Image, Tokens
from rbln_cli.prompt.images.processors.clip import CLIP_MEAN, CLIP_STD
from rbln_cli.prompt.images.processors.siglip import SiglipProcessor


class Blip2Processor(SiglipProcessor, frozen=True, kw_only=True):
    image_mean: Channels = CLIP_MEAN
    image_std: Channels = CLIP_STD

    def preprocess(self, image: Image, vision: Vision, tokens: Tokens) -> tuple[list[Image], str]:
        tiles, text = super().preprocess(image, vision, tokens)
        return tiles, text + tokens.get("bos_token", "")
