"""Runs a JSON Lines file of requests. It streams: memory does not grow with the file."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import Any, NamedTuple, TextIO, cast

import msgspec
import numpy as np

from rbln_cli.artifact import state
from rbln_cli.artifact.manifest import MANIFEST
from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import RequestError
from rbln_cli.prompt.images.loading import ImageLoader, count_pages
from rbln_cli.prompt.messages import parts_of
from rbln_cli.recipe.schema import BASE_NAMES
from rbln_cli.tasks.base.encoder import EncoderModel, Item, Record
from rbln_cli.tasks.chat import Model
from rbln_cli.tasks.depth import depth_name
from rbln_cli.tasks.embed import Embedder
from rbln_cli.textfile import is_valid, parse_json

MAX_LINE_CHARACTERS = 64_000_000

Line = tuple[int, str | None]  # its number, and its text unless that is past the limit


class Entry(NamedTuple):
    """A line, parsed."""

    number: int
    id: Any  # its number, if it has none
    fields: dict[str, Any] | RequestError

    def rows(self, defaults: Mapping[str, Any], folder: Path) -> int:
        """How many embeddings it asks for. One that fails takes as many rows of an array."""
        fields = {} if isinstance(self.fields, RequestError) else self.fields
        own = {key: value for key, value in fields.items() if value is not None}
        asked = {**defaults, **own}
        count = len(_listed(asked.get("text"))) + ("prompt_token_ids" in asked)
        for image in _listed(asked.get("images")):
            count += _pages(image, folder if "images" in own else Path())
        return max(1, count)


class Answered(NamedTuple):
    record: Record
    missing: tuple[int, int] = (0, 0)  # the shape of the embeddings that a failed line asked for


def _listed(given: Any) -> list[Any]:
    return [] if given is None else given if isinstance(given, list) else [given]


def _pages(image: Any, folder: Path) -> int:
    try:
        return count_pages(anchored(image, folder)) if isinstance(image, str) else 1
    except RequestError:
        return 1


def fingerprint(artifact: Artifact) -> str:
    """Stands for all of an artifact that can change an answer, its recipe's defaults included."""
    if artifact.has(MANIFEST):
        return hashlib.sha256(artifact.read(MANIFEST)).hexdigest()
    # A folder that optimum-rbln made lists no hashes of its own.
    found = state.hash_files(artifact.path / name for name in artifact.manifest.files)
    return hashlib.sha256(" ".join(sorted(found.values())).encode()).hexdigest()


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
        _check_id(fields.get("id"))
    except RequestError as error:
        return Entry(number, number, error.with_traceback(None))
    return Entry(number, fields.pop("id", number), fields)


def _check_id(id: Any) -> None:
    """Python reads 1e400 as infinity, and would write that back as something that is not JSON."""
    try:
        json.dumps(id, allow_nan=False)
    except (ValueError, RecursionError):
        raise RequestError("its id cannot be written back as JSON; put it in quotes") from None


def ready_defaults(model: Model | EncoderModel[Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A fault in the command's flags is found here, once, and not again on every line."""
    model.adapters.find(flags.get("adapter"))
    if not isinstance(model, Model):
        return dict(flags)
    model.sampling(flags)
    model.constraint(flags.get("json_schema"))
    return {**flags, "images": ImageLoader().read_all(flags.get("images", ()))}


def run_lines(
    model: Model | EncoderModel[Any],
    lines: Iterator[Line],
    folder: Path,
    defaults: Mapping[str, Any],
    piped: bool = False,
) -> Iterator[Answered]:
    """In order. Relative paths are tried in `folder`, then in the current directory."""
    in_hand: deque[tuple[int, Any, int]] = deque()
    embeds = model.manifest.task == "embed"
    width = cache(lambda: _embedding_width(model) if isinstance(model, Embedder) else 0)

    def requests() -> Iterator[Item]:
        for line in _when_ready(lines, wait=lambda: not in_hand) if piped else lines:
            if line is None:
                yield None
                continue
            entry = parse_line(line)
            in_hand.append((entry.number, entry.id, entry.rows(defaults, folder) if embeds else 0))
            yield _request(entry, folder, model)

    for result in model.run_batch(cast(Any, requests()), **defaults):
        number, id, rows = in_hand.popleft()
        if isinstance(result, RequestError):
            error = {"id": id, "error": f"line {number}: {result}"}
            yield Answered(error, (rows, width() if embeds else 0))
        else:
            yield Answered({"id": id, **as_json(result)})


def _embedding_width(model: Embedder) -> int:
    """From a small input of our own, since every line of a job may fail."""
    text = model.manifest.text
    with suppress(RequestError):
        if text is None:
            return model.embed(images=np.zeros((32, 32, 3), np.uint8)).shape[1]
        if model.input_builder.tokenizer:
            return model.embed("a", truncate=True).shape[1]
        return model.run(prompt_token_ids=[0])["embeddings"].shape[1]
    return text.hidden_size if text else 1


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
        except Exception as error:
            ready.put(error)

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


def _request(entry: Entry, folder: Path, model: Model | EncoderModel[Any]) -> Item:
    if isinstance(fields := entry.fields, RequestError):
        return fields
    try:
        _anchor_paths(fields, folder, model)
    except RequestError as error:
        return error
    if model.manifest.task == "depth" and fields.get("output") is None:
        # Photos may share a name, and the line's number tells them apart on any worker.
        fields["output"] = depth_name(next(iter(fields.get("images") or ()), ""), entry.number)
    return fields


def anchored(name: str, folder: Path) -> str:
    """The path under `folder`, if there is such a file."""
    try:
        return str(folder / name) if name and (folder / name).exists() else name
    except OSError:  # too long for a path, as a data: URL is
        return name


def named_images(fields: Mapping[str, Any]) -> list[str]:
    """The paths of a request's images, as it spells them."""
    names = list(_listed(fields.get("images")))
    for part in parts_of(fields.get("messages")):
        for key in ("image", "path", "url", "image_url"):
            names.append(given.get("url") if isinstance(given := part.get(key), dict) else given)
    return [name for name in names if isinstance(name, str) and not name.startswith("data:")]


def _anchor_paths(fields: dict[str, Any], folder: Path, model: Model | EncoderModel[Any]) -> None:
    def image(name: Any) -> str:
        if not isinstance(name, str):
            raise RequestError(f"an image must be a path or a data: URL, not {name!r:.40}")
        return anchored(name, folder)

    if (images := fields.get("images")) is not None:
        fields["images"] = list(map(image, _listed(images)))
    if isinstance(name := fields.get("adapter"), str) and name not in model.manifest.adapters:
        fields["adapter"] = name if name in BASE_NAMES else anchored(name, folder)
    if isinstance(name := fields.get("json_schema"), str):
        fields["json_schema"] = anchored(name, folder)
    for part in parts_of(fields.get("messages")):
        if part.get("type") == "image":
            part |= {key: image(part[key]) for key in ("image", "path", "url") if part.get(key)}
