"""Runs a batch's lines through a model, in this process or in one of Ray's actors."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import Any, NamedTuple

from rbln_cli.errors import RequestError
from rbln_cli.tasks.base.model import BatchItem, LoadedModel, result_or_error
from rbln_cli.tasks.base.request import TaskRequest
from rbln_cli.tasks.base.task import as_json
from rbln_cli.tasks.batch.lines import Line, count_embeddings, decode_line, resolve_paths
from rbln_cli.tasks.embed import Embedder
from rbln_cli.textfile import user_path


class LineResult(NamedTuple):
    record: dict[str, Any]
    missing: tuple[int, int] = (0, 0)  # the shape of the embeddings that a failed line asked for


def run_lines(
    model: LoadedModel[Any],
    lines: Iterator[Line],
    folder: Path,
    flags: Mapping[str, Any],
    defaults: TaskRequest,
    is_pipe: bool = False,
    written: Collection[Path] = (),
) -> Iterator[LineResult]:
    """In order. `folder` is the input's, and `defaults` are the `flags`, parsed. `written`
    are the outputs of earlier lines."""
    in_progress: deque[tuple[int, Any, int, Any]] = deque()  # number, id, embeddings, dimensions
    embeds = model.task.gives_embeddings

    @cache
    def width(dimensions: int | None) -> int:
        """The width of the rows of NaN that a failed line gets."""
        assert isinstance(model, Embedder)
        with suppress(RequestError):
            return model.width(dimensions or defaults.dimensions)
        return model.width(defaults.dimensions)

    def parse(fields: dict[str, Any], number: int) -> TaskRequest:
        resolve_paths(fields, folder, model.manifest.adapters)
        if model.task.output_name and fields.get("output") is None:
            # Images may share a name, and the line's number tells them apart on any worker.
            images = fields.get("images") or [""]
            fields["output"] = model.task.output_name(images[0], number)
        if written and fields.get("output") is not None:
            path = user_path(str(fields["output"]))
            if path.resolve() in written:
                raise RequestError(f"an earlier line has written {path}; choose another output")
        if "pages" in fields and "images" in flags:  # the defaults have theirs chosen already
            fields.setdefault("images", flags["images"])
        sources = ("messages", "prompt_token_ids", "text")
        has_own_input = any(fields.get(key) is not None for key in sources)
        if has_own_input and model.task.stdin_field == "prompt":  # a reranker's -p is its query
            return model.parse(fields, replace(defaults, prompt=None))
        return model.parse(fields, defaults)

    def requests() -> Iterator[BatchItem]:
        for line in _when_ready(lines, may_block=lambda: not in_progress) if is_pipe else lines:
            if line is None:
                yield None
                continue
            id, fields, error = decode_line(line)
            rows = count_embeddings(fields, flags, folder) if embeds else 0
            in_progress.append((line.number, id, rows, fields.get("dimensions")))
            yield error or result_or_error(parse, fields, line.number)

    for result in model.run_requests(requests()):
        number, id, rows, dimensions = in_progress.popleft()
        if isinstance(result, RequestError):
            record = {"id": id, "error": f"line {number}: {result}"}
            asked = dimensions if type(dimensions) is int and dimensions > 0 else None
            yield LineResult(record, (rows, width(asked) if embeds else 0))
        else:
            yield LineResult({"id": id, **as_json(result)})


def _when_ready(lines: Iterator[Line], may_block: Callable[[], bool]) -> Iterator[Line | None]:
    """The writer of a pipe may want one answer before it sends the next line. So a thread reads,
    and this yields None where it would block, unless `may_block` allows that."""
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
        if ready.empty() and not may_block():
            yield None
        elif (line := ready.get()) is None:
            return
        elif isinstance(line, Exception):
            raise line
        else:
            yield line
