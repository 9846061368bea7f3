"""The cases and checks of the tasks whose head scores labels: classify on texts, rerank and tag."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import transformers

from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.prompt.images.loading import LoadedImage
from rbln_cli.prompt.inputs import TextInput
from rbln_cli.tasks.base.labels import LabelModel
from rbln_cli.verify import inputs, sentence_model
from rbln_cli.verify.encoder_cases import EncoderCases
from rbln_cli.verify.errors import reference_errors
from rbln_cli.verify.measure import Case, Check, compare_values
from rbln_cli.verify.reference import Inputs
from rbln_cli.verify.sides import Sides

MAX_SCORED_TEXTS = 16


class ClassifyCases(EncoderCases):
    """A text may have one logit, which has no spread to measure its error by. So each text's
    hidden states are compared, and then the logits of many texts together."""

    def cases(self, windows: list[str], images: list[LoadedImage]) -> Iterator[Case]:
        sentences = [text for text in inputs.TEXT.split(". ") if text.strip()]
        texts = [inputs.ANSWER.strip(), inputs.QUESTION, *windows, *sentences]
        self._texts = texts[:MAX_SCORED_TEXTS]
        yield from super().cases(windows, images)
        name = f"logits of {len(self._texts)} texts"
        yield self.sides.case(name, lambda: compare_values(name, *self._logits, self.sides.limits))

    @cached_property
    def _logits(self) -> tuple[Floats, Floats]:
        """Ours and the reference's, with a row for each of the many texts."""
        ours, theirs = zip(*map(self._prepare, self._texts), strict=True)
        logits = [each["logits"] for each in self.model.encode_texts(ours, self.sides.lora)]
        expected = [self.reference.outputs(each)["logits"] for each in theirs]
        return np.concatenate(logits), np.stack(expected)

    def _compare_outputs(
        self, name: str, ours: Outputs, hf_inputs: Inputs, fault: str | None
    ) -> Case:
        if states := {key: rows for key, rows in ours.items() if key != "logits"}:
            return super()._compare_outputs(name, states, hf_inputs, fault)
        # An NPU gives no states, so this text's logits join those of the many.
        rows = ours["logits"], self.reference.outputs(hf_inputs)["logits"]
        logits, expected = (np.vstack(pair) for pair in zip(self._logits, rows, strict=True))
        return compare_values(name, logits, expected, self.sides.limits, fault)


class RerankCases(ClassifyCases):
    """The text is a document for a fixed query."""

    def our_text(self, text: str, truncate: bool) -> TextInput:
        builder = self.model.input_builder
        return builder.from_pair(builder.query_ids(inputs.QUESTION, truncate), text, truncate)

    def their_text(self, text: str) -> Inputs:
        if cross_encoder := self.reference.sentence_model:
            return sentence_model.pair_inputs(cross_encoder, inputs.QUESTION, text)
        return self.reference.text_inputs(inputs.QUESTION, text, self.max_seq_len, "longest_first")


def checks(sides: Sides[LabelModel]) -> list[Check]:
    faults = {"labels": _label_fault, "scores": _score_fault}
    if sides.model.task.name == "tag":
        del faults["scores"]
    elif sides.model.task.name == "rerank" and not sides.reference.sentence_model:
        del faults["scores"]
        sides.note(
            "The scores' activation, the prompt and the length limit are not checked without "
            "sentence-transformers; pip install sentence-transformers"
        )
    return sides.checks({name: partial(fault, sides) for name, fault in faults.items()})


def _label_fault(sides: Sides[LabelModel]) -> str | None:
    theirs = [str(label) for _, label in sorted(sides.reference.config.id2label.items())]
    return None if sides.model.labels == theirs else "they are not those of the checkpoint"


@reference_errors("the reference cannot turn logits into scores")
def _score_fault(sides: Sides[LabelModel]) -> str | None:
    """Both sides are given the same logits, so this does not depend on precision."""
    reference = sides.reference
    logits = torch.linspace(-1.5, 2, len(sides.model.labels))[None]
    if reference.sentence_model:
        theirs = reference.sentence_model.activation_fn(logits)[0].numpy()
    else:
        pipeline: Any = transformers.TextClassificationPipeline(
            model=reference.model, tokenizer=reference.tokenizer, device="cpu"
        )
        theirs = [entry["score"] for entry in pipeline.postprocess({"logits": logits}, top_k=None)]
    is_same = np.allclose(sides.model.scores(logits.numpy())[0], theirs, rtol=0, atol=1e-5)
    return None if is_same else "the reference makes other scores of the same logits"
