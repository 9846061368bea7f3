"""The interfaces through which tasks run a model, whatever the target."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Floats, Job, Outputs
from rbln_cli.prompt.inputs import TextInput, Tile


class SchedulerStats(NamedTuple):
    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    num_blocks: int = 0


class BaseRunner(Protocol):
    def describe(self) -> dict[str, Any]:
        """The hardware and its settings, for a benchmark's report."""

    def measure_bandwidth(self) -> float | None:
        """Memory bandwidth in bytes a second, or None where it is not measured."""


class Runner(BaseRunner, Protocol):
    """Generates with a decoder-only model. It is not thread-safe."""

    batch_size: int

    def submit(self, job: Job) -> None: ...

    def cancel(self, job: Job) -> None:
        """Frees the job's blocks. Does nothing to a job that has finished."""

    def step(self) -> None:
        """Advances the submitted jobs a little, and returns soon."""

    def scheduler_stats(self) -> SchedulerStats: ...


class Encoder(BaseRunner, Protocol):
    """Encodes whole texts and images. It is not thread-safe."""

    def encode_texts(self, text_inputs: Sequence[TextInput], lora: Lora | None) -> list[Outputs]:
        """A head's outputs have a row for each wanted row, and the others one for each token."""

    def encode_image(self, tile: Tile, lora: Lora | None) -> Outputs: ...


class Condition(NamedTuple):
    """An encoded prompt."""

    states: Floats  # [tokens, width]
    pooled: Floats | None  # [1, width], for XL


class Diffuser(BaseRunner, Protocol):
    """Runs a pipeline's modules. Latents are [channels, height, width]. It is not thread-safe."""

    def encode_prompt(self, role: str, token_ids: Sequence[int]) -> Condition: ...

    def predict(
        self,
        latents: Floats,
        timestep: float,
        guidance_scale: float,
        conditions: Sequence[Condition],
    ) -> list[Floats]:
        """The UNet's output under each condition. Only a distilled UNet reads the scale."""

    def decode(self, latents: Floats) -> Floats:
        """[height, width, 3], from about -1 to 1."""


Beam = tuple[int, ...]  # a decoder's tokens so far, from its start token on


class Seq2Seq(BaseRunner, Protocol):
    """Generates with an encoder-decoder model. Each running text has one of the batch's slots."""

    slots: int
    max_beams: int

    def prefill(self, slot: int, text_input: TextInput, start_id: int, lora: Lora | None) -> Floats:
        """Encodes a text, and returns the decoder's logits after its start token, as one row."""

    def decode(self, beams: Mapping[int, Sequence[Beam]]) -> dict[int, Floats]:
        """Each beam's next logits, by slot. Every beam extends one of the last call by a token."""
