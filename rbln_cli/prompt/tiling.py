"""How each family cuts a picture into tiles, and the text that stands for them in a prompt.

The fields are the options of transformers' image processors, with their names and defaults.
"""

import math
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from rbln_cli.artifact.manifest import Vision
from rbln_cli.errors import suggest
from rbln_cli.units import ceil_div, round_up

if TYPE_CHECKING:
    from PIL.Image import Image

Side = Annotated[int, Meta(ge=1, le=1 << 14)]
Channels = float | tuple[float, float, float]
Tokens = dict[str, str]  # a tokenizer's named tokens, such as `boi_token`


class Tiler(Struct, frozen=True, kw_only=True):
    do_convert_rgb: bool = True
    do_resize: bool = True
    resample: Annotated[int, Meta(ge=0, le=5)] = 2
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: Channels = 0.5
    image_std: Channels = 0.5

    def levels(self) -> NDArray[np.float32]:
        scale = self.rescale_factor if self.do_rescale else 1
        levels = np.tile((np.arange(256) * scale).astype(np.float32), (3, 1))
        if not self.do_normalize:
            return levels
        mean, std = (np.float32(v).reshape(-1, 1) for v in (self.image_mean, self.image_std))  # type: ignore[arg-type]
        return (levels - mean) / std

    def resize(self, image: "Image", width: int, height: int) -> "Image":
        return image.resize((width, height), self.resample)

    @staticmethod
    def defaults(vision: Vision) -> dict[str, Any]:
        """Options that follow from the tower."""
        raise NotImplementedError

    @staticmethod
    def control_tokens(tokens: Tokens) -> list[str]:
        """The first is what a chat template writes for a picture."""
        raise NotImplementedError

    def check(self, vision: Vision) -> None:
        raise NotImplementedError

    def cut(self, image: "Image", vision: Vision, tokens: Tokens) -> tuple[list["Image"], str]:
        raise NotImplementedError


class Gemma3(Tiler, frozen=True, kw_only=True):
    size: dict[str, Side] | Side
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Side = 256
    pan_and_scan_max_num_crops: Annotated[int, Meta(ge=1, le=64)] = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2

    @staticmethod
    def defaults(vision: Vision) -> dict[str, Any]:
        return {"size": {"height": vision.image_size, "width": vision.image_size}}

    @staticmethod
    def control_tokens(tokens: Tokens) -> list[str]:
        return [
            tokens.get("boi_token", "<start_of_image>"),
            tokens.get("image_token", "<image_soft_token>"),
            tokens.get("eoi_token", "<end_of_image>"),
        ]

    def check(self, vision: Vision) -> None:
        side = vision.image_size
        if not self.do_resize or self.size not in (side, self.defaults(vision)["size"]):
            raise ValueError(
                f"the tower takes {side} by {side} pixels; leave size and do_resize out"
            )

    def cut(self, image: "Image", vision: Vision, tokens: Tokens) -> tuple[list["Image"], str]:
        crops = self._crops(image) if self.do_pan_and_scan else []
        tiles = [
            self.resize(part, vision.image_size, vision.image_size) for part in (image, *crops)
        ]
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


class Idefics3(Tiler, frozen=True, kw_only=True):
    resample: Annotated[int, Meta(ge=0, le=5)] = 1
    size: dict[str, Side]
    max_image_size: dict[str, Side]
    do_image_splitting: bool = True
    do_pad: bool = True  # tiles are all one size, so there is never anything to pad

    @staticmethod
    def defaults(vision: Vision) -> dict[str, Any]:
        side = vision.image_size
        return {"size": {"longest_edge": 4 * side}, "max_image_size": {"longest_edge": side}}

    @staticmethod
    def control_tokens(tokens: Tokens) -> list[str]:
        return ["<image>", "<fake_token_around_image>", "<end_of_utterance>"]

    def check(self, vision: Vision) -> None:
        if self.max_image_size != {"longest_edge": vision.image_size}:
            raise ValueError(
                f"the tower needs max_image_size: {{longest_edge: {vision.image_size}}}"
            )
        if set(self.size) not in ({"longest_edge"}, {"height", "width"}):
            raise ValueError("size takes longest_edge, or height and width")

    def cut(self, image: "Image", vision: Vision, tokens: Tokens) -> tuple[list["Image"], str]:
        side, (soft, fake, _) = vision.image_size, self.control_tokens(tokens)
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


TILERS: dict[str, type[Tiler]] = {"gemma3": Gemma3, "idefics3": Idefics3}


def make_tiler(vision: Vision, options: dict[str, Any]) -> Tiler:
    """Raises ValueError if the options are malformed or do not suit the tower."""
    if vision.processor not in TILERS:
        raise ValueError(f"the processor '{vision.processor}' is unknown")
    kind = TILERS[vision.processor]
    given = {key: value for key, value in options.items() if value is not None}
    tiler = msgspec.convert(kind.defaults(vision) | given, kind, strict=False)
    tiler.check(vision)
    if not np.all(np.abs(tiler.image_std) > 0):
        raise ValueError("image_std cannot be 0")
    return tiler


def resolve_options(
    vision: Vision, stored: dict[str, Any], asked: dict[str, Any]
) -> dict[str, Any]:
    """The checkpoint's options under the recipe's, with the defaults written out."""
    known = TILERS[vision.processor].__struct_fields__
    for key in asked:
        if key not in known:
            raise ValueError(f"unknown option '{key}'; {suggest(key, known)}")
    return stored | msgspec.to_builtins(make_tiler(vision, stored | asked))


def control_tokens(vision: Vision, tokens: Tokens) -> list[str]:
    return TILERS[vision.processor].control_tokens(tokens)
