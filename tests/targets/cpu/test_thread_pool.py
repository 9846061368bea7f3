import os
import time
from pathlib import Path

import numpy as np
import pytest

from rbln_cli.targets.cpu import _native

STEP = _native.Step((), (), (), [])


def cosines(counts):
    """A job for each count, with a task for each of its rows. Returns it, and their outputs."""
    most = max(counts)
    arena = np.zeros(most + 2 * sum(counts), np.float32)
    arena[:most].view(np.int32)[:] = np.arange(most)
    program, outputs, start = _native.Program(arena.view(np.uint8)), [], most
    for count in counts:
        rows = {"positions": _native.Value(0, count, 1, 1, -1)}
        rows["out"] = _native.Value(4 * start, count, 2, 2, -1)
        program.add("rotary_angles", {**rows, "frequencies": np.ones(1, np.float32)})
        outputs.append(arena[start : start + 2 * count : 2])
        start += 2 * count
    return program, outputs


@pytest.mark.parametrize("threads", [2, 3, 64])
def test_every_task_runs_whether_workers_spin_or_sleep(threads):
    program, outputs = cosines(np.random.default_rng(0).integers(1, 150, 300).tolist())
    machine = _native.Machine("plain", threads)
    for pause in (0, 0.002, 0.05):
        time.sleep(pause)
        machine.run(program, STEP, 0, 60.0)
        for found in outputs:
            np.testing.assert_allclose(found, np.cos(np.arange(len(found))), atol=1e-6)
            found[:] = 7


def test_timing_runs_an_op_and_gives_a_time_for_each_task():
    program, (found,) = cosines([37])
    tasks, rest = _native.Machine("plain", 4).time_tasks(program, STEP, 0)
    assert (len(tasks), len(rest), found[0]) == (37, 1, 1)


def test_workers_are_pinned_and_the_caller_is_not():
    allowed, before = os.sched_getaffinity(0), set(Path("/proc/self/task").iterdir())
    if len(allowed) < 2:
        pytest.skip("there is only one CPU")
    machine = _native.Machine("plain", 2, sorted(allowed)[:2])
    started, wanted = set(Path("/proc/self/task").iterdir()) - before, {sorted(allowed)[1]}
    deadline = time.monotonic() + 30
    while wanted not in [os.sched_getaffinity(int(task.name)) for task in started]:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert os.sched_getaffinity(0) == allowed and machine
