"""The cases for a chat model. Both sides are fed the same tokens, so one miss cannot snowball."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Floats, Probe
from rbln_cli.prompt.messages import Message
from rbln_cli.prompt.picture import Picture
from rbln_cli.prompt.record import Prompt
from rbln_cli.tasks.model import Model
from rbln_cli.verify import inputs
from rbln_cli.verify.measure import Case, Limits, compare
from rbln_cli.verify.reference import Reference


def cases(
    model: Model,
    reference: Reference,
    lora: Lora | None,
    text: str | None,
    pictures: list[Picture],
    limits: Limits,
) -> Iterator[Case]:
    yield from _text_cases(model, reference, lora, _text_ids(model, text), limits)
    if pictures or (model.manifest.vision and model.prompts.tokenizer):
        yield _picture_case(model, reference, lora, pictures or [inputs.test_card()], limits)
    elif model.manifest.vision:
        model.progress.note("The vision tower is not checked: there is no tokenizer")


def _text_ids(model: Model, text: str | None) -> list[int]:
    decoder, tokenizer, vision = (
        model.decoder,
        model.prompts.tokenizer,
        model.manifest.vision,
    )
    if tokenizer:
        words = (text or inputs.TEXT)[: 20 * inputs.LONGEST]
        guard = tokenizer.guard([words])
        ids = tokenizer.encode_guarded(guard.escape(words), guard, add_special_tokens=True)
    else:
        ids = np.random.default_rng(0).integers(decoder.vocab_size, size=inputs.LONGEST).tolist()
    ids = [
        id for id in ids if id < decoder.vocab_size and not (vision and id == vision.image_token_id)
    ]
    length = inputs.text_length(decoder, len(ids) if text else 0)
    return list(itertools.islice(itertools.cycle(ids or [0]), length))


def _logits(
    model: Model,
    prompt: Prompt,
    lora: Lora | None,
    positions: Sequence[int],
    forced: Sequence[int] = (),
) -> Floats:
    return model.probe(Probe(prompt, lora, positions, ("logits",), forced))["logits"]


def _text_cases(
    model: Model, reference: Reference, lora: Lora | None, ids: list[int], limits: Limits
) -> Iterator[Case]:
    decoder = model.decoder
    positions = inputs.watched_positions(decoder, len(ids))
    theirs = reference.logits(ids, positions)
    ours = _logits(model, Prompt(ids), lora, positions)
    yield compare(f"text, {len(ids)} tokens", ours, theirs, limits)

    # Token by token over each edge, from a prefix that the cache may hold.
    edges = [edge for edge in inputs.edges(decoder) if edge >= 2] or [len(ids) - 2] * (len(ids) > 3)
    steps = [range(edge - 2, edge + 2) for edge in edges]
    found = [
        _logits(model, Prompt(ids[: s.start + 1]), lora, s, ids[s.start + 1 : s.stop])
        for s in steps
    ]
    if found:
        rows = [positions.index(p) for step in steps for p in step if p in positions]
        kept = [p in positions for step in steps for p in step]
        name = f"decode across {', '.join(map(str, edges))}"
        yield compare(name, np.concatenate(found)[kept], theirs[rows], limits)


def _picture_case(
    model: Model, reference: Reference, lora: Lora | None, pictures: list[Picture], limits: Limits
) -> Case:
    """Each side prepares the pictures its own way, so this checks the prompt and pixels too."""
    assert model.prompts.tokenizer
    prompt = model.prompts.from_messages([Message("user", (*pictures, inputs.QUESTION))])
    given = reference.processor_inputs(inputs.QUESTION, pictures)
    their_ids: list[int] = given["input_ids"][0].tolist()
    answer = model.prompts.tokenizer.encode(inputs.ANSWER, add_special_tokens=False)
    answer = answer[: model.decoder.max_seq_len - len(prompt.token_ids)]
    count = len(answer) + min(len(prompt.token_ids) - prompt.inserts[-1].end + 1, len(their_ids))

    def last(ids: list[int]) -> range:
        return range(len(ids) + len(answer) - count, len(ids) + len(answer))

    ours = _logits(model, prompt, lora, last(prompt.token_ids), answer)
    theirs = reference.logits(their_ids + answer, last(their_ids), given)
    fault = (
        None if their_ids == prompt.token_ids else "the prompt's token ids are not transformers'"
    )
    return compare(f"picture, {len(prompt.token_ids)} tokens", ours, theirs, limits, fault)
