"""The cases and checks of the task embed, which follow an input to its final vector."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.models import ENCODERS
from rbln_cli.prompt.images.loading import LoadedImage
from rbln_cli.tasks.embed import Embedder
from rbln_cli.verify import inputs, sentence_model
from rbln_cli.verify.encoder_cases import EncoderCases
from rbln_cli.verify.measure import ALLOWANCES, Case, Check, Limits, compare_values, merge
from rbln_cli.verify.reference import Inputs
from rbln_cli.verify.sides import Sides

_POOLINGS = {
    "mean": lambda rows: rows.mean(axis=0),
    "max": lambda rows: rows.max(axis=0),
    "cls": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}


class EmbedCases(EncoderCases):
    def cases(self, windows: list[str], images: list[LoadedImage]) -> Iterator[Case]:
        yield from super().cases(windows, images)
        yield from _vector_cases(self.sides, windows, images)

    def their_text(self, text: str) -> Inputs:
        """Only sentence-transformers knows the prompt and template in its own files."""
        if self.reference.sentence_model:
            ids = sentence_model.encode(self.reference.sentence_model, text)[1]
            return {"input_ids": torch.tensor([ids])}
        if self.reference.has_sentence_files:
            return {"input_ids": torch.tensor([self.our_text(text, truncate=True).token_ids])}
        return super().their_text(text)


def _vector_cases(
    sides: Sides[Embedder], windows: list[str], images: list[LoadedImage]
) -> Iterator[Case]:
    model, reference = sides.model, sides.reference
    if reference.has_sentence_files and not reference.sentence_model:
        sides.note(
            "The pooling, prompt and length limit are not checked: the checkpoint is "
            "sentence-transformers', which is not installed; pip install sentence-transformers"
        )
    elif model.manifest.text and not model.input_builder.tokenizer:
        sides.note("The pooling is not checked: there is no tokenizer")
    elif windows:
        cases = [sides.case("", partial(_text_case, sides, "", window)) for window in windows]
        yield merge("embedding of the text", cases, sides.limits)
    elif model.manifest.text:
        # The long one passes the length limit, unless that would take too long.
        max_tokens = min(model.manifest.text.max_seq_len, inputs.MAX_TOKENS)
        long = inputs.TEXT * (1 + max_tokens // len(inputs.TEXT.split()))
        for name, text in (("a sentence", inputs.ANSWER.strip()), ("a long text", long)):
            name = f"embedding of {name}"
            yield sides.case(name, partial(_text_case, sides, name, text))
    for image in images:
        name = "embedding of a picture"
        yield sides.case(name, partial(_image_case, sides, name, image))


def checks(sides: Sides[Embedder]) -> list[Check]:
    """A quantized vector may be as far from the truth as one that was pooled or cut wrongly, so
    these checks do not depend on precision."""
    if not (sides.reference.sentence_model and sides.model.input_builder.tokenizer):
        return []
    faults = {"prompt": _prompt_fault, "length limit": _length_fault, "pooling": _pooling_fault}
    return sides.checks({name: partial(fault, sides) for name, fault in faults.items()})


def _text_case(sides: Sides[Embedder], name: str, text: str) -> Case:
    model, reference = sides.model, sides.reference
    assert model.manifest.text
    ours = model.embed(text, truncate=True, adapter=sides.adapter)
    if reference.sentence_model:
        theirs = sentence_model.encode(reference.sentence_model, text)[0]
    else:
        hf_inputs = reference.text_inputs(text, None, model.manifest.text.max_seq_len)
        theirs = _vector(sides, reference.outputs(hf_inputs), is_image=False)
    return compare_values(name, ours, theirs, sides.limits)


def _image_case(sides: Sides[Embedder], name: str, image: LoadedImage) -> Case:
    outputs = sides.reference.outputs(sides.reference.image_inputs(image))
    ours = sides.model.embed(images=[image], adapter=sides.adapter)
    return compare_values(name, ours, _vector(sides, outputs, is_image=True), sides.limits)


def _vector(sides: Sides[Embedder], outputs: Outputs, is_image: bool) -> Floats:
    """For a checkpoint that does not say how to pool: by the recipe, or by our default."""
    recipe, model_type = sides.reference.recipe, sides.reference.config.model_type
    if is_image or model_type.startswith("clip"):
        names = [key for key in ("image_embeds", "text_embeds", "pooler_output") if key in outputs]
        vector = outputs[names[0]] if names else outputs["last_hidden_state"].mean(axis=0)
    else:
        is_bidirectional = getattr(sides.reference.config, "use_bidirectional_attention", False)
        default = "mean" if model_type in (*ENCODERS, "bart") or is_bidirectional else "last"
        vector = _POOLINGS[recipe.get("pooling", default)](outputs["last_hidden_state"])
    if recipe.get("normalize"):
        vector = torch.nn.functional.normalize(torch.tensor(vector), dim=0).numpy()
    return np.reshape(vector, (1, -1))


def _prompt_fault(sides: Sides[Embedder]) -> str | None:
    text = inputs.REQUEST + inputs.UNTIDY
    model, tokenizer = sides.reference.sentence_model, sides.reference.tokenizer
    has_names = sides.model.manifest.embedding and sides.model.manifest.embedding.prompts
    for name in (None, *(model.prompts if has_names else ())):
        theirs = sentence_model.encode(model, text, prompt_name=name)[1]
        ours = sides.model.tokenize(text, truncate=True, prompt_name=name)
        if fault := inputs.describe_difference(tokenizer, ours, theirs, "sentence-transformers"):
            return fault
    return None


def _length_fault(sides: Sides[Embedder]) -> str | None:
    text, reference = sides.model.manifest.text, sides.reference
    assert text
    positions = getattr(reference.config, "max_position_embeddings", None)
    theirs = min(filter(None, [sentence_model.length_limit(reference.sentence_model), positions]))
    if text.max_seq_len == theirs:
        return None
    return f"sentence-transformers reads {theirs} tokens, and the artifact {text.max_seq_len}"


def _pooling_fault(sides: Sides[Embedder]) -> str | None:
    """Both sides pool the artifact's hidden states."""
    model = sides.model

    def our_rows(ids: list[int]) -> Floats:
        return model.encode(token_ids=ids, adapter=sides.adapter)["last_hidden_state"]

    ours = model.embed(inputs.REQUEST, truncate=True, adapter=sides.adapter)
    theirs = sentence_model.encode(sides.reference.sentence_model, inputs.REQUEST, our_rows)[0]
    fault = compare_values("", ours, theirs, Limits(*ALLOWANCES["float32"])).fault
    return fault and f"sentence-transformers makes another vector of the same rows: {fault}"
