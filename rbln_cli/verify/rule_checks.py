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
from rbln_cli.verify.generation import UNBIASED, Decoding, HfGenerator
from rbln_cli.verify.sides import Sides

MAX_ENTRIES = 16  # of each list in a generation config, spread over it
MAX_STEPS = 1024
MARGIN = 0.01  # by which a wanted token wins or loses: a smaller bias or penalty goes unseen
MAX_VARIATION = 0.005  # between two distributions: the share of draws that would differ


class Script(NamedTuple):
    """The tokens that the made-up logits lead a reply through."""

    name: str
    wanted: Sequence[int]
    prompt_length: int = 3


def rules_fault(sides: Sides[Model], generator: HfGenerator) -> str | None:
    plain = _plain_tokens(sides.model, generator)
    for script in _scripts(sides.model, generator, plain):
        for last_wins in (True, False):
            if fault := _run_script(sides, generator, script, plain, last_wins):
                return f"{script.name}: {fault}"
    return None


def _plain_tokens(model: Model, generator: HfGenerator) -> list[int]:
    """Distinct ids of ordinary text."""
    ids: Sequence[int] = range(min(model.decoder.vocab_size, 256))
    taken = {*generator.end_ids, model.manifest.vision and model.manifest.vision.image_token_id}
    if generator.tokenizer:
        ids = generator.tokenizer(inputs.TEXT, add_special_tokens=False)["input_ids"]
    return [id for id in dict.fromkeys(ids) if id not in taken and id < model.decoder.vocab_size]


def _evenly_spaced(entries: Any) -> list[Any]:
    listed = list(entries or ())
    indexes = np.linspace(0, len(listed) - 1, min(len(listed), MAX_ENTRIES))
    return [listed[round(index)] for index in indexes]


def _scripts(model: Model, generator: HfGenerator, plain: list[int]) -> Iterator[Script]:
    """For the rules of both sides, since ours may have one that the reference lacks."""
    config = generator.decoding(plain[:3], do_sample=False, max_new_tokens=1).config
    tokenizer, ours = generator.tokenizer, model.rules
    word = plain[3]

    def words(count: int) -> list[int]:
        return list(islice(cycle(plain[3:]), min(count, MAX_STEPS)))

    def union(*lists: Any) -> list[Any]:
        return list(dict.fromkeys(entry for entries in lists for entry in _evenly_spaced(entries)))

    for id in union(config.suppress_tokens, ours.suppress_tokens):
        yield Script("suppress_tokens", [word, id])
    for id in union(config.begin_suppress_tokens, ours.begin_suppress_tokens):
        yield Script("begin_suppress_tokens", [id, id])
    for banned in _evenly_spaced(config.bad_words_ids):
        yield Script("bad_words_ids", [word, *banned])
    their_biases = config.sequence_bias or ()
    pairs = their_biases.items() if isinstance(their_biases, dict) else their_biases
    biased = [tuple(sequence) for sequence, _ in pairs]
    our_biased = [(*before, id) for before, biases in ours.sequence_bias.items() for id in biases]
    for sequence in union(biased, our_biased):
        yield Script("sequence_bias", [word, *sequence])
    for text in union(generator.stop_strings, ours.stop_strings) if tokenizer else ():
        yield Script("stop_strings", [word, *tokenizer.encode(text, add_special_tokens=False)])
    for size in filter(None, union([config.no_repeat_ngram_size, ours.no_repeat_ngram_size])):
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
    for id in union(ours.end_ids, tokenizer and tokenizer.all_special_ids):
        if id not in generator.end_ids:
            yield Script("a token that ends no reply", [*words(shortest + 1), id])


