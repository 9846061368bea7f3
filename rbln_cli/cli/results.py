"""`rbln run` on one input, for the tasks other than chat: a ranked table, a file or JSON."""

from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from rbln_cli.cli.common.destination import array_file, destination, is_array_file
from rbln_cli.cli.common.terminal import aside, harmless, print_json, print_table
from rbln_cli.errors import RequestError
from rbln_cli.prompt.images.loading import LoadedImage, count_pages, load_pages
from rbln_cli.tasks.base.encoder import EncoderModel, Fields
from rbln_cli.tasks.batch_file import as_json
from rbln_cli.textfile import user_path

SHOWN_CHARACTERS, SHOWN_NUMBERS = 48, 4


def run_once(
    model: EncoderModel[Any],
    fields: dict[str, Any],
    files: list[str],
    json: bool,
    output: Path | None,
) -> None:
    """`files` are the names of the last of the texts."""
    task = model.manifest.task
    requests, shown = [fields], dict(fields)
    if "images" in fields and task != "retrieve":  # which names its own pages
        pages = [page for name in fields["images"] for page in _as_pages(name)]
        shown["images"] = [page.name if isinstance(page, LoadedImage) else page for page in pages]
        requests = [fields | {"images": pages}]
        if task == "depth" and len(fields["images"]) == 1:
            requests = _depth_requests(fields, pages, output)
    if task == "depth":
        output = None
    if files and "text" in fields:
        shown["text"] = fields["text"][: -len(files)] + files
        if task == "summarize":
            requests = [fields | {"text": text} for text in fields["text"]]
    as_array = is_array_file(output, task)
    results = []
    for number, result in enumerate(model.run_batch(requests)):
        if isinstance(result, RequestError):
            names = shown.get("images") or shown.get("text", [])
            raise RequestError(f"{_short(names[number])}: {result}") if requests[1:] else result
        results.append(result)
    if output and as_array:
        with array_file(output) as add:
            add(results[0]["embeddings" if task == "embed" else "scores"])
        output = None
        if not json:
            return
    with destination(output) as out, redirect_stdout(out):
        for result in results:
            if json:
                print_json(as_json(result))
            else:
                _SHOWN[task](result, shown)


def _as_pages(name: str) -> list[Any]:
    """A file of one page stays a name, so that it is decoded only in its turn."""
    is_file = not name.startswith("data:") and user_path(name).is_file()
    return [name] if is_file and count_pages(name) == 1 else load_pages(name)


def _depth_requests(
    fields: dict[str, Any], pages: list[Any], output: Path | None
) -> list[dict[str, Any]]:
    """Several pages get a map each, numbered."""
    if len(pages) == 1:
        return [fields | {"output": output}]
    output = output or Path(f"{Path(fields['images'][0]).stem}-depth.png")
    return [
        fields
        | {"images": [page], "output": output.parent / f"{output.stem}-{number}{output.suffix}"}
        for number, page in enumerate(pages, 1)
    ]


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= SHOWN_CHARACTERS else text[: SHOWN_CHARACTERS - 3] + "..."


def _embeddings(result: Any, fields: Fields) -> None:
    names, vectors = [*fields.get("text", ()), *fields.get("images", ())], result["embeddings"]
    lengths = np.linalg.norm(vectors, axis=1)
    cosines = vectors @ vectors[0] / np.maximum(lengths * lengths[0], 1e-20)
    rows = [
        (
            _short(name),
            " ".join(f"{number:+.4f}" for number in vector[:SHOWN_NUMBERS]) + " ...",
            len(vector),
            f"{cosine:.3f}" if len(names) > 1 else "",
        )
        for name, vector, cosine in zip(names, vectors, cosines, strict=True)
    ]
    print_table(rows, ("Input", "Embedding", "Size", "Cosine to the first"), right=2)
    aside("--json prints every number, and -o FILE.npy saves them")


def _ranking(
    names: list[str], choices: list[str], scores: Any, header: tuple[str, ...], style: str
) -> None:
    rows = [
        (_short(name) * (rank == 1), rank, choices[index], format(row[index], style))
        for name, row in zip(names, scores, strict=True)
        for rank, index in enumerate(np.argsort(-row, kind="stable"), 1)
    ]
    print_table(rows, header, right=1)


def _labels(result: Any, fields: Fields) -> None:
    header = ("LoadedImage", "Rank", "Label", "Score")
    _ranking(fields["images"], list(map(_short, fields["text"])), result["scores"], header, ".1%")


def _pages(result: Any, fields: Fields) -> None:
    _ranking(
        fields["text"], result["pages"], result["scores"], ("Query", "Rank", "Page", "Score"), ".3f"
    )


def _predictions(result: Any, fields: Fields) -> None:
    found = result["predictions"]
    several = {key: any(p[key] for p in found) for key in ("text", "mask")}
    rows = [
        (
            _short(fields["text"][p["text"]]) * several["text"],
            str(p["mask"] + 1) * several["mask"],
            p["token"],
            f"{p['score']:.2%}",
        )
        for p in found
    ]
    print_table(rows, ("Text", "Mask", "Token", "Score"), right=1)


def _answer(result: Any, _: Fields) -> None:
    print(harmless(result["answer"]))
    aside(f"Score {result['score']:.1%}, at characters {result['start']} to {result['end']}")


def _summary(result: Any, _: Fields) -> None:
    print(harmless(result.text.strip()))
    if result.finish_reason == "length":
        aside("The summary was cut off at the token limit")


def _depth(result: Any, _: Fields) -> None:
    print(harmless(result["output"]))
    aside(f"Wrote a depth map {result['width']} wide and {result['height']} high")


_SHOWN: dict[str, Callable[[Any, Fields], None]] = {
    "embed": _embeddings,
    "classify": _labels,
    "retrieve": _pages,
    "fill-mask": _predictions,
    "answer": _answer,
    "summarize": _summary,
    "depth": _depth,
}
