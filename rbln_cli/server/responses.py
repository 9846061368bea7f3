"""Writes replies in OpenAI's shapes, whole or as the chunks of a stream."""

import base64
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

from rbln_cli.engine.job import Floats
from rbln_cli.engine.reply import Reply, TokenLogprobs
from rbln_cli.prompt.tokenizer import Tokenizer
from rbln_cli.server.worker import Mark

Json = dict[str, Any]


@dataclass(frozen=True)
class _Part:
    """What one choice has said between two marks."""

    text: str
    logprobs: list[TokenLogprobs] | None
    finish_reason: str | None


class Answer:
    PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(
        self,
        model: str,
        replies: Sequence[Reply],
        n: int,
        tokenizer: Tokenizer | None,
        streams_usage: bool,
    ) -> None:
        """Each prompt has `n` of the replies."""
        self._streams_usage, self._has_opened = streams_usage, False
        self._replies, self._n, self._tokenizer = replies, n, tokenizer
        id = f"{self.PREFIX}-{uuid.uuid4().hex}"
        self._head = {"id": id, "created": int(time.time()), "model": model}
        self._sent = [Mark()] * len(replies)

    def whole(self, marks: Sequence[Mark]) -> Json:
        choices = [self._choice(index, part, False) for index, part in self._news(marks)]
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": self._usage()}

    def unsent_logprobs(self, marks: Sequence[Mark]) -> int:
        if self._replies[0].logprobs is None:
            return 0
        return sum(mark.tokens - sent.tokens for mark, sent in zip(marks, self._sent, strict=True))

    def chunks(self, marks: Sequence[Mark]) -> Iterator[Json]:
        """None comes before the first token, since clients time the first chunk as that token."""
        if not self._has_opened:
            self._has_opened = True
            yield from self._opening()
        for index, part in self._news(marks):
            yield self._chunk(self._choice(index, part, True))

    def closing(self) -> Iterator[Json]:
        if self._streams_usage:
            yield self._chunk() | {"usage": self._usage()}

    def _opening(self) -> Iterator[Json]:
        return iter(())

    def _chunk(self, *choices: Json) -> Json:
        usage = {"usage": None} if self._streams_usage else {}
        return self._head | {"object": self.CHUNK, "choices": choices} | usage

    def _news(self, marks: Sequence[Mark]) -> Iterator[tuple[int, _Part]]:
        for index, (reply, mark) in enumerate(zip(self._replies, marks, strict=True)):
            sent = self._sent[index]
            if (mark.pieces, mark.finished) == (sent.pieces, sent.finished):
                continue
            self._sent[index], logprobs = mark, reply.logprobs
            if logprobs is not None:  # the end token is no part of the text
                logprobs = logprobs[sent.tokens : mark.tokens]
                logprobs = [entry for entry in logprobs if entry.token_id not in reply.end_ids]
            text = "".join(reply.pieces[sent.pieces : mark.pieces])
            yield index, _Part(text, logprobs, reply.finish_reason if mark.finished else None)

    def _choice(self, index: int, part: _Part, streamed: bool) -> Json:
        logprobs = None if part.logprobs is None else self._logprobs(index, part.logprobs)
        known = {"index": index, "logprobs": logprobs, "finish_reason": part.finish_reason}
        return known | self._content(part.text, streamed)

    def _content(self, text: str, streamed: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, index: int, entries: list[TokenLogprobs]) -> Json:
        raise NotImplementedError

    def _spelling(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def _token(self, token: int) -> str:
        return self._spelling(token).decode(errors="backslashreplace")

    def _usage(self) -> Json:
        firsts = self._replies[:: self._n]
        read = sum(len(reply.prompt.token_ids) for reply in firsts)
        written = sum(len(reply.token_ids) for reply in self._replies)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in firsts)},
        }


class ChatAnswer(Answer):
    PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _opening(self) -> Iterator[Json]:
        """Of every choice at once: the openai package needs them to first appear in order."""
        delta = {"role": "assistant", "content": ""}
        for index in range(len(self._replies)):
            yield self._chunk(
                {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            )

    def _content(self, text: str, streamed: bool) -> Json:
        if streamed:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _logprobs(self, index: int, entries: list[TokenLogprobs]) -> Json:
        def described(token: int, logprob: float) -> Json:
            return {
                "token": self._token(token),
                "logprob": logprob,
                "bytes": [*self._spelling(token)],
            }

        content = [
            _written(
                described(entry.token_id, entry.logprob)
                | {"top_logprobs": [described(top.token_id, top.logprob) for top in entry.top]}
            )
            for entry in entries
        ]
        return {"content": content, "refusal": None}


class TextAnswer(Answer):
    PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._characters = [0] * len(self._replies)

    def _content(self, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, entries: list[TokenLogprobs]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._characters[index])
            self._characters[index] += sum(b >> 6 != 2 for b in self._spelling(entry.token_id))
        return {
            "tokens": [self._token(entry.token_id) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                _written(
                    {self._token(rival.token_id): rival.logprob for rival in entry.top}
                    | {self._token(entry.token_id): entry.logprob}
                )
                for entry in entries
            ],
            "text_offset": offsets,
        }


def _written(value: Any) -> msgspec.Raw:
    """A large answer is encoded piece by piece, since one call holds the GIL until it is done."""
    return msgspec.Raw(msgspec.json.encode(value))


def embeddings(model: str, vectors: Sequence[Floats], tokens: int, encoding: str) -> Json:
    def encoded(vector: Floats) -> Any:
        if encoding == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return _written(vector.tolist())

    data = [
        {"object": "embedding", "index": index, "embedding": encoded(vector)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": model, "data": data, "usage": usage}
