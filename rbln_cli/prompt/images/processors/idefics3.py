"""Idefics3 and SmolVLM: a grid of tiles over the enlarged image, and then the whole image."""

from typing import Any

from rbln_cli.artifact.manifest import Vision
from rbln_cli.prompt.images.processors.base import (
    CROP_ADVICE,
    Image,
    ImageProcessor,
    Resample,
    Side,
    Tokens,
)
from rbln_cli.units import round_up


class Idefics3Processor(ImageProcessor, frozen=True, kw_only=True):
    resample: Resample = 1
    size: dict[str, Side]
    max_image_size: dict[str, Side]
    do_image_splitting: bool = True
    do_pad: bool = True  # tiles are all one size, so there is never anything to pad

    @staticmethod
    def default_options(vision: Vision) -> dict[str, Any]:
        side = vision.width
        return {"size": {"longest_edge": 4 * side}, "max_image_size": {"longest_edge": side}}

    @staticmethod
    def control_tokens(tokens: Tokens) -> list[str]:
        return ["<image>", "<fake_token_around_image>", "<end_of_utterance>"]

    def check(self, vision: Vision) -> None:
        if self.max_image_size != {"longest_edge": vision.width}:
            raise ValueError(f"the tower needs max_image_size: {{longest_edge: {vision.width}}}")
        if set(self.size) not in ({"longest_edge"}, {"height", "width"}):
            raise ValueError("size takes longest_edge, or height and width")

    def preprocess(self, image: Image, vision: Vision, tokens: Tokens) -> tuple[list[Image], str]:
        image_token, fake, _ = self.control_tokens(tokens)
        side, tile = vision.width, image_token * vision.tokens_per_tile
        if self.do_resize:
            image = self.resize(image, *self._resized_size(image))
        tiles, text = [], ""
        if self.do_image_splitting:
            long, short = _fit(image.size, round_up(max(image.size), side))
            image = self.resize(image, *_oriented(image, long, round_up(max(short, 1), side)))
        if self.do_image_splitting and image.size != (side, side):
            for row, y in enumerate(range(0, image.height, side), 1):
                for column, x in enumerate(range(0, image.width, side), 1):
                    tiles.append(image.crop((x, y, x + side, y + side)))
                    text += f"{fake}<row_{row}_col_{column}>{tile}"
                text += "\n"
            text += "\n"
        return [*tiles, self.resize(image, side, side)], f"{text}{fake}<global-img>{tile}{fake}"

    def advice_for_detail(self, vision: Vision) -> str:
        if self.do_image_splitting:
            return f"{CROP_ADVICE}, or compile with a larger 'image: {{size: {{longest_edge: N}}}}'"
        return f"{CROP_ADVICE}, or put 'image: {{do_image_splitting: true}}' in your own recipe"

    def _resized_size(self, image: Image) -> tuple[int, int]:
        if "longest_edge" not in self.size:
            return self.size["width"], self.size["height"]
        long, short = _fit(image.size, self.size["longest_edge"])
        size = _oriented(image, long, max(1, short + short % 2))
        if long > 4096:
            long, short = _fit(size, 4096)
            size = _oriented(image, long, max(1, short))
        return size


def _fit(size: tuple[int, int], long: int) -> tuple[int, int]:
    """The long and the short side after scaling, rounded as transformers rounds them."""
    ratio = size[0] / size[1]
    return long, int(long / ratio if ratio >= 1 else long * ratio)


def _oriented(image: Image, long: int, short: int) -> tuple[int, int]:
    return (long, short) if image.width >= image.height else (short, long)
