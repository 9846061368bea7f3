"""Runs a JSON Lines file of requests. It streams: memory does not grow with the file."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import Any, NamedTuple, TextIO, cast

import msgspec

from rbln_cli.errors import RequestError
from rbln_cli.prompt.messages import parts_of
from rbln_cli.prompt.picture import Album
from rbln_cli.recipe.schema import BASE_NAMES
from rbln_cli.tasks.depth import depth_name
from rbln_cli.tasks.model import Model
from rbln_cli.tasks.reading import Item, Reading, Record
from rbln_cli.textfile import is_valid, parse_json

MAX_LINE_CHARACTERS = 64_000_000

Line = tuple[int, str | None]  # its number, and its text unless that is past the limit


class Entry(NamedTuple):
    """A line, parsed."""

    number: int
    id: Any  # its number, if it has none
    fields: dict[str, Any] | RequestError

    def rows(self, defaults: Mapping[str, Any]) -> int:
        """How many embeddings it asks for. One that fails takes as many rows of an array."""
        fields = {} if isinstance(self.fields, RequestError) else self.fields
        asked = {**defaults, **{key: value for key, value in fields.items() if value is not None}}
        lists = [asked[key] for key in ("text", "images") if key in asked]
        count = sum(len(one) if isinstance(one, list) else 1 for one in lists)
        return max(1, count + ("prompt_token_ids" in asked))


class Answered(NamedTuple):
    record: Record
    rows: int


def read_lines(stream: TextIO) -> Iterator[Line]:
    """Those that are not blank."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = stream.readline(1 << 20)
            yield number, None
        elif line := line.removeprefix("\ufeff").strip():  # cat leaves BOMs in the middle
            yield number, line


def parse_line(line: Line) -> Entry:
    number, text = line
    try:
        if text is None:
            raise RequestError(f"it is longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
        if not is_valid(text):
            raise RequestError("it is not UTF-8 text; save the file as UTF-8")
        fields = parse_json(text, "it", RequestError)
    except RequestError as fault:
        return Entry(number, number, fault.with_traceback(None))
    return Entry(number, fields.pop("id", number), fields)


def ready_defaults(model: Model | Reading[Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A fault in the command's flags is found here, once, and not again on every line."""
    model.adapters.find(flags.get("adapter"))
    if not isinstance(model, Model):
        return dict(flags)
    model.sampling(flags)
    model.constraint(flags)
    return {**flags, "images": Album().read_all(flags.get("images", ()))}


def run_lines(
    model: Model | Reading[Any],
    lines: Iterator[Line],
    folder: Path,
    defaults: Mapping[str, Any],
    piped: bool = False,
) -> Iterator[Answered]:
    """In order. Relative paths are tried in `folder`, then in the current directory."""
    in_hand: deque[tuple[int, Any, int]] = deque()

    def requests() -> Iterator[Item]:
        for line in _when_ready(lines, wait=lambda: not in_hand) if piped else lines:
            if line is None:
                yield None
                continue
            entry = parse_line(line)
            in_hand.append((entry.number, entry.id, entry.rows(defaults)))
            yield _request(entry, folder, model)

    for result in model.run_batch(cast(Any, requests()), **defaults):
        number, id, rows = in_hand.popleft()
        failed = isinstance(result, RequestError)
        record = {"error": f"line {number}: {result}"} if failed else as_json(result)
        yield Answered({"id": id, **record}, rows)


def as_json(result: Any) -> Record:
    return msgspec.to_builtins(result, enc_hook=lambda array: array.tolist())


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


def _request(entry: Entry, folder: Path, model: Model | Reading[Any]) -> Item:
    if isinstance(fields := entry.fields, RequestError):
        return fields
    try:
        _anchor_paths(fields, folder, model)
    except RequestError as fault:
        return fault
    if model.manifest.task == "depth" and fields.get("output") is None:
        # Photos may share a name, and the line's number tells them apart on any worker.
        fields["output"] = depth_name(next(iter(fields.get("images") or ()), ""), entry.number)
    return fields


def _anchor_paths(fields: dict[str, Any], folder: Path, model: Model | Reading[Any]) -> None:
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
    if isinstance(name := fields.get("json_schema"), str):
        fields["json_schema"] = anchored(name)
    for part in parts_of(fields.get("messages")):
        if part.get("type") == "image":
            part |= {key: anchored(part[key]) for key in ("image", "path", "url") if part.get(key)}
