"""Embeds a request's inputs, a few at a time, so that requests take turns at the model."""

import time
from collections import deque

from rbln_cli.engine.job import Floats
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.prompt.preprocessor import MAX_PROMPT_CHARACTERS, check_vocabulary
from rbln_cli.server.limits import ApiError
from rbln_cli.server.requests import Input
from rbln_cli.tasks.embed import Embedder

TURN_SECONDS = 0.15
FIRST_TURN_TOKENS = 64
_CUT_TOKENS = 4  # at the end of a list that was cut from a longer one, perhaps inside a character


class Embeddings:
    def __init__(self, model: Embedder, truncate: bool) -> None:
        self._model, self._truncate = model, truncate
        self._turn_tokens = float(FIRST_TURN_TOKENS)

    def tokenize(self, inputs: list[Input]) -> tuple[list[list[int]], int]:
        """Each input's ids, and how many inputs were cut. All are checked before any is run."""
        found, cut = [], 0
        for number, given in enumerate(inputs):
            try:
                try:
                    found.append(self._ids(given, truncate=False))
                except PromptTooLongError:
                    found.append(self._ids(given, truncate=self._may_cut(given, number)))
                    cut += 1
            except RequestError as error:
                raise ApiError(f"input[{number}]: {error}", "input") from None
        return found, cut

    def take_turn(self, waiting: deque[list[int]], adapter: str | None) -> Floats:
        """Embeds the first inputs: as many as the last turn's pace allows, and at least one."""
        taken = [waiting.popleft()]
        tokens = len(taken[0])
        while waiting and tokens + len(waiting[0]) <= self._turn_tokens:
            taken.append(waiting.popleft())
            tokens += len(taken[-1])
        started = time.perf_counter()
        vectors = self._model.embed_ids(taken, adapter)
        self._turn_tokens = tokens * TURN_SECONDS / (time.perf_counter() - started)
        return vectors

    def _may_cut(self, given: Input, number: int) -> bool:
        assert self._model.manifest.text
        is_huge = isinstance(given, str) and len(given) > MAX_PROMPT_CHARACTERS
        if self._truncate and not is_huge:
            return True
        limit = f"this model's limit of {self._model.manifest.text.max_seq_len:,} tokens"
        way = ", or have the server started with --truncate, which cuts it"
        if is_huge:
            limit, way = f"the limit of {MAX_PROMPT_CHARACTERS:,} characters", ""
        raise ApiError(
            f"input[{number}] is longer than {limit}; split it into shorter inputs{way}",
            "input",
            code="context_length_exceeded",
        )

    def _ids(self, given: Input, truncate: bool) -> list[int]:
        if isinstance(given, str) or not (text := self._model.manifest.text):
            return self._model.tokenize(str(given), truncate)
        if not given:
            raise RequestError("it is empty")
        if cause := self._why_foreign(given, text.vocab_size):
            raise RequestError(
                f"these token ids are not from this model's tokenizer: {cause}. Send text instead; "
                "with LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False"
            )
        if len(given) <= text.max_seq_len:
            return given
        if not truncate:
            raise PromptTooLongError
        after = self._model.input_builder.frame[1]
        return given[: text.max_seq_len - len(after)] + after

    def _why_foreign(self, ids: list[int], vocab_size: int) -> str | None:
        """Another model's ids would be embedded as well as any, and mean nothing."""
        before, after = self._model.input_builder.frame
        if ids[: len(before)] != before:
            return f"they do not start with {before}"
        if ids[len(ids) - len(after) :] != after:
            return f"they do not end with {after}"
        try:
            check_vocabulary(ids, vocab_size)
        except RequestError as error:
            return str(error)
        if not (before or after) and (tokenizer := self._model.input_builder.tokenizer):
            head = ids[:256]
            again = tokenizer.encode(tokenizer.decode(head, skip_special=False), False)
            if again[: len(sure := head[:-_CUT_TOKENS])] != sure:
                return "it would not split their text that way"
        return None
