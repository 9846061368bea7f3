"""`rbln run --ray`, on real clusters."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests import tiny

pytestmark = pytest.mark.isolated
SAMPLED = ["--temperature", "1", "--max-new-tokens", "12", "--ignore-eos", "--logprobs", "2"]


@pytest.fixture(scope="module")
def address():
    """Its workers start in another directory than the commands do."""
    flags = ["--head", "--block", "--node-ip-address=127.0.0.1", "--port=6399", "--num-cpus=2"]
    flags += [
        "--include-dashboard=false",
        "--disable-usage-stats",
        "--object-store-memory=200000000",
    ]
    command = [sys.executable, "-um", "ray.scripts.scripts", "start", *flags]
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen(
            [*command, f"--temp-dir={home}"], cwd=home, stdout=subprocess.PIPE
        ) as head,
    ):
        assert any(b"will now block" in line for line in head.stdout)
        yield "127.0.0.1:6399"
        head.send_signal(signal.SIGINT)


def write_lines(lines):
    Path("in.jsonl").write_text("\n".join(json.dumps(line) if line else "" for line in lines))


def answers(text):
    records = map(json.loads, text.splitlines())
    return [{k: v for k, v in one.items() if k not in ("usage", "timings")} for one in records]


def test_a_local_cluster_gives_the_single_process_s_answers(artifact, rbln, here):
    tiny.image().save("a.png")
    lines = [{"prompt": f"Line {n}", "seed": n, "images": ["a.png"] * (n % 2)} for n in range(150)]
    write_lines([{"images": ["absent.png"]}, None, *lines])
    flags = ("run", artifact("gemma3", batch_size=2), *SAMPLED, "--threads", 1, "--input")
    piped = {"input": Path("in.jsonl").read_bytes(), "status": 1}
    done = rbln(*flags, "-", "--ray", "local", **piped)
    assert answers(done.stdout) == answers(rbln(*flags, "-", **piped).stdout)
    assert "150 of 151" in done.stderr and "Warning" not in done.stderr


def test_a_killed_worker_or_command_loses_and_repeats_no_line(address, artifact, rbln, here):
    write_lines({"prompt": f"Line {n}", "seed": n} for n in range(1500))
    flags = ["run", artifact("llama", batch_size=2), *SAMPLED, "--input", "in.jsonl"]
    expected = answers(rbln(*flags).stdout)
    flags += ["--threads", "1", "--ray", address, "-o", out := here / "out.jsonl"]

    def wait_for(count):
        while not out.exists() or out.read_bytes().count(b"\n") < count:
            assert job.poll() is None
            time.sleep(0.01)

    with subprocess.Popen([sys.executable, "-m", "rbln_cli", *flags]) as job:
        wait_for(50)
        everyone = psutil.Process(os.getpid()).children(recursive=True)
        workers = [one for one in everyone if "(Worker)" in " ".join(one.cmdline())]
        assert len(workers) == 2
        for worker in workers:
            worker.kill()
        wait_for(800)
        job.kill()
    assert "Resuming" in rbln(*flags, "--resume").stderr
    assert answers(out.read_text()) == expected


@pytest.mark.parametrize(
    ("family", "line"),
    [
        ("bert_masked", {"text": "a [MASK] b"}),
        ("bert_answering", {"prompt": "who", "context": "the cat sat"}),
        ("bart", {"text": "The cat sat."}),
        ("clip", {"text": ["a", "b"], "images": ["a.png"]}),
        ("colpali", {"text": "a", "images": ["a.png"]}),
        ("depth_anything", {"images": ["a.png"]}),
    ],
)
def test_every_task_runs(family, line, address, artifact, rbln, here):
    tiny.image().save("a.png")
    write_lines([line] * 2)
    flags = ("run", artifact(family), "--input", "in.jsonl")
    assert answers(rbln(*flags, "--ray", address).stdout) == answers(rbln(*flags).stdout)


def test_embeddings_make_an_array_and_a_worker_s_fault_is_named(address, artifact, rbln, here):
    write_lines({"text": f"line {n}"} for n in range(600))
    flags = ("run", artifact("bert"), "--input", "in.jsonl")
    rbln(*flags, "-o", "here.npy")
    rbln(*flags, "-o", "there.npy", "--ray", address)
    assert np.array_equal(np.load("here.npy"), np.load("there.npy"))
    assert "'absent'" in rbln(*flags, "--ray", address, "--adapter", "absent", status=2).stderr
    assert "--threads" in rbln(*flags, "--ray", address, "--threads", 64, status=2).stderr


def test_a_cluster_that_is_not_there_costs_no_output(artifact, rbln, here):
    write_lines([{"prompt": "Hi"}])
    Path("out.jsonl").write_text("earlier work")
    flags = ("--input", "in.jsonl", "-o", "out.jsonl", "--ray", "127.0.0.1:1")
    assert "cannot reach Ray" in rbln("run", artifact("llama"), *flags, status=2).stderr
    assert Path("out.jsonl").read_text() == "earlier work"
