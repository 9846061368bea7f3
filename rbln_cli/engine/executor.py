"""What the engine asks of a target that runs our graphs."""

from array import array
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.tensors import Array
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.graph import Op
from rbln_cli.prompt.record import Tile

EMBEDDED = -1  # the token id of a row that comes as an embedding


@dataclass
class Step:
    """A flat list of rows. Those of one sequence are together, in order."""

    graph: str
    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # one past the last position that a row sees
    sequences: list[int] = field(default_factory=list)
    embeddings: list[tuple[int, Floats]] = field(default_factory=list)  # a first row, and rows
    wanted: list[int] = field(default_factory=list)  # the rows whose outputs are returned
    source: dict[str, Array] = field(default_factory=dict)  # cross-attention's inputs, by name
    # For each sequence.
    block_tables: list[list["array[int]"]] = field(default_factory=list)
    loras: list[Lora | None] = field(default_factory=list)


class OpEvent(NamedTuple):
    graph: str
    op: Op
    started: float  # by `time.perf_counter`
    ended: float


class Executor(Protocol):
    events: list[OpEvent] | None  # if there is a list, each op is timed and added to it

    def describe(self) -> dict[str, Any]: ...

    def measure_bandwidth(self) -> float: ...

    def run(self, step: Step) -> Outputs:
        """Each output, with a row for each wanted row. They are good until the next step."""

    def execute(
        self, role: str, inputs: Mapping[str, Array], lora: Lora | None
    ) -> Generator[float, None, Outputs]:
        """Runs a module that has no cache a little at a time, yielding the share done. Steps may
        run in between. An input has the rows to use, and the outputs are the caller's."""


def encode_image(
    executor: Executor, tile: Tile, lora: Lora | None
) -> Generator[float, None, Outputs]:
    return executor.execute("vision", {"pixel_values": tile.values().reshape(-1, 3)}, lora)
