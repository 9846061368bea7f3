"""Gemma 4: an image keeps its shape, and is scaled up or down to fill a budget of tokens."""

import math
from typing import ClassVar, Literal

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

BUDGETS = (70, 140, 280, 560, 1120)  # those that it was trained with


class Gemma4Processor(PatchProcessor, frozen=True, kw_only=True):
    min_budget: ClassVar[int] = BUDGETS[0]

    resample: Resample = 3
    do_normalize: bool = False
    image_mean: Channels = 0.0
    image_std: Channels = 1.0
    patch_size: Side = 16
    pooling_kernel_size: Side = 3
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280

    @staticmethod
    def default_options(vision: Vision) -> Options:
        return {}

    @staticmethod
    def control_tokens(tokens: Tokens) -> list[str]:
        return [
            tokens.get("image_token", "<|image|>"),
            tokens.get("boi_token", "<|image>"),
            tokens.get("eoi_token", "<image|>"),
        ]

    def check(self, vision: Vision) -> None:
        if not self.do_resize or self.patch_size * self.pooling_kernel_size != vision.width:
            raise ValueError(
                f"the tower needs do_resize, and patch_size times pooling_kernel_size to be "
                f"{vision.width}"
            )

    def own_budget(self) -> int:
        return self.max_soft_tokens

    def fit_budget(self, max_tokens: int) -> int:
        return max(budget for budget in BUDGETS if budget <= max_tokens)

    def grid(self, image: Image, side: int, budget: int) -> tuple[int, int]:
        width, height = image.size
        growth = math.sqrt(budget * side**2 / (height * width))
        rows, columns = (math.floor(growth * n / side) for n in (height, width))
        if not rows:
            return 1, min(width // height, budget)
        return (rows, columns) if columns else (min(height // width, budget), 1)

    def text(self, count: int, tokens: Tokens) -> str:
        image, begin, end = self.control_tokens(tokens)
        return begin + image * count + end
