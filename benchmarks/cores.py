"""Instruction sets, and how work scales over cores. Name sections to run only those: sets,
measured, simulated, images.

`measured` runs as many threads as this machine has. `simulated` needs no large machine: it divides a
real step for 16 or 64 threads, times each task on one core, and replays the thread pool's schedule.
It charges for every barrier, but knows nothing of shared caches or of memory bandwidth.
"""

import heapq
import math
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import rbln_cli
from benchmarks import shapes
from benchmarks.common import compiled, print_sections
from rbln_cli import platform
from rbln_cli.bench.base import Case
from rbln_cli.bench.chat import ChatBench
from rbln_cli.targets.cpu import _native

SIMULATED_THREADS, ROUNDS = (16, 64), 3


def gemma3_4b() -> Path:
    return compiled("gemma3-4b", "gemma3", model=shapes.gemma3("4b"))


def barrier_seconds() -> float:
    """What a job of two empty tasks costs on two threads, beyond what it costs on one."""
    isa, count = _native.supported_isas()[0], 20_000
    program = _native.Program(np.zeros(64, np.uint8))
    rows = {"positions": _native.Value(0, 2, 1, 1, -1), "out": _native.Value(16, 2, 2, 8, -1)}
    for _ in range(count):  # this op has a task for each row
        program.add("rotary_angles", {**rows, "frequencies": np.ones(1, np.float32)})

    def seconds(machine: _native.Machine) -> float:
        started = time.perf_counter()
        machine.run(program, _native.Step((), (), (), []), 0, 60.0)
        return (time.perf_counter() - started) / count

    one, two = (_native.Machine(isa, threads) for threads in (1, 2))
    return statistics.median(seconds(two) - seconds(one) for _ in range(15))


def replay(tasks: Sequence[float], threads: int, barrier: float) -> float:
    """A job's time as native/thread_pool.cpp would run it. A steal costs half a barrier, and a
    barrier grows with the logarithm of the threads, twice over."""
    if len(tasks) < 2 or threads == 1:
        return sum(tasks)
    queues = [deque(run) for run in np.array_split(np.array(tasks), threads)]
    free = [(0.0, thread) for thread in range(min(threads, len(tasks)))]
    for _ in tasks:
        now, thread = heapq.heappop(free)
        owner = next(t % threads for t in range(thread, thread + threads) if queues[t % threads])
        steal = 0 if owner == thread else barrier / 2
        heapq.heappush(free, (now + steal + queues[owner].popleft(), thread))
    return max(free)[0] + 2 * math.log2(threads) * barrier


@dataclass
class Recorder:
    """Stands in for an executor's machine, and times the tasks of each op that it is given."""

    machine: _native.Machine
    jobs: list[list[float]] = field(default_factory=list)

    def run(self, program: _native.Program, step: _native.Step, op: int, _: float) -> int:
        self.jobs += self.machine.time_tasks(program, step, op)
        return op + 1


def record(model: Any, threads: int, work: Callable[[], object]) -> list[list[float]]:
    """Each task's least time in a few runs, since one interruption would hold up a whole job. What
    an op does outside its tasks is a job of one task."""
    executor, runs = model.runner.executor, []
    machine = _native.Machine(executor.isa, threads)
    for _ in range(ROUNDS):
        executor._machine = recorder = Recorder(machine)
        work()
        runs.append(recorder.jobs)
    return [np.min(job, axis=0).tolist() for job in zip(*runs, strict=True)]


def simulated_rows() -> Iterator[list[object]]:
    """The cost of smaller tasks is counted: one thread's time is of work divided for one."""
    model: Any = rbln_cli.load(gemma3_4b(), threads=1)
    (tile,) = model.build_prompt("", images=["cat.jpg"]).tiles
    barrier = barrier_seconds()
    works: dict[str, Callable[[], object]] = {
        "Prefill of 512 tokens": ChatBench(model, Case(1, 512, 1)).sample,
        "The tower": lambda: list(
            model.runner.executor.execute("vision", tile.tower_inputs(), None)
        ),
    }
    for label, work in works.items():
        alone = sum(map(sum, record(model, 1, work)))
        cells = []
        for threads in SIMULATED_THREADS:
            seconds = sum(replay(job, threads, barrier) for job in record(model, threads, work))
            cells.append(f"{alone / threads / seconds:.0%}")
        yield [label, f"{alone:.1f} s", *cells, f"{1e6 * barrier:.2f} µs"]


