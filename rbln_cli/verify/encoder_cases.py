"""The cases for the other tasks. Each side prepares a text or an image its own way, and every
output that both give is compared."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from rbln_cli.engine.job import Outputs
from rbln_cli.errors import PromptTooLongError, listing
from rbln_cli.prompt.images.loading import LoadedImage
from rbln_cli.prompt.record import TextInput
from rbln_cli.tasks.base.encoder import EncoderModel, EncoderOnlyModel, l2_normalize
from rbln_cli.tasks.summarize import Summarizer
from rbln_cli.verify import inputs, sentence_model
from rbln_cli.verify.chat_cases import OTHER_IDS
from rbln_cli.verify.measure import Case, compare, compare_values, failed, for_windows, merge
from rbln_cli.verify.reference import Inputs, failing_as
from rbln_cli.verify.sides import Sides

SUMMARY_TOKENS = 40
Prepared = tuple[TextInput, Inputs]  # one text, as each side takes it


def cases(
    sides: Sides[EncoderModel[Any, Any]], windows: list[str] | None, images: list[LoadedImage]
) -> Iterator[Case]:
    """`windows` are the pieces of a user's text."""
    manifest = sides.model.manifest
    if manifest.text and windows:
        yield _text_case(sides, [_prepare(sides, window) for window in windows])
    elif manifest.text:
        yield from _own_text_cases(sides)
    for image in (images or [inputs.test_card()]) if manifest.vision else ():
        yield sides.case("picture", partial(_image_case, sides, image))


def split(sides: Sides[EncoderModel[Any, Any]], text: str) -> list[str]:
    """A user's text, in windows that the model takes whole."""

    def fits(piece: str) -> bool:
        try:
            return len(_text_input(sides.model, piece, truncate=False).token_ids) <= inputs.LONGEST
        except PromptTooLongError:
            return False

    if sides.reference.sentence_model:
        spelt = [token for token in sides.reference.tokenizer.all_special_tokens if token in text]
        for token in spelt:
            text = text.replace(token, " ")
        if spelt:
            sides.note(
                f"Left out {listing(spelt)} from the text: sentence-transformers would take them "
                "for control tokens, and rbln never does"
            )
    return list(inputs.windows(text, fits))


def _text_input(model: EncoderModel[Any, Any], text: str, truncate: bool) -> TextInput:
    if model.manifest.task == "retrieve":
        return model.input_builder.query(text, truncate)
    if model.manifest.task == "answer":
        return model.input_builder.question(inputs.QUESTION, text, truncate).text_input
    return model.input_builder.from_text(text, truncate)


