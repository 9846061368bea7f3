"""Runs a JSON Lines file of requests. It streams: memory does not grow with the file."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import Any, TextIO, cast

import msgspec

from rbln_cli.errors import RequestError
from rbln_cli.recipe.schema import BASE_NAMES
from rbln_cli.tasks.model import Model
from rbln_cli.tasks.reading import Item, Reading
from rbln_cli.textfile import is_valid, parse_json

MAX_LINE_CHARACTERS = 64_000_000

Line = tuple[int, str | None]  # its number, and its text unless that is past the limit


def run_lines(
    model: Model | Reading[Any], stream: TextIO, folder: Path, defaults: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """A record for each line that is not blank, in order. A line with no `id` gets its number.
    Relative paths are tried in `folder`, then in the current directory."""
    ids: deque[tuple[Any, int]] = deque()

    def requests() -> Iterator[Item]:
        lines = _lines(stream)
        for entry in lines if stream.seekable() else _when_ready(lines, wait=lambda: not ids):
            if entry is None:
                yield None
                continue
            number, line = entry
            ids.append((number, number))
            try:
                fields = _parse(line)
                ids[-1] = (fields.pop("id", number), number)
                yield _anchor_paths(fields, folder, model)
            except RequestError as fault:
                yield fault

    for result in model.run_batch(cast(Any, requests()), **defaults):
        id, number = ids.popleft()
        if isinstance(result, RequestError):
            yield {"id": id, "error": f"line {number}: {result}"}
        else:
            yield {"id": id, **as_json(result)}


def as_json(result: Any) -> dict[str, Any]:
    return msgspec.to_builtins(result, enc_hook=lambda array: array.tolist())


def _lines(stream: TextIO) -> Iterator[Line]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = stream.readline(1 << 20)
            yield number, None
        elif line := line.removeprefix("\ufeff").strip():  # cat leaves BOMs in the middle
            yield number, line


def _when_ready(lines: Iterator[Line], wait: Callable[[], bool]) -> Iterator[Line | None]:
    """The writer of a pipe may want one answer before it sends the next line. So a thread reads,
    and this yields None where it would block, unless there is nothing to do but `wait`."""
    ready: Queue[Line | Exception | None] = Queue(maxsize=16)

    def read() -> None:
        try:
            for line in lines:
                ready.put(line)
            ready.put(None)
        except Exception as fault:
            ready.put(fault)

    Thread(target=read, daemon=True).start()
    while True:
        if ready.empty() and not wait():
            yield None
        elif (line := ready.get()) is None:
            return
        elif isinstance(line, Exception):
            raise line
        else:
            yield line


def _parse(line: str | None) -> dict[str, Any]:
    if line is None:
        raise RequestError(f"it is longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
    if not is_valid(line):
        raise RequestError("it is not UTF-8 text; save the file as UTF-8")
    return parse_json(line, "it", RequestError)


def _anchor_paths(
    fields: dict[str, Any], folder: Path, model: Model | Reading[Any]
) -> dict[str, Any]:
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
