"""Runs a JSON Lines file of requests. It streams: memory does not grow with the file."""

from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO, cast

import msgspec

from rbln_cli.errors import RequestError
from rbln_cli.recipe.schema import BASE_NAMES
from rbln_cli.tasks.model import Model
from rbln_cli.tasks.request import Request
from rbln_cli.textfile import is_valid, parse_json

MAX_LINE_CHARACTERS = 64_000_000


def run_lines(
    model: Model, stream: TextIO, folder: Path, defaults: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """A record for each line that is not blank, in order. A line with no `id` gets its number.
    Relative paths are tried in `folder`, then in the current directory."""
    ids: deque[tuple[Any, int]] = deque()

    def requests() -> Iterator[Request | RequestError]:
        for number, line in enumerate(_lines(stream), 1):
            if line is not None and not line.strip():
                continue
            ids.append((number, number))
            try:
                fields = _parse(line)
                ids[-1] = (fields.pop("id", number), number)
                yield cast(Request, _anchor_paths(fields, folder, model))
            except RequestError as fault:
                yield fault

    for result in model.generate_batch(requests(), **defaults):
        id, number = ids.popleft()
        if isinstance(result, RequestError):
            yield {"id": id, "error": f"line {number}: {result}"}
        else:
            yield {"id": id, **msgspec.to_builtins(result)}


def _lines(stream: TextIO) -> Iterator[str | None]:
    """None stands for a line past the limit, which is skipped without being held."""
    while line := stream.readline(MAX_LINE_CHARACTERS + 1):
        if len(line) <= MAX_LINE_CHARACTERS or line.endswith("\n"):
            yield line.removeprefix("\ufeff")  # files joined with cat have a BOM in the middle
            continue
        while line and not line.endswith("\n"):
            line = stream.readline(1 << 20)
        yield None


def _parse(line: str | None) -> dict[str, Any]:
    if line is None:
        raise RequestError(f"it is longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
    if not is_valid(line):
        raise RequestError("it is not UTF-8 text; save the file as UTF-8")
    return parse_json(line, "it", RequestError)


def _anchor_paths(fields: dict[str, Any], folder: Path, model: Model) -> dict[str, Any]:
    def anchored(name: Any) -> Any:
        if not isinstance(name, str):
            raise RequestError(f"a picture must be a path or a data: URL, not {name!r:.40}")
        try:
            return str(folder / name) if name and (folder / name).exists() else name
        except OSError:  # too long for a path, as a data: URL is
            return name

    if (images := fields.get("images")) is not None:
        fields["images"] = list(map(anchored, images if isinstance(images, list) else [images]))
    if isinstance(name := fields.get("adapter"), str) and name not in model.manifest.adapters:
        fields["adapter"] = name if name in BASE_NAMES else anchored(name)
    messages = fields.get("messages")
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and part.get("type") == "image":
                part |= {
                    key: anchored(part[key]) for key in ("image", "path", "url") if part.get(key)
                }
    return fields
