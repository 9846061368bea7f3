"""Loads a request's images, from any source and within its limits.

A TIFF is an image for each of its pages. An animation is its first frame.
"""

import io
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from numpy.typing import NDArray

from rbln_cli.errors import RequestError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGES, MAX_REQUEST_PIXELS = 128, 2_000_000_000
# How a folder's images are told from its other files.
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".ppm", ".pgm", ".pbm", ".webp"}
IMAGE_SUFFIXES |= {".tif", ".tiff", ".avif", ".jp2", ".heic", ".heif"}


@dataclass(frozen=True, eq=False)
class LoadedImage:
    image: "Image"
    name: str
    encoded: bytes | None = None  # the file that it came from, unless that has other pages
    page: int = 1

    def to_bytes(self) -> bytes:
        if self.encoded:
            return self.encoded
        self.image.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()


ImageInput: TypeAlias = "str | os.PathLike[str] | bytes | Image | NDArray[Any] | LoadedImage"


def other_medium(medium: str, what: str) -> str:
    """The error for video or audio."""
    instead = "some of its frames as images" if medium == "video" else "a transcript"
    return f"{medium} is not supported, so {what} cannot be used; give {instead}"


def refuse_other_media(name: str) -> None:
    """For a file that turned out to be neither an image nor text, going by its name."""
    import mimetypes

    medium = (mimetypes.guess_type(name)[0] or "").partition("/")[0]
    if medium in ("video", "audio"):
        raise RequestError(other_medium(medium, name)) from None


def load_pages(source: ImageInput, max_pixels: int = MAX_REQUEST_PIXELS) -> list[LoadedImage]:
    """Takes a path, a data: URL, a file's bytes, a PIL image or an array. `max_pixels` is for all
    the pages together."""
    from rbln_cli.prompt.images import decoding, sources

    if isinstance(source, LoadedImage):
        return [source]
    if not isinstance(source, str | os.PathLike | bytes):
        return [LoadedImage(decoding.from_memory(source, max_pixels), "picture")]  # a name in JSON
    content, name = sources.read_bytes(source)
    pages = decoding.decode_pages(content, name, max_pixels)
    if len(pages) == 1:
        return [LoadedImage(pages[0], name, content)]
    return [LoadedImage(page, f"{name} (page {n})", page=n) for n, page in enumerate(pages, 1)]


def load_image(source: ImageInput) -> LoadedImage:
    """Refuses a file that has several pages."""
    first, *others = load_pages(source)
    if others:
        raise RequestError(
            f"{first.name.removesuffix(' (page 1)')} has {1 + len(others)} pages, and this takes "
            "one image; save each page as a file of its own"
        )
    return first


def count_pages(source: ImageInput) -> int:
    """Reads only the file's headers."""
    from rbln_cli.prompt.images import decoding, sources

    if not isinstance(source, str | os.PathLike | bytes):
        return 1
    return decoding.count_pages(*sources.read_bytes(source))


class ImageLoader:
    """Reads one request's images, within its limits."""

    def __init__(self, max_images: int = MAX_IMAGES, max_pixels: int = MAX_REQUEST_PIXELS) -> None:
        self._max_images, self._max_pixels = max_images, max_pixels
        self._num_images = self._num_pixels = 0

    def check_count(self, count: int) -> None:
        """Call it first, so that nothing is decoded in vain."""
        if count > self._max_images:
            raise RequestError(f"{count:,} images are past the limit of {self._max_images}")

    def read(self, source: ImageInput) -> list[LoadedImage]:
        from rbln_cli.prompt.images.decoding import TotalPixelsError

        try:
            pages = load_pages(source, self._max_pixels - self._num_pixels)
        except TotalPixelsError:
            raise RequestError(
                f"the images are past the limit of {self._max_pixels:,} pixels in a request; "
                "scale them down"
            ) from None
        self._num_images += len(pages)
        self._num_pixels += sum(page.image.width * page.image.height for page in pages)
        self.check_count(self._num_images)
        return pages

    def read_all(self, source: Any) -> list[LoadedImage]:
        sources = source if isinstance(source, list | tuple) else [source]
        self.check_count(len(sources))
        return [page for item in sources for page in self.read(item)]
