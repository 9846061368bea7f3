"""The job that generates a reply."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.completion import (
    Completion,
    FinishReason,
    Timings,
    TokenLogprobs,
    Usage,
    token_logprobs,
)
from rbln_cli.engine.grammar import Constraint
from rbln_cli.engine.job import Floats, Job, Outputs
from rbln_cli.engine.logits_processors import GenerationRules
from rbln_cli.engine.markup.format import ReplyFormat
from rbln_cli.engine.reply_stream import ParsedStream, Piece, calls_of, reasoning_of, text_of
from rbln_cli.engine.sampler import Sampler
from rbln_cli.engine.text_stream import TextStream
from rbln_cli.errors import RequestError
from rbln_cli.prompt.inputs import Prompt, TiledImage
from rbln_cli.prompt.tokenizer import Tokenizer
from rbln_cli.sampling import Sampling

MAX_SCREENED_TOP_K = 64  # for many more, screening the head would save little


class Reply(Job):
    """All its state follows from `token_ids`. `_is_updating` is set while that state changes, so
    that `resume` knows to replay them after Ctrl-C."""

    def __init__(
        self,
        prompt: Prompt,
        lora: Lora | None,
        sampling: Sampling,
        tokenizer: Tokenizer | None,
        rules: GenerationRules,
        max_seq_len: int,
        started: float,
        make_constraint: Callable[[], Constraint | None] = lambda: None,
        format: ReplyFormat | None = None,
    ) -> None:
        """`started` is when the request came, by `time.perf_counter`. With no `format`, the whole
        reply is text."""
        rules = rules.ignoring_eos() if sampling.ignore_eos else rules
        prompt_length = len(prompt.token_ids)
        max_length = max(max_seq_len, prompt_length + 1)
        if sampling.max_new_tokens:
            max_length = min(max_length, prompt_length + sampling.max_new_tokens)
        elif rules.max_length and rules.max_length > prompt_length:
            max_length = min(max_length, rules.max_length)
        super().__init__(prompt, lora, max_length)
        self._sampling, self._tokenizer, self._rules = sampling, tokenizer, rules
        self._make_constraint, self._format, self._salt = make_constraint, format, os.urandom(16)
        self.speculate, self.end_ids = bool(sampling.speculate), rules.end_ids
        self.logprobs: list[TokenLogprobs] | None = None if sampling.logprobs is None else []
        self.prompt_logprobs: dict[int, TokenLogprobs] = {}  # by position, from 1
        self.finish_reason: FinishReason = "length"
        self.started = self.first_token_at = self.last_token_at = started
        self._replay()
        self.top_k = self._top_logits_needed()

    def _top_logits_needed(self) -> int:
        """0 if anything can bring an unlikely token's logit into the reply or its record."""
        sampling = self._sampling
        count = sampling.top_k if sampling.temperature else 1
        is_reordered = sampling.repetition_penalty not in (None, 1) or self._rules.can_reorder
        if is_reordered or self._sampler.is_biased or self._constraint or self.logprobs is not None:
            return 0
        return count if count and count <= MAX_SCREENED_TOP_K else 0

    def score_prompt(self) -> None:
        """Has `prompt_logprobs` filled in during prefill. It needs `logprobs` to be set."""
        self.output_positions = range(len(self.prompt.token_ids) - 1)

    @property
    def num_prompt_logprobs(self) -> int:
        """How many it will return, the top ones included."""
        return len(self.output_positions) * (1 + (self._sampling.logprobs or 0))

    def record_outputs(self, position: int, outputs: Outputs) -> None:
        token, num_top = self.prompt.token_ids[position + 1], self._sampling.logprobs or 0
        entry = token_logprobs(self._tokenizer, outputs["logits"], token, num_top)
        self.prompt_logprobs[position + 1] = entry

    def resume(self) -> list[int] | None:
        if self._is_updating and not self.error:
            try:
                self._replay()
            except RequestError as error:
                self.error = error
        return None if self._is_done else super().resume()

    def _replay(self) -> None:
        prompt = self.prompt
        has_ids = all(isinstance(item.content, TiledImage) for item in prompt.placeholders)
        self._history = list(prompt.token_ids) if has_ids else []
        self._sampler = Sampler(self._sampling, self._history, self.token_ids)
        self._constraint = self._make_constraint()
        self._stream = self._open_stream()
        self._num_generated, self._is_done = 0, False
        self._pending_token: int | None = None  # sampled, and sent to the grammar
        pieces: list[Piece] = []  # another thread may be reading `self.pieces`
        for token in self.token_ids:
            self._append(token, pieces)
        self.pieces = pieces
        if self.logprobs:
            del self.logprobs[len(self.token_ids) :]
        self._is_updating = False

    def _open_stream(self) -> TextStream | ParsedStream:
        prompt, tokenizer, format = self.prompt, self._tokenizer, self._format
        is_json = format.is_json if format else bool(self._constraint)
        stops = () if is_json else (*(self._sampling.stop or ()), *self._rules.stop_strings)
        is_new_text = prompt.is_chat and not prompt.is_open
        has_text = tokenizer and any(id not in tokenizer.special for id in prompt.token_ids)
        continues = bool(has_text) and not is_new_text
        keeps_special = bool(self._sampling.keep_special_tokens)
        if format:
            return ParsedStream(tokenizer, format, stops, continues, keeps_special, self._salt)
        drops_spaces = is_new_text or self._constraint is not None  # none is part of a JSON value
        return TextStream(tokenizer, stops, continues, drops_spaces, str if keeps_special else None)

    def start_token(self, logits: Floats) -> None:
        if self._constraint and self._pending_token is None:
            self._is_updating = True
            with suppress(RequestError):  # `next_token` raises it again
                self._pending_token = self._sample(logits)
                self._constraint.send_token(self._pending_token)
            self._is_updating = False

    def wait_for_token(self, seconds: float) -> bool:
        return not self._constraint or self._constraint.wait(seconds)

    def _sample(self, logits: Floats) -> int:
        position = len(self.prompt.token_ids) + self._num_generated
        is_last = position + 1 >= self.max_length
        scores = self._rules.process(logits, self._history, self._num_generated, is_last)
        if self._constraint:
            masked = self._constraint.apply_mask(scores)
            if scores is not logits and masked.max() == -np.inf:  # a schema outranks the rules
                masked = self._constraint.apply_mask(logits)
            scores = masked
        return self._sampler.sample(scores, position)

    def _next_token(self, logits: Floats) -> int | None:
        self._is_updating = True
        token = self._sample(logits) if self._pending_token is None else self._pending_token
        self._pending_token = None
        if self.logprobs is not None:
            num_top = self._sampling.logprobs or 0
            self.logprobs.append(token_logprobs(self._tokenizer, logits, token, num_top))
        self.last_token_at = time.perf_counter()
        if not self.token_ids:
            self.first_token_at = self.last_token_at
        self.token_ids.append(token)
        self._append(token, self.pieces)
        self._is_updating = False
        return None if self._is_done else token

    def _append(self, token: int, pieces: list[Piece]) -> None:
        self._history.append(token)
        self._num_generated += 1
        is_last = len(self.prompt.token_ids) + self._num_generated >= self.max_length
        ended = token in self.end_ids
        new = [] if ended else _as_list(self._stream.push(token))
        if self._constraint and self._constraint.accept_token(token):
            ended = True
        self._is_done = ended or self._stream.stopped or is_last
        if self._is_done:
            new += _as_list(self._stream.flush())
            self.close()
        pieces += filter(None, new)
        was_forced = is_last and token in self._rules.forced_eos_token_ids
        has_ended = (ended and not was_forced) or self._stream.stopped
        if has_ended:
            self.finish_reason = "tool_calls" if calls_of(pieces) else "stop"

    def close(self) -> None:
        """Ends the process that follows its schema, once it will take no more tokens."""
        if self._constraint:
            self._constraint.close()

    def completion(self) -> Completion:
        if self.error:
            raise self.error
        decode_seconds = self.last_token_at - self.first_token_at
        decode_rate = (len(self.token_ids) - 1) / decode_seconds if decode_seconds else 0.0
        return Completion(
            text=text_of(self.pieces),
            token_ids=self.token_ids,
            finish_reason=self.finish_reason,
            usage=Usage(
                prompt_tokens=len(self.prompt.token_ids),
                image_tokens=self.prompt.image_tokens,
                cached_tokens=self.cached_tokens,
                completion_tokens=len(self.token_ids),
            ),
            timings=Timings(
                vision_ms=round(1000 * self.vision_seconds, 3),
                ttft_ms=round(1000 * (self.first_token_at - self.started), 3),
                decode_tokens_per_s=round(decode_rate, 3),
            ),
            logprobs=self.logprobs,
            reasoning_content=reasoning_of(self.pieces) or None,
            tool_calls=calls_of(self.pieces) or None,
        )


def _as_list(pieces: str | list[Piece]) -> list[Piece]:
    return [pieces] if isinstance(pieces, str) else pieces
