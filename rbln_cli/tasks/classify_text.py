"""The task classify, for a model with a head of its own labels: each label's score for a text."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.tasks.base.encoder import Prepared, Record
from rbln_cli.tasks.base.labels import LabelModel
from rbln_cli.tasks.base.request import TaskRequest
from rbln_cli.tasks.base.task import CardExample, Display, InputNames, Task, ranking_rows

SHOWN_LABELS = 5  # for each text, in a table


class TextClassifier(LabelModel):
    def classify(
        self, text: str | Sequence[str], *, truncate: bool = False, adapter: str | None = None
    ) -> Floats:
        """A row for each text, with a score for each of `labels`."""
        return self.run(text=text, truncate=truncate, adapter=adapter)["scores"]

    def _prepare(self, request: TaskRequest, lora: Lora | None) -> Prepared:
        self._require(request.text, "a text")
        self._note_control_tokens(request.text)

        def postprocess(outputs: list[Outputs]) -> Record:
            logits = np.concatenate([output["logits"] for output in outputs])
            return {"labels": list(self.labels), "scores": self.scores(logits)}

        text_inputs = (self._text_input(text, request.truncate) for text in request.text)
        return Prepared(list(map(self.for_head, text_inputs)), postprocess, lora)


def _display(result: Record, names: InputNames) -> Display:
    labels = result["labels"]
    rows = ranking_rows(names.texts, labels, result["scores"], ".4f")
    note = f"--json prints all {len(labels)} labels" if len(labels) > SHOWN_LABELS else None
    best = [row for row in rows if row[1] <= SHOWN_LABELS]
    return Display(header=("Text", "Rank", "Label", "Score"), rows=best, note=note)


def _best(result: Mapping[str, Any]) -> Record:
    if len(result["scores"]) > 1:
        return {}
    score, label = max(zip(result["scores"][0], result["labels"], strict=True))
    return {"best_label": label, "best_score": score}


TASK = Task(
    name="classify",
    model_class=TextClassifier,
    method="classify",
    fields=("text",),
    modules=[{"text"}],
    outputs={"text": {"logits"}},
    auto_class="AutoModelForSequenceClassification",
    card=CardExample("text-classification", '--text "What a fine day."'),
    columns=("best_label", "best_score", "labels", "scores"),
    more_cells=_best,
    stdin_field="text",
    usage='--text "What a fine day." [--text ...]',
    display=_display,
    array_key="scores",
)
