"""The tasks embed and classify: one vector for each text or image."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.manifest import Embedding
from rbln_cli.artifact.signature import POOLED
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.prompt.images.loading import ImageInput, load_pages
from rbln_cli.prompt.record import TextInput
from rbln_cli.tasks.base.encoder import (
    ID_FIELDS,
    EncoderOnlyModel,
    Fields,
    Plan,
    Record,
    softmax,
    unit,
)

_POOLINGS = {
    "mean": lambda rows: rows.mean(axis=0),
    "mean_sqrt_len": lambda rows: rows.sum(axis=0) / np.float32(len(rows) ** 0.5),
    "max": lambda rows: rows.max(axis=0),
    "cls": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}


class Embedder(EncoderOnlyModel):
    USAGE = '--text "A cat." [--text ...] [--image cat.jpg ...]'
    METHOD = "embed"
    FIELDS: ClassVar[tuple[str, ...]] = ("text", "images", *ID_FIELDS)
    _has_noted = False

    def embed(
        self,
        text: str | Sequence[str] = (),
        images: "ImageInput | Sequence[ImageInput]" = (),
        *,
        truncate: bool = False,
        adapter: str | None = None,
    ) -> Floats:
        """A row for each text, and then for each image."""
        fields = self._checked(
            {"text": text, "images": images, "truncate": truncate}, {"adapter": adapter}
        )
        plan = Embedder._plan(self, fields)
        return plan.finish(self.encode_texts(plan.text_inputs, fields["adapter"]))["embeddings"]

    def tokenize(self, text: str, truncate: bool = False) -> list[int]:
        """The ids that a text is embedded as."""
        return list(self._text_input(text, truncate).token_ids)

    def embed_ids(self, inputs: Sequence[Sequence[int]], adapter: str | None = None) -> Floats:
        """A row for each list of ids, which is taken as it is."""
        lora = self.adapters.find(adapter)
        text_inputs = [self.input_builder.from_ids(ids) for ids in inputs]
        found = self.encode_texts(list(map(self.for_head, text_inputs)), lora)
        return self._finished(self._vectors(found, (), lora))

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that go before and after every text."""
        return self.input_builder.frame

    @property
    def _embedding(self) -> Embedding:
        return self.manifest.embedding or Embedding()

    def _text_input(self, text: str, truncate: bool) -> TextInput:
        text_input, tokenizer = super()._text_input(text, truncate), self.input_builder.tokenizer
        if tokenizer and not self._has_noted and tokenizer.guard.is_spelt_in(text):
            self._has_noted = True
            self.progress.note(
                "A text spells a control token, which is read as plain text; to have it read as "
                "that token, as sentence-transformers does, give prompt_token_ids"
            )
        return text_input

    def for_head(self, text_input: TextInput) -> TextInput:
        if self._embedding.pooling != "end":
            return text_input
        ids, end = text_input.token_ids, self._embedding.end_token_id
        return replace(
            text_input,
            wanted=[ids.index(max(ids) if end is None else end if end in ids else ids[0])],
        )

    def _plan(self, fields: Fields) -> Plan:
        text_inputs = [
            self._text_input(text, fields["truncate"]) for text in fields.get("text", ())
        ]
        text_inputs += (
            [
                self.input_builder.from_ids(
                    fields["prompt_token_ids"],
                    fields.get("token_type_ids"),
                    fields.get("position_ids"),
                    fields["truncate"],
                )
            ]
            if "prompt_token_ids" in fields
            else []
        )
        images = fields.get("images", ())
        self._require(text_inputs or images, "a text or an image")

        def finish(found: list[Outputs]) -> Record:
            return {"embeddings": self._finished(self._vectors(found, images, fields["adapter"]))}

        return Plan(list(map(self.for_head, text_inputs)), finish)

    def _vectors(
        self, texts: list[Outputs], images: Sequence[ImageInput], lora: Lora | None
    ) -> Floats:
        pages = (page for image in images for page in load_pages(image))
        looks = (self.image_outputs(page, lora) for page in pages)
        return np.stack([*map(self._pooled, texts), *map(self._pooled, looks)])

    def _pooled(self, found: Outputs) -> Floats:
        if own := [found[name][0] for name in POOLED if name in found]:
            return own[0]
        rows, embedding = found["last_hidden_state"], self._embedding
        first = (
            0 if embedding.include_prompt else min(self.input_builder.prompt_length, len(rows) - 1)
        )
        if embedding.pooling == "weighted_mean":  # by position
            weights = np.arange(first + 1, len(rows) + 1, dtype=np.float32)
            return weights @ rows[first:] / weights.sum()
        return _POOLINGS[embedding.pooling](rows[first:])

    def _finished(self, vectors: Floats) -> Floats:
        """A checkpoint's own step normalizes before the cut; a recipe asks for length 1."""
        vectors = unit(vectors) if self._embedding.normalize else vectors
        if not self._embedding.dimensions:
            return vectors
        vectors = vectors[:, : self._embedding.dimensions]
        return unit(vectors) if self.manifest.recipe.get("normalize") else vectors


class Classifier(Embedder):
    USAGE = '--image cat.jpg --text "a photo of a cat" --text "a photo of a dog"'
    METHOD = "classify"
    FIELDS = ("text", "images")

    def classify(
        self,
        images: "ImageInput | Sequence[ImageInput]",
        labels: Sequence[str],
        *,
        truncate: bool = False,
        adapter: str | None = None,
    ) -> Floats:
        """A row for each image, with each label's probability."""
        return self.run(images=images, text=labels, truncate=truncate, adapter=adapter)["scores"]

    def _plan(self, fields: Fields) -> Plan:
        self._require(fields.get("text") and fields.get("images"), "an image and its labels")

        def finish(found: list[Outputs]) -> Record:
            vectors = unit(self._vectors(found, fields["images"], fields["adapter"]))
            cosines = vectors[len(found) :] @ vectors[: len(found)].T
            return {"scores": softmax(cosines * np.float32(self._embedding.logit_scale or 1))}

        return replace(super()._plan(fields), finish=finish)
