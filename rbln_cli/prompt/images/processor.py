"""What every way of preparing an image has in common, and the ways that make one tile of it.

The fields are the options of transformers' image processors, with their names and defaults.
"""

from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from rbln_cli.artifact.manifest import Vision

if TYPE_CHECKING:
    from PIL.Image import Image

Side = Annotated[int, Meta(ge=1, le=1 << 14)]
Channels = float | tuple[float, float, float]
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
MAX_RESIZED_PIXELS = 1 << 24
Sizes = dict[str, Side] | Side
Tokens = dict[str, str]  # a tokenizer's named tokens, such as `boi_token`


class ImageProcessor(Struct, frozen=True, kw_only=True):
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
    def fitted(stored: dict[str, Any], vision: Vision) -> dict[str, Any]:
        """A checkpoint's options, for a tower that may have been built for another size."""
        return stored

    @staticmethod
    def control_tokens(tokens: Tokens) -> list[str]:
        """The first is what a chat template writes for an image."""
        return [tokens.get("image_token", "<image>")]

    def check(self, vision: Vision) -> None:
        raise NotImplementedError

    def cut(self, image: "Image", vision: Vision, tokens: Tokens) -> tuple[list["Image"], str]:
        raise NotImplementedError

    def order(self, image: "Image", vision: Vision) -> NDArray[np.int64] | None:
        """If an image's tiles make one run of the prompt: which of all their rows it takes."""
        return None


def final_size(options: dict[str, Any]) -> tuple[int, int] | None:
    """The height and width that options end at, if that is the same for every image."""
    size = options.get("crop_size") if options.get("do_center_crop") else options.get("size")
    if isinstance(size, dict):
        size = (size.get("height"), size.get("width"))
    size = size if isinstance(size, tuple) else (size, size)
    return size if all(type(side) is int and side > 0 for side in size) else None


class Siglip(ImageProcessor, frozen=True, kw_only=True):
    """Resizes an image to the tower's size, or to a larger one and takes the middle."""

    resample: Annotated[int, Meta(ge=0, le=5)] = 3
    size: Sizes
    do_center_crop: bool = False
    crop_size: Sizes | None = None

    @staticmethod
    def defaults(vision: Vision) -> dict[str, Any]:
        return {"size": {"height": vision.height, "width": vision.width}}

    @staticmethod
    def fitted(stored: dict[str, Any], vision: Vision) -> dict[str, Any]:
        if final_size(stored) == (vision.height, vision.width):
            return stored
        return stored | Siglip.defaults(vision) | {"do_center_crop": False}

    def check(self, vision: Vision) -> None:
        options = {key: getattr(self, key) for key in ("size", "do_center_crop", "crop_size")}
        named = set(self.size) if isinstance(self.size, dict) else {"shortest_edge"}
        if named not in ({"shortest_edge"}, {"height", "width"}):
            raise ValueError("size takes shortest_edge, or height and width")
        if final_size(options) != (vision.height, vision.width) or not (
            self.do_resize or self.do_center_crop
        ):
            raise ValueError(
                f"the tower takes {vision.height} by {vision.width} pixels; leave size, crop_size "
                "and do_resize out, or set the recipe's image_size"
            )

    def cut(self, image: "Image", vision: Vision, tokens: Tokens) -> tuple[list["Image"], str]:
        width, height = self._resized(image) if self.do_resize else image.size
        left, top = (width - vision.width) // 2, (height - vision.height) // 2
        box = (left, top, left + vision.width, top + vision.height)
        if width * height <= MAX_RESIZED_PIXELS or min(left, top) < 0:
            tile = self.resize(image, width, height).crop(box)
        else:  # a very thin image: only its middle is enlarged
            x, y = image.width / width, image.height / height
            middle = (
                box[0] * x,
                box[1] * y,
                min(image.width, box[2] * x),
                min(image.height, box[3] * y),
            )
            tile = image.resize((vision.width, vision.height), self.resample, middle)
        return [tile], self.control_tokens(tokens)[0] * vision.tokens_per_tile

    def _resized(self, image: "Image") -> tuple[int, int]:
        if isinstance(self.size, dict) and "height" in self.size:
            return self.size["width"], self.size["height"]
        short = self.size if isinstance(self.size, int) else self.size["shortest_edge"]
        long = int(short * max(image.size) / min(image.size)) if self.do_center_crop else short
        return (short, long) if image.width <= image.height else (long, short)


class Clip(Siglip, frozen=True, kw_only=True):
    image_mean: Channels = CLIP_MEAN
    image_std: Channels = CLIP_STD
    do_center_crop: bool = True

    @staticmethod
    def defaults(vision: Vision) -> dict[str, Any]:
        crop = {"height": vision.height, "width": vision.width}
        return {"size": {"shortest_edge": max(crop.values())}, "crop_size": crop}

    @staticmethod
    def fitted(stored: dict[str, Any], vision: Vision) -> dict[str, Any]:
        if final_size({"do_center_crop": True} | stored) == (vision.height, vision.width):
            return stored
        cropped = stored.get("do_center_crop", True)
        return stored | (Clip if cropped else Siglip).defaults(vision)


class Blip2(Siglip, frozen=True, kw_only=True):
    image_mean: Channels = CLIP_MEAN
    image_std: Channels = CLIP_STD

    def cut(self, image: "Image", vision: Vision, tokens: Tokens) -> tuple[list["Image"], str]:
        """The image comes before the token that begins the text."""
        tiles, text = super().cut(image, vision, tokens)
        return tiles, text + tokens.get("bos_token", "")


class Dpt(Siglip, frozen=True, kw_only=True):
    keep_aspect_ratio: bool = False

    @staticmethod
    def fitted(stored: dict[str, Any], vision: Vision) -> dict[str, Any]:
        changes = {"do_center_crop": False, "keep_aspect_ratio": False}
        return stored | Siglip.defaults(vision) | changes

    def check(self, vision: Vision) -> None:
        super().check(vision)
        if self.keep_aspect_ratio:
            raise ValueError(
                "a graph has one size, so keep_aspect_ratio cannot hold; set the recipe's "
                "image_size to your images' shape, such as [518, 686]"
            )
