"""Builds OpenAI's response bodies from replies, whole or as the chunks of a stream."""

import base64
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import msgspec

from rbln_cli.engine.job import Floats
from rbln_cli.engine.reply import Reply, TokenLogprobs
from rbln_cli.prompt.tokenizer import Tokenizer
from rbln_cli.server.worker import Cursor

Json = dict[str, Any]


class ResponseBuilder:
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self,
        model: str,
        replies: Sequence[Reply],
        n: int,
        tokenizer: Tokenizer | None,
        streams_usage: bool,
    ) -> None:
        """Each prompt has `n` of the replies."""
        self._replies, self._n = replies, n
        self._tokenizer, self._streams_usage = tokenizer, streams_usage
        id = f"{self.ID_PREFIX}-{uuid.uuid4().hex}"
        self._shared_fields = {"id": id, "created": int(time.time()), "model": model}
        self._has_opened = False
        self._sent = [Cursor()] * len(replies)
        self._text_offsets = [0] * len(replies)

    def whole(self, cursors: Sequence[Cursor]) -> Json:
        choices = list(self._unsent_choices(cursors, streamed=False))
        usage = self._usage()
        return self._shared_fields | {"object": self.OBJECT, "choices": choices, "usage": usage}

    def unsent_logprobs(self, cursors: Sequence[Cursor]) -> int:
        if self._replies[0].logprobs is None:
            return 0
        return sum(cursor.tokens for cursor in cursors) - sum(sent.tokens for sent in self._sent)

    def chunks(self, cursors: Sequence[Cursor]) -> Iterator[Json]:
        """No chunk precedes the first token, since clients time the first chunk as that token."""
        if not self._has_opened:
            self._has_opened = True
            yield from self._opening_chunks()
        yield from map(self._chunk, self._unsent_choices(cursors, streamed=True))

    def closing_chunks(self) -> Iterator[Json]:
        if self._streams_usage:
            yield self._chunk() | {"usage": self._usage()}

    def _opening_chunks(self) -> Iterator[Json]:
        return iter(())

    def _chunk(self, *choices: Json) -> Json:
        usage = {"usage": None} if self._streams_usage else {}
        return self._shared_fields | {"object": self.CHUNK_OBJECT, "choices": choices} | usage

    def _unsent_choices(self, cursors: Sequence[Cursor], streamed: bool) -> Iterator[Json]:
        for index, (reply, cursor) in enumerate(zip(self._replies, cursors, strict=True)):
            sent = self._sent[index]
            if (cursor.pieces, cursor.finished) == (sent.pieces, sent.finished):
                continue
            self._sent[index] = cursor
            logprobs = None
            if reply.logprobs is not None:  # the end token is not part of the text
                entries = reply.logprobs[sent.tokens : cursor.tokens]
                entries = [entry for entry in entries if entry.token_id not in reply.end_ids]
                logprobs = self._logprobs(index, entries)
            reason = reply.finish_reason if cursor.finished else None
            content = self._content("".join(reply.pieces[sent.pieces : cursor.pieces]), streamed)
            yield {"index": index, "logprobs": logprobs, "finish_reason": reason, **content}

    def _content(self, text: str, streamed: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, index: int, entries: list[TokenLogprobs]) -> Json:
        raise NotImplementedError

    def _token_bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def _token_text(self, token: int) -> str:
        return self._token_bytes(token).decode(errors="backslashreplace")

    def _usage(self) -> Json:
        first_choices = self._replies[:: self._n]
        prompt_tokens = sum(len(reply.prompt.token_ids) for reply in first_choices)
        cached_tokens = sum(reply.cached_tokens for reply in first_choices)
        completion_tokens = sum(len(reply.token_ids) for reply in self._replies)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


class ChatResponse(ResponseBuilder):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _opening_chunks(self) -> Iterator[Json]:
        """Opens every choice at once: the openai package needs them to first appear in order."""
        delta = {"role": "assistant", "content": ""}
        for index in range(len(self._replies)):
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            yield self._chunk(choice)

    def _content(self, text: str, streamed: bool) -> Json:
        if streamed:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _logprobs(self, index: int, entries: list[TokenLogprobs]) -> Json:
        def describe(token: int, logprob: float) -> Json:
            text, data = self._token_text(token), self._token_bytes(token)
            return {"token": text, "logprob": logprob, "bytes": list(data)}

        content = []
        for entry in entries:
            tops = [describe(top.token_id, top.logprob) for top in entry.top]
            record = describe(entry.token_id, entry.logprob) | {"top_logprobs": tops}
            content.append(_pre_encoded(record))
        return {"content": content, "refusal": None}


class CompletionResponse(ResponseBuilder):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def _content(self, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, entries: list[TokenLogprobs]) -> Json:
        offsets, top_logprobs = [], []
        for entry in entries:
            offsets.append(self._text_offsets[index])
            # Each UTF-8 byte starts a character, unless it has the form 0b10xxxxxx.
            self._text_offsets[index] += sum(b >> 6 != 2 for b in self._token_bytes(entry.token_id))
            tops = {self._token_text(top.token_id): top.logprob for top in entry.top}
            tops[self._token_text(entry.token_id)] = entry.logprob
            top_logprobs.append(_pre_encoded(tops))
        return {
            "tokens": [self._token_text(entry.token_id) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }


def _pre_encoded(value: Any) -> msgspec.Raw:
    """A large response is encoded in pieces, since each call holds the GIL until it is done."""
    return msgspec.Raw(msgspec.json.encode(value))


def embeddings(model: str, vectors: Sequence[Floats], tokens: int, encoding: str) -> Json:
    def encoded(vector: Floats) -> Any:
        if encoding == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return _pre_encoded(vector.tolist())

    data = [
        {"object": "embedding", "index": index, "embedding": encoded(vector)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": model, "data": data, "usage": usage}
