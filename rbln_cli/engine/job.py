"""What an engine runs: a prompt, and whatever decides each token after it."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from rbln_cli.artifact.lora import Lora
from rbln_cli.errors import RequestError
from rbln_cli.prompt.inputs import Prompt

Floats = NDArray[np.float32]
Outputs = dict[str, Floats]  # under transformers' names, each a matrix


class Job:
    def __init__(self, prompt: Prompt, lora: Lora | None, max_length: int) -> None:
        self.prompt, self.lora = prompt, lora
        self.max_length = max_length  # with the last token, which is not fed; a runner may lower it
        self.output_positions: Collection[int] = ()  # whose outputs go to `record_outputs`
        self.top_k = 0  # if not 0, it needs only so many of the highest logits to be exact
        self.use_caches, self.speculate = True, False
        self.is_reusable = True  # if not, its blocks are the first to be used again
        self.is_interactive = True  # false in a batch, where only the time for the whole matters
        self.group = 0  # a group's jobs are served in order, and groups share the engine fairly
        self.token_ids: list[int] = []  # those generated so far
        # The engine keeps these up to date.
        self.finished = False
        self.error: RequestError | None = None
        self.cached_tokens = 0
        self.vision_seconds = 0.0
        self.vision_progress = self.prefill_progress = 0.0  # the fraction of each that is done

    def record_outputs(self, position: int, outputs: Outputs) -> None:
        """The arrays belong to the engine, and are valid until its next step."""

    def start_token(self, logits: Floats) -> None:
        """Starts the grammar's work for `next_token`, so that other jobs need not wait for it."""

    def wait_for_token(self, seconds: float) -> bool:
        """Whether `next_token` would return at once, after waiting at most so long."""
        return True

    def next_token(self, logits: Floats) -> int | None:
        """Takes the logits after all tokens so far. None finishes the job."""
        try:
            return self._next_token(logits)
        except RequestError as error:
            self.error = error
            return None

    def resume(self) -> list[int] | None:
        """All its tokens so far, for an engine to compute again, or None if the job is over. This
        also repairs a job whose `next_token` was cut short by Ctrl-C."""
        return None if self.error else [*self.prompt.token_ids, *self.token_ids]

    def _next_token(self, logits: Floats) -> int | None:
        raise NotImplementedError


class ForwardJob(Job):
    """Collects outputs at some positions. It decodes the `forced` tokens: teacher forcing."""

    def __init__(
        self,
        prompt: Prompt,
        lora: Lora | None,
        positions: Sequence[int],
        names: Collection[str],
        forced: Sequence[int] = (),
    ) -> None:
        super().__init__(prompt, lora, len(prompt.token_ids) + len(forced) + 1)
        self.output_positions = self._rows = {
            position: row for row, position in enumerate(positions)
        }
        self._names, self._forced = names, forced
        self.outputs: Outputs = {}

    def record_outputs(self, position: int, outputs: Outputs) -> None:
        for name, values in outputs.items():
            if name.partition(".")[0] in self._names:
                if name not in self.outputs:
                    self.outputs[name] = np.empty((len(self._rows), len(values)), np.float32)
                self.outputs[name][self._rows[position]] = values

    def _next_token(self, logits: Floats) -> int | None:
        if len(self.token_ids) == len(self._forced):
            return None
        self.token_ids.append(self._forced[len(self.token_ids)])
        return self.token_ids[-1]
