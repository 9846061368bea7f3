"""A checkpoint's logits processors and stopping criteria, as transformers applies them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rbln_cli.engine import generation_config
from rbln_cli.engine.job import Floats

# Older releases of transformers wrote this default into every config. It says nothing of a model.
_DEFAULT_MAX_LENGTH = 20


@dataclass(frozen=True, kw_only=True)
class GenerationRules:
    start_id: int = 0  # transformers' decoder_start_token_id
    end_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    # What is added to a token's logit, by the tokens that must come just before it.
    sequence_bias: Mapping[tuple[int, ...], Mapping[int, float]] = field(default_factory=dict)
    suppress_tokens: Collection[int] = ()
    begin_suppress_tokens: Collection[int] = ()
    forced_bos_token_id: int | None = None  # after a prompt of one token
    forced_eos_token_ids: Collection[int] = ()  # at the length limit
    no_repeat_ngram_size: int = 0
    min_new_tokens: int | None = None
    min_length: int = 0  # these two count the prompt
    max_length: int | None = None
    early_stopping_never: bool = False  # beam search with early_stopping="never"

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Self:
        config = generation_config.honoured(stored)
        end_ids = tuple(config.get("eos_token_id", ()))
        biases: dict[tuple[int, ...], dict[int, float]] = {}
        for ids, bias in config.get("sequence_bias", ()):
            biases.setdefault(tuple(ids[:-1]), {})[ids[-1]] = bias
        for ids in config.get("bad_words_ids", ()):
            if len(ids) > 1 or ids[0] not in end_ids:
                biases.setdefault(tuple(ids[:-1]), {})[ids[-1]] = -np.inf
        forces_bos = config.get("force_bos_token_to_be_generated")
        max_length = config.get("max_length")
        return cls(
            start_id=config.get("decoder_start_token_id", config.get("bos_token_id", 0)),
            end_ids=end_ids,
            stop_strings=config.get("stop_strings", ()),
            sequence_bias=biases,
            suppress_tokens=config.get("suppress_tokens", ()),
            begin_suppress_tokens=config.get("begin_suppress_tokens", ()),
            forced_bos_token_id=config.get("bos_token_id" if forces_bos else "forced_bos_token_id"),
            forced_eos_token_ids=config.get("forced_eos_token_id", ()),
            no_repeat_ngram_size=config.get("no_repeat_ngram_size", 0),
            min_new_tokens=config.get("min_new_tokens"),
            min_length=config.get("min_length", 0),
            max_length=None if max_length == _DEFAULT_MAX_LENGTH else max_length,
            early_stopping_never=config.get("early_stopping") == "never",
        )

    @property
    def can_reorder(self) -> bool:
        """Whether it may favour a token that the model did not."""
        banned = self.suppress_tokens or self.begin_suppress_tokens or self.no_repeat_ngram_size
        return bool(self.sequence_bias or banned or self.min_new_tokens or self.min_length)

    def with_end_ids(self, *ids: int | None) -> Self:
        ends = dict.fromkeys(id for id in (*self.end_ids, *ids) if id is not None)
        return replace(self, end_ids=tuple(ends))

    def ignoring_eos(self) -> Self:
        return replace(self, end_ids=(), stop_strings=(), forced_eos_token_ids=(), max_length=None)

    def process(self, logits: Floats, ids: Sequence[int], num_new: int, is_last: bool) -> Floats:
        """The scores of the token after `ids`, of which the last `num_new` were generated."""
        forced = self.forced_eos_token_ids if is_last else ()
        if not forced and len(ids) == 1 and self.forced_bos_token_id is not None:
            forced = [self.forced_bos_token_id]
        changes = [*self._biases(ids), *((id, -np.inf) for id in self._banned(ids, num_new))]
        if forced := [id for id in forced if 0 <= id < len(logits)]:
            logits = np.full_like(logits, -np.inf)
            logits[forced] = 0
        elif changes := [(id, bias) for id, bias in changes if 0 <= id < len(logits)]:
            changed, biases = zip(*changes, strict=True)
            logits = logits.copy()
            np.add.at(logits, list(changed), np.array(biases, np.float32))
        return logits

    def _biases(self, tokens: Sequence[int]) -> Iterator[tuple[int, float]]:
        for before, biases in self.sequence_bias.items():
            if not before or tuple(tokens[-len(before) :]) == before:
                yield from biases.items()

    def _banned(self, tokens: Sequence[int], num_new: int) -> Iterator[int]:
        yield from self.suppress_tokens
        prompt_length = len(tokens) - num_new
        first_unforced = 1 if self.forced_bos_token_id is not None and prompt_length == 1 else 0
        if num_new == first_unforced:
            yield from self.begin_suppress_tokens
        min_new_tokens = self.min_new_tokens
        if min_new_tokens is None:
            min_new_tokens = self.min_length - prompt_length
        if num_new < min_new_tokens:
            yield from self.end_ids
        if 0 < self.no_repeat_ngram_size <= len(tokens):
            ngrams = sliding_window_view(np.array(tokens), self.no_repeat_ngram_size)
            would_repeat = (ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1)
            yield from ngrams[would_repeat, -1].tolist()
