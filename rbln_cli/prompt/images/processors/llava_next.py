"""LLaVA-NeXT (anyres): the whole image, and then a grid of tiles over a padded copy of it."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from rbln_cli.artifact.manifest import Vision
from rbln_cli.prompt.images.processors.base import Image, Side, Tokens
from rbln_cli.prompt.images.processors.clip import ClipProcessor


class LlavaNextProcessor(ClipProcessor, frozen=True, kw_only=True):
    image_grid_pinpoints: Annotated[list[tuple[Side, Side]], Meta(min_length=1)]
    do_pad: bool = True  # pads a batch of images, so it has no effect here

    def check(self, vision: Vision) -> None:
        super().check(vision)
        side = vision.width
        if set(self.size.values() if isinstance(self.size, dict) else [self.size]) != {side}:
            raise ValueError(f"the tower takes {side} by {side} pixels; leave size out")
        if any(length % side for grid in self.image_grid_pinpoints for length in grid):
            raise ValueError(f"each of image_grid_pinpoints must be whole tiles of {side} pixels")

    def preprocess(self, image: Image, vision: Vision, tokens: Tokens) -> tuple[list[Image], str]:
        height, width = self._best_resolution(image)
        x_scale, y_scale = width / image.width, height / image.height
        if x_scale < y_scale:
            resized = self.resize(image, width, min(math.ceil(image.height * x_scale), height))
        else:
            resized = self.resize(image, min(math.ceil(image.width * y_scale), width), height)
        left, top = (width - resized.width) // 2, (height - resized.height) // 2
        side = vision.width
        tiles = [
            resized.crop((x, y, x + side, y + side))  # Pillow pads with black
            for y in range(-top, height - top, side)
            for x in range(-left, width - left, side)
        ]
        text = self.control_tokens(tokens)[0] * len(self.feature_order(image, vision))
        return [self.resize(image, side, side), *tiles], text

    def feature_order(self, image: Image, vision: Vision) -> NDArray[np.int64]:
        """The first tile's patches, and then the grid's line by line, without its padding. Each
        tile's last feature row is the image_newline embedding, which ends every line."""
        patches = vision.tokens_per_tile - 1
        side = math.isqrt(patches)
        down, across = (length // vision.width for length in self._best_resolution(image))
        rows = np.arange((1 + down * across) * vision.tokens_per_tile).reshape(-1, patches + 1)
        cells = rows[1:, :patches].reshape(down, across, side, side).transpose(0, 2, 1, 3)
        lines, columns = down * side, across * side
        grid = cells.reshape(lines, columns)
        if image.width / image.height > columns / lines:
            padding = (lines - int(round(image.height * (columns / image.width), 7))) // 2
            grid = grid[padding : lines - padding]
        else:
            padding = (columns - int(round(image.width * (lines / image.height), 7))) // 2
            grid = grid[:, padding : columns - padding]
        with_newlines = np.pad(grid, ((0, 0), (0, 1)), constant_values=patches)
        return np.concatenate([rows[0, :patches], with_newlines.ravel()])

    def _best_resolution(self, image: Image) -> tuple[int, int]:
        """The grid that keeps the most of the image's pixels, and then has the least padding."""

        def merit(grid: tuple[int, int]) -> tuple[int, int]:
            scale = min(grid[1] / image.width, grid[0] / image.height)
            kept = min(int(image.width * scale) * int(image.height * scale), math.prod(image.size))
            return kept, kept - math.prod(grid)

        return max(self.image_grid_pinpoints, key=merit)
