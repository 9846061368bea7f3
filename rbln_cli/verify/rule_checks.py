"""Checks what each side makes of the same logits: which token it takes, and when it stops.

A real reply seldom meets a banned word or a minimum length, and a quantized one drifts from the
reference's. So the logits are made up, to lead a reply into each rule that the checkpoint has.
"""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from rbln_cli.engine.job import Floats
from rbln_cli.engine.sampler import Sampler
from rbln_cli.sampling import Sampling
from rbln_cli.tasks.chat import Model
from rbln_cli.verify import inputs
from rbln_cli.verify.generation import Decoding, Generator
from rbln_cli.verify.sides import Sides

MAX_ENTRIES = 16  # of each list in a generation config, spread over it
MAX_STEPS = 1024
MARGIN = 0.01  # by which a wanted token wins or loses: a smaller bias or penalty goes unseen
MAX_VARIATION = 0.005  # between two distributions: the share of draws that would differ


class Script(NamedTuple):
    """A reply that the logits ask for."""

    name: str
    wanted: Sequence[int]
    prompt_length: int = 3


def rules_fault(sides: Sides[Model], generator: Generator) -> str | None:
    plain = _plain_tokens(sides.model, generator)
    for script in _scripts(sides.model, generator, plain):
        for last_wins in (True, False):
            if fault := _play(sides, generator, script, plain, last_wins):
                return f"{script.name}: {fault}"
    return None


def _plain_tokens(model: Model, generator: Generator) -> list[int]:
    """Distinct ids of ordinary text."""
    ids: Sequence[int] = range(min(model.decoder.vocab_size, 256))
    taken = {*generator.end_ids, model.manifest.vision and model.manifest.vision.image_token_id}
    if generator.tokenizer:
        ids = generator.tokenizer(inputs.TEXT, add_special_tokens=False)["input_ids"]
    return [id for id in dict.fromkeys(ids) if id not in taken and id < model.decoder.vocab_size]


def _spread(entries: Any) -> list[Any]:
    listed = list(entries or ())
    places = np.linspace(0, len(listed) - 1, min(len(listed), MAX_ENTRIES))
    return [listed[round(place)] for place in places]


def _scripts(model: Model, generator: Generator, plain: list[int]) -> Iterator[Script]:
    """For the rules of both sides, since ours may have one that the reference lacks."""
    config = generator.decoding(plain[:3], do_sample=False, max_new_tokens=1).config
    tokenizer, ours, word = generator.tokenizer, model.rules, plain[3]

    def words(count: int) -> list[int]:
        return list(islice(cycle(plain[3:]), min(count, MAX_STEPS)))

    def either(*lists: Any) -> list[Any]:
        return list(dict.fromkeys(entry for entries in lists for entry in _spread(entries)))

    for id in either(config.suppress_tokens, ours.suppressed):
        yield Script("suppress_tokens", [word, id])
    for id in either(config.begin_suppress_tokens, ours.suppressed_first):
        yield Script("begin_suppress_tokens", [id, id])
    for banned in _spread(config.bad_words_ids):
        yield Script("bad_words_ids", [word, *banned])
    biased = [tuple(sequence) for sequence, _ in _pairs(config.sequence_bias)]
    our_biased = [(*before, id) for before, biases in ours.biases.items() for id in biases]
    for sequence in either(biased, our_biased):
        yield Script("sequence_bias", [word, *sequence])
    for text in either(generator.stop_strings, ours.stops) if tokenizer else ():
        yield Script("stop_strings", [word, *tokenizer.encode(text, add_special_tokens=False)])
    for size in filter(None, either([config.no_repeat_ngram_size, ours.no_repeat_ngram_size])):
        yield Script("no_repeat_ngram_size", words(size) * 2)
    yield Script("the first and the last token", words(2), prompt_length=1)
    yield Script("repetition_penalty", [word, word])
    yield Script("a penalty on the prompt's tokens", plain[:3])

    shortest = max(config.min_new_tokens or 0, (config.min_length or 0) - 3)
    decay_start = (config.exponential_decay_length_penalty or [0])[0]
    for id in generator.end_ids:
        name = "min_length" if config.min_new_tokens is None else "min_new_tokens"
        name = name if shortest else "the end of a reply"
        yield Script(name, [*words(max(shortest - 1, 0)), id, id])
        yield Script("the end of a reply", [*words(max(shortest, decay_start) + 2), id])
    for id in either(ours.end_ids, tokenizer and tokenizer.all_special_ids):
        if id not in generator.end_ids:
            yield Script("a token that ends no reply", [*words(shortest + 1), id])


