"""The task tag: the named entities in a text."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple, TypedDict

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Outputs
from rbln_cli.errors import RequestError
from rbln_cli.prompt.encoder_inputs import Located
from rbln_cli.prompt.inputs import TextInput
from rbln_cli.prompt.words import strip_span, word_starts
from rbln_cli.tasks.base.encoder import Prepared, Record
from rbln_cli.tasks.base.labels import LabelModel
from rbln_cli.tasks.base.request import TaskRequest
from rbln_cli.tasks.base.task import CardExample, Display, InputNames, Task

OUTSIDE = "O"
# A label may say that its word begins an entity, is inside one, ends one, or is a whole one.
_LABEL = re.compile(r"(?:([BIELSU])-)?(.*)", re.DOTALL)
_BEGINS, _ENDS = ("B", "S", "U"), ("E", "L", "S", "U")


class Entity(TypedDict):
    label: str
    text: str
    start: int  # in characters
    end: int
    score: float  # the mean of its words'


class _Word(NamedTuple):
    place: str | None  # in its entity
    kind: str
    start: int
    end: int
    score: float


class Tagger(LabelModel):
    def tag(self, text: str, *, truncate: bool = False, adapter: str | None = None) -> list[Entity]:
        return self.run(text=text, truncate=truncate, adapter=adapter)["entities"]

    def _prepare(self, request: TaskRequest, lora: Lora | None) -> Prepared:
        self._require(request.text, "a text")
        if len(request.text) > 1:
            raise RequestError("the task tag takes one text in a request; make one for each")
        (text,), builder = request.text, self.input_builder
        self._note_control_tokens(request.text)
        located = builder.from_text_to_tag(text, request.truncate)

        def words(outputs: Outputs) -> Iterator[_Word]:
            """A word has the label of its first token, which is the one that was trained."""
            assert builder.tokenizer
            scores, tokens = self.scores(outputs["logits"]), located.tokens
            starts = word_starts(text, tokens, builder.tokenizer.is_word_piece)
            for first, end in pairwise([*starts, len(tokens)]):
                row = scores[located.rows[first]]
                label = _LABEL.fullmatch(self.labels[row.argmax()])
                assert label
                span = strip_span(text, tokens[first].start, tokens[end - 1].end)
                if span[0] < span[1]:
                    yield _Word(label[1], label[2], *span, float(row.max()))

        def postprocess(outputs: list[Outputs]) -> Record:
            record: Record = {"entities": _entities(text, words(outputs[0]))}
            if unread := request.truncate and self._count_unread(text, located):
                record["unread_characters"] = unread
            return record

        return Prepared([self.for_head(located.text_input)], postprocess, lora)

    def _count_unread(self, text: str, located: Located) -> int:
        assert self.manifest.text
        if len(located.text_input.token_ids) < self.manifest.text.max_seq_len:
            return 0
        before, after = text[: located.tokens[0].start], text[located.tokens[-1].end :]
        return len(before.strip()) + len(after.strip())

    def for_head(self, text_input: TextInput) -> TextInput:
        return replace(text_input, wanted=range(len(text_input.token_ids)))


def _entities(text: str, words: Iterable[_Word]) -> list[Entity]:
    groups: list[list[_Word]] = []
    for word in words:
        last = groups[-1][-1] if groups else None
        if (
            last
            and last.kind == word.kind
            and last.place not in _ENDS
            and word.place not in _BEGINS
        ):
            groups[-1].append(word)
        else:
            groups.append([word])
    return [
        Entity(
            label=group[0].kind,
            text=text[group[0].start : group[-1].end],
            start=group[0].start,
            end=group[-1].end,
            score=fmean(word.score for word in group),
        )
        for group in groups
        if group[0].kind != OUTSIDE
    ]


def _split(request: TaskRequest, has_files: bool) -> list[TaskRequest]:
    return [replace(request, text=(text,)) for text in request.text] or [request]


def _display(result: Record, names: InputNames) -> Display:
    entities: list[Entity] = result["entities"]
    rows = [(e["text"], e["label"], e["start"], e["end"], f"{e['score']:.1%}") for e in entities]
    header = ("Entity", "Label", "Start", "End", "Score")
    note = None if rows else "No entity was found"
    if unread := result.get("unread_characters"):
        note = f"{note or 'There may be more'}: --truncate left {unread:,} characters unread"
    return Display(header=header, rows=rows, numeric_columns=3, note=note)


_USAGE = '--text "Ada Lovelace was born in London."'
TASK = Task(
    name="tag",
    model_class=Tagger,
    method="tag",
    fields=("text",),
    modules=[{"text"}],
    outputs={"text": {"logits"}},
    auto_class="AutoModelForTokenClassification",
    gives_logits=True,
    card=CardExample("token-classification", _USAGE),
    columns=("entities", "unread_characters"),
    stdin_field="text",
    usage=_USAGE,
    split=_split,
    display=_display,
)
