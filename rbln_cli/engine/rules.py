"""What a checkpoint says of which tokens may come next: transformers' logits processors."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from rbln_cli.engine import generation_config
from rbln_cli.engine.job import Floats

# Older releases of transformers wrote this default into every config. It says nothing of a model.
_DEFAULT_MAX_LENGTH = 20


@dataclass(frozen=True, kw_only=True)
class Rules:
    start_id: int = 0  # of a summary
    end_ids: tuple[int, ...] = ()
    stops: tuple[str, ...] = ()
    # What is added to a token's logit, by the tokens that must come just before it.
    biases: Mapping[tuple[int, ...], Mapping[int, float]] = field(default_factory=dict)
    suppressed: Collection[int] = ()
    suppressed_first: Collection[int] = ()
    forced_first: int | None = None  # after a prompt of one token
    forced_last: Collection[int] = ()  # at the length limit
    no_repeat_ngram_size: int = 0
    min_new_tokens: int | None = None
    min_length: int = 0  # these two count the prompt
    max_length: int | None = None
    never_stop_early: bool = False  # of a beam search

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Self:
        config = generation_config.honoured(stored)
        ends = tuple(config.get("eos_token_id", ()))
        words = [ids for ids in config.get("bad_words_ids", ()) if ids[1:] or ids[0] not in ends]
        biases: dict[tuple[int, ...], dict[int, float]] = {}
        for ids, bias in [*config.get("sequence_bias", ()), *((ids, -np.inf) for ids in words)]:
            biases.setdefault(tuple(ids[:-1]), {})[ids[-1]] = bias
        first = "forced_bos_token_id"
        if config.get("force_bos_token_to_be_generated"):
            first = "bos_token_id"
        longest = config.get("max_length")
        return cls(
            start_id=config.get("decoder_start_token_id", config.get("bos_token_id", 0)),
            end_ids=ends,
            stops=config.get("stop_strings", ()),
            biases=biases,
            suppressed=config.get("suppress_tokens", ()),
            suppressed_first=config.get("begin_suppress_tokens", ()),
            forced_first=config.get(first),
            forced_last=config.get("forced_eos_token_id", ()),
            no_repeat_ngram_size=config.get("no_repeat_ngram_size", 0),
            min_new_tokens=config.get("min_new_tokens"),
            min_length=config.get("min_length", 0),
            max_length=None if longest == _DEFAULT_MAX_LENGTH else longest,
            never_stop_early=config.get("early_stopping") == "never",
        )

    def ending_at(self, *ids: int | None) -> Self:
        """With more end tokens."""
        ends = dict.fromkeys(id for id in (*self.end_ids, *ids) if id is not None)
        return replace(self, end_ids=tuple(ends))

    def endless(self) -> Self:
        return replace(self, end_ids=(), stops=(), forced_last=(), max_length=None)

    def apply(self, logits: Floats, tokens: Sequence[int], written: int, is_last: bool) -> Floats:
        """The scores of the token after `tokens`, of which the last `written` are the reply's."""
        forced = self.forced_last if is_last else ()
        if not forced and len(tokens) == 1 and self.forced_first is not None:
            forced = [self.forced_first]
        changes = [*self._biases(tokens), *((id, -np.inf) for id in self._banned(tokens, written))]
        if forced := [id for id in forced if 0 <= id < len(logits)]:
            logits = np.full_like(logits, -np.inf)
            logits[forced] = 0
        elif changes := [(id, bias) for id, bias in changes if 0 <= id < len(logits)]:
            ids, biases = zip(*changes, strict=True)
            logits = logits.copy()
            np.add.at(logits, list(ids), np.array(biases, np.float32))
        return logits

    def _biases(self, tokens: Sequence[int]) -> Iterator[tuple[int, float]]:
        for before, biases in self.biases.items():
            if not before or tuple(tokens[-len(before) :]) == before:
                yield from biases.items()

    def _banned(self, tokens: Sequence[int], written: int) -> Iterator[int]:
        yield from self.suppressed
        prompt_length = len(tokens) - written
        first_free = 1 if self.forced_first is not None and prompt_length == 1 else 0
        if written == first_free:
            yield from self.suppressed_first
        fewest = self.min_new_tokens
        if fewest is None:
            fewest = self.min_length - prompt_length
        if written < fewest:
            yield from self.end_ids
        if 0 < (size := self.no_repeat_ngram_size) <= len(tokens):
            runs = np.lib.stride_tricks.sliding_window_view(np.array(tokens), size)
            yield from runs[(runs[:, :-1] == runs[-1, 1:]).all(axis=1), -1].tolist()
