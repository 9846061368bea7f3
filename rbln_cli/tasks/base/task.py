"""The record of a task: all that the commands, the reader, the hub and `verify` know about it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec
import numpy as np

from rbln_cli.artifact.manifest import MANIFEST
from rbln_cli.artifact.reader import Artifact
from rbln_cli.engine.job import Floats
from rbln_cli.errors import RequestError
from rbln_cli.prompt.attachments import Attachment
from rbln_cli.prompt.images.loading import ImageInput, count_pages, is_file, load_pages, split_pages
from rbln_cli.tasks import find_task
from rbln_cli.tasks.base.request import TaskRequest

if TYPE_CHECKING:
    from rbln_cli.tasks.base.model import LoadedModel

SHOWN_CHARACTERS = 48  # of an input, in a table


class InputNames(NamedTuple):
    """What to call a command's inputs: a text is named by its file, or else by itself."""

    texts: list[str]
    images: list[str]


class Display(NamedTuple):
    """A result as `rbln run` shows it without --json: a table or a text, then a note on stderr."""

    text: str | None = None
    header: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    numeric_columns: int = 1  # the last ones, which are aligned right
    note: str | None = None


class CardExample(NamedTuple):
    """For the model card that `rbln push` writes."""

    pipeline_tag: str
    flags: str  # of a first `rbln run`


def with_pages(request: TaskRequest) -> TaskRequest:
    """Replaces each image file by its pages. A file of one page, and each page of a PDF, is decoded
    only in its turn."""
    pages: list[ImageInput] = []
    for image in request.images:
        if len(parts := split_pages(image)) > 1 or (is_file(image) and count_pages(image) == 1):
            pages += parts
        else:
            pages += load_pages(image)
    return replace(request, images=tuple(pages))


def _one_request(request: TaskRequest, has_files: bool) -> list[TaskRequest]:
    return [with_pages(request)]


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    model_class: "type[LoadedModel[Any]]"  # what `load` returns
    method: str  # its main call in Python
    fields: tuple[str, ...]  # that a request may have, besides `adapter`

    # The artifact.
    modules: Sequence[set[str]]  # each set of modules that can do the task
    outputs: Mapping[str, set[str]] = field(default_factory=dict)  # that a module must give
    auto_class: str  # transformers' class that `verify` compares with
    gives_logits: bool = False  # so `verify` can set a limit on KL
    card: CardExample
    vision_card: CardExample | None = None  # in its place, for a model with a vision tower

    # `rbln run`.
    usage: str  # the flags of a correct call
    stdin_field: Literal["prompt", "context", "text"] | None = (
        None  # the field that piped text fills
    )
    stdin_advice: str = "pass --file - to add its text, or --image - for an image"
    # The requests that one command line makes, given whether --file gave some of its texts.
    split: Callable[[TaskRequest, bool], list[TaskRequest]] = _one_request
    display: Callable[[Any, InputNames], Display] | None = None  # by default, JSON
    columns: tuple[str, ...]  # the fields of a result, or of its usage, that --csv writes
    more_cells: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None  # for other columns
    array_key: str | None = None  # the part of a result that -o FILE.npy saves
    # For a task that writes files: a batch line's default `output`, from its image and its number.
    output_name: Callable[[str, int], str] | None = None

    def file_fields(
        self, files: Sequence[Attachment], text: Sequence[str], has_context: bool
    ) -> dict[str, Any]:
        """For an encoder's task, files are the context or more texts. A chat has them in its
        prompt."""
        texts = [file.text for file in files]
        if files and "context" in self.fields:
            if has_context:
                raise RequestError("--file and --context both give the context; drop one")
            return {"context": "\n\n".join(texts)}
        return {"text": [*text, *texts]} if files and "text" in self.fields else {}

    @property
    def takes_files(self) -> bool:
        return not {"files", "text", "context"}.isdisjoint(self.fields)

    @property
    def gives_embeddings(self) -> bool:
        """Whether a whole batch can be saved as one array, with a row for each input."""
        return self.array_key == "embeddings"


def task_of(artifact: Artifact) -> Task:
    manifest = artifact.manifest
    task, modules = find_task(manifest.task, bool(manifest.classes)), manifest.modules
    if set(modules) not in task.modules:
        cause = f"its modules {sorted(modules)} do not suit the task '{task.name}'"
        raise artifact.damaged(MANIFEST, cause)
    return task


def as_json(result: Any) -> dict[str, Any]:
    return msgspec.to_builtins(result, enc_hook=lambda array: array.tolist())


def shorten(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= SHOWN_CHARACTERS else text[: SHOWN_CHARACTERS - 3] + "..."


def ranking_rows(
    inputs: Sequence[str], choices: Sequence[str], scores: Floats, style: str
) -> list[tuple[str, int, str, str]]:
    """For each input, its choices from best to worst. `scores` is [inputs, choices]."""
    return [
        (shorten(name) if rank == 1 else "", rank, choices[index], format(row[index], style))
        for name, row in zip(inputs, scores, strict=True)
        for rank, index in enumerate(np.argsort(-row, kind="stable"), 1)
    ]
