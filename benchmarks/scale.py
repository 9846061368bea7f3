"""Each job at its usual size and at ten times that; and how long Ctrl-C takes to stop each command.

Name sections to run only those: growth, interrupts.
"""

import json
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from PIL import Image

from benchmarks import shapes
from benchmarks.common import CACHE, RBLN, compiled, print_sections, run
from rbln_cli.units import format_bytes
from tests import tiny

SCRATCH = CACHE / "scale"
ONE_TOKEN = ("--max-new-tokens", 1)


def batch(lines: Iterator[object], output: str = "out.jsonl") -> list[object]:
    (path := SCRATCH / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return ["--input", path, "-o", SCRATCH / output]


def long_prompt(count: int) -> list[object]:
    path = compiled("gemma3-270m", "gemma3-1b", model=shapes.gemma3("270m"), max_seq_len=32768)
    ids = np.random.default_rng(0).integers(10, 200_000, count).tolist()
    return [path, *ONE_TOKEN, *batch(iter([{"prompt_token_ids": ids}]))]


def images(count: int) -> list[object]:
    """Each has 12 million pixels, and none is like another."""
    flags: list[object] = [compiled("smolvlm", "smolvlm"), *ONE_TOKEN]
    for number in range(count):
        photo = Image.open("cat.jpg").rotate(number).resize((4000, 3000))
        photo.save(path := SCRATCH / f"{number}.jpg")
        flags += ["--image", path]
    return flags


def embeddings(count: int) -> list[object]:
    lines = ({"text": f"Line {number}"} for number in range(count))
    return [compiled("minilm", "minilm"), *batch(lines, "out.npy")]


def replies(count: int) -> list[object]:
    """The model is tiny, so that our own bookkeeping is most of the time."""
    path = compiled("tiny", "smollm2", model=tiny.save("llama", SCRATCH / "tiny"), max_seq_len=256)
    return [path, *ONE_TOKEN, *batch({"prompt": f"Line {number}"} for number in range(count))]


def growth_rows() -> Iterator[list[object]]:
    jobs: dict[str, tuple[Callable[[int], list[object]], int]] = {
        "prompt tokens, Gemma 3 270M shape": (long_prompt, 3200),
        "photos of 12 million pixels, SmolVLM": (images, 1),
        "lines to embed, MiniLM": (embeddings, 10_000),
        "lines to answer, a tiny Llama": (replies, 10_000),
    }
    for label, (flags, usual) in jobs.items():
        ran = [run(*RBLN, "run", *flags(count)) for count in (usual, 10 * usual)]
        seconds = " to ".join(f"{one.seconds:.1f} s" for one in ran)
        peaks = " to ".join(format_bytes(one.peak_bytes) for one in ran)
        yield [f"{usual:,} to {10 * usual:,} {label}", seconds, peaks]


def seconds_to_stop(command: Sequence[object], after: float) -> float:
    quiet = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
    with subprocess.Popen([*RBLN, *map(str, command)], stderr=subprocess.PIPE, **quiet) as job:  # type: ignore[call-overload]
        time.sleep(after)
        job.send_signal(signal.SIGINT)
        began, log = time.perf_counter(), job.communicate()[1].decode()
        assert job.returncode == 130 and "Traceback" not in log, (command, after, log)
        return time.perf_counter() - began


def interrupt_rows() -> Iterator[list[object]]:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # if ignored, children would ignore it
    source = shapes.gemma3("4b")
    large, image = compiled("gemma3-4b", "gemma3", model=source), ("--image", "cat.jpg")
    commands: dict[str, Sequence[object]] = {
        "compile": ("compile", "gemma3", "--set", f"model={source}", "-o", SCRATCH / "unfinished"),
        "run, in the tower": ("run", large, *image),
        "run, in the tower, on one thread": ("run", large, *image, "--threads", 1),
        "bench": ("bench", large),
        "verify": ("verify", large, "--reference-dtype", "bfloat16"),
    }
    for label, command in commands.items():
        yield [label, f"{max(seconds_to_stop(command, after) for after in (1, 3, 7, 15)):.2f} s"]


if __name__ == "__main__":
    SCRATCH.mkdir(parents=True, exist_ok=True)
    sections = {
        "growth": (("Job", "Time", "Peak memory"), growth_rows),
        "interrupts": (("Ctrl-C, Gemma 3 4B shape", "Slowest of four moments"), interrupt_rows),
    }
    print_sections(sections)
