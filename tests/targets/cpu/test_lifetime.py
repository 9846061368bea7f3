"""What a model holds after it is closed, and after a fork."""

import subprocess
import sys
from pathlib import Path

import pytest

import rbln_cli
from rbln_cli.api import load_artifact
from rbln_cli.artifact.reader import Artifact
from rbln_cli.progress import SILENT
from rbln_cli.targets import RuntimeOptions
from tests import tiny

FORK = """
import os, signal, sys, time, rbln_cli
model = rbln_cli.load(sys.argv[1], threads=2)
expected = model.generate("Hi", max_new_tokens=5).token_ids
time.sleep(0.05)  # the worker falls asleep
for runs in (False, True):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        assert not runs or model.generate("Hi", max_new_tokens=5).token_ids == expected
        model.close()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
assert model.generate("Hi", max_new_tokens=5).token_ids == expected
"""


def test_the_child_of_a_fork_can_run_close_and_exit(artifact):
    subprocess.run([sys.executable, "-c", FORK, artifact("llama")], check=True, timeout=200)


def test_closed_models_hold_no_descriptors(artifact, checkpoint, tmp_path, monkeypatch):
    # A sanitizer's own memory would be past the limit of the process that follows a schema.
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    adapters = {"a": tiny.save_adapter(checkpoint("llama"), tmp_path)}
    chat, others = artifact("llama", adapters=adapters), [artifact("bert"), artifact("bart")]
    before, closed = len([*Path("/proc/self/fd").iterdir()]), []
    for number in range(50):
        with rbln_cli.load(others[number % 2] if number > 2 else chat, threads=2) as model:
            if number <= 2:
                schema = None if number else {"const": 1}
                model.generate("Hi", adapter="a", max_new_tokens=2, json_schema=schema)
        closed.append(model)
    assert len([*Path("/proc/self/fd").iterdir()]) <= before
    with pytest.raises(rbln_cli.RblnError, match="closed"):
        closed[0].generate("Hi", adapter="a")


def test_closing_a_model_leaves_its_artifact_to_other_owners(artifact):
    shared = Artifact(artifact("llama"))
    load_artifact(shared, RuntimeOptions(), SILENT).close()
    model = load_artifact(shared, RuntimeOptions(), SILENT)
    assert model.generate("Hi", max_new_tokens=1).usage.completion_tokens == 1
