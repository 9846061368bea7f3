"""Loads a request's images, from any source and within its limits.

A PDF or a TIFF is an image for each of its pages. An animation is its first frame.
"""

import io
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from numpy.typing import NDArray

from rbln_cli.errors import RequestError
from rbln_cli.prompt import pdf
from rbln_cli.prompt.images import sources
from rbln_cli.prompt.pages import Pages, Ranges, page_numbers
from rbln_cli.textfile import user_path

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGES, MAX_REQUEST_PIXELS = 128, 2_000_000_000
MAX_LOADED_PAGES = 128  # of one file, at a time


@dataclass(frozen=True, eq=False)
class LoadedImage:
    image: "Image"
    name: str
    encoded: bytes | None = None  # the file that it came from, unless that has other pages
    page: int = 1  # among those that were loaded with it

    def to_bytes(self) -> bytes:
        if self.encoded:
            return self.encoded
        self.image.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()


ImageInput: TypeAlias = (
    "str | os.PathLike[str] | bytes | Image | NDArray[Any] | LoadedImage | Pages"
)


def load_pages(
    source: ImageInput, max_pixels: int = MAX_REQUEST_PIXELS, takes_pdfs: bool = True
) -> list[LoadedImage]:
    """Takes a path, a data: URL, a file's bytes, a PIL image or an array. `max_pixels` is for all
    the pages together."""
    from rbln_cli.prompt.images import decoding

    source, ranges = _unwrapped(source)
    if isinstance(source, LoadedImage):
        return [source]
    if not isinstance(source, str | os.PathLike | bytes):
        return [LoadedImage(decoding.from_memory(source, max_pixels), "picture")]  # a name in JSON
    content, name = _read(source)
    if isinstance(content, Path) or pdf.is_pdf(content):
        if not takes_pdfs:
            raise RequestError(f"{name} is a PDF; send its pages as images, or its text as text")
        numbers = page_numbers(ranges, count := pdf.count_pages(content, name), name)
        if len(numbers) > MAX_LOADED_PAGES:
            raise RequestError(
                f"{name} is past the limit of {MAX_LOADED_PAGES} pages at once; choose some --pages"
            )
        if len(numbers) * pdf.MAX_SIDE**2 > max_pixels:
            decoding.check_pixels(pdf.page_pixels(content, name, numbers), name, max_pixels)
        images, encoded = pdf.render(content, name, numbers), None
    else:
        count, chosen = decoding.decode_pages(content, name, max_pixels, ranges)
        numbers, images, encoded = list(chosen), list(chosen.values()), content
    if count == 1:
        return [LoadedImage(images[0], name, encoded)]
    pairs = enumerate(zip(numbers, images, strict=True), 1)
    return [LoadedImage(image, f"{name} (page {n})", page=place) for place, (n, image) in pairs]


def _read(source: str | os.PathLike[str] | bytes) -> tuple[bytes | Path, str]:
    """Its content and its name. A PDF on disk stays there, since a page needs little of it."""
    if is_file(source):
        with suppress(OSError), (path := user_path(str(source))).open("rb") as file:
            if pdf.is_pdf(file.read(pdf.HEAD_BYTES)):
                return path, str(source)
    return sources.read_bytes(source)


def _unwrapped(source: Any) -> tuple[Any, Ranges | None]:
    return (source.source, source.ranges) if isinstance(source, Pages) else (source, None)


def each_page(source: ImageInput) -> Iterator[LoadedImage]:
    """As `load_pages`, but a PDF on disk is drawn a page at a time, so it may be a long one."""
    for part in split_pages(source):
        yield from load_pages(part)


def split_pages(source: ImageInput) -> list[ImageInput]:
    """A PDF on disk becomes an input for each of its pages, with none of them drawn yet."""
    path, ranges = _unwrapped(source)
    if not is_file(path):
        return [source]
    content, name = _read(path)
    if not isinstance(content, Path) or (count := pdf.count_pages(content, name)) == 1:
        return [source]
    return [Pages(path, ((number, number),)) for number in page_numbers(ranges, count, name)]


def is_path(source: ImageInput) -> bool:
    path = _unwrapped(source)[0]
    return isinstance(path, str | os.PathLike) and not str(path).startswith("data:")


def is_file(source: ImageInput) -> bool:
    """Whether it can be read twice, as a pipe cannot."""
    return is_path(source) and os.path.isfile(user_path(str(source)))  # noqa: PTH113


def load_image(source: ImageInput) -> LoadedImage:
    """Refuses a file that has several pages."""
    first, *others = load_pages(source)
    if others:
        raise RequestError(
            f"{first.name.rpartition(' (page ')[0]} has {1 + len(others)} pages, and this takes "
            "one image; choose one with --pages, or save each as a file of its own"
        )
    return first


def count_pages(source: ImageInput) -> int:
    """Reads only the file's headers."""
    from rbln_cli.prompt.images import decoding

    source, ranges = _unwrapped(source)
    if not isinstance(source, str | os.PathLike | bytes):
        return 1
    content, name = _read(source)
    if isinstance(content, Path) or pdf.is_pdf(content):
        return len(page_numbers(ranges, pdf.count_pages(content, name), name))
    return decoding.count_pages(content, name, ranges)


class ImageLoader:
    """Reads one request's images, within its limits."""

    def __init__(
        self,
        max_images: int = MAX_IMAGES,
        max_pixels: int = MAX_REQUEST_PIXELS,
        takes_pdfs: bool = True,
        ranges: Ranges | None = None,
    ) -> None:
        """A server takes no PDF, since a hostile one can take minutes to draw."""
        self._max_images, self._max_pixels, self._takes_pdfs = max_images, max_pixels, takes_pdfs
        self._ranges = ranges
        self._num_images = self._num_pixels = 0

    def check_count(self, count: int) -> None:
        """Call it first, so that nothing is decoded in vain."""
        if count > self._max_images:
            raise RequestError(f"{count:,} images are past the limit of {self._max_images}")

    def read(self, source: ImageInput) -> list[LoadedImage]:
        from rbln_cli.prompt.images.decoding import TotalPixelsError

        if self._ranges and not isinstance(source, Pages):
            source = Pages(source, self._ranges)
        try:
            pages = load_pages(source, self._max_pixels - self._num_pixels, self._takes_pdfs)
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
