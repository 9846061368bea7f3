"""What an engine runs: a prompt, and whatever decides each token after it."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from rbln_cli.artifact.lora import Lora
from rbln_cli.errors import RequestError
from rbln_cli.prompt.record import Prompt

Floats = NDArray[np.float32]
Outputs = dict[str, Floats]  # under transformers' names, each a matrix


class Job:
    def __init__(self, prompt: Prompt, lora: Lora | None, max_length: int) -> None:
        self.prompt, self.lora = prompt, lora
        self.max_length = (
            max_length  # with its last token, which is never fed; a runner may lower it
        )
        self.watched: Collection[int] = ()  # positions whose outputs go to `record`
        self.use_caches, self.speculate = True, False
        self.group = 0  # jobs that share one are served in order, and groups take turns
        self.token_ids: list[int] = []  # those chosen so far
        # The engine keeps these up to date.
        self.finished = False
        self.error: RequestError | None = None
        self.cached_tokens = 0
        self.vision_seconds = 0.0
        self.vision_share = 0.0  # how much of the work on its images is done
        self.prefill_share = 0.0

    def record(self, position: int, outputs: dict[str, Floats]) -> None:
        """The arrays are the engine's own, and good until its next step."""

    def prepare(self, logits: Floats) -> None:
        """Starts whatever `next_token` would wait for, given these logits. An engine that has other
        jobs to run calls it first, and puts `next_token` off until `wait` says yes."""

    def wait(self, seconds: float) -> bool:
        """Whether `next_token` would return at once, after waiting at most so long."""
        return True

    def next_token(self, logits: Floats) -> int | None:
        """Takes the logits after all tokens so far. None finishes the job."""
        try:
            return self._advance(logits)
        except RequestError as error:
            self.error = error
            return None

    def resume(self) -> list[int] | None:
        """All its tokens so far, for an engine to compute again; None if it wants no more.

        Ctrl-C may have cut `next_token` short at any line, and the job is made whole here.
        """
        return None if self.error else [*self.prompt.token_ids, *self.token_ids]

    def _advance(self, logits: Floats) -> int | None:
        raise NotImplementedError


class Probe(Job):
    """Collects outputs at some positions, while feeding given tokens one step at a time."""

    def __init__(
        self,
        prompt: Prompt,
        lora: Lora | None,
        positions: Sequence[int],
        names: Collection[str],
        forced: Sequence[int] = (),
    ) -> None:
        super().__init__(prompt, lora, len(prompt.token_ids) + len(forced) + 1)
        self.watched = self._rows = {position: row for row, position in enumerate(positions)}
        self._names, self._forced = names, forced
        self.outputs: dict[str, Floats] = {}

    def record(self, position: int, outputs: dict[str, Floats]) -> None:
        for name, values in outputs.items():
            if name.partition(".")[0] in self._names:
                if name not in self.outputs:
                    self.outputs[name] = np.empty((len(self._rows), len(values)), np.float32)
                self.outputs[name][self._rows[position]] = values

    def _advance(self, logits: Floats) -> int | None:
        if len(self.token_ids) == len(self._forced):
            return None
        self.token_ids.append(self._forced[len(self.token_ids)])
        return self.token_ids[-1]