def _run_script(
    sides: Sides[Model], generator: HfGenerator, script: Script, plain: list[int], last_wins: bool
) -> str | None:
    """Each wanted token just beats another, after the reference's own biases and penalties. With
    `last_wins` false, the last one just loses. So a bias that differs either way shows."""
    decoder, prompt = sides.model.decoder, plain[: script.prompt_length]
    wanted = [id for id in script.wanted if 0 <= id < decoder.vocab_size]
    last = len(wanted) - 1
    # Two more steps show whether it has stopped, apart from what happens at the length limit.
    wanted = [*wanted, *plain[-2:]][: max(1, decoder.max_seq_len - len(prompt))]
    theirs = generator.decoding(prompt, do_sample=False, max_new_tokens=len(wanted))
    settings = {"temperature": 0, "max_new_tokens": len(wanted), "ignore_eos": False} | UNBIASED
    request = sides.model.parse({"prompt_token_ids": prompt, "adapter": sides.adapter, **settings})
    ours = sides.model.prepare(request)
    floor = np.random.default_rng(0).uniform(-1001, -1000, decoder.vocab_size).astype(np.float32)
    ids = list(prompt)
    for step, token in enumerate(wanted):
        unused = (id for id in reversed(plain[:-2]) if id != token and id not in ids)
        runner_up = next(unused, plain[0])
        margin = MARGIN if last_wins or step != last else -MARGIN
        logits = _near_tie(theirs, ids, floor, token, runner_up, margin)
        ids.append(int(theirs.scores(ids, logits).argmax()))
        goes_on = ours.next_token(logits.copy()) is not None
        if ours.error:
            raise ours.error
        if ours.token_ids[-1] != ids[-1]:
            expected, actual = _shown(generator, ids[-1]), _shown(generator, ours.token_ids[-1])
            return f"transformers takes {expected} at step {step + 1}, and the artifact {actual}"
        if theirs.stops(ids) == goes_on:
            names = ("transformers", "the artifact")
            stops, other = names if goes_on else reversed(names)
            return f"{stops} stops at {_shown(generator, ids[-1])}, and {other} goes on"
        if not goes_on:
            break
    return None


def _near_tie(
    theirs: Decoding, ids: list[int], floor: Floats, token: int, runner_up: int, margin: float
) -> Floats:
    logits = floor.copy()
    logits[token], logits[runner_up] = 21, 20
    scores = theirs.scores(ids, logits)
    lead = float(scores[token]) - float(scores[runner_up])
    if abs(lead) < 500:  # a ban leaves nothing to measure
        logits[runner_up] += lead - margin
    return logits


def _shown(generator: HfGenerator, id: int) -> str:
    piece = generator.tokenizer.convert_ids_to_tokens(id) if generator.tokenizer else None
    return f"{piece!r} (id {id})" if piece else f"id {id}"


def sampling_fault(generator: HfGenerator, ours: Sampling, vocab_size: int) -> str | None:
    """Compares the probability of each token when a request gives no settings, over a sharp
    distribution and a flat one."""
    prompt = [vocab_size // 2] * 2
    sampled = generator.decoding(prompt, max_new_tokens=8)
    greedy = generator.decoding(prompt, max_new_tokens=8, do_sample=False)
    ranks = np.random.default_rng(0).permutation(vocab_size).astype(np.float32)
    for slope in (0.3, 0.003):
        logits = 20 - np.float32(slope) * ranks
        scores = sampled.scores(prompt, logits).astype(np.float64)
        weights = np.exp(scores - scores.max())
        theirs = weights / weights.sum() if sampled.config.do_sample else _one_hot(scores)
        # The other rules have a check of their own, so ours start from the reference's result.
        ruled = greedy.scores(prompt, logits)
        probabilities = _one_hot(ruled)
        if ours.temperature:
            ids, weights = Sampler(ours, ()).distribution(ruled)
            probabilities = np.bincount(ids, weights / weights.sum(), vocab_size)
        if (variation := np.abs(probabilities - theirs).sum() / 2) > MAX_VARIATION:
            return (
                f"{variation:.0%} of draws would differ: transformers "
                f"{_described(sampled.config, sampled.config.do_sample)}, and the artifact "
                f"{_described(ours, ours.temperature)}"
            )
    return None


def _one_hot(scores: Any) -> Any:
    return np.bincount([scores.argmax()], [1.0], len(scores))


def _described(settings: Any, samples: object) -> str:
    keys = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
    values = [f"{key} {value:g}" for key in keys if (value := getattr(settings, key, None))]
    return f"samples with {', '.join(values)}" if samples else "is greedy"
