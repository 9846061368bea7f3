"""A PDF's pages, as text or as images."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

from rbln_cli.errors import RequestError, require_extra
from rbln_cli.prompt.pages import Ranges, page_numbers

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PAGES = 10_000
HEAD_BYTES = 1024
DPI, MAX_SIDE = 150, 4096  # a poster is drawn at less, so that no side has more pixels than this
_POINTS_PER_INCH = 72
_LOCK = Lock()  # PDFium is not safe for threads, even on different documents


def is_pdf(content: bytes) -> bool:
    """Some programs put a BOM or a blank line first."""
    return content[:HEAD_BYTES].lstrip(b"\xef\xbb\xbf\0\t\r\n ").startswith(b"%PDF-")


def require_reader(name: str) -> None:
    require_extra("pdf", f"{name}, which is a PDF,", "pypdfium2")


def count_pages(content: bytes | Path, name: str) -> int:
    with _opened(content, name) as document:
        return len(document)


def extract_text(
    content: bytes | Path, name: str, ranges: Ranges | None, limit: int
) -> dict[int, str]:
    """Each page's text, by its number. A form's fields and any notes come at its end."""
    texts, length = {}, 0
    with _opened(content, name) as document:
        from rbln_cli.prompt.pdf_fields import describe

        for number in page_numbers(ranges, len(document), name):
            with closing(document[number - 1]) as page:
                textpage = page.get_textpage()
                added = describe(page, textpage, document.formenv)
                text = "\n".join([textpage.get_text_range(errors="replace"), *added])
            # U+FFFE stands for a hyphen at the end of a line, which may be a word's own.
            texts[number] = text.replace("\r\n", "\n").replace("\ufffe", "-\n").replace("\0", "")
            if (length := length + len(text)) > limit:
                raise RequestError(
                    f"{name} is longer than the limit of {limit:,} characters; choose some --pages"
                )
    return texts


def render(content: bytes | Path, name: str, numbers: list[int]) -> list["Image"]:
    images = []
    with _opened(content, name) as document:
        for number in numbers:
            with closing(document[number - 1]) as page:
                scale = _scale(page.get_size())
                with closing(page.render(scale=scale, rev_byteorder=True)) as bitmap:
                    images.append(bitmap.to_pil().convert("RGB"))
    return images


def page_pixels(content: bytes | Path, name: str, numbers: list[int]) -> list[int]:
    """How many `render` would draw for each page."""
    with _opened(content, name) as document:
        sizes = [document.get_page_size(number - 1) for number in numbers]
    return [math.prod(math.ceil(side * _scale(size)) for side in size) for size in sizes]


def _scale(size: tuple[float, float]) -> float:
    return min(DPI / _POINTS_PER_INCH, math.nextafter(MAX_SIDE, 0) / max(size))


@contextmanager
def _opened(content: bytes | Path, name: str) -> Iterator[Any]:
    require_reader(name)
    import pypdfium2

    locked = (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)
    try:
        with _LOCK, closing(pypdfium2.PdfDocument(content)) as document:
            if len(document) > MAX_PAGES:
                raise RequestError(f"{name} is past the limit of {MAX_PAGES:,} pages; split it")
            document.init_forms()
            yield document
    except pypdfium2.PdfiumError as error:
        if error.err_code in locked:
            raise RequestError(f"{name} is encrypted; save a copy without its password") from None
        raise RequestError(
            f"{name} is a PDF that is damaged, cut short or empty; save or download it again"
        ) from None
