"""DPT, for Depth Anything: the whole image, stretched to the tower's size."""

from rbln_cli.artifact.manifest import Vision
from rbln_cli.prompt.images.processors.base import Options
from rbln_cli.prompt.images.processors.siglip import SiglipProcessor


class DptProcessor(SiglipProcessor, frozen=True, kw_only=True):
    keep_aspect_ratio: bool = False

    @staticmethod
    def fit_options(stored: Options, vision: Vision) -> Options:
        changes = {"do_center_crop": False, "keep_aspect_ratio": False}
        return stored | SiglipProcessor.default_options(vision) | changes

    def check(self, vision: Vision) -> None:
        super().check(vision)
        if self.keep_aspect_ratio:
            raise ValueError(
                "a graph has one size, so keep_aspect_ratio cannot hold; set the recipe's "
                "image_size to your images' shape, such as [518, 686]"
            )
