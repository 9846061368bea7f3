"""The cases for the other tasks. Each side prepares a text or a picture its own way, and every
output that both give is compared."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Outputs
from rbln_cli.prompt.picture import Picture
from rbln_cli.prompt.record import Passage
from rbln_cli.tasks.reading import Encoding, Reading, unit
from rbln_cli.tasks.summarize import Summarizer
from rbln_cli.verify import inputs
from rbln_cli.verify.measure import Case, Limits, compare, compare_values
from rbln_cli.verify.reference import Inputs, Reference

SUMMARY_TOKENS = 40
_OTHER_IDS = "the token ids are not transformers'"


def cases(
    model: Reading[Any],
    reference: Reference,
    lora: Lora | None,
    text: str | None,
    pictures: list[Picture],
    limits: Limits,
) -> Iterator[Case]:
    manifest = model.manifest
    texts = (
        [inputs.ANSWER.strip(), (text or inputs.TEXT)[: 4 * inputs.LONGEST]]
        if manifest.text
        else []
    )
    pairs = [_prepare(model, reference, own) for own in texts]
    if isinstance(model, Summarizer):
        yield from (_summary_case(model, reference, lora, *pair, limits) for pair in pairs)
        return
    assert isinstance(model, Encoding)
    wanted = {key: True for key in ("output_hidden_states",) if manifest.recipe.get(key)}
    together = model.read([passage for passage, _ in pairs], lora)
    for (passage, given), ours in zip(pairs, together, strict=True):
        fault = None if given["input_ids"][0].tolist() == passage.token_ids else _OTHER_IDS
        given = {"input_ids": torch.tensor([passage.token_ids])} if fault else given
        name = f"text, {len(passage.token_ids)} tokens"
        yield _worst(name, ours, reference.outputs(given, **wanted), limits, fault)
    for picture in (pictures or [inputs.test_card()]) if manifest.vision else ():
        if manifest.task == "retrieve":
            given = reference.processor_inputs(None, [picture])
        else:
            given = reference.picture_inputs(picture)
        theirs = reference.outputs(given, **wanted)
        yield _worst("picture", model.look_at(picture, lora), theirs, limits, None)


def _prepare(model: Reading[Any], reference: Reference, text: str) -> tuple[Passage, Inputs]:
    spec, task, builder = model.manifest.text, model.manifest.task, model.passages
    assert spec
    if builder.tokenizer is None:
        count = min(len(text) // 4, spec.max_seq_len)
        passage = Passage(np.random.default_rng(0).integers(3, spec.vocab_size, count).tolist())
        given = {"input_ids": torch.tensor([passage.token_ids])}
    elif task == "retrieve":
        text = text[: spec.max_seq_len // 2]
        passage, given = builder.query(text, True), reference.processor_inputs(text, [])
    elif task == "answer":
        passage = builder.question(inputs.QUESTION, text, True).passage
        given = reference.text_inputs(inputs.QUESTION, text, spec.max_seq_len)
    else:
        passage = builder.from_text(text, True)
        given = reference.text_inputs(text, None, spec.max_seq_len)
    return model.for_head(passage) if isinstance(model, Encoding) else passage, given


def _worst(name: str, ours: Outputs, theirs: Outputs, limits: Limits, fault: str | None) -> Case:
    """Logits, where there are any, speak for the whole; otherwise the output furthest off does."""
    if "logits" in ours:
        return compare(name, ours["logits"], theirs["logits"], limits, fault)
    ours = ours | ({"embeddings": unit(ours["embeddings"])} if "embeddings" in ours else {})
    found = [
        compare_values(f"{name}: {key}", rows, theirs[key].reshape(rows.shape), limits, fault)
        for key, rows in ours.items()
        if key in theirs
    ]
    return max(found, key=lambda case: case.relative_error)


def _summary_case(
    model: Summarizer,
    reference: Reference,
    lora: Lora | None,
    passage: Passage,
    given: Inputs,
    limits: Limits,
) -> Case:
    """The decoder is fed the text's own start, token by token."""
    assert model.manifest.decoder
    count = min(SUMMARY_TOKENS, model.manifest.decoder.max_seq_len - 1)
    fed = (model.rules().start_id, *passage.token_ids[:count])
    ours = [model.runner.begin(0, passage, fed[0], lora).copy()]
    ours += [model.runner.advance({0: [fed[:end]]})[0].copy() for end in range(2, len(fed) + 1)]
    theirs = reference.outputs(given | {"decoder_input_ids": torch.tensor([fed])})["logits"]
    fault = None if given["input_ids"][0].tolist() == passage.token_ids else _OTHER_IDS
    name = f"summary of {len(passage.token_ids)} tokens"
    return compare(name, np.concatenate(ours), theirs, limits, fault)
