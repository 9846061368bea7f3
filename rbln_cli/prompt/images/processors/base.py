"""What all image processors share. The fields of each are the options of its namesake in
transformers, with the same names and defaults."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeAlias

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from rbln_cli.artifact.manifest import Vision

if TYPE_CHECKING:
    import PIL.Image

Image: TypeAlias = "PIL.Image.Image"  # Pillow is imported only once there is an image to decode
Side = Annotated[int, Meta(ge=1, le=1 << 14)]
Sizes = dict[str, Side] | Side
Resample = Annotated[int, Meta(ge=0, le=5)]  # one of Pillow's filters
Channels = float | tuple[float, float, float]
Options = dict[str, Any]  # the keys of preprocessor_config.json
Tokens = dict[str, str]  # a tokenizer's named tokens, such as `boi_token`
CROP_ADVICE = "for more detail, crop it, or give it in several parts"


class ImageProcessor(Struct, frozen=True, kw_only=True):
    do_convert_rgb: bool = True
    do_resize: bool = True
    resample: Resample = 2
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: Channels = 0.5
    image_std: Channels = 0.5

    def lookup_table(self) -> NDArray[np.float32]:
        """[3, 256]: what each byte of each channel becomes once it is rescaled and normalized."""
        scale = self.rescale_factor if self.do_rescale else 1
        table = np.tile((np.arange(256) * scale).astype(np.float32), (3, 1))
        if not self.do_normalize:
            return table
        mean, std = (np.float32(v).reshape(-1, 1) for v in (self.image_mean, self.image_std))  # type: ignore[arg-type]
        return (table - mean) / std

    def resize(self, image: Image, width: int, height: int) -> Image:
        return image.resize((width, height), self.resample)

    @staticmethod
    def default_options(vision: Vision) -> Options:
        """The defaults that follow from the size of the vision tower."""
        raise NotImplementedError

    @staticmethod
    def fit_options(stored: Options, vision: Vision) -> Options:
        """Adapts a checkpoint's options to a tower that may be compiled for another size."""
        return stored

    @staticmethod
    def control_tokens(tokens: Tokens) -> list[str]:
        """The first is the placeholder that a chat template writes for an image."""
        return [tokens.get("image_token", "<image>")]

    def check(self, vision: Vision) -> None:
        """Raises ValueError if the options do not suit the tower."""
        raise NotImplementedError

    def preprocess(self, image: Image, vision: Vision, tokens: Tokens) -> tuple[list[Image], str]:
        """The tower's inputs, and the text that replaces the image's placeholder."""
        raise NotImplementedError

    def feature_order(self, image: Image, vision: Vision) -> NDArray[np.int64] | None:
        """Where an image's tiles share one run of image tokens, the feature row of each token."""
        return None

    def advice_for_detail(self, vision: Vision) -> str:
        """What a user can do about an image that is shrunk too far."""
        return CROP_ADVICE


class PatchProcessor(ImageProcessor, frozen=True, kw_only=True):
    """For a tower that takes any shape. An image is resized to whole tokens, within a budget."""

    min_budget: ClassVar[int] = 1

    def own_budget(self) -> int:
        """The most tokens that these options give an image."""
        raise NotImplementedError

    def fit_budget(self, max_tokens: int) -> int:
        """The largest budget that the model has, up to `max_tokens`."""
        return max_tokens

    def grid(self, image: Image, side: int, budget: int) -> tuple[int, int]:
        """The image's height and width in tokens, which are `side` pixels a side."""
        raise NotImplementedError

    def text(self, count: int, tokens: Tokens) -> str:
        """What replaces the placeholder of an image of `count` tokens."""
        raise NotImplementedError

    def preprocess(self, image: Image, vision: Vision, tokens: Tokens) -> tuple[list[Image], str]:
        assert vision.patches
        side = vision.patches.size * vision.patches.merge
        rows, columns = self.grid(image, side, vision.patches.default_tokens)
        return [self.resize(image, columns * side, rows * side)], self.text(rows * columns, tokens)

    def advice_for_detail(self, vision: Vision) -> str:
        assert vision.patches
        if vision.patches.default_tokens == vision.tokens_per_tile:
            return CROP_ADVICE
        limit = vision.tokens_per_tile
        return f"for more detail, raise max_image_tokens (--max-image-tokens), up to {limit}"


def final_size(options: Options) -> tuple[int, int] | None:
    """The height and width after resizing and cropping, if that is the same for every image."""
    size = options.get("crop_size") if options.get("do_center_crop") else options.get("size")
    if isinstance(size, dict):
        size = (size.get("height"), size.get("width"))
    size = size if isinstance(size, tuple) else (size, size)
    return size if all(type(side) is int and side > 0 for side in size) else None
