"""Reads an image as a viewer shows it: by content, upright, in 8-bit sRGB, on white.

A TIFF is an image for each of its pages. An animation is its first frame.
"""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rbln_cli.errors import RequestError
from rbln_cli.prompt.images import color
from rbln_cli.textfile import user_path

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 170_000_000
MAX_FILE_BYTES = 1 << 30
MAX_IMAGES, MAX_ALBUM_PIXELS = 128, 2_000_000_000  # in a request
# Pillow knows more, some of which it reads by running another program.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000", "ICO")
# How a folder's images are told from its other files.
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".ppm", ".pgm", ".pbm", ".webp"}
SUFFIXES |= {".tif", ".tiff", ".avif", ".jp2", ".heic", ".heif"}
_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101  # a TIFF's tag, and its bits for what is no page
_ICC_PROFILE, _PHOTOMETRIC, _WHITE_IS_ZERO = 34675, 262, 0
_SLICE, _NOT_BASE64 = 1 << 18, re.compile("[^A-Za-z0-9+/=]+")  # such as line breaks
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")


class _TooManyPixelsError(RequestError):
    """Of all the pages together."""


@dataclass(frozen=True, eq=False)
class LoadedImage:
    image: "Image"
    name: str
    encoded: bytes | None = None  # the file that it came from, if it is all of that
    page: int = 1

    def to_bytes(self) -> bytes:
        if self.encoded:
            return self.encoded
        self.image.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()


ImageInput: TypeAlias = "str | os.PathLike[str] | bytes | Image | NDArray[Any] | LoadedImage"


def load_pages(given: ImageInput, max_pixels: int = MAX_ALBUM_PIXELS) -> list[LoadedImage]:
    """Takes a path, a data: URL, a file's bytes, a PIL image or an array.

    `max_pixels` is for all the pages together.
    """
    from PIL import Image

    if isinstance(given, LoadedImage):
        return [given]
    if isinstance(given, str | os.PathLike | bytes):
        return _decode(*_content(given), max_pixels)
    if not isinstance(given, Image.Image):
        given = Image.fromarray(_as_pixels(np.asarray(given)))
    _check_pixels([given.width * given.height], "the image", max_pixels)
    with _decoding("the image"):
        return [LoadedImage(_as_viewed(given, "the picture"), "picture")]


def load_image(given: ImageInput) -> LoadedImage:
    """For a caller that has room for only one."""
    first, *others = load_pages(given)
    if others:
        raise RequestError(
            f"{first.name.removesuffix(' (page 1)')} has {1 + len(others)} pages, and this takes "
            "one image; save each page as a file of its own"
        )
    return first


def count_pages(given: ImageInput) -> int:
    """Without decoding any."""
    if not isinstance(given, str | os.PathLike | bytes):
        return 1
    content, name = _content(given)
    with _decoding(name):
        return len(_pages(_open(content, name), name))


class ImageLoader:
    """Reads one request's images, within its limits."""

    def __init__(self, most: int = MAX_IMAGES, max_pixels: int = MAX_ALBUM_PIXELS) -> None:
        self._most, self._max_pixels = most, max_pixels
        self._count = self._pixels = 0

    def check_count(self, count: int) -> None:
        """Call it first, so that nothing is decoded in vain."""
        if count > self._most:
            raise RequestError(f"{count:,} images are past the limit of {self._most}")

    def read(self, given: ImageInput) -> list[LoadedImage]:
        try:
            pages = load_pages(given, self._max_pixels - self._pixels)
        except _TooManyPixelsError:
            raise RequestError(
                f"the images are past the limit of {self._max_pixels:,} pixels in a request; "
                "scale them down"
            ) from None
        self._count += len(pages)
        self._pixels += sum(page.image.width * page.image.height for page in pages)
        self.check_count(self._count)
        return pages

    def read_all(self, given: Any) -> list[LoadedImage]:
        given = given if isinstance(given, list | tuple) else [given]
        self.check_count(len(given))
        return [page for one in given for page in self.read(one)]


def _content(given: str | os.PathLike[str] | bytes) -> tuple[bytes, str]:
    """And what to call it."""
    if isinstance(given, bytes):
        return given, "the image"
    if isinstance(given, str) and given.startswith("data:"):
        return _data_url(given), "the data: URL"
    return _read_file(given), str(given)


def _data_url(url: str) -> bytes:
    """In slices, since decoding holds the GIL, which other requests need."""
    import base64

    if (start := url.find(";base64,", 0, _SLICE)) < 0:
        raise RequestError("an image's data: URL must start like data:image/png;base64,")
    pieces, rest = [], ""
    try:
        for at in range(start + len(";base64,"), len(url), _SLICE):
            digits = rest + _NOT_BASE64.sub("", url[at : at + _SLICE])
            whole = len(digits) - len(digits) % 4
            pieces.append(base64.b64decode(digits[:whole]))
            rest = digits[whole:]
        return b"".join([*pieces, base64.b64decode(rest) if rest.strip("=") else b""])
    except ValueError as error:
        raise RequestError(f"an image's data: URL is not base64: {error}") from None


