"""Samples a token: repetition penalty, temperature, top-k, top-p and min-p, as in transformers.

Between the first two come OpenAI's logit bias and its penalties, which count the reply alone.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from rbln_cli.engine.job import Floats
from rbln_cli.errors import RequestError
from rbln_cli.sampling import Sampling

_SET_SIZE = 64


class Sampler:
    def __init__(
        self, settings: Sampling, prompt: Iterable[int], reply: Sequence[int] = ()
    ) -> None:
        """`reply` has the tokens that were sampled so far."""
        self._settings, self._counts = settings, Counter(reply)
        biases = settings.logit_bias or {}
        self._biased = np.fromiter(map(int, biases), np.intp)
        self._biases = np.fromiter(biases.values(), np.float32)
        self._seed = os.urandom(16) if settings.seed is None else f"{settings.seed:x}".encode()
        self._seen = {*prompt, *reply} if settings.repetition_penalty not in (None, 1) else None

    def sample(self, logits: Floats, position: int) -> int:
        if self._seen is not None:
            logits = apply_penalty(logits, self._seen, self._settings.repetition_penalty or 1)
        if self.is_biased:
            logits = self._apply_biases(logits)
        token = int(logits.argmax())  # which finds a NaN, if there is one
        check_finite(logits[token])
        if self._settings.temperature:
            ids, weights = self.distribution(logits)
            totals = weights.cumsum()
            token = int(ids[totals.searchsorted(self._uniform(position) * totals[-1], "right")])
        if self._seen is not None:
            self._seen.add(token)
        self._counts[token] += 1
        return token

    @property
    def is_biased(self) -> bool:
        settings = self._settings
        return bool(settings.logit_bias or settings.presence_penalty or settings.frequency_penalty)

    def _apply_biases(self, logits: Floats) -> Floats:
        settings, logits = self._settings, logits.copy()
        counts = np.fromiter(self._counts.values(), np.float32)
        logits[self._biased] += self._biases
        penalties = counts * (settings.frequency_penalty or 0) + (settings.presence_penalty or 0)
        logits[np.fromiter(self._counts, np.intp)] -= penalties
        return logits

    def distribution(self, logits: Floats) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The tokens that may be drawn, with weights in proportion to their probabilities."""
        settings = self._settings
        if settings.top_k and settings.top_k < len(logits):
            ids = _at_least_kth(logits, settings.top_k)
            logits = logits[ids]
        else:
            ids = np.arange(len(logits))
        with np.errstate(over="ignore"):
            shifted = (logits - logits.max()).astype(np.float64)
            weights = np.exp(shifted / (settings.temperature or 1))
        if settings.top_p is not None and settings.top_p < 1:
            total = weights.sum()
            # Tokens below this threshold add up to less than top_p drops, so need no sorting.
            heavy = np.flatnonzero(weights >= (1 - settings.top_p) * total / len(weights))
            order = heavy[np.argsort(-weights[heavy], kind="stable")]
            kept = order[: weights[order].cumsum().searchsorted(settings.top_p * total) + 1]
            ids, weights = ids[kept], weights[kept]
        if settings.min_p:
            is_kept = weights >= settings.min_p
            ids, weights = ids[is_kept], weights[is_kept]
        return ids, weights

    def _uniform(self, position: int) -> float:
        """Depends on the seed and the position alone, so no other request can change a draw."""
        digest = hashlib.sha256(b"%d %b" % (position, self._seed)).digest()
        return (int.from_bytes(digest[:8]) >> 12) / 2**52


def check_finite(logit: float) -> None:
    if not np.isfinite(logit):
        raise RequestError(
            "the model's outputs are not finite, so its weights or adapter are damaged; check "
            "them with `rbln inspect --check` and `rbln verify`"
        )


def apply_penalty(logits: Floats, seen: Collection[int], penalty: float) -> Floats:
    ids = np.fromiter(seen, np.intp, len(seen))
    ids, logits = ids[ids < len(logits)], logits.copy()
    logits[ids] = np.where(logits[ids] < 0, logits[ids] * penalty, logits[ids] / penalty)
    return logits


def _at_least_kth(logits: Floats, k: int) -> NDArray[np.intp]:
    """The ids whose logits reach the k-th largest, in order.

    A step waits for this on one thread, however many it has. Of the maxima of disjoint sets, the
    k-th is a floor for the k-th logit, and it leaves only a few to partition.
    """
    sets, floor = len(logits) // _SET_SIZE, -np.inf
    if sets > k:
        maxima = logits[: sets * _SET_SIZE].reshape(_SET_SIZE, sets).max(axis=0)
        floor = np.partition(maxima, -k)[-k]
    ids = np.flatnonzero(~(logits < floor))
    return ids[logits[ids] >= np.partition(logits[ids], -k)[-k]]


def top_k_ids(logits: Floats, count: int) -> list[int]:
    if count == 0:
        return []
    ids = _at_least_kth(logits, min(count, len(logits)))
    return ids[np.argsort(-logits[ids], kind="stable")][:count].tolist()


def logsumexp(logits: Floats) -> float:
    peak = logits.max()
    return float(peak + np.log(np.exp(logits - peak).sum(dtype=np.float64)))
