"""Instruction sets, and how work scales over cores. Name sections to run only those: sets,
measured, simulated, images.

`measured` runs as many threads as this machine has. `simulated` needs no large machine: it divides
a real step for 16 or 64 threads, times each task on one core, and replays the pool's schedule.
It charges for every barrier, but knows nothing of shared caches or of memory bandwidth.
"""

import heapq
import math
import os
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import rbln_cli
from benchmarks import shapes
from benchmarks.common import compiled, print_sections, run
from rbln_cli import platform
from rbln_cli.bench.base import Case
from rbln_cli.bench.chat import ChatBench
from rbln_cli.targets.cpu import _native

SIMULATED_THREADS, ROUNDS = (16, 64), 3
_CHECK = """
import sys, time
from rbln_cli.targets.cpu.isa import find_fault
started = time.perf_counter()
assert not find_fault(sys.argv[1])
print(1000 * (time.perf_counter() - started))
"""


def gemma3_4b() -> Path:
    return compiled("gemma3-4b", "gemma3", model=shapes.gemma3("4b"))


def barrier_seconds() -> float:
    """What two threads take for a job of two tasks, beyond half of what one thread takes. A task
    lasts microseconds, or the caller would have done both before the worker came."""
    isa, count, width = _native.supported_isas()[0], 5_000, 512
    program = _native.Program(np.zeros(64 + 16 * width, np.uint8))
    rows = {"positions": _native.Value(0, 2, 1, 1, -1)}
    rows["out"] = _native.Value(64, 2, 2 * width, 2 * width, -1)
    for _ in range(count):  # this op has a task for each row
        program.add("rotary_angles", {**rows, "frequencies": np.ones(width, np.float32)})

    def seconds(machine: _native.Machine) -> float:
        started = time.perf_counter()
        machine.run(program, _native.Step((), (), (), []), 0, 60.0)
        return (time.perf_counter() - started) / count

    one, two = (_native.Machine(isa, threads) for threads in (1, 2))
    return statistics.median(seconds(two) - seconds(one) / 2 for _ in range(25))


def replay(tasks: Sequence[float], threads: int, barrier: float) -> float:
    """A job's time as native/thread_pool.cpp would run it. A steal costs half a barrier, and a
    barrier grows with the logarithm of the threads, twice over."""
    if len(tasks) < 2 or threads == 1:
        return sum(tasks)
    queues = [deque(own) for own in np.array_split(np.array(tasks), threads)]
    free = [(0.0, thread) for thread in range(min(threads, len(tasks)))]
    for _ in tasks:
        now, thread = heapq.heappop(free)
        owner = next(t % threads for t in range(thread, thread + threads) if queues[t % threads])
        steal = 0 if owner == thread else barrier / 2
        heapq.heappush(free, (now + steal + queues[owner].popleft(), thread))
    return max(free)[0] + 2 * math.log2(threads) * barrier


class Simulator:
    """Stands in for an executor's machine, and adds up each op's time by the number of threads.

    An op runs a few times as divided for each number, in turns, so that a noisy second falls on all
    of them. A task takes its median time, since one interruption would hold up a whole job.
    """

    def __init__(self, isa: str, barrier: float) -> None:
        self._machines = {count: _native.Machine(isa, count) for count in (1, *SIMULATED_THREADS)}
        self._barrier = barrier
        self.seconds = dict.fromkeys(self._machines, 0.0)

    def run(self, program: _native.Program, step: _native.Step, op: int, _: float) -> int:
        machines = self._machines
        turns = [
            [m.time_tasks(program, step, op) for m in machines.values()] for _ in range(ROUNDS)
        ]
        for threads, runs in zip(machines, zip(*turns, strict=True), strict=True):
            for job in zip(*runs, strict=True):
                tasks = np.median(job, axis=0).tolist()
                self.seconds[threads] += replay(tasks, threads, self._barrier)
        return op + 1


def simulated_rows() -> Iterator[list[object]]:
    """The cost of smaller tasks is counted: one thread's time is of work divided for one."""
    model: Any = rbln_cli.load(gemma3_4b(), threads=1)
    executor, barrier = model.runner.executor, barrier_seconds()
    (tile,) = model.build_prompt("", images=["cat.jpg"]).tiles
    works: dict[str, Callable[[], object]] = {
        "Prefill of 512 tokens": ChatBench(model, Case(1, 512, 1)).sample,
        "The tower": lambda: list(executor.execute("vision", tile.tower_inputs(), None)),
    }
    for label, work in works.items():
        executor._machine = simulator = Simulator(executor.isa, barrier)
        work()
        alone = simulator.seconds[1]
        shares = (f"{alone / n / simulator.seconds[n]:.0%}" for n in SIMULATED_THREADS)
        yield [label, f"{alone:.1f} s", *shares, f"{1e6 * barrier:.2f} µs"]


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


def check_ms(isa: str) -> float:
    """In new processes, since the first call, which faults the kernels in, is the only one."""
    return statistics.median(float(run(sys.executable, "-c", _CHECK, isa).stdout) for _ in range(9))


def set_rows() -> Iterator[list[object]]:
    path, benches = compiled("smollm2-int8", "smollm2", quantization__weights="int8"), {}
    for isa in _native.supported_isas()[:-1]:
        with mock.patch.dict(os.environ, RBLN_CPU_ISA=isa):
            benches[isa] = ChatBench(rbln_cli.load(path), Case(1, 512, 64))
    for isa, (prefill, decode) in zip(benches, rates_in_turns([*benches.values()], 9), strict=True):
        yield [f"`{isa}`", f"{prefill:,.0f}", f"{decode:.0f}", f"{check_ms(isa):.2f} ms"]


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
            "sets": (
                ("SmolLM2-135M in int8, tokens/s", "Prefill", "Decode", "Check at load"),
                set_rows,
            ),
            "measured": (("Threads", "Prefill, tokens/s", "Efficiency", "Decode"), measured_rows),
            "simulated": (
                ("Gemma 3 4B shape", "One thread", *simulated, "Barrier"),
                simulated_rows,
            ),
            "images": (("A reply's tokens/s", "Alone", "Beside an image", "Share"), image_rows),
        },
        "cores",
    )
