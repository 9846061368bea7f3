"""Gemma 3: the whole image, and with pan and scan, crops along its longer side."""

import math
from typing import Annotated, Any

from msgspec import Meta

from rbln_cli.artifact.manifest import Vision
from rbln_cli.prompt.images.processors.base import (
    CROP_ADVICE,
    Image,
    ImageProcessor,
    Side,
    Sizes,
    Tokens,
)
from rbln_cli.units import ceil_div


class Gemma3Processor(ImageProcessor, frozen=True, kw_only=True):
    size: Sizes
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Side = 256
    pan_and_scan_max_num_crops: Annotated[int, Meta(ge=1, le=64)] = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2

    @staticmethod
    def default_options(vision: Vision) -> dict[str, Any]:
        return {"size": {"height": vision.width, "width": vision.width}}

    @staticmethod
    def control_tokens(tokens: Tokens) -> list[str]:
        return [
            tokens.get("boi_token", "<start_of_image>"),
            tokens.get("image_token", "<image_soft_token>"),
            tokens.get("eoi_token", "<end_of_image>"),
        ]

    def check(self, vision: Vision) -> None:
        side = vision.width
        if not self.do_resize or self.size not in (side, {"height": side, "width": side}):
            raise ValueError(
                f"the tower takes {side} by {side} pixels; leave size and do_resize out"
            )

    def preprocess(self, image: Image, vision: Vision, tokens: Tokens) -> tuple[list[Image], str]:
        crops = self._crops(image) if self.do_pan_and_scan else []
        tiles = [self.resize(part, vision.width, vision.width) for part in (image, *crops)]
        begin, soft, end = self.control_tokens(tokens)
        text = f"\n\n{begin}{soft * vision.tokens_per_tile}{end}\n\n"
        if crops:
            intro = f"Here is the original image {text} and here are some crops"
            text = f"{intro} to help you see better" + f" {text}" * len(crops)
        return tiles, text

    def advice_for_detail(self, vision: Vision) -> str:
        if self.do_pan_and_scan:
            return CROP_ADVICE
        return f"{CROP_ADVICE}, or put 'image: {{do_pan_and_scan: true}}' in your own recipe"

    def _crops(self, image: Image) -> list[Image]:
        short, long = sorted(image.size)
        count = max(2, min(long // self.pan_and_scan_min_crop_size, math.floor(long / short + 0.5)))
        count = min(count, self.pan_and_scan_max_num_crops)
        step = ceil_div(long, count)
        is_square = long / short < self.pan_and_scan_min_ratio_to_activate
        if is_square or min(step, short) < self.pan_and_scan_min_crop_size:
            return []
        spans = [(start, min(start + step, long)) for start in range(0, long, step)]
        wide = image.width >= image.height
        return [image.crop((a, 0, b, short) if wide else (0, a, short, b)) for a, b in spans]
