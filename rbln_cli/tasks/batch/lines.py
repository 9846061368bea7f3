"""Reads a JSON Lines file of requests. It streams, so memory does not grow with the file."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rbln_cli.errors import RequestError
from rbln_cli.prompt.images.loading import count_pages
from rbln_cli.prompt.messages import IMAGE_KEYS, parts_of
from rbln_cli.prompt.pages import Pages, parse_ranges
from rbln_cli.recipe.schema import BASE_NAMES
from rbln_cli.textfile import is_valid, parse_json

MAX_LINE_CHARACTERS = 64_000_000


class Line(NamedTuple):
    number: int
    text: str | None  # None if it is past the limit


class JsonLine(NamedTuple):
    """A line that is not JSON has an error, and no fields."""

    id: Any  # the line's number, if it has none
    fields: dict[str, Any]
    error: RequestError | None = None


def read_lines(stream: TextIO) -> Iterator[Line]:
    """Skips blank lines."""
    for number, text in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(text) > MAX_LINE_CHARACTERS and not text.endswith("\n"):
            while text and not text.endswith("\n"):
                text = stream.readline(1 << 20)
            yield Line(number, None)
        elif text := text.removeprefix("\ufeff").strip():  # cat leaves BOMs in the middle
            yield Line(number, text)


def decode_line(line: Line) -> JsonLine:
    try:
        if line.text is None:
            raise RequestError(f"it is longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
        if not is_valid(line.text):
            raise RequestError("it is not UTF-8 text; save the file as UTF-8")
        fields = parse_json(line.text, "it", RequestError)
        _check_id(fields.get("id"))
    except RequestError as error:
        return JsonLine(line.number, {}, error.with_traceback(None))
    return JsonLine(fields.pop("id", line.number), fields)


def _check_id(id: Any) -> None:
    """Python reads 1e400 as infinity, and would write that back as something that is not JSON."""
    try:
        json.dumps(id, allow_nan=False)
    except (ValueError, RecursionError):
        raise RequestError("its id cannot be written back as JSON; put it in quotes") from None


def resolve_path(name: str, folder: Path) -> str:
    """A relative path is tried in the input's `folder` first, and then in the current directory."""
    try:
        return str(folder / name) if name and (folder / name).exists() else name
    except OSError:  # too long for a path, as a data: URL is
        return name


def resolve_paths(fields: dict[str, Any], folder: Path, adapter_names: Collection[str]) -> None:
    """Applies `resolve_path` to every path in a line's fields, in place."""

    def resolve_image(name: Any) -> str:
        if not isinstance(name, str):
            raise RequestError(f"an image must be a path or a data: URL, not {name!r:.40}")
        return resolve_path(name, folder)

    if (images := fields.get("images")) is not None:
        fields["images"] = list(map(resolve_image, _as_list(images)))
    adapter = fields.get("adapter")
    if isinstance(adapter, str) and adapter not in (*adapter_names, *BASE_NAMES):
        fields["adapter"] = resolve_path(adapter, folder)
    for key in ("json_schema", "tools"):
        if isinstance(name := fields.get(key), str):
            fields[key] = resolve_path(name, folder)
    if (files := fields.get("files")) is not None:
        names = _as_list(files)
        fields["files"] = [resolve_path(n, folder) if isinstance(n, str) else n for n in names]
    for holder, key in _image_places(fields):
        holder[key] = resolve_image(holder[key])


def _image_places(fields: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Where a line's messages name an image: a mapping, and its key."""
    for part in parts_of(fields.get("messages")):
        for key in IMAGE_KEYS:
            if isinstance(part.get(key), dict):
                if part[key].get("url"):
                    yield part[key], "url"
            elif part.get(key):
                yield part, key


def input_paths(fields: Mapping[str, Any]) -> list[str]:
    """The paths of a line's images, files, schema and tools, as it spells them."""
    names = [*_as_list(fields.get("images")), *_as_list(fields.get("files"))]
    names += [holder[key] for holder, key in _image_places(fields)]
    for name in (fields.get("json_schema"), fields.get("tools")):
        if isinstance(name, str) and not name.lstrip().startswith(("{", "[")):
            names.append(name)
    return [name for name in names if isinstance(name, str) and not name.startswith("data:")]


def count_embeddings(fields: Mapping[str, Any], flags: Mapping[str, Any], folder: Path) -> int:
    """The rows that a line takes in an array of embeddings, even if it fails."""
    fields = {key: value for key, value in fields.items() if value is not None}
    merged = {**flags, **fields}
    count = len(_as_list(merged.get("text"))) + ("prompt_token_ids" in merged)
    count += len(_as_list(merged.get("files")))
    for image in _as_list(merged.get("images")):
        count += _count_pages(image, merged.get("pages"), folder if "images" in fields else Path())
    return max(1, count)


def _count_pages(image: Any, pages: Any, folder: Path) -> int:
    if not isinstance(image, str):
        return 1
    path = resolve_path(image, folder)
    try:
        return count_pages(path if pages is None else Pages(path, parse_ranges(pages)))
    except RequestError:
        return 1


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
