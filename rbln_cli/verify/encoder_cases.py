"""The cases for any encoder task. Each side prepares a text or an image its own way, and every
output that both give is compared. A task that prepares its inputs differently has a subclass."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from rbln_cli.engine.job import Outputs
from rbln_cli.errors import PromptTooLongError, listing
from rbln_cli.prompt.images.loading import LoadedImage
from rbln_cli.prompt.inputs import TextInput
from rbln_cli.tasks.base.encoder import EncoderOnlyModel, l2_normalize
from rbln_cli.verify import inputs
from rbln_cli.verify.measure import Case, compare, compare_values, failed, for_windows, merge
from rbln_cli.verify.reference import Inputs
from rbln_cli.verify.sides import Sides

TextPair = tuple[TextInput, Inputs]  # one text, as each side takes it


class EncoderCases:
    text_label = "text,"

    def __init__(self, sides: Sides[Any]) -> None:
        self.sides, self.model, self.reference = sides, sides.model, sides.reference
        self.max_seq_len = self.model.manifest.text.max_seq_len if self.model.manifest.text else 0

    def run(self, text: str | None, images: list[LoadedImage]) -> list[Case]:
        """A user's text is compared in windows, each of which the model takes whole."""
        if text and self.reference.sentence_model:
            text = self._without_control_tokens(text)
        windows = list(inputs.windows(text, self._fits)) if text else []
        images = (images or [inputs.test_image()]) if self.model.manifest.vision else []
        return list(self.cases(windows, images))

    def _without_control_tokens(self, text: str) -> str:
        special = [token for token in self.reference.tokenizer.all_special_tokens if token in text]
        for token in special:
            text = text.replace(token, " ")
        if special:
            self.sides.note(
                f"Left out {listing(special)} from the text: sentence-transformers would take "
                "them for control tokens, and rbln never does"
            )
        return text

    def cases(self, windows: list[str], images: list[LoadedImage]) -> Iterator[Case]:
        if self.model.manifest.text and windows:
            yield self._text_case([self._prepare(window) for window in windows], [])
        elif self.model.manifest.text:
            short, long = map(self._prepare, self.default_texts())
            yield self._text_case([short], [long[0]])
            yield self._text_case([long], [short[0]])
        for image in images:
            yield self.sides.case("picture", partial(self._image_case, image))

    def default_texts(self) -> list[str]:
        return [inputs.ANSWER.strip(), inputs.TEXT]

    def our_text(self, text: str, truncate: bool) -> TextInput:
        return self.model.input_builder.from_text(text, truncate)

    def their_text(self, text: str) -> Inputs:
        return self.reference.text_inputs(text, None, self.max_seq_len)

    def their_image(self, image: LoadedImage) -> Inputs:
        return self.reference.image_inputs(image)

    def compare_text(self, ours: TextInput, theirs: Inputs, others: list[TextInput]) -> Case:
        """The artifact encodes the text in one batch with `others`."""
        outputs = self.model.encode_texts([*others, ours], self.sides.lora)[-1]
        if fault := inputs.ids_fault(ours.token_ids, theirs["input_ids"][0].tolist()):
            theirs = {"input_ids": torch.tensor([ours.token_ids])}
        return self._compare_outputs("", outputs, theirs, fault)

    def _fits(self, text: str) -> bool:
        try:
            return len(self.our_text(text, truncate=False).token_ids) <= inputs.MAX_TOKENS
        except PromptTooLongError:
            return False

    def _prepare(self, text: str) -> TextPair:
        if self.model.input_builder.tokenizer is None:
            count = min(len(text) // 4, self.max_seq_len)
            ids = np.random.default_rng(0).integers(3, self.model.manifest.text.vocab_size, count)
            ours = TextInput(ids.tolist())
            theirs = {"input_ids": torch.tensor([ours.token_ids])}
        else:
            ours = self.our_text(text, truncate=True)
            theirs = self.their_text(text)
        if isinstance(self.model, EncoderOnlyModel):
            ours = self.model.for_head(ours)
        return ours, theirs

    def _text_case(self, windows: list[TextPair], others: list[TextInput]) -> Case:
        cases = []
        with self.model.progress.task("Comparing the text", len(windows), "windows") as update:
            for ours, theirs in windows:
                cases.append(self.sides.case("", partial(self.compare_text, ours, theirs, others)))
                update(len(cases))
        count = sum(len(ours.token_ids) for ours, _ in windows)
        merged = merge(f"{self.text_label} {count} tokens", cases, self.sides.limits)
        worst = max(cases, key=lambda case: case.relative_error)
        return replace(merged, name=merged.name + worst.name)

    def _image_case(self, image: LoadedImage) -> Case:
        theirs = self.their_image(image)
        outputs = self.model.image_outputs(image, self.sides.lora)
        return self._compare_outputs("picture", outputs, theirs, None)

    def _compare_outputs(
        self, name: str, ours: Outputs, hf_inputs: Inputs, fault: str | None
    ) -> Case:
        """The case of the logits, if there are any, or else of the output that is furthest off."""
        limits = self.sides.limits
        theirs = self.reference.outputs(hf_inputs)
        if "logits" in ours:
            return compare(name, ours["logits"], theirs["logits"], for_windows(limits), fault)
        cases = []
        for key in (key for key in ours if key in theirs):
            rows = l2_normalize(ours[key]) if key == "embeddings" else ours[key]
            expected = theirs[key]
            if expected.size == rows.size:
                expected = expected.reshape(rows.shape)
            cases.append(compare_values(f"{name}: {key}", rows, expected, limits, fault))
        nothing = failed(name, "the two sides have no output in common")
        return max(cases, key=lambda case: case.relative_error, default=nothing)


class RetrieveCases(EncoderCases):
    def default_texts(self) -> list[str]:
        """Shortened, since ColPali's processor does not truncate a query."""
        return [text[: self.max_seq_len // 2] for text in super().default_texts()]

    def our_text(self, text: str, truncate: bool) -> TextInput:
        return self.model.input_builder.from_query(text, truncate)

    def their_text(self, text: str) -> Inputs:
        return self.reference.processor_inputs(text, [])

    def their_image(self, image: LoadedImage) -> Inputs:
        return self.reference.processor_inputs(None, [image])


class AnswerCases(EncoderCases):
    """The text is the context of a fixed question."""

    def our_text(self, text: str, truncate: bool) -> TextInput:
        return self.model.input_builder.from_question(inputs.QUESTION, text, truncate).text_input

    def their_text(self, text: str) -> Inputs:
        return self.reference.text_inputs(inputs.QUESTION, text, self.max_seq_len)