def _prepare(sides: Sides[EncoderModel[Any, Any]], text: str) -> Prepared:
    model, reference, spec = sides.model, sides.reference, sides.model.manifest.text
    assert spec
    if model.input_builder.tokenizer is None:
        count = min(len(text) // 4, spec.max_seq_len)
        text_input = TextInput(
            np.random.default_rng(0).integers(3, spec.vocab_size, count).tolist()
        )
        given = {"input_ids": torch.tensor([text_input.token_ids])}
    else:
        text_input = _text_input(model, text, truncate=True)
        if model.manifest.task == "retrieve":
            given = reference.processor_inputs(text, [])
        elif model.manifest.task == "answer":
            given = reference.text_inputs(inputs.QUESTION, text, spec.max_seq_len)
        elif reference.has_sentence_files:  # only that library knows its prompt and template
            ids = text_input.token_ids
            if reference.sentence_model:
                with failing_as("sentence-transformers cannot encode a text"):
                    ids = sentence_model.encode(reference.sentence_model, text)[1]
            given = {"input_ids": torch.tensor([ids])}
        else:
            given = reference.text_inputs(text, None, spec.max_seq_len)
    return model.for_head(text_input) if isinstance(model, EncoderOnlyModel) else text_input, given


def _own_text_cases(sides: Sides[EncoderModel[Any, Any]]) -> Iterator[Case]:
    """A short text and a long one, which an encoder reads in one batch."""
    model, spec = sides.model, sides.model.manifest.text
    assert spec
    # ColPali's processor does not cut a query.
    most = spec.max_seq_len // 2 if model.manifest.task == "retrieve" else None
    texts = [_prepare(sides, text[:most]) for text in (inputs.ANSWER.strip(), inputs.TEXT)]
    for prepared in texts:
        others = [text_input for text_input, _ in texts if text_input is not prepared[0]]
        yield _text_case(sides, [prepared], others if isinstance(model, EncoderOnlyModel) else [])


def _text_case(
    sides: Sides[EncoderModel[Any, Any]],
    windows: list[Prepared],
    beside: list[TextInput] | None = None,
) -> Case:
    compare_one = _summary_case if isinstance(sides.model, Summarizer) else _encoder_case
    found = []
    with sides.model.progress.task("Comparing the text", len(windows), "windows") as update:
        for window in windows:
            found.append(sides.case("", partial(compare_one, sides, *window, beside or [])))
            update(len(found))
    count = sum(len(text_input.token_ids) for text_input, _ in windows)
    kind = "summary of" if isinstance(sides.model, Summarizer) else "text,"
    case = merge(f"{kind} {count} tokens", found, sides.limits)
    output = max(found, key=lambda one: one.relative_error).name
    return replace(case, name=case.name + output)


def _wanted(sides: Sides[Any]) -> dict[str, bool]:
    return {key: True for key in ("output_hidden_states",) if sides.reference.recipe.get(key)}


def _encoder_case(
    sides: Sides[Any], text_input: TextInput, given: Inputs, beside: list[TextInput]
) -> Case:
    ours = sides.model.encode_texts([*beside, text_input], sides.lora)[-1]
    fault = None if given["input_ids"][0].tolist() == text_input.token_ids else OTHER_IDS
    given = {"input_ids": torch.tensor([text_input.token_ids])} if fault else given
    return _worst("", sides, ours, sides.reference.outputs(given, **_wanted(sides)), fault)


def _image_case(sides: Sides[Any], image: LoadedImage) -> Case:
    if sides.model.manifest.task == "retrieve":
        given = sides.reference.processor_inputs(None, [image])
    else:
        given = sides.reference.image_inputs(image)
    theirs = sides.reference.outputs(given, **_wanted(sides))
    return _worst("picture", sides, sides.model.image_outputs(image, sides.lora), theirs, None)


def _worst(name: str, sides: Sides[Any], ours: Outputs, theirs: Outputs, fault: str | None) -> Case:
    """Logits, where there are any, speak for the whole; otherwise the output furthest off does."""
    if "logits" in ours:
        return compare(name, ours["logits"], theirs["logits"], for_windows(sides.limits), fault)
    ours = ours | ({"embeddings": l2_normalize(ours["embeddings"])} if "embeddings" in ours else {})
    found = []
    for key in (key for key in ours if key in theirs):
        rows, expected = ours[key], theirs[key]
        expected = expected.reshape(rows.shape) if expected.size == rows.size else expected
        found.append(compare_values(f"{name}: {key}", rows, expected, sides.limits, fault))
    nothing = failed(name, "the two sides have no output in common")
    return max(found, key=lambda case: case.relative_error, default=nothing)


def _summary_case(
    sides: Sides[Any], text_input: TextInput, given: Inputs, _: list[TextInput]
) -> Case:
    """The decoder is fed the text's own start, token by token."""
    model, config = sides.model, sides.reference.model.generation_config
    count = min(SUMMARY_TOKENS, model.manifest.decoder.max_seq_len - 1)
    starts = (config.decoder_start_token_id, config.bos_token_id, 0)
    fed = (next(id for id in starts if id is not None), *text_input.token_ids[:count])
    ours = [model.runner.begin(0, text_input, fed[0], sides.lora).copy()]
    ours += [model.runner.advance({0: [fed[:end]]})[0].copy() for end in range(2, len(fed) + 1)]
    theirs = sides.reference.outputs(given | {"decoder_input_ids": torch.tensor([fed])})["logits"]
    fault = None if given["input_ids"][0].tolist() == text_input.token_ids else OTHER_IDS
    return compare("", np.concatenate(ours), theirs, for_windows(sides.limits), fault)
