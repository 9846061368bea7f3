"""Lists the images and the documents in a folder."""

import re
from collections.abc import Collection
from pathlib import Path

# How a folder's images are told from its other files.
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".ppm", ".pgm", ".pbm", ".webp"}
IMAGE_SUFFIXES |= {".tif", ".tiff", ".avif", ".jp2", ".heic", ".heif"}
PAGED_SUFFIXES = {".pdf", ".tif", ".tiff"}


def pages_in(folder: Path) -> list[Path]:
    """Its images, or else its PDFs: images beside a PDF are most likely its own pages."""
    found = images_in(folder)
    return [path for path in found if path.suffix.lower() != ".pdf"] or found


def images_in(folder: Path) -> list[Path]:
    return files_in(folder, IMAGE_SUFFIXES | PAGED_SUFFIXES)


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """In the order of their names, with page 2 before page 10."""

    def order(path: Path) -> list[str]:
        return [p.zfill(20) if p.isdecimal() else p for p in re.split(r"(\d+)", path.name)]

    return sorted((p for p in folder.glob("[!.]*") if p.suffix.lower() in suffixes), key=order)
