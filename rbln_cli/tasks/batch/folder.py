"""A folder as a batch's input: a line for each image or page, or for each file of text."""

import json
from pathlib import Path

from rbln_cli.errors import RblnError, RequestError, listing
from rbln_cli.progress import Progress
from rbln_cli.prompt.folders import IMAGE_SUFFIXES, PAGED_SUFFIXES, files_in, images_in
from rbln_cli.prompt.images.loading import count_pages
from rbln_cli.prompt.pages import page_numbers, parse_ranges
from rbln_cli.prompt.pdf import require_reader
from rbln_cli.tasks.batch.lines import Line

TEXT_SUFFIXES = (".pdf", ".txt", ".md")


def is_document(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES | PAGED_SUFFIXES


def folder_lines(
    folder: Path, as_images: bool, pages: object, output: Path | None, progress: Progress
) -> list[Line]:
    """`pages` is the flag. A line's id is its file's name. One document stands for a folder that
    holds it alone."""
    if folder.is_file():
        paths = [folder]
    else:
        paths = images_in(folder) if as_images else files_in(folder, TEXT_SUFFIXES)
    kinds = (
        "images or PDFs" if as_images else "PDF, .txt or .md files, and this model takes only text"
    )
    if not paths:
        raise RblnError(f"{folder} holds no {kinds}; name another folder, or a JSON Lines file")
    if pdf := next((path for path in paths if path.suffix.lower() == ".pdf"), None):
        require_reader(pdf.name)
    others = {path.name for path in folder.glob("[!.]*")} - {path.name for path in paths}
    if others := others - {output.name if output else ""}:
        progress.note(f"Leaving out what this model does not read in {folder}: {listing(others)}")
    if as_images:
        requests = [fields for path in paths for fields in _requests(path, pages)]
    else:
        requests = [{"id": path.name, "files": [path.name]} for path in paths]
    return [Line(number, json.dumps(fields)) for number, fields in enumerate(requests, 1)]


def _requests(path: Path, pages: object) -> list[dict[str, object]]:
    whole: dict[str, object] = {"id": path.name, "images": [path.name]}
    if path.suffix.lower() not in PAGED_SUFFIXES:
        return [whole]
    try:
        count = count_pages(path)
        numbers = page_numbers(None if pages is None else parse_ranges(pages), count, path.name)
    except RequestError:  # its line will fail, and say why
        return [whole]
    if count == 1:
        return [whole]
    return [whole | {"id": f"{path.name} (page {number})", "pages": number} for number in numbers]
