"""The task rerank: how well each document answers a query, by a model that reads both at once."""

from collections.abc import Sequence

import numpy as np

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.errors import RequestError
from rbln_cli.prompt.inputs import TextInput
from rbln_cli.tasks.base.encoder import Prepared, Record
from rbln_cli.tasks.base.labels import LabelModel
from rbln_cli.tasks.base.request import TaskRequest
from rbln_cli.tasks.base.task import CardExample, Display, InputNames, Task, ranking_rows, shorten


class Reranker(LabelModel):
    def rerank(
        self,
        query: str,
        documents: str | Sequence[str],
        *,
        truncate: bool = False,
        adapter: str | None = None,
    ) -> Floats:
        """A score for each document, in their order. A higher one is a better match."""
        return self.run(prompt=query, text=documents, truncate=truncate, adapter=adapter)["scores"]

    def score_pairs(self, pairs: Sequence[TextInput], adapter: str | None = None) -> Floats:
        """`pairs` are from the input builder's `from_pair`."""
        return self._pair_scores(self.encode_texts(pairs, self._find_adapter(adapter)))

    def _pair_scores(self, outputs: list[Outputs]) -> Floats:
        return self.scores(np.array([output["logits"][0, 0] for output in outputs]))

    def _prepare(self, request: TaskRequest, lora: Lora | None) -> Prepared:
        self._require(request.prompt and request.text, "a query and its documents")
        self._note_control_tokens([request.prompt or "", *request.text])
        query = self.input_builder.query_ids(request.prompt or "", request.truncate)
        pairs = []
        for number, document in enumerate(request.text, 1):
            try:
                pairs.append(self.input_builder.from_pair(query, document, request.truncate))
            except RequestError as error:
                raise type(error)(f"document {number}: {error}") from None
        return Prepared(pairs, lambda outputs: {"scores": self._pair_scores(outputs)}, lora)


def _display(result: Record, names: InputNames) -> Display:
    rows = ranking_rows([""], list(map(shorten, names.texts)), result["scores"][None], ".4f")
    return Display(header=("", "Rank", "Document", "Score"), rows=rows)


_USAGE = '-p "Where do cats sleep?" --text "Cats nap on sofas." --text "Rain is wet."'
TASK = Task(
    name="rerank",
    model_class=Reranker,
    method="rerank",
    fields=("prompt", "text"),
    modules=[{"text"}],
    outputs={"text": {"logits"}},
    auto_class="AutoModelForSequenceClassification",
    card=CardExample("text-ranking", _USAGE),
    columns=("best_score", "scores"),
    more_cells=lambda result: {"best_score": max(result["scores"])},
    usage=_USAGE,
    display=_display,
    array_key="scores",
)