def rates_in_turns(benches: Sequence[ChatBench], rounds: int) -> list[tuple[float, float]]:
    """For each bench, the medians of prefill and of decode."""
    for bench in benches:
        bench.warm_up()
    turns = [[bench.sample() for bench in benches] for _ in range(rounds)]
    return [
        (
            statistics.median(sample.prefill_tokens_per_s for sample in samples),
            statistics.median(sample.decode_tokens_per_s or 0 for sample in samples),
        )
        for samples in zip(*turns, strict=True)
    ]


def measured_rows() -> Iterator[list[object]]:
    most = platform.default_threads()
    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    path = compiled(
        "gemma3-1b-int8", "gemma3-1b", model=shapes.gemma3("1b"), quantization__weights="int8"
    )
    rates = rates_in_turns(
        [ChatBench(rbln_cli.load(path, threads=n), Case(1, 512, 32)) for n in counts], 5
    )
    for threads, (prefill, decode) in zip(counts, rates, strict=True):
        yield [
            threads,
            f"{prefill:,.0f}",
            f"{prefill / threads / rates[0][0]:.0%}",
            f"{decode:.1f}",
        ]


def set_rows() -> Iterator[list[object]]:
    path, benches = compiled("smollm2-int8", "smollm2", quantization__weights="int8"), {}
    for isa in _native.supported_isas()[:-1]:
        with mock.patch.dict(os.environ, RBLN_CPU_ISA=isa):
            benches[isa] = ChatBench(rbln_cli.load(path), Case(1, 512, 64))
    for isa, (prefill, decode) in zip(benches, rates_in_turns([*benches.values()], 9), strict=True):
        yield [f"`{isa}`", f"{prefill:,.0f}", f"{decode:.0f}"]


def image_rows() -> Iterator[list[object]]:
    """A reply's rate alone, and while another request's image is encoded."""
    path = compiled("smolvlm-shared", "smolvlm", image__do_image_splitting=True, batch_size=2)
    model: Any = rbln_cli.load(path)
    endless = {"prompt": "Count.", "ignore_eos": True, "max_new_tokens": 4000}
    reply = model.prepare(model.parse(endless))
    other = model.prepare(model.parse({"images": ["cat.jpg"], "max_new_tokens": 1}))

    def rate(tokens: int, is_over: Callable[[], bool] = lambda: False) -> float:
        started, first = time.perf_counter(), len(reply.token_ids)
        while len(reply.token_ids) < first + tokens and not is_over():
            model.step()
        return (len(reply.token_ids) - first) / (time.perf_counter() - started)

    model.submit(reply)
    rate(16)
    before = rate(256)
    model.submit(other)
    beside = rate(3000, lambda: other.vision_progress == 1)
    model.finish(other)
    alone = (before + rate(256)) / 2
    yield ["SmolVLM-256M, 13 tiles", f"{alone:.0f}", f"{beside:.0f}", f"{beside / alone:.0%}"]


if __name__ == "__main__":
    simulated = (f"{threads} threads, simulated" for threads in SIMULATED_THREADS)
    print_sections(
        {
            "sets": (("SmolLM2-135M in int8, tokens/s", "Prefill", "Decode"), set_rows),
            "measured": (("Threads", "Prefill, tokens/s", "Efficiency", "Decode"), measured_rows),
            "simulated": (
                ("Gemma 3 4B shape", "One thread", *simulated, "Barrier"),
                simulated_rows,
            ),
            "images": (("A reply's tokens/s", "Alone", "Beside an image", "Share"), image_rows),
        },
        "cores",
    )
