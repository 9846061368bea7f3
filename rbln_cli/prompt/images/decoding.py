"""Decodes an image as a viewer shows it: by content, upright, in 8-bit sRGB, on white.

This module imports Pillow, so `loading.py` imports it only once there is an image.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from rbln_cli.errors import RequestError
from rbln_cli.prompt.images import color, sources
from rbln_cli.prompt.images.sources import refuse_other_media
from rbln_cli.prompt.pages import Ranges, page_numbers

MAX_PIXELS, MAX_TIFF_PAGES = 170_000_000, 128
# Pillow knows more, some of which it reads by running another program.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000", "ICO")
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_SUBFILE_TYPE, _PHOTOMETRIC, _ICC_PROFILE = 254, 262, 34675  # TIFF tags
_WHITE_IS_ZERO = 0
_PREVIEW_OR_MASK = 0b101  # the bits of a subfile type that mark a frame that is not a page


class TotalPixelsError(RequestError):
    """The pages together have more pixels than the caller allows."""


def decode_pages(
    content: bytes, name: str, max_pixels: int, ranges: Ranges | None
) -> tuple[int, dict[int, Image.Image]]:
    """How many pages there are, and the chosen ones by their numbers."""
    with _as_request_errors(name):
        image = _open(content, name)
        page_pixels = _page_pixels(image, name)
        frames = _chosen_frames(image, list(page_pixels), ranges, name)
        check_pixels([page_pixels[frame] for frame in frames.values()], name, max_pixels)
        pages = {}
        for number, frame in frames.items():
            if image.format == "TIFF":
                image.seek(frame)
                # Pillow leaves an earlier page's profile in place.
                image.info["icc_profile"] = image.getexif().get(_ICC_PROFILE)
            pages[number] = _as_displayed(image, name)
        return len(page_pixels), pages


def _chosen_frames(
    image: Image.Image, frames: list[int], ranges: Ranges | None, name: str
) -> dict[int, int]:
    numbers = page_numbers(ranges if image.format == "TIFF" else None, len(frames), name)
    return {number: frames[number - 1] for number in numbers}


def from_memory(image: object, max_pixels: int) -> Image.Image:
    if not isinstance(image, Image.Image):
        image = Image.fromarray(sources.array_to_pixels(np.asarray(image)))
    check_pixels([image.width * image.height], "the image", max_pixels)
    with _as_request_errors("the image"):
        return _as_displayed(image, "the image")


def count_pages(content: bytes, name: str, ranges: Ranges | None) -> int:
    with _as_request_errors(name):
        image = _open(content, name)
        return len(_chosen_frames(image, list(_page_pixels(image, name)), ranges, name))


def _page_pixels(image: Image.Image, name: str) -> dict[int, int]:
    """The pixels of each frame that is a page, by the frame's number."""
    whole = {0: image.width * image.height}
    if image.format != "TIFF":
        return whole
    pages = {}
    for number, frame in enumerate(ImageSequence.Iterator(image)):
        if not frame.tag_v2.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:  # type: ignore[attr-defined]
            pages[number] = frame.width * frame.height
        if len(pages) > MAX_TIFF_PAGES or number > 4 * MAX_TIFF_PAGES:
            raise RequestError(f"{name} is past the limit of {MAX_TIFF_PAGES} pages; split it")
    return pages or whole


def _open(content: bytes, name: str) -> Image.Image:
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
def _as_request_errors(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except UnidentifiedImageError:
        refuse_other_media(name)
        raise RequestError(
            f"{name} is not an image; use JPEG, PNG, WebP, GIF, TIFF or AVIF"
        ) from None
    except Exception as error:  # each decoder raises its own kinds
        raise RequestError(f"{name} is damaged or cut short: {error}") from None


def _as_displayed(image: Image.Image, name: str) -> Image.Image:
    if not image.width or not image.height:
        raise RequestError(f"{name} has no pixels")
    stretch = color.pixel_aspect(image)
    is_negative = image.format == "TIFF" and image.getexif().get(_PHOTOMETRIC) == _WHITE_IS_ZERO
    image = ImageOps.exif_transpose(image)  # a copy, so the caller's is never shared
    info = image.info
    if image.mode.startswith("I") or image.mode == "F":
        image = color.to_8_bit(image)
        image = ImageOps.invert(image) if is_negative else image
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = color.to_srgb(image, info)
    if alpha:
        image.putalpha(alpha)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if stretch != 1:
        width, height = image.width * max(stretch, 1), image.height / min(stretch, 1)
        check_pixels([round(width * height)], name, MAX_PIXELS)
        image = image.resize((round(width), round(height)), Image.Resampling.BICUBIC)
    image.info = {}  # or a copy that is saved would have its profile and orientation applied again
    return image


def check_pixels(pages: list[int], name: str, max_pixels: int) -> None:
    if max(pages) > MAX_PIXELS:
        raise _too_large(name)
    if sum(pages) > max_pixels:
        raise TotalPixelsError(f"{name} is past the limit of {max_pixels:,} pixels; split it")


def _too_large(name: str) -> RequestError:
    return RequestError(f"{name} is past the limit of {MAX_PIXELS:,} pixels; scale it down")
