"""What a target gives the tasks to run on."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Floats, Job, Outputs
from rbln_cli.prompt.record import TextInput, Tile


class Occupancy(NamedTuple):
    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    num_blocks: int = 0


class Device(Protocol):
    def describe(self) -> dict[str, Any]:
        """What it runs on, for a benchmark."""

    def measure_bandwidth(self) -> float | None:
        """How many bytes a second it can read from its memory, if it can tell."""


class Runner(Device, Protocol):
    """What each target gives the task chat. It is not thread-safe."""

    batch_size: int

    def submit(self, job: Job) -> None: ...

    def cancel(self, job: Job) -> None:
        """Frees what the job holds. One that has finished is left alone."""

    def step(self) -> None:
        """Does a little of the work in hand, and returns soon."""

    def occupancy(self) -> Occupancy: ...


class Encoder(Device, Protocol):
    """What each target gives the other tasks. It is not thread-safe."""

    def encode_texts(self, text_inputs: Sequence[TextInput], lora: Lora | None) -> list[Outputs]:
        """A head's outputs have a row for each wanted row, and the others one for each token."""

    def encode_image(self, tile: Tile, lora: Lora | None) -> Outputs: ...


Beam = tuple[int, ...]  # a decoder's tokens so far, from its start token on


class Seq2Seq(Device, Protocol):
    """What each target gives the task summarize. Each text in hand has one of the slots."""

    slots: int
    max_beams: int

    def begin(self, slot: int, text_input: TextInput, start_id: int, lora: Lora | None) -> Floats:
        """Reads a text, and gives the logits after the start token, as one row."""

    def advance(self, beams: Mapping[int, Sequence[Beam]]) -> dict[int, Floats]:
        """The logits after each beam, by slot. A beam is one of the last call's, and a token."""
