"""Builds OpenAI's response bodies from replies, whole or as the chunks of a stream."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import msgspec

from rbln_cli.engine.completion import TokenLogprobs
from rbln_cli.engine.reply import Reply
from rbln_cli.engine.reply_stream import Piece, calls_of, reasoning_of, text_of
from rbln_cli.prompt.tokenizer import Tokenizer
from rbln_cli.server.requests import GenerationRequest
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
        request: GenerationRequest,
        tokenizer: Tokenizer | None,
    ) -> None:
        """Each prompt has `request.n` of the replies."""
        self._replies, self._n = replies, request.n
        self._tokenizer, self._streams_usage = tokenizer, request.includes_usage()
        self._echoes, self._has_only_prompts = request.echoes(), request.max_tokens == 0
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
        pairs = zip(self._replies, self._sent, strict=True)
        echoed = sum(len(reply.prompt_logprobs) for reply, sent in pairs if not sent.tokens)
        return echoed + sum(now.tokens for now in cursors) - sum(s.tokens for s in self._sent)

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
            pieces = reply.pieces[sent.pieces : cursor.pieces]
            entries: list[TokenLogprobs | int] = [
                *(reply.logprobs or [])[sent.tokens : cursor.tokens]
            ]
            reason = reply.finish_reason if cursor.finished else None
            if self._has_only_prompts:
                pieces, entries, reason = [], [], "length"
            # The end token is no part of the text. A client that scores a prompt counts on it.
            if not self._echoes:
                entries = [entry for entry in entries if _id_of(entry) not in reply.end_ids]
            elif not sent.tokens:
                ids, scores = reply.prompt.token_ids, reply.prompt_logprobs
                pieces.insert(0, self._prompt_text(reply))
                entries[:0] = [scores.get(position, id) for position, id in enumerate(ids)]
            logprobs = None if reply.logprobs is None else self._logprobs(index, entries)
            content = self._content(pieces, len(calls_of(reply.pieces[: sent.pieces])), streamed)
            yield {"index": index, "logprobs": logprobs, "finish_reason": reason, **content}

    def _content(self, pieces: list[Piece], sent_calls: int, streamed: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, index: int, entries: list[TokenLogprobs | int]) -> Json:
        """A bare id is a prompt's first token, which nothing predicts."""
        raise NotImplementedError

    def _prompt_text(self, reply: Reply) -> str:
        if reply.prompt.text or not self._tokenizer:
            return reply.prompt.text
        return self._tokenizer.decode(reply.prompt.token_ids, skip_special=False)

    def _token_bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def _token_text(self, token: int) -> str:
        return self._token_bytes(token).decode(errors="backslashreplace")

    def _usage(self) -> Json:
        first_choices = self._replies[:: self._n]
        prompt_tokens = sum(len(reply.prompt.token_ids) for reply in first_choices)
        cached_tokens = sum(reply.cached_tokens for reply in first_choices)
        generated = sum(len(reply.token_ids) for reply in self._replies)
        completion_tokens = 0 if self._has_only_prompts else generated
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

    def _content(self, pieces: list[Piece], sent_calls: int, streamed: bool) -> Json:
        fields: Json = {"content": text_of(pieces)}
        if reasoning := reasoning_of(pieces):
            fields["reasoning_content"] = reasoning
        if calls := msgspec.to_builtins(calls_of(pieces)):
            numbered = [{"index": n, **call} for n, call in enumerate(calls, sent_calls)]
            fields["tool_calls"] = numbered if streamed else calls
        if not fields["content"] and (calls or (streamed and reasoning)):
            fields["content"] = None
        if streamed:
            return {"delta": fields}
        return {"message": {"role": "assistant", **fields, "refusal": None}}

    def _logprobs(self, index: int, entries: list[TokenLogprobs | int]) -> Json:
        def describe(token: int, logprob: float) -> Json:
            text, data = self._token_text(token), self._token_bytes(token)
            return {"token": text, "logprob": logprob, "bytes": list(data)}

        content = []
        for entry in entries:
            assert isinstance(entry, TokenLogprobs)  # a chat has no echo
            tops = [describe(top.token_id, top.logprob) for top in entry.top]
            record = describe(entry.token_id, entry.logprob) | {"top_logprobs": tops}
            content.append(pre_encoded(record))
        return {"content": content, "refusal": None}


class CompletionResponse(ResponseBuilder):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def _content(self, pieces: list[Piece], sent_calls: int, streamed: bool) -> Json:
        return {"text": text_of(pieces)}

    def _logprobs(self, index: int, entries: list[TokenLogprobs | int]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._text_offsets[index])
            if isinstance(entry, int) and self._is_added(index, entry):
                continue
            # Each UTF-8 byte starts a character, unless it has the form 0b10xxxxxx.
            self._text_offsets[index] += sum(b >> 6 != 2 for b in self._token_bytes(_id_of(entry)))
        return {
            "tokens": [self._token_text(_id_of(entry)) for entry in entries],
            "token_logprobs": [None if isinstance(e, int) else e.logprob for e in entries],
            "top_logprobs": [None if isinstance(e, int) else self._tops(e) for e in entries],
            "text_offset": offsets,
        }

    def _is_added(self, index: int, first: int) -> bool:
        """Whether the tokenizer put this token before the prompt's text, as it may a BOS."""
        text = self._replies[index].prompt.text
        special = self._tokenizer and self._tokenizer.special
        return bool(text and special and not text.startswith(special.get(first, "")))

    def _tops(self, entry: TokenLogprobs) -> msgspec.Raw:
        tops = {self._token_text(top.token_id): top.logprob for top in entry.top}
        return pre_encoded(tops | {self._token_text(entry.token_id): entry.logprob})


def _id_of(entry: TokenLogprobs | int) -> int:
    return entry if isinstance(entry, int) else entry.token_id


def pre_encoded(value: Any) -> msgspec.Raw:
    """A large response is encoded in pieces, since each call holds the GIL until it is done."""
    return msgspec.Raw(msgspec.json.encode(value))
