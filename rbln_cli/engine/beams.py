"""Beam search and a summary's constraints. The steps and their order are transformers'."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rbln_cli.engine.job import Floats
from rbln_cli.engine.protocols import Beam
from rbln_cli.engine.reply import TokenLogprobs
from rbln_cli.engine.rules import Rules
from rbln_cli.engine.sampler import Sampler, check_finite, likeliest, log_normaliser, penalised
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
        rules: Rules,
        describe: Callable[[Floats, int], TokenLogprobs] | None,
    ) -> None:
        """`settings` has `num_beams` and `max_new_tokens`. `describe` gives a token's logprobs."""
        self._settings, self._describe = settings, describe
        self._rules = replace(
            rules,
            min_new_tokens=settings.min_new_tokens or 0,
            no_repeat_ngram_size=settings.no_repeat_ngram_size or 0,
        )
        self._width, self._limit = settings.num_beams or 1, settings.max_new_tokens or 1
        self._sampler = Sampler(settings, [rules.start_id])
        self._ended: list[Hypothesis] = []
        self.running = [Hypothesis(0.0, (rules.start_id,))]  # none, once it is over

    @property
    def best(self) -> Hypothesis:
        return self._ended[0]

    def was_cut(self, found: Hypothesis) -> bool:
        """Whether its end token was forced on it."""
        return len(found.tokens) > self._limit and bool(self._rules.forced_last)

    def advance(self, logits: Floats) -> None:
        """Takes the logits after each running beam."""
        count, ends = len(self.running[0].tokens), self._rules.end_ids  # with the token to come
        candidates = self._candidates(logits) if self._width > 1 else self._sole_candidate(logits)
        before, self.running = self.running, []
        for rank, (score, row, token) in enumerate(candidates):
            noted = (self._describe(logits[row], token),) if self._describe else ()
            found = Hypothesis(score, (*before[row].tokens, token), before[row].logprobs + noted)
            if token not in ends and count < self._limit:
                self.running += [found][: self._width - len(self.running)]
            elif rank < self._width:
                self._ended.append(found._replace(score=self._per_token(score, count)))
        self._ended = sorted(self._ended, key=lambda ended: -ended.score)[: self._width]
        if self.running and len(self._ended) == self._width and not self._may_improve(count):
            self.running = []

    def _per_token(self, score: float, count: int) -> float:
        penalty = self._settings.length_penalty
        return score / count ** (1.0 if penalty is None else penalty)

    def _may_improve(self, count: int) -> bool:
        if self._settings.early_stopping:
            return False
        hoped = self._per_token(self.running[0].score, count)
        if self._rules.never_stop_early:
            hoped = max(hoped, self._per_token(self.running[0].score, self._limit))
        return hoped > self._ended[-1].score

    def _sole_candidate(self, logits: Floats) -> list[tuple[float, int, int]]:
        tokens = self.running[0].tokens
        return [(0.0, 0, self._sampler.choose(self._scores(logits[0], tokens), len(tokens)))]

    def _candidates(self, logits: Floats) -> list[tuple[float, int, int]]:
        """The best continuations' scores, beams and tokens: enough that a full set goes on."""
        rows = []
        for own, beam in zip(logits, self.running, strict=True):
            check_finite(normaliser := log_normaliser(own))
            scores = self._scores(own - np.float32(normaliser), beam.tokens)
            if (penalty := self._settings.repetition_penalty or 1) != 1:
                scores = penalised(scores, set(beam.tokens), penalty)
            rows.append(scores + np.float32(beam.score))
        joined, kept = np.concatenate(rows), max(2, 1 + len(self._rules.end_ids)) * self._width
        possible = np.flatnonzero(joined > -np.inf)
        check_finite(joined.max())
        best = possible[likeliest(joined[possible], kept)].tolist()
        return [(float(joined[i]), i // logits.shape[1], i % logits.shape[1]) for i in best]

    def _scores(self, logits: Floats, tokens: Beam) -> Floats:
        return self._rules.apply(logits, tokens, len(tokens) - 1, len(tokens) == self._limit)
