"""The cases of `rbln verify`. Both sides are fed the same tokens, so one miss cannot snowball."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from rbln_cli import hub
from rbln_cli.artifact.lora import Lora
from rbln_cli.compiler.source import Source, find_source
from rbln_cli.engine.job import Floats, Probe
from rbln_cli.errors import RblnError, suggest
from rbln_cli.prompt.messages import Message
from rbln_cli.prompt.picture import Picture, PictureLike, read_picture
from rbln_cli.prompt.record import Prompt
from rbln_cli.recipe.schema import Recipe
from rbln_cli.tasks.model import Model
from rbln_cli.verify import inputs
from rbln_cli.verify.measure import Case, Limits, compare, limits_for
from rbln_cli.verify.reference import Reference

DTYPES = ("float32", "bfloat16", "float16")


class Report(msgspec.Struct, frozen=True):
    ok: bool
    max_abs_diff: float
    mean_kl: float
    top1_agreement: float
    max_kl: float
    reference: str
    cases: list[Case]


def verify(
    model: Model,
    images: Sequence[PictureLike] = (),
    adapter: str | None = None,
    text: str | None = None,
    source: str | None = None,
    reference_dtype: str = "float32",
    max_kl: float | None = None,
) -> Report:
    manifest, adapter = model.manifest, adapter or model.adapters.merged
    if reference_dtype not in DTYPES:
        raise RblnError(f"unknown dtype '{reference_dtype}'; {suggest(reference_dtype, DTYPES)}")
    if max_kl is not None and not max_kl >= 0:
        raise RblnError(f"the limit on KL must be 0 or more, not {max_kl}")
    pictures = [read_picture(image) for image in images]
    model.prompts.check_pictures(pictures)
    lora, ids = model.adapters.find(adapter), _text_ids(model, text)
    with model.progress.task("Loading the checkpoint into transformers"):
        reference = Reference(_find_checkpoint(model, source), reference_dtype)
        if lora and adapter:
            entry = manifest.adapters.get(adapter)
            if entry and not entry.path:
                raise RblnError(f"this folder does not hold adapter '{adapter}' to compare with")
            factor = entry.scaling_factor if entry else 1.0
            reference.add_adapter(model.adapters.folder(adapter), factor, manifest.prefixes)
    limits = limits_for(manifest, reference.stored_dtype, reference_dtype)
    limits = limits if max_kl is None else Limits(max_kl, None)

    with model.progress.task("Comparing"):
        cases = list(_text_cases(model, reference, lora, ids, limits))
        if pictures or (manifest.vision and model.prompts.tokenizer and model.prompts.template):
            cases.append(
                _picture_case(model, reference, lora, pictures or [inputs.test_card()], limits)
            )
        elif manifest.vision:
            model.progress.note(
                "The vision tower is not checked: there is no tokenizer or template"
            )
    counts = [case.positions for case in cases]
    return Report(
        ok=all(case.ok for case in cases),
        max_abs_diff=max(case.max_abs_diff for case in cases),
        mean_kl=float(np.average([case.mean_kl for case in cases], weights=counts)),
        top1_agreement=float(np.average([case.top1_agreement for case in cases], weights=counts)),
        max_kl=limits.mean_kl,
        reference=f"transformers{' with PEFT' if lora else ''} in {reference_dtype}",
        cases=cases,
    )


def _find_checkpoint(model: Model, name: str | None) -> Source:
    recorded, target = model.manifest.source, model.manifest.target
    if not (name or recorded.model):
        raise RblnError("this folder does not record its checkpoint; name it with --source")
    recipe = Recipe(
        model=hub.folder_or_hub_id(name, Path.cwd()) if name else recorded.model,
        revision=None if name else recorded.revision,
        subfolder=None if name else model.manifest.recipe.get("subfolder"),
        target=target,  # type: ignore[arg-type]
    )
    try:
        source = find_source(recipe, weights=True, progress=model.progress)
    except hub.UnreachableError as fault:
        raise RblnError(f"verify needs the checkpoint: {fault}. Name it with --source") from None
    vocab_size = source.config().get_text_config().vocab_size
    if (source.architecture, vocab_size) != (
        model.manifest.architecture,
        model.manifest.decoder.vocab_size,
    ):
        raise RblnError(
            f"{source.name} is not this artifact's model; name {recorded.model} with --source"
        )
    return source


def _text_ids(model: Model, text: str | None) -> list[int]:
    decoder, tokenizer, vision = (
        model.manifest.decoder,
        model.prompts.tokenizer,
        model.manifest.vision,
    )
    if text is not None and (not text.strip() or tokenizer is None):
        raise RblnError(
            "the text is empty" if tokenizer else "this model has no tokenizer to read text"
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
    decoder = model.manifest.decoder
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
    given = reference.processor_inputs(
        inputs.QUESTION, pictures, model.manifest.recipe.get("image", {})
    )
    their_ids: list[int] = given["input_ids"][0].tolist()
    answer = model.prompts.tokenizer.encode(inputs.ANSWER, add_special_tokens=False)
    answer = answer[: model.manifest.decoder.max_seq_len - len(prompt.token_ids)]
    count = len(answer) + min(len(prompt.token_ids) - prompt.inserts[-1].end + 1, len(their_ids))

    def last(ids: list[int]) -> range:
        return range(len(ids) + len(answer) - count, len(ids) + len(answer))

    ours = _logits(model, prompt, lora, last(prompt.token_ids), answer)
    theirs = reference.logits(their_ids + answer, last(their_ids), given)
    fault = (
        None if their_ids == prompt.token_ids else "the prompt's token ids are not transformers'"
    )
    return compare(f"picture, {len(prompt.token_ids)} tokens", ours, theirs, limits, fault)
