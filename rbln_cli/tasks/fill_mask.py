"""The task fill-mask: the likeliest tokens for each mask in a text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Outputs
from rbln_cli.engine.sampler import top_k_ids
from rbln_cli.prompt.inputs import TextInput
from rbln_cli.tasks.base.activations import softmax
from rbln_cli.tasks.base.encoder import EncoderOnlyModel, Prepared, Record
from rbln_cli.tasks.base.request import TaskRequest
from rbln_cli.tasks.base.task import CardExample, Display, InputNames, Task, shorten

DEFAULT_TOP_K = 5


class Prediction(TypedDict):
    token: str
    token_id: int
    score: float
    text: int  # the index of its text
    mask: int  # the index of its mask in that text


class MaskFiller(EncoderOnlyModel):
    def fill_mask(
        self,
        text: str | Sequence[str],
        *,
        top_k: int | None = None,
        truncate: bool = False,
        adapter: str | None = None,
    ) -> list[Prediction]:
        return self.run(text=text, top_k=top_k, truncate=truncate, adapter=adapter)["predictions"]

    def _prepare(self, request: TaskRequest, lora: Lora | None) -> Prepared:
        self._require(request.text, "a text")
        top_k = DEFAULT_TOP_K if request.sampling.top_k is None else request.sampling.top_k

        def postprocess(outputs: list[Outputs]) -> Record:
            tokenizer = self.input_builder.tokenizer
            assert tokenizer
            predictions = [
                Prediction(
                    token=tokenizer.decode([id], skip_special=False),
                    token_id=id,
                    score=float(scores[id]),
                    text=text,
                    mask=mask,
                )
                for text, output in enumerate(outputs)
                for mask, scores in enumerate(softmax(output["logits"]))
                for id in top_k_ids(scores, top_k or len(scores))
            ]
            return {"predictions": predictions}

        text_inputs = [self._text_input(text, request.truncate) for text in request.text]
        return Prepared(text_inputs, postprocess, lora)

    def _text_input(self, text: str, truncate: bool) -> TextInput:
        return self.input_builder.from_masked_text(text, truncate)

    def for_head(self, text_input: TextInput) -> TextInput:
        return replace(text_input, wanted=range(len(text_input.token_ids)))


def _display(result: Record, names: InputNames) -> Display:
    predictions: list[Prediction] = result["predictions"]
    several_texts = any(prediction["text"] for prediction in predictions)
    several_masks = any(prediction["mask"] for prediction in predictions)
    rows = [
        (
            shorten(names.texts[prediction["text"]]) if several_texts else "",
            prediction["mask"] + 1 if several_masks else "",
            prediction["token"],
            f"{prediction['score']:.2%}",
        )
        for prediction in predictions
    ]
    return Display(header=("Text", "Mask", "Token", "Score"), rows=rows)


TASK = Task(
    name="fill-mask",
    model_class=MaskFiller,
    method="fill_mask",
    fields=("text", "top_k"),
    modules=[{"text"}],
    outputs={"text": {"logits"}},
    auto_class="AutoModelForMaskedLM",
    gives_logits=True,
    card=CardExample("fill-mask", '--text "Paris is the [MASK] of France."'),
    columns=("predictions",),
    usage='--text "Paris is the [MASK] of France."',
    display=_display,
)
