"""The tasks fill-mask and answer, which read a head's logits at places in a text."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rbln_cli.engine.job import Outputs
from rbln_cli.engine.sampler import likeliest
from rbln_cli.prompt.record import TextInput
from rbln_cli.sampling import read_sampling
from rbln_cli.tasks.base.encoder import EncoderOnlyModel, Fields, Plan, Record, softmax

PREDICTIONS = 5
LONGEST_ANSWER = 15  # in tokens, as in transformers' pipeline


class MaskFiller(EncoderOnlyModel):
    USAGE = '--text "Paris is the [MASK] of France."'
    METHOD = "fill_mask"
    FIELDS = ("text", "top_k")

    def fill_mask(
        self,
        text: str | Sequence[str],
        *,
        top_k: int | None = None,
        truncate: bool = False,
        adapter: str | None = None,
    ) -> list[Record]:
        """The likeliest tokens for each mask. `text` and `mask` number what each belongs to."""
        return self.run(text=text, top_k=top_k, truncate=truncate, adapter=adapter)["predictions"]

    def _text_input(self, text: str, truncate: bool) -> TextInput:
        return self.input_builder.with_masks(text, truncate)

    def for_head(self, text_input: TextInput) -> TextInput:
        return replace(text_input, wanted=range(len(text_input.token_ids)))

    def _plan(self, fields: Fields) -> Plan:
        self._require(fields.get("text"), "a text")
        count = read_sampling({"top_k": fields.get("top_k", PREDICTIONS)}).top_k

        def finish(found: list[Outputs]) -> Record:
            tokenizer = self.input_builder.tokenizer
            assert tokenizer
            predictions = [
                {"token": tokenizer.decode([id], skip_special=False), "token_id": id}
                | {"score": float(scores[id]), "text": text, "mask": mask}
                for text, outputs in enumerate(found)
                for mask, scores in enumerate(softmax(outputs["logits"]))
                for id in likeliest(scores, count or len(scores))
            ]
            return {"predictions": predictions}

        return Plan([self._text_input(text, fields["truncate"]) for text in fields["text"]], finish)


class Answerer(EncoderOnlyModel):
    USAGE = '-p "Who wrote it?" --context "It was written by Ada."'
    METHOD = "answer"
    FIELDS = ("prompt", "context")

    def answer(
        self, question: str, context: str, *, truncate: bool = False, adapter: str | None = None
    ) -> Record:
        """The likeliest span of whole words: `answer`, `score`, and its `start` and `end`."""
        return self.run(prompt=question, context=context, truncate=truncate, adapter=adapter)

    def _plan(self, fields: Fields) -> Plan:
        self._require(fields.get("prompt") and "context" in fields, "a question and a context")
        question = self.input_builder.question(
            fields["prompt"], fields["context"], fields["truncate"]
        )

        def finish(found: list[Outputs]) -> Record:
            rows = list(question.words)
            # The first token stands for "no answer", and keeps its share of the probability.
            starts, ends = (
                softmax(found[0][f"{e}_logits"][[0, *rows], 0])[1:] for e in ("start", "end")
            )
            scores = np.tril(np.triu(np.outer(starts, ends)), LONGEST_ANSWER - 1)
            first, last = divmod(int(scores.argmax()), len(rows))
            start, end = question.words[rows[first]][0], question.words[rows[last]][1]
            span = {"answer": fields["context"][start:end], "score": float(scores[first, last])}
            return span | {"start": start, "end": end}

        return Plan([question.text_input], finish)