def _read_file(name: str | os.PathLike[str]) -> bytes:
    if str(name).startswith(("http://", "https://")):
        raise RequestError(f"{name} is a URL, and images are not fetched; download it first")
    try:
        with user_path(name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # of a pipe, zero
            content = file.read(size or MAX_FILE_BYTES + 1) if size <= MAX_FILE_BYTES else None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise RequestError(f"cannot read the image {name}: {cause}") from None
    if content is None or len(content) > MAX_FILE_BYTES:
        raise RequestError(f"{name} is larger than the limit of 1 GB for an image")
    return content


def _decode(content: bytes, name: str, max_pixels: int) -> list[LoadedImage]:
    with _decoding(name):
        image = _open(content, name)
        pages = _pages(image, name)
        _check_pixels(list(pages.values()), name, max_pixels)
        images = []
        for number, frame in enumerate(pages, 1):
            if image.format == "TIFF":
                image.seek(frame)
                # Pillow leaves an earlier page's profile in place.
                image.info["icc_profile"] = image.getexif().get(_ICC_PROFILE)
            viewed = _as_viewed(image, name)
            if len(pages) == 1:
                return [LoadedImage(viewed, name, content)]
            images.append(LoadedImage(viewed, f"{name} (page {number})", page=number))
        return images


def _pages(image: "Image", name: str) -> dict[int, int]:
    """The pixels of each frame that is a page, by the frame's number."""
    from PIL import ImageSequence

    whole = {0: image.width * image.height}
    if image.format != "TIFF":
        return whole
    pages = {}
    for number, frame in enumerate(ImageSequence.Iterator(image)):
        if not frame.tag_v2.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:  # type: ignore[attr-defined]
            pages[number] = frame.width * frame.height
        if len(pages) > MAX_IMAGES or number > 4 * MAX_IMAGES:
            raise RequestError(f"{name} is past the limit of {MAX_IMAGES} pages; split it")
    return pages or whole


def _check_pixels(pages: list[int], name: str, max_pixels: int) -> None:
    if max(pages) > MAX_PIXELS:
        raise _too_large(name)
    if sum(pages) > max_pixels:
        raise _TooManyPixelsError(f"{name} is past the limit of {max_pixels:,} pixels; split it")


def _too_large(name: str) -> RequestError:
    return RequestError(f"{name} is past the limit of {MAX_PIXELS:,} pixels; scale it down")


def _open(content: bytes, name: str) -> "Image":
    from PIL import Image

    if not content:
        raise RequestError(f"{name} is empty, not an image")
    formats: tuple[str, ...] = _FORMATS
    if content[4:8] == b"ftyp" and content[8:12] in _HEIF_BRANDS and b"avif" not in content[8:40]:
        try:
            import pi_heif
        except ImportError:
            raise RequestError(
                f"{name} is a HEIC image, which needs the extra 'heif': pip install pi-heif"
            ) from None
        pi_heif.register_heif_opener()
        formats = ("HEIF",)
    return Image.open(io.BytesIO(content), formats=formats)


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except UnidentifiedImageError:
        raise RequestError(
            f"{name} is not an image; use JPEG, PNG, WebP, GIF, TIFF or AVIF"
        ) from None
    except Exception as error:  # each decoder has its own
        raise RequestError(f"{name} is damaged or cut short: {error}") from None


def _as_viewed(image: "Image", name: str) -> "Image":
    from PIL import Image, ImageOps

    if not image.width or not image.height:
        raise RequestError(f"{name} has no pixels")
    stretch = color.pixel_aspect(image)
    is_negative = image.format == "TIFF" and image.getexif().get(_PHOTOMETRIC) == _WHITE_IS_ZERO
    image = ImageOps.exif_transpose(image)  # a copy, so the caller's is never shared
    info = image.info
    if image.mode.startswith("I") or image.mode == "F":
        image = ImageOps.invert(_narrow(image)) if is_negative else _narrow(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = color.in_srgb(image, info)
    if alpha:
        image.putalpha(alpha)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if stretch != 1:
        width, height = image.width * max(stretch, 1), image.height / min(stretch, 1)
        _check_pixels([round(width * height)], name, MAX_PIXELS)
        image = image.resize((round(width), round(height)), Image.Resampling.BICUBIC)
    image.info = {}  # or a copy that is saved would have its profile and orientation applied again
    return image


def _narrow(image: "Image") -> "Image":
    """Pillow would clip deep greyscale at 255, which turns it white."""
    from PIL import Image

    deep = np.nan_to_num(np.asarray(image))
    white = next((top for top in (1, 255, 65535) if deep.max() <= top), deep.max())
    white = 65535 if image.mode.startswith("I;16") else white
    grey = np.rint(deep.clip(0) * (255 / white)).astype(np.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[deep == clear] = 255
    return Image.fromarray(grey)


def _as_pixels(array: NDArray[Any]) -> NDArray[np.uint8]:
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if shaped and array.size and array.dtype.kind in "uif" and array.min() >= 0:
        if array.dtype == np.uint16:
            array = array / 257
        elif array.dtype.kind == "f" and array.max() <= 1:
            array = array * 255
        if array.max() <= 255:
            return array if array.dtype == np.uint8 else np.rint(array).astype(np.uint8)
    raise RequestError(
        f"an array of {array.dtype} {list(array.shape)} is not an image; give [height, width, 3] "
        "with values from 0 to 255, or floats from 0 to 1"
    )
