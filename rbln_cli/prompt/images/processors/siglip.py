"""SigLIP: one tile, resized to the tower's size, or to a larger one and then center-cropped."""

from msgspec.structs import asdict

from rbln_cli.artifact.manifest import Vision
from rbln_cli.prompt.images.processors.base import (
    Image,
    ImageProcessor,
    Options,
    Resample,
    Sizes,
    Tokens,
    final_size,
)

MAX_RESIZED_PIXELS = 1 << 24


class SiglipProcessor(ImageProcessor, frozen=True, kw_only=True):
    resample: Resample = 3
    size: Sizes
    do_center_crop: bool = False
    crop_size: Sizes | None = None

    @staticmethod
    def default_options(vision: Vision) -> Options:
        return {"size": {"height": vision.height, "width": vision.width}}

    @staticmethod
    def fit_options(stored: Options, vision: Vision) -> Options:
        if final_size(stored) == (vision.height, vision.width):
            return stored
        return stored | SiglipProcessor.default_options(vision) | {"do_center_crop": False}

    def check(self, vision: Vision) -> None:
        keys = set(self.size) if isinstance(self.size, dict) else {"shortest_edge"}
        if keys not in ({"shortest_edge"}, {"height", "width"}):
            raise ValueError("size takes shortest_edge, or height and width")
        is_fixed = self.do_resize or self.do_center_crop
        if not is_fixed or final_size(asdict(self)) != (vision.height, vision.width):
            raise ValueError(
                f"the tower takes {vision.height} by {vision.width} pixels; leave size, crop_size "
                "and do_resize out, or set the recipe's image_size"
            )

    def preprocess(self, image: Image, vision: Vision, tokens: Tokens) -> tuple[list[Image], str]:
        width, height = self._resized_size(image) if self.do_resize else image.size
        left, top = (width - vision.width) // 2, (height - vision.height) // 2
        right, bottom = left + vision.width, top + vision.height
        if width * height <= MAX_RESIZED_PIXELS or min(left, top) < 0:
            tile = self.resize(image, width, height).crop((left, top, right, bottom))
        else:  # a very thin image: only its middle is enlarged
            x, y = image.width / width, image.height / height
            middle = (left * x, top * y, min(image.width, right * x), min(image.height, bottom * y))
            tile = image.resize((vision.width, vision.height), self.resample, middle)
        return [tile], self.control_tokens(tokens)[0] * vision.tokens_per_tile

    def _resized_size(self, image: Image) -> tuple[int, int]:
        if isinstance(self.size, dict) and "height" in self.size:
            return self.size["width"], self.size["height"]
        short = self.size if isinstance(self.size, int) else self.size["shortest_edge"]
        long = int(short * max(image.size) / min(image.size)) if self.do_center_crop else short
        return (short, long) if image.width <= image.height else (long, short)
