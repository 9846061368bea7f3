"""Reads a picture as a viewer shows it: by content, upright, in 8-bit RGB, on white."""

import io
import os
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rbln_cli.errors import RequestError
from rbln_cli.textfile import user_path

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 170_000_000
MAX_FILE_BYTES = 1 << 30
MAX_PICTURES, MAX_ALBUM_PIXELS = 128, 2_000_000_000  # in a request
# Pillow knows more, some of which it reads by running another program.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000", "ICO")
# How a folder's pictures are told from its other files.
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".ppm", ".pgm", ".pbm", ".webp"}
SUFFIXES |= {".tif", ".tiff", ".avif", ".jp2", ".heic", ".heif"}
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")


class _TooManyPixelsError(RequestError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is past the limit of {MAX_PIXELS:,} pixels; scale it down")


@dataclass(frozen=True, eq=False)
class Picture:
    image: "Image"
    name: str
    encoded: bytes | None = None  # the file that it came from

    def to_bytes(self) -> bytes:
        if self.encoded:
            return self.encoded
        self.image.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()


PictureLike: TypeAlias = "str | os.PathLike[str] | bytes | Image | NDArray[Any] | Picture"


def read_picture(given: PictureLike, most_pixels: int = MAX_PIXELS) -> Picture:
    """Takes a path, a data: URL, a file's bytes, a PIL image or an array."""
    from PIL import Image

    if isinstance(given, Picture):
        return given
    if isinstance(given, str) and given.startswith("data:"):
        return _decode(_data_url(given), "the data: URL", most_pixels)
    if isinstance(given, str | os.PathLike):
        return _decode(_read_file(given), str(given), most_pixels)
    if isinstance(given, bytes):
        return _decode(given, "the picture", most_pixels)
    if not isinstance(given, Image.Image):
        given = Image.fromarray(_as_pixels(np.asarray(given)))
    return Picture(_as_viewed(given, "the picture", most_pixels), "picture")


class Album:
    """Reads one request's pictures, within its limits."""

    def __init__(self, most: int = MAX_PICTURES, most_pixels: int = MAX_ALBUM_PIXELS) -> None:
        self._most, self._most_pixels, self._pixels = most, most_pixels, 0

    def check_count(self, count: int) -> None:
        """Call it first, so that nothing is decoded in vain."""
        if count > self._most:
            raise RequestError(f"{count:,} pictures are past the limit of {self._most}")

    def read(self, given: PictureLike) -> Picture:
        left = self._most_pixels - self._pixels
        try:
            picture = read_picture(given, min(left, MAX_PIXELS))
        except _TooManyPixelsError:
            if left >= MAX_PIXELS:
                raise
            raise RequestError(
                f"the pictures are past the limit of {self._most_pixels:,} pixels in a request; "
                "scale them down"
            ) from None
        self._pixels += picture.image.width * picture.image.height
        return picture

    def read_all(self, given: Any) -> list[Picture]:
        given = given if isinstance(given, list | tuple) else [given]
        self.check_count(len(given))
        return list(map(self.read, given))


def _data_url(url: str) -> bytes:
    import base64

    try:
        return base64.b64decode(url.split(";base64,", 1)[1])
    except IndexError:
        raise RequestError("a picture's data: URL must start like data:image/png;base64,") from None
    except ValueError as fault:
        raise RequestError(f"a picture's data: URL is not base64: {fault}") from None


def _read_file(name: str | os.PathLike[str]) -> bytes:
    if str(name).startswith(("http://", "https://")):
        raise RequestError(f"{name} is a URL, and pictures are not fetched; download it first")
    try:
        with user_path(name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # of a pipe, zero
            content = file.read(size or MAX_FILE_BYTES + 1) if size <= MAX_FILE_BYTES else None
    except (OSError, ValueError) as fault:
        cause = getattr(fault, "strerror", fault)
        raise RequestError(f"cannot read the picture {name}: {cause}") from None
    if content is None or len(content) > MAX_FILE_BYTES:
        raise RequestError(f"{name} is larger than the limit of 1 GB for a picture")
    return content


def _decode(content: bytes, name: str, most_pixels: int) -> Picture:
    from PIL import Image, UnidentifiedImageError

    if not content:
        raise RequestError(f"{name} is empty, not a picture")
    formats: tuple[str, ...] = _FORMATS
    if content[4:8] == b"ftyp" and content[8:12] in _HEIF_BRANDS and b"avif" not in content[8:40]:
        try:
            import pi_heif
        except ImportError:
            raise RequestError(
                f"{name} is a HEIC picture, which needs the extra 'heif': pip install pi-heif"
            ) from None
        pi_heif.register_heif_opener()
        formats = ("HEIF",)
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=formats)
            return Picture(_as_viewed(image, name, most_pixels), name, content)
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise _TooManyPixelsError(name) from None
    except UnidentifiedImageError:
        raise RequestError(
            f"{name} is not a picture; use JPEG, PNG, WebP, GIF, TIFF or AVIF"
        ) from None
    except Exception as fault:  # each decoder has its own
        raise RequestError(f"{name} is damaged or cut short: {fault}") from None


def _as_viewed(image: "Image", name: str, most_pixels: int) -> "Image":
    from PIL import Image, ImageOps

    if image.width * image.height > most_pixels:
        raise _TooManyPixelsError(name)
    if not image.width or not image.height:
        raise RequestError(f"{name} has no pixels")
    image = ImageOps.exif_transpose(image)  # a copy, so the caller's is never shared
    if image.mode.startswith("I") or image.mode == "F":
        image = _narrow(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        srgb = ImageCms.createProfile("sRGB")
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        )
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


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
        f"an array of {array.dtype} {list(array.shape)} is not a picture; give [height, width, 3] "
        "with values from 0 to 255, or floats from 0 to 1"
    )
