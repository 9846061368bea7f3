"""CLIP: SigLIP's steps, with the center crop on by default and OpenAI's mean and deviation."""

from rbln_cli.artifact.manifest import Vision
from rbln_cli.prompt.images.processors.base import Channels, Options, final_size
from rbln_cli.prompt.images.processors.siglip import SiglipProcessor

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class ClipProcessor(SiglipProcessor, frozen=True, kw_only=True):
    image_mean: Channels = CLIP_MEAN
    image_std: Channels = CLIP_STD
    do_center_crop: bool = True

    @staticmethod
    def default_options(vision: Vision) -> Options:
        crop = {"height": vision.height, "width": vision.width}
        return {"size": {"shortest_edge": max(crop.values())}, "crop_size": crop}

    @staticmethod
    def fit_options(stored: Options, vision: Vision) -> Options:
        if final_size({"do_center_crop": True} | stored) == (vision.height, vision.width):
            return stored
        kind = ClipProcessor if stored.get("do_center_crop", True) else SiglipProcessor
        return stored | kind.default_options(vision)
