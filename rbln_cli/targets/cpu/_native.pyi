from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

def exit_after_interrupt(signals: int, seconds: float, message: str, /) -> None: ...
def probe_kernels(isa: str, /) -> list[tuple[str, list[float]]]: ...
def supported_isas() -> list[str]: ...

class Value:
    def __init__(self, offset: int, rows: int, width: int, stride: int, extent: int, /) -> None: ...

class Program:
    def __init__(self, arena: NDArray[np.uint8]) -> None: ...
    def add(
        self, kind: str, operands: dict[str, Value | NDArray[Any] | float | str], /
    ) -> None: ...
    def __len__(self) -> int: ...

class Adapter:
    def add(
        self,
        weight: str,
        format: str,
        depth: int,
        down: NDArray[Any],
        up: NDArray[Any],
        scales: NDArray[np.float32],
        rank_ranges: NDArray[np.int32],
        /,
    ) -> None: ...

class Step:
    def __init__(
        self,
        extents: Sequence[int],
        sequences: Sequence[int],
        block_tables: Sequence[Sequence[NDArray[np.int32]]],
        adapters: list[list[Adapter | None]],
        top_k: Sequence[int] = (),
    ) -> None: ...

class Machine:
    def __init__(self, isa: str, threads: int, cpus: Sequence[int] = ()) -> None: ...
    def time_tasks(self, program: Program, step: Step, op: int, /) -> list[list[float]]: ...
    def run(self, program: Program, step: Step, first: int, seconds: float, /) -> int: ...
    def read_through(self, memory: NDArray[np.uint8], /) -> None: ...
