"""How the chat families cut an image into tiles, and the text that stands for them in a prompt."""

import math
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from rbln_cli.artifact.manifest import Vision
from rbln_cli.errors import suggest
from rbln_cli.prompt.images.processor import Blip2, Clip, Dpt, ImageProcessor, Side, Siglip, Tokens
from rbln_cli.units import ceil_div, round_up

if TYPE_CHECKING:
    from PIL.Image import Image


class Gemma3(ImageProcessor, frozen=True, kw_only=True):
    size: dict[str, Side] | Side
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Side = 256
    pan_and_scan_max_num_crops: Annotated[int, Meta(ge=1, le=64)] = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2

    @staticmethod
    def defaults(vision: Vision) -> dict[str, Any]:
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
        if not self.do_resize or self.size not in (side, self.defaults(vision)["size"]):
            raise ValueError(
                f"the tower takes {side} by {side} pixels; leave size and do_resize out"
            )

    def cut(self, image: "Image", vision: Vision, tokens: Tokens) -> tuple[list["Image"], str]:
        crops = self._crops(image) if self.do_pan_and_scan else []
        tiles = [self.resize(part, vision.width, vision.width) for part in (image, *crops)]
        begin, soft, end = self.control_tokens(tokens)
        text = f"\n\n{begin}{soft * vision.tokens_per_tile}{end}\n\n"
        if crops:
            intro = (
                f"Here is the original image {text} and here are some crops to help you see better"
            )
            text = " ".join([intro, *[text] * len(crops)])
        return tiles, text

    def _crops(self, image: "Image") -> list["Image"]:
        short, long = sorted(image.size)
        count = max(2, min(long // self.pan_and_scan_min_crop_size, math.floor(long / short + 0.5)))
        count = min(count, self.pan_and_scan_max_num_crops)
        step = ceil_div(long, count)
        if long / short < self.pan_and_scan_min_ratio_to_activate:
            return []
        if min(step, short) < self.pan_and_scan_min_crop_size:
            return []
        spans = [(start, min(start + step, long)) for start in range(0, long, step)]
        wide = image.width >= image.height
        return [image.crop((a, 0, b, short) if wide else (0, a, short, b)) for a, b in spans]


class Idefics3(ImageProcessor, frozen=True, kw_only=True):
    resample: Annotated[int, Meta(ge=0, le=5)] = 1
    size: dict[str, Side]
    max_image_size: dict[str, Side]
    do_image_splitting: bool = True
    do_pad: bool = True  # tiles are all one size, so there is never anything to pad

    @staticmethod
    def defaults(vision: Vision) -> dict[str, Any]:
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

    def cut(self, image: "Image", vision: Vision, tokens: Tokens) -> tuple[list["Image"], str]:
        side, (soft, fake, _) = vision.width, self.control_tokens(tokens)
        tile = soft * vision.tokens_per_tile
        if self.do_resize:
            image = self.resize(image, *self._first_size(image))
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

    def _first_size(self, image: "Image") -> tuple[int, int]:
        if "longest_edge" not in self.size:
            return self.size["width"], self.size["height"]
        long, short = _fit(image.size, self.size["longest_edge"])
        size = _oriented(image, long, max(1, short + short % 2))
        if long > 4096:
            long, short = _fit(size, 4096)
            size = _oriented(image, long, max(1, short))
        return size


def _fit(size: tuple[int, int], long: int) -> tuple[int, int]:
    """The long and the short side, scaled. It rounds as transformers does."""
    ratio = size[0] / size[1]
    return long, int(long / ratio if ratio >= 1 else long * ratio)


def _oriented(image: "Image", long: int, short: int) -> tuple[int, int]:
    return (long, short) if image.width >= image.height else (short, long)


class LlavaNext(Clip, frozen=True, kw_only=True):
    """The whole image, and then a grid of tiles over a padded copy of it."""

    image_grid_pinpoints: Annotated[list[tuple[Side, Side]], Meta(min_length=1)]
    do_pad: bool = True  # of a batch, which a prompt is not

    def check(self, vision: Vision) -> None:
        super().check(vision)
        side = vision.width
        if set(self.size.values() if isinstance(self.size, dict) else [self.size]) != {side}:
            raise ValueError(f"the tower takes {side} by {side} pixels; leave size out")
        if any(length % side for grid in self.image_grid_pinpoints for length in grid):
            raise ValueError(f"each of image_grid_pinpoints must be whole tiles of {side} pixels")

    def cut(self, image: "Image", vision: Vision, tokens: Tokens) -> tuple[list["Image"], str]:
        side, (height, width) = vision.width, self._grid(image)
        across, down = width / image.width, height / image.height
        if across < down:
            size = (width, min(math.ceil(image.height * across), height))
        else:
            size = (min(math.ceil(image.width * down), width), height)
        fitted, left, top = (
            self.resize(image, *size),
            (width - size[0]) // 2,
            (height - size[1]) // 2,
        )
        corners = [
            (x - left, y - top) for y in range(0, height, side) for x in range(0, width, side)
        ]
        tiles = [fitted.crop((x, y, x + side, y + side)) for x, y in corners]  # black outside it
        text = self.control_tokens(tokens)[0] * len(self.order(image, vision))
        return [self.resize(image, side, side), *tiles], text

    def order(self, image: "Image", vision: Vision) -> NDArray[np.int64]:
        """The first tile's patches, and then the grid's line by line, without its padding. A
        tile's last row is the one that ends a line."""
        patches = vision.tokens_per_tile - 1
        side, (down, across) = math.isqrt(patches), (n // vision.width for n in self._grid(image))
        rows = np.arange((1 + down * across) * vision.tokens_per_tile).reshape(-1, patches + 1)
        cells = rows[1:, :patches].reshape(down, across, side, side).transpose(0, 2, 1, 3)
        grid = cells.reshape(lines := down * side, columns := across * side)
        if image.width / image.height > columns / lines:
            padding = (lines - int(round(image.height * (columns / image.width), 7))) // 2
            grid = grid[padding : lines - padding]
        else:
            padding = (columns - int(round(image.width * (lines / image.height), 7))) // 2
            grid = grid[:, padding : columns - padding]
        ended = np.pad(grid, ((0, 0), (0, 1)), constant_values=patches)
        return np.concatenate([rows[0, :patches], ended.ravel()])

    def _grid(self, image: "Image") -> tuple[int, int]:
        """The one that keeps most of the image's pixels, and then wastes fewest."""

        def merit(grid: tuple[int, int]) -> tuple[int, int]:
            scale = min(grid[1] / image.width, grid[0] / image.height)
            kept = min(int(image.width * scale) * int(image.height * scale), math.prod(image.size))
            return kept, kept - math.prod(grid)

        return max(self.image_grid_pinpoints, key=merit)


IMAGE_PROCESSORS: dict[str, type[ImageProcessor]] = {
    "blip2": Blip2,
    "clip": Clip,
    "colpali": Siglip,
    "dpt": Dpt,
    "gemma3": Gemma3,
    "idefics3": Idefics3,
    "llava_next": LlavaNext,
    "siglip": Siglip,
}


def make_image_processor(vision: Vision, options: dict[str, Any]) -> ImageProcessor:
    """Raises ValueError if the options are malformed or do not suit the tower."""
    if vision.processor not in IMAGE_PROCESSORS:
        raise ValueError(f"the processor '{vision.processor}' is unknown")
    kind = IMAGE_PROCESSORS[vision.processor]
    given = {key: value for key, value in options.items() if value is not None}
    image_processor = msgspec.convert(kind.defaults(vision) | given, kind, strict=False)
    image_processor.check(vision)
    if not np.all(np.abs(image_processor.image_std) > 0):
        raise ValueError("image_std cannot be 0")
    return image_processor


def resolve_options(
    vision: Vision, stored: dict[str, Any], asked: dict[str, Any]
) -> dict[str, Any]:
    """The checkpoint's options under the recipe's, with the defaults written out."""
    kind = IMAGE_PROCESSORS[vision.processor]
    known, stored = kind.__struct_fields__, kind.fitted(stored, vision)
    for key in asked:
        if key not in known:
            raise ValueError(f"unknown option '{key}'; {suggest(key, known)}")
    return stored | msgspec.to_builtins(make_image_processor(vision, stored | asked))


def control_tokens(vision: Vision, tokens: Tokens) -> list[str]:
    stands_in = vision.image_token_id is not None
    return IMAGE_PROCESSORS[vision.processor].control_tokens(tokens) if stands_in else []