def _pairs(given: Any) -> Any:
    return given.items() if isinstance(given, dict) else given or ()


def _play(
    sides: Sides[Model], generator: Generator, script: Script, plain: list[int], last_wins: bool
) -> str | None:
    """Each wanted token just beats a rival, after the reference's own biases and penalties. With
    `last_wins` false, the last one just loses. So a bias that differs either way shows."""
    decoder, prompt = sides.model.decoder, plain[: script.prompt_length]
    wanted = [id for id in script.wanted if 0 <= id < decoder.vocab_size]
    last = len(wanted) - 1
    # Two more steps show whether it has stopped, apart from what happens at the length limit.
    wanted = [*wanted, *plain[-2:]][: max(1, decoder.max_seq_len - len(prompt))]
    theirs = generator.decoding(prompt, do_sample=False, max_new_tokens=len(wanted))
    settings = {"temperature": 0, "max_new_tokens": len(wanted), "ignore_eos": False}
    ours = sides.model.prepare(
        sides.model.parse({"prompt_token_ids": prompt, "adapter": sides.adapter, **settings})
    )
    floor = np.random.default_rng(0).uniform(-1001, -1000, decoder.vocab_size).astype(np.float32)
    ids = list(prompt)
    for step, token in enumerate(wanted):
        unused = (id for id in reversed(plain[:-2]) if id != token and id not in ids)
        rival, margin = next(unused, plain[0]), MARGIN if last_wins or step != last else -MARGIN
        logits = _close_call(theirs, ids, floor, token, rival, margin)
        ids.append(int(theirs.scores(ids, logits).argmax()))
        goes_on = ours.next_token(logits.copy()) is not None
        if ours.error:
            raise ours.error
        if ours.token_ids[-1] != ids[-1]:
            chosen = [_shown(generator, id) for id in (ids[-1], ours.token_ids[-1])]
            return (
                f"transformers takes {chosen[0]} at step {step + 1}, and the artifact {chosen[1]}"
            )
        if theirs.stops(ids) == goes_on:
            sides_named = ("transformers", "the artifact")
            stops, other = sides_named if goes_on else reversed(sides_named)
            return f"{stops} stops at {_shown(generator, ids[-1])}, and {other} goes on"
        if not goes_on:
            break
    return None


def _close_call(
    theirs: Decoding, ids: list[int], floor: Floats, token: int, rival: int, margin: float
) -> Floats:
    logits = floor.copy()
    logits[token], logits[rival] = 21, 20
    scores = theirs.scores(ids, logits)
    lead = float(scores[token]) - float(scores[rival])
    if abs(lead) < 500:  # a ban leaves nothing to measure
        logits[rival] += lead - margin
    return logits


def _shown(generator: Generator, id: int) -> str:
    piece = generator.tokenizer.convert_ids_to_tokens(id) if generator.tokenizer else None
    return f"{piece!r} (id {id})" if piece else f"id {id}"


def sampling_fault(generator: Generator, ours: Sampling, vocab_size: int) -> str | None:
    """Compares the chances of each token when a request gives no settings, over a sharp
    distribution and a flat one."""
    prompt = [vocab_size // 2] * 2
    sampled = generator.decoding(prompt, max_new_tokens=8)
    greedy = generator.decoding(prompt, max_new_tokens=8, do_sample=False)
    ranks = np.random.default_rng(0).permutation(vocab_size).astype(np.float32)
    for slope in (0.3, 0.003):
        logits = 20 - np.float32(slope) * ranks
        scores = sampled.scores(prompt, logits).astype(np.float64)
        weights = np.exp(scores - scores.max())
        theirs = weights / weights.sum() if sampled.config.do_sample else _certain(scores)
        # The other rules have a check of their own, so ours start from the reference's result.
        ruled = greedy.scores(prompt, logits)
        chances = _certain(ruled)
        if ours.temperature:
            ids, weights = Sampler(ours, ()).distribution(ruled)
            chances = np.bincount(ids, weights / weights.sum(), vocab_size)
        if (variation := np.abs(chances - theirs).sum() / 2) > MAX_VARIATION:
            return (
                f"{variation:.0%} of draws would differ: transformers "
                f"{_described(sampled.config, sampled.config.do_sample)}, and the artifact "
                f"{_described(ours, ours.temperature)}"
            )
    return None


def _certain(scores: Any) -> Any:
    return np.bincount([scores.argmax()], [1.0], len(scores))


def _described(settings: Any, samples: object) -> str:
    keys = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
    given = [f"{key} {value:g}" for key in keys if (value := getattr(settings, key, None))]
    return f"samples with {', '.join(given)}" if samples else "is greedy"
