"""What the engine asks of a target that runs our graphs."""

from array import array
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.tensors import Array
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.graph import EXTENTS, Extent, Graph, Op
from rbln_cli.prompt.inputs import Tile

EMBEDDED = -1  # the token id of a row that comes as an embedding


@dataclass
class Step:
    """The inputs of one forward pass, a row for each token. A sequence's rows are together."""

    graph: str
    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    position_ids: list[Array] = field(default_factory=list)  # by sequence: see positions.py
    # A row attends to the positions before its end.
    attention_ends: list[int] = field(default_factory=list)
    sequences: list[int] = field(default_factory=list)  # each row's index into `block_tables`
    embeddings: list[tuple[int, Floats]] = field(default_factory=list)  # each with its first row
    wanted: list[int] = field(default_factory=list)  # the rows whose outputs are returned
    top_k: list[int] = field(default_factory=list)  # each wanted row's `Job.top_k`, or empty
    cross_attention_inputs: dict[str, Array] = field(default_factory=dict)  # by name
    # By sequence, then pool. In the pool of states, a table is as `StateCache.table` gives it.
    block_tables: list[list["array[int]"]] = field(default_factory=list)
    loras: list[Lora | None] = field(default_factory=list)  # by sequence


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
        """Each output, with a row for each wanted row. They are valid until the next step."""

    def execute(
        self, role: str, inputs: Mapping[str, Array], lora: Lora | None
    ) -> Generator[float, None, Outputs]:
        """Runs a module that has no KV cache in slices, yielding the fraction done. Steps may run
        in between. The inputs have no padding, and the caller may keep the outputs."""


def encode_image(
    executor: Executor, tile: Tile, lora: Lora | None
) -> Generator[float, None, Outputs]:
    return executor.execute("vision", tile.tower_inputs(), lora)


def run_to_end(work: Generator[float, None, Outputs]) -> Outputs:
    while True:
        try:
            next(work)
        except StopIteration as stop:
            return stop.value


def extent_counts(graph: Graph, inputs: Mapping[str, Array]) -> dict[Extent, int]:
    """How many rows of each extent a graph is given."""
    counts = dict.fromkeys(EXTENTS, 0)
    for name, values in inputs.items():
        if extent := graph.values[graph.inputs[name]].extent:
            counts[extent] = len(values)
    return counts
