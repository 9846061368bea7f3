"""The task answer: the span of a context that answers a question."""

from bisect import bisect_right
from typing import NotRequired, TypedDict, cast

import numpy as np

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Outputs
from rbln_cli.prompt.words import strip_span, word_starts
from rbln_cli.tasks.base.activations import softmax
from rbln_cli.tasks.base.encoder import EncoderOnlyModel, Prepared, Record
from rbln_cli.tasks.base.request import TaskRequest
from rbln_cli.tasks.base.task import CardExample, Display, InputNames, Task

MAX_ANSWER_TOKENS = 15  # as in transformers' pipeline


class Answer(TypedDict):
    answer: str
    score: float
    start: int  # in characters of the context
    end: int
    truncated: NotRequired[bool]


class Answerer(EncoderOnlyModel):
    def answer(
        self, question: str, context: str, *, truncate: bool = False, adapter: str | None = None
    ) -> Answer:
        """The likeliest span of whole words."""
        record = self.run(prompt=question, context=context, truncate=truncate, adapter=adapter)
        return cast(Answer, record)

    def _prepare(self, request: TaskRequest, lora: Lora | None) -> Prepared:
        self._require(request.prompt and request.context is not None, "a question and a context")
        context = request.context or ""
        question = self.input_builder.from_question(request.prompt or "", context, request.truncate)

        def postprocess(outputs: list[Outputs]) -> Record:
            rows = question.rows
            # The first token stands for "no answer", and keeps its share of the probability.
            starts = softmax(outputs[0]["start_logits"][[0, *rows], 0])[1:]
            ends = softmax(outputs[0]["end_logits"][[0, *rows], 0])[1:]
            scores = np.tril(np.triu(np.outer(starts, ends)), MAX_ANSWER_TOKENS - 1)
            first, last = divmod(int(scores.argmax()), len(rows))
            tokens, tokenizer = question.tokens, self.input_builder.tokenizer
            assert tokenizer
            edges = [*word_starts(context, tokens, tokenizer.is_word_piece), len(tokens)]
            begin, after = edges[bisect_right(edges, first) - 1], edges[bisect_right(edges, last)]
            start, end = strip_span(context, tokens[begin].start, tokens[after - 1].end)
            score = float(scores[first, last])
            return {"answer": context[start:end], "score": score, "start": start, "end": end}

        return Prepared([question.text_input], postprocess, lora)


def _display(result: Answer, names: InputNames) -> Display:
    note = f"Score {result['score']:.1%}, at characters {result['start']} to {result['end']}"
    return Display(result["answer"], note=note)


TASK = Task(
    name="answer",
    model_class=Answerer,
    method="answer",
    fields=("prompt", "context"),
    modules=[{"text"}],
    outputs={"text": {"start_logits", "end_logits"}},
    auto_class="AutoModelForQuestionAnswering",
    card=CardExample("question-answering", '-p "Who sat?" --context "The cat sat on the mat."'),
    columns=("answer", "score", "start", "end"),
    usage='-p "Who wrote it?" --context "It was written by Ada."',
    stdin_field="context",
    stdin_advice="pass --file - in place of --context",
    display=_display,
)
