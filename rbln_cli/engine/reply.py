"""A reply in the making, and its record once it is made."""

import time
from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.grammar import Constraint
from rbln_cli.engine.job import Floats, Job
from rbln_cli.engine.sampler import Sampler, likeliest, log_normaliser
from rbln_cli.engine.text_stream import TextStream
from rbln_cli.prompt.record import Mosaic, Prompt
from rbln_cli.prompt.tokenizer import Tokenizer
from rbln_cli.sampling import Sampling


class Usage(Struct, frozen=True):
    prompt_tokens: int  # image and cached tokens included
    image_tokens: int
    cached_tokens: int
    completion_tokens: int


class Timings(Struct, frozen=True):
    vision_ms: float
    ttft_ms: float  # from the request to its first token
    decode_tokens_per_s: float  # from the first token to the last; 0 if they are the same


class Candidate(Struct, frozen=True):
    token_id: int
    token: str
    logprob: float


class TokenLogprobs(Struct, frozen=True):
    """Of the raw logits, before temperature and penalties."""

    token_id: int
    logprob: float
    top: list[Candidate]


class Completion(Struct, frozen=True, omit_defaults=True):
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    usage: Usage
    timings: Timings
    logprobs: list[TokenLogprobs] | None = None


def describe_token(
    tokenizer: Tokenizer | None, logits: Floats, token: int, rivals: int
) -> TokenLogprobs:
    normaliser = log_normaliser(logits)
    top = [
        Candidate(
            token_id=id,
            token=tokenizer.decode([id], skip_special=False) if tokenizer else "",
            logprob=float(logits[id]) - normaliser,
        )
        for id in likeliest(logits, rivals)
    ]
    return TokenLogprobs(token, float(logits[token]) - normaliser, top)


class Reply(Job):
    def __init__(
        self,
        prompt: Prompt,
        lora: Lora | None,
        sampling: Sampling,
        tokenizer: Tokenizer | None,
        end_ids: Collection[int],
        max_seq_len: int,
        started: float,
        constraint: Constraint | None = None,
    ) -> None:
        """`started` is when the request came, by `time.perf_counter`."""
        room = max(1, max_seq_len - len(prompt.token_ids))
        super().__init__(
            prompt, lora, len(prompt.token_ids) + min(room, sampling.max_new_tokens or room)
        )
        self._sampling, self._tokenizer, self._constraint = sampling, tokenizer, constraint
        self.speculate = bool(sampling.speculate)
        self.end_ids = () if sampling.ignore_eos else end_ids
        has_ids = all(isinstance(insert.content, Mosaic) for insert in prompt.inserts)
        self._sampler = Sampler(sampling, prompt.token_ids if has_ids else ())
        self._stream = TextStream(tokenizer, sampling.stop or ())
        self.logprobs: list[TokenLogprobs] | None = None if sampling.logprobs is None else []
        self.finish_reason: Literal["stop", "length"] = "length"
        self.started = self.first_token_at = self.last_token_at = started
        self.token_ids: list[int] = []
        self.pieces: list[str] = []

    def _advance(self, logits: Floats) -> int | None:
        position = len(self.prompt.token_ids) + len(self.token_ids)
        constraint = self._constraint
        token = self._sampler.choose(constraint.masked(logits) if constraint else logits, position)
        self.token_ids.append(token)
        if self.logprobs is not None:
            rivals = self._sampling.logprobs or 0
            self.logprobs.append(describe_token(self._tokenizer, logits, token, rivals))
        ended = token in self.end_ids
        text = "" if ended else self._stream.push(token)
        ended = ended or bool(constraint and constraint.advance(token))
        done = ended or self._stream.stopped or position + 1 >= self.max_length
        if text := text + self._stream.flush() if done else text:
            self.pieces.append(text)
        self.finish_reason = "stop" if ended or self._stream.stopped else "length"
        self.last_token_at = time.perf_counter()
        if len(self.token_ids) == 1:
            self.first_token_at = self.last_token_at
        return None if done else token

    def completion(self) -> Completion:
        if self.error:
            raise self.error
        decoding = self.last_token_at - self.first_token_at
        return Completion(
            text="".join(self.pieces),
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
                decode_tokens_per_s=round((len(self.token_ids) - 1) / decoding, 3)
                if decoding
                else 0.0,
            ),
            logprobs=self.logprobs,
        )
