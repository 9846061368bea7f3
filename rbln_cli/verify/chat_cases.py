"""The cases for a chat model. Both sides are fed the same tokens, so errors cannot compound."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rbln_cli.engine.job import Floats, ForwardJob
from rbln_cli.prompt.images.loading import LoadedImage
from rbln_cli.prompt.inputs import Prompt
from rbln_cli.tasks.chat import Model
from rbln_cli.verify import inputs
from rbln_cli.verify.measure import Case, compare, for_steps, for_windows, merge
from rbln_cli.verify.sides import Sides


def cases(sides: Sides[Model], text: str | None, images: list[LoadedImage]) -> Iterator[Case]:
    model = sides.model
    if text:
        yield from _user_text_cases(sides, text)
    else:
        yield from _default_text_cases(sides)
    if images or (model.manifest.vision and model.prompts.tokenizer):
        yield _image_case(sides, images or [inputs.test_image()])
    elif model.manifest.vision:
        sides.note("The vision tower is not checked: there is no tokenizer")


def logits(
    sides: Sides[Model], prompt: Prompt, positions: Sequence[int], forced: Sequence[int] = ()
) -> Floats:
    job = ForwardJob(prompt, sides.lora, positions, ("logits",), forced)
    return sides.model.run_forward(job)["logits"]


def conversation(model: Model, question: str) -> list[dict[str, str]]:
    """The messages that `generate(question)` stands for, with the recipe's system prompt."""
    system = model.manifest.recipe.get("generation", {}).get("system")
    leading = [{"role": "system", "content": system}] if system else []
    return [*leading, {"role": "user", "content": question}]


def _tokenize(sides: Sides[Model], text: str) -> tuple[list[int], str | None]:
    """The text's ids, and the fault if they are not the reference's."""
    model, vision = sides.model, sides.model.manifest.vision
    assert model.prompts.tokenizer
    ids = model.prompts.tokenizer.encode(text, add_special_tokens=True)
    fault = inputs.ids_fault(ids, sides.reference.base_tokenizer(text)["input_ids"])
    image_id = vision.image_token_id if vision else None
    kept = [id for id in ids if id < model.decoder.vocab_size and id != image_id]
    if len(kept) < len(ids):
        sides.note(f"Left out {len(ids) - len(kept):,} tokens that the model cannot read as text")
    return kept or [0], fault


def _default_text_cases(sides: Sides[Model]) -> Iterator[Case]:
    """Our text is repeated until it has passed every edge."""
    decoder, fault = sides.model.decoder, None
    length = inputs.text_length(decoder)
    if sides.model.prompts.tokenizer:
        ids, fault = _tokenize(sides, inputs.TEXT)
    else:
        vision = sides.model.manifest.vision
        ids = np.random.default_rng(0).integers(decoder.vocab_size, size=length).tolist()
        ids = [id for id in ids if not (vision and id == vision.image_token_id)]
    ids = list(itertools.islice(itertools.cycle(ids), length))
    positions = inputs.compared_positions(decoder, length)
    theirs = sides.reference.logits(ids, positions)
    ours = logits(sides, Prompt(ids), positions)
    yield compare(f"text, {length} tokens", ours, theirs, sides.limits, fault)
    yield from _decode_cases(sides, ids, positions, theirs)


def _user_text_cases(sides: Sides[Model], text: str) -> Iterator[Case]:
    """Every token is judged once. Each window opens as the first does, with any BOS."""
    tokenizer, size = sides.model.prompts.tokenizer, inputs.window_length(sides.model.decoder)
    assert tokenizer
    ids, fault = _tokenize(sides, text)
    leading = tokenizer.prefix_suffix_ids[0][: size - 1]
    windows, steps, done = [], list[Case](), 0
    with sides.model.progress.task("Comparing the text", len(ids), "tokens") as update:
        while done < len(ids):
            prefix = leading if done else []
            window = prefix + ids[done : done + size - len(prefix)]
            positions = range(len(prefix), len(window))
            theirs = sides.reference.logits(window, positions)
            ours = logits(sides, Prompt(window), positions)
            windows.append(compare("", ours, theirs, for_windows(sides.limits), fault))
            if not done:  # the whole text decides the mean KL, and these few positions do not
                step_sides = replace(sides, limits=for_steps(sides.limits))
                steps += _decode_cases(step_sides, window, positions, theirs)
            done += len(positions)
            update(done)
    yield merge(f"text, {len(ids)} tokens", windows, sides.limits)
    yield from steps


def _decode_cases(
    sides: Sides[Model], ids: list[int], positions: Sequence[int], theirs: Floats
) -> Iterator[Case]:
    """Decodes token by token across each edge, from a prefix that may be cached."""
    edges = [edge for edge in inputs.edges(sides.model.decoder) if 2 <= edge <= len(ids) - 2]
    if (limit := sides.model.decoder.long_rope_after) and len(ids) > limit:
        edges = [edge for edge in edges if edge + 2 > limit]  # shorter ones are rotated otherwise
    if not edges and len(ids) > 3:
        edges = [len(ids) - 2]
    ours, rows = [], []
    for edge in edges:
        step = range(edge - 2, edge + 2)
        decoded = logits(
            sides, Prompt(ids[: step.start + 1]), step, ids[step.start + 1 : step.stop]
        )
        ours += [row for row, position in zip(decoded, step, strict=True) if position in positions]
        rows += [positions.index(position) for position in step if position in positions]
    if rows:
        name = f"decode across {', '.join(map(str, edges))}"
        yield compare(name, np.stack(ours), theirs[rows], sides.limits)


def _image_case(sides: Sides[Model], images: list[LoadedImage]) -> Case:
    """Each side prepares the images its own way, so this checks the prompt and pixels too."""
    model, reference = sides.model, sides.reference
    assert model.prompts.tokenizer
    prompt = model.build_prompt(inputs.QUESTION, images=images, adapter=sides.adapter)
    hf_inputs = reference.chat_inputs(conversation(model, inputs.QUESTION), images)
    their_ids: list[int] = hf_inputs["input_ids"][0].tolist()
    answer = model.prompts.tokenizer.encode(inputs.ANSWER, add_special_tokens=False)
    answer = answer[: model.decoder.max_seq_len - len(prompt.token_ids)]
    after_images = len(prompt.token_ids) - prompt.placeholders[-1].end + 1
    count = len(answer) + min(after_images, len(their_ids))

    def last(ids: list[int]) -> range:
        return range(len(ids) + len(answer) - count, len(ids) + len(answer))

    ours = logits(sides, prompt, last(prompt.token_ids), answer)
    theirs = reference.logits(their_ids + answer, last(their_ids), hf_inputs)
    same_ids = their_ids == prompt.token_ids
    fault = None if same_ids else "the prompt's token ids are not transformers'"
    return compare(f"picture, {len(prompt.token_ids)} tokens", ours, theirs, sides.limits, fault)
