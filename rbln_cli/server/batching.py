"""Runs a request's inputs through an encoder in short batches, so that requests share the model."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from rbln_cli.engine.job import Floats
from rbln_cli.prompt.inputs import TextInput
from rbln_cli.prompt.preprocessor import MAX_PROMPT_CHARACTERS
from rbln_cli.server.limits import ApiError
from rbln_cli.server.responses import Json
from rbln_cli.server.turns import TURN_SECONDS, Turns
from rbln_cli.tasks.base.encoder import EncoderOnlyModel

FIRST_BATCH_TOKENS = 64


class EncoderJob(NamedTuple):
    """A request to an encoder, all of whose inputs have been checked."""

    inputs: list[TextInput]
    num_truncated: int
    run: Callable[[list[TextInput]], Floats]  # gives a row or a number for each input
    response: Callable[[str, list[Floats], int], Json]  # from the model's name, those, and tokens


class Batcher:
    def __init__(self, turns: Turns) -> None:
        self._turns, self._batch_tokens = turns, float(FIRST_BATCH_TOKENS)

    def run_next(self, job: EncoderJob, waiting: deque[TextInput]) -> Floats:
        """Runs the first inputs: as many as the last batch's speed allows, and at least one."""
        batch = [waiting.popleft()]
        tokens = len(batch[0].token_ids)
        while waiting and tokens + len(waiting[0].token_ids) <= self._batch_tokens:
            batch.append(waiting.popleft())
            tokens += len(batch[-1].token_ids)
        with self._turns.take():
            started = time.perf_counter()
            results = job.run(batch)
            self._batch_tokens = tokens * TURN_SECONDS / (time.perf_counter() - started)
        return results


def check_may_truncate(
    model: EncoderOnlyModel, may_truncate: bool, characters: int, what: str, param: str
) -> None:
    """Raises unless an input that is too long may be truncated."""
    assert model.manifest.text
    advice = "split it into shorter inputs"
    if characters > MAX_PROMPT_CHARACTERS:
        limit = f"the limit of {MAX_PROMPT_CHARACTERS:,} characters"
    elif may_truncate:
        return
    else:
        limit = f"this model's limit of {model.manifest.text.max_seq_len:,} tokens"
        advice += ", or have the server started with --truncate, which cuts it"
    raise ApiError(
        f"{what} is longer than {limit}; {advice}", param, code="context_length_exceeded"
    )
