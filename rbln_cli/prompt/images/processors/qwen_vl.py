"""The Qwen models: an image keeps its size, to the nearest token, within limits on its area."""

import math
from typing import Annotated

from msgspec import Meta, field

from rbln_cli.artifact.manifest import Vision
from rbln_cli.prompt.images.processors.base import (
    Channels,
    Image,
    Options,
    PatchProcessor,
    Resample,
    Side,
    Tokens,
)
from rbln_cli.prompt.images.processors.clip import CLIP_MEAN, CLIP_STD

Area = Annotated[int, Meta(ge=1, le=1 << 40)]


class QwenVlProcessor(PatchProcessor, frozen=True, kw_only=True):
    resample: Resample = 3
    image_mean: Channels = CLIP_MEAN
    image_std: Channels = CLIP_STD
    size: dict[str, Area] = field(default_factory=dict)  # its two "edges" are in fact areas
    min_pixels: Area | None = None  # these two override `size`
    max_pixels: Area | None = None
    patch_size: Side
    merge_size: Side
    temporal_patch_size: Side = 2

    @staticmethod
    def default_options(vision: Vision) -> Options:
        assert vision.patches
        return {"patch_size": vision.patches.size, "merge_size": vision.patches.merge}

    @staticmethod
    def control_tokens(tokens: Tokens) -> list[str]:
        image = tokens.get("image_token", "<|image_pad|>")
        return [image, "<|vision_start|>", "<|vision_end|>"]

    def check(self, vision: Vision) -> None:
        assert vision.patches
        size, merge = vision.patches.size, vision.patches.merge
        if not self.do_resize or (self.patch_size, self.merge_size) != (size, merge):
            raise ValueError(f"the tower needs patch_size {size}, merge_size {merge} and do_resize")

    @property
    def _areas(self) -> tuple[int, int]:
        least = self.min_pixels or self.size.get("shortest_edge", 56 * 56)
        return least, self.max_pixels or self.size.get("longest_edge", 28 * 28 * 1280)

    def own_budget(self) -> int:
        return max(1, self._areas[1] // (self.patch_size * self.merge_size) ** 2)

    def areas(self, budget: int) -> tuple[int, int]:
        """The least and the most pixels of a resized image."""
        least, most = self._areas
        if budget != self.own_budget():
            most = budget * (self.patch_size * self.merge_size) ** 2
        return min(least, most), most

    def grid(self, image: Image, side: int, budget: int) -> tuple[int, int]:
        width, height = image.size
        least, most = self.areas(budget)
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > most:
            shrink = math.sqrt(height * width / most)
            rows, columns = (max(1, math.floor(n / shrink / side)) for n in (height, width))
        elif rows * columns * side**2 < least:
            growth = math.sqrt(least / (height * width))
            rows, columns = (math.ceil(n * growth / side) for n in (height, width))
        # transformers' rounding can pass a small budget, which here is a firm limit.
        while rows * columns > budget:
            rows, columns = (rows - 1, columns) if rows > columns else (rows, columns - 1)
        return rows, columns

    def text(self, count: int, tokens: Tokens) -> str:
        return self.control_tokens(tokens)[0] * count
