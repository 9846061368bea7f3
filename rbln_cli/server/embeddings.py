"""Embeds a request's inputs, in short batches, so that concurrent requests share the model."""

import time
from collections import deque

from rbln_cli.engine.job import Floats
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.prompt.preprocessor import MAX_PROMPT_CHARACTERS, check_vocabulary
from rbln_cli.server.limits import ApiError
from rbln_cli.server.requests import Input
from rbln_cli.server.turns import TURN_SECONDS, Turns
from rbln_cli.tasks.embed import Embedder

FIRST_BATCH_TOKENS = 64
_CUT_TOKENS = 4  # the last ids of a cut list may end inside a character, so they are not compared


class EmbeddingBatcher:
    def __init__(self, model: Embedder, truncate: bool, turns: Turns) -> None:
        self._model, self._truncate, self._turns = model, truncate, turns
        self._batch_tokens = float(FIRST_BATCH_TOKENS)

    def tokenize(self, inputs: list[Input]) -> tuple[list[list[int]], int]:
        """Each input's ids, and how many inputs were cut. All are checked before any is run."""
        token_ids, num_truncated = [], 0
        for number, item in enumerate(inputs):
            try:
                try:
                    token_ids.append(self._ids(item, truncate=False))
                except PromptTooLongError:
                    self._check_may_truncate(item, number)
                    token_ids.append(self._ids(item, truncate=True))
                    num_truncated += 1
            except RequestError as error:
                raise ApiError(f"input[{number}]: {error}", "input") from None
        return token_ids, num_truncated

    def embed_next(self, waiting: deque[list[int]], adapter: str | None) -> Floats:
        """Embeds the first inputs: as many as the last batch's speed allows, and at least one."""
        batch = [waiting.popleft()]
        tokens = len(batch[0])
        while waiting and tokens + len(waiting[0]) <= self._batch_tokens:
            batch.append(waiting.popleft())
            tokens += len(batch[-1])
        with self._turns.take():
            started = time.perf_counter()
            vectors = self._model.embed_ids(batch, adapter)
            self._batch_tokens = tokens * TURN_SECONDS / (time.perf_counter() - started)
        return vectors

    def _check_may_truncate(self, item: Input, number: int) -> None:
        assert self._model.manifest.text
        advice = "split it into shorter inputs"
        if isinstance(item, str) and len(item) > MAX_PROMPT_CHARACTERS:
            limit = f"the limit of {MAX_PROMPT_CHARACTERS:,} characters"
        elif self._truncate:
            return
        else:
            limit = f"this model's limit of {self._model.manifest.text.max_seq_len:,} tokens"
            advice += ", or have the server started with --truncate, which cuts it"
        message = f"input[{number}] is longer than {limit}; {advice}"
        raise ApiError(message, "input", code="context_length_exceeded")

    def _ids(self, item: Input, truncate: bool) -> list[int]:
        if isinstance(item, str) or not (text := self._model.manifest.text):
            return self._model.tokenize(str(item), truncate)
        if not item:
            raise RequestError("it is empty")
        if cause := self._tokenizer_mismatch(item, text.vocab_size):
            raise RequestError(
                f"these token ids are not from this model's tokenizer: {cause}. Send text instead; "
                "with LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False"
            )
        if len(item) <= text.max_seq_len:
            return item
        if not truncate:
            raise PromptTooLongError
        suffix = self._model.input_builder.prefix_suffix_ids[1]
        return item[: text.max_seq_len - len(suffix)] + suffix

    def _tokenizer_mismatch(self, ids: list[int], vocab_size: int) -> str | None:
        """Another tokenizer's ids would be embedded without an error, as meaningless vectors."""
        prefix, suffix = self._model.input_builder.prefix_suffix_ids
        if ids[: len(prefix)] != prefix:
            return f"they do not start with {prefix}"
        if ids[len(ids) - len(suffix) :] != suffix:
            return f"they do not end with {suffix}"
        try:
            check_vocabulary(ids, vocab_size)
        except RequestError as error:
            return str(error)
        if not (prefix or suffix) and (tokenizer := self._model.input_builder.tokenizer):
            head = ids[:256]
            encoded = tokenizer.encode(tokenizer.decode(head, skip_special=False), False)
            expected = head[:-_CUT_TOKENS]
            if encoded[: len(expected)] != expected:
                return "it would not split their text that way"
        return None
