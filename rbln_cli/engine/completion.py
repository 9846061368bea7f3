"""The `Completion` that a reply or a summary returns, and its parts."""

from typing import Any, Literal

from msgspec import Struct

from rbln_cli.engine.job import Floats
from rbln_cli.engine.markup.parser import Reasoning
from rbln_cli.engine.reply_stream import ToolCall, as_message
from rbln_cli.engine.sampler import logsumexp, top_k_ids
from rbln_cli.prompt.tokenizer import Tokenizer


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
    """Taken from the raw logits, before temperature and penalties."""

    token_id: int
    logprob: float
    top: list[Candidate]


FinishReason = Literal["stop", "length", "tool_calls"]


class Completion(Struct, frozen=True, omit_defaults=True):
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    logprobs: list[TokenLogprobs] | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None

    def message(self) -> dict[str, Any]:
        """The reply, to add to the messages of the next request."""
        thinking = Reasoning(self.reasoning_content or "")
        return as_message([thinking, self.text, *(self.tool_calls or ())])


def token_logprobs(
    tokenizer: Tokenizer | None, logits: Floats, token: int, num_top_logprobs: int
) -> TokenLogprobs:
    normalizer, top = logsumexp(logits), []
    for id in top_k_ids(logits, num_top_logprobs):
        text = tokenizer.decode([id], skip_special=False) if tokenizer else ""
        top.append(Candidate(id, text, float(logits[id]) - normalizer))
    return TokenLogprobs(token, float(logits[token]) - normalizer, top)
