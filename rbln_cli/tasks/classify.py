"""The task classify: zero-shot labels for images, by the cosines between CLIP's embeddings."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.prompt.images.loading import ImageInput
from rbln_cli.tasks.base.activations import softmax
from rbln_cli.tasks.base.encoder import Prepared, Record, l2_normalize
from rbln_cli.tasks.base.request import TaskRequest
from rbln_cli.tasks.base.task import CardExample, Display, InputNames, Task, ranking_rows, shorten
from rbln_cli.tasks.embed import Embedder


class Classifier(Embedder):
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

    def _prepare(self, request: TaskRequest, lora: Lora | None) -> Prepared:
        self._require(request.text and request.images, "an image and its labels")

        def postprocess(outputs: list[Outputs]) -> Record:
            vectors = l2_normalize(self._vectors(outputs, request.images, lora))
            labels, images = vectors[: len(outputs)], vectors[len(outputs) :]
            scale = np.float32(self._embedding.logit_scale or 1)
            return {"scores": softmax(images @ labels.T * scale)}

        return replace(super()._prepare(request, lora), postprocess=postprocess)


def _display(result: Record, names: InputNames) -> Display:
    rows = ranking_rows(names.images, list(map(shorten, names.texts)), result["scores"], ".1%")
    return Display(header=("Image", "Rank", "Label", "Score"), rows=rows)


TASK = Task(
    name="classify",
    model_class=Classifier,
    method="classify",
    fields=("text", "images"),
    modules=[{"text", "vision"}],
    outputs={"text": {"text_embeds"}, "vision": {"image_embeds"}},
    auto_class="AutoModelForZeroShotImageClassification",
    card=CardExample(
        "zero-shot-image-classification", '--image cat.jpg --text "a cat" --text "a dog"'
    ),
    columns=("scores",),
    usage='--image cat.jpg --text "a photo of a cat" --text "a photo of a dog"',
    display=_display,
    array_key="scores",
)
