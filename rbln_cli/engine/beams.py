"""Beam search, with the same steps in the same order as transformers'."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rbln_cli.engine.completion import TokenLogprobs
from rbln_cli.engine.job import Floats
from rbln_cli.engine.logits_processors import GenerationRules
from rbln_cli.engine.protocols import Beam
from rbln_cli.engine.sampler import Sampler, apply_penalty, check_finite, logsumexp, top_k_ids
from rbln_cli.sampling import Search


class Hypothesis(NamedTuple):
    score: float
    tokens: Beam
    logprobs: tuple[TokenLogprobs, ...] = ()


class BeamSearch:
    """With one beam, it samples or is greedy."""

    def __init__(
        self,
        settings: Search,
        rules: GenerationRules,
        describe: Callable[[Floats, int], TokenLogprobs] | None,
    ) -> None:
        """`settings` has `num_beams` and `max_new_tokens`. `describe` gives a token's logprobs."""
        self._settings, self._describe = settings, describe
        self._rules = replace(
            rules,
            min_new_tokens=settings.min_new_tokens or 0,
            no_repeat_ngram_size=settings.no_repeat_ngram_size or 0,
        )
        self._num_beams, self._max_length = settings.num_beams or 1, settings.max_new_tokens or 1
        self._sampler = Sampler(settings, [rules.start_id])
        self._ended: list[Hypothesis] = []
        self.running = [Hypothesis(0.0, (rules.start_id,))]  # empty once the search is over

    @property
    def best(self) -> Hypothesis:
        return self._ended[0]

    def was_cut(self, hypothesis: Hypothesis) -> bool:
        """Whether its end token was forced at the length limit."""
        return len(hypothesis.tokens) > self._max_length and bool(self._rules.forced_eos_token_ids)

    def advance(self, logits: Floats) -> None:
        """Takes the logits after each running beam."""
        length = len(self.running[0].tokens)  # without the start token, and with the next one
        candidates = self._candidates(logits)
        parents, self.running = self.running, []
        for rank, (score, row, token) in enumerate(candidates):
            tokens, logprobs = (*parents[row].tokens, token), parents[row].logprobs
            if self._describe:
                logprobs += (self._describe(logits[row], token),)
            if token not in self._rules.end_ids and length < self._max_length:
                self.running.append(Hypothesis(score, tokens, logprobs))
            elif rank < self._num_beams:
                self._ended.append(Hypothesis(self._penalize(score, length), tokens, logprobs))
        del self.running[self._num_beams :]
        self._ended = sorted(self._ended, key=lambda ended: -ended.score)[: self._num_beams]
        if self.running and len(self._ended) == self._num_beams and not self._may_improve(length):
            self.running = []

    def _penalize(self, score: float, length: int) -> float:
        length_penalty = self._settings.length_penalty
        return score / length ** (1.0 if length_penalty is None else length_penalty)

    def _may_improve(self, length: int) -> bool:
        if self._settings.early_stopping:
            return False
        attainable = self._penalize(self.running[0].score, length)
        if self._rules.early_stopping_never:
            attainable = max(attainable, self._penalize(self.running[0].score, self._max_length))
        return attainable > self._ended[-1].score

    def _candidates(self, logits: Floats) -> list[tuple[float, int, int]]:
        """The best continuations as (score, beam, token): enough for `num_beams` to go on."""
        if self._num_beams == 1:
            tokens = self.running[0].tokens
            return [(0.0, 0, self._sampler.sample(self._process(logits[0], tokens), len(tokens)))]
        rows, penalty = [], self._settings.repetition_penalty or 1
        for beam_logits, beam in zip(logits, self.running, strict=True):
            normalizer = logsumexp(beam_logits)
            check_finite(normalizer)
            scores = self._process(beam_logits - np.float32(normalizer), beam.tokens)
            if penalty != 1:
                scores = apply_penalty(scores, set(beam.tokens), penalty)
            rows.append(scores + np.float32(beam.score))
        scores = np.concatenate(rows)
        check_finite(scores.max())
        allowed = np.flatnonzero(scores > -np.inf)
        count = max(2, 1 + len(self._rules.end_ids)) * self._num_beams
        best = allowed[top_k_ids(scores[allowed], count)].tolist()
        return [(float(scores[i]), i // logits.shape[1], i % logits.shape[1]) for i in best]

    def _process(self, logits: Floats, tokens: Beam) -> Floats:
        return self._rules.process(logits, tokens, len(tokens) - 1, len(tokens) == self._max_length)
