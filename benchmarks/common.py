"""What the benchmarks share: a cache outside the checkout, and ways to run and time things."""

import itertools
import os
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rbln_cli
from rbln_cli import platform
from rbln_cli.checkpoint.find import fetch_weights, find_source
from rbln_cli.refs import read_recipe
from rbln_cli.targets.cpu.isa import choose_isa

CACHE = Path(os.environ.get("RBLN_BENCH_CACHE", "~/.cache/rbln-bench")).expanduser()
DOCS = Path(__file__).parents[1] / "docs"
RBLN = [sys.executable, "-m", "rbln_cli"]
Rows = Callable[[], Iterable[Sequence[object]]]


@dataclass(frozen=True)
class Ran:
    stdout: str
    stderr: str
    seconds: float
    peak_bytes: int
    peak_unmapped_bytes: int  # leaves out mapped files


def run(*command: object, **options: Any) -> Ran:
    """Peaks are sampled from /proc: getrusage would count the process that it was forked from."""
    started, peaks = time.perf_counter(), {"VmHWM": 0, "RssAnon": 0}
    pipes: dict[str, Any] = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    words = [str(word) for word in command]
    with subprocess.Popen(
        words, stdin=subprocess.DEVNULL, text=True, errors="replace", **pipes, **options
    ) as process:
        while True:
            try:
                stdout, stderr = process.communicate(timeout=0.1)
                break
            except subprocess.TimeoutExpired:
                for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                    if (key := line.partition(":")[0]) in peaks:
                        peaks[key] = max(peaks[key], 1024 * int(line.split()[1]))
    if process.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{stderr[-3000:]}")
    return Ran(stdout, stderr, time.perf_counter() - started, *peaks.values())


@contextmanager
def started(*command: object) -> Iterator[int]:
    """Gives its port once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.1)
            yield port
        finally:
            server.terminate()


def downloaded(recipe: str, **overrides: Any) -> Path:
    """The checkpoint of a shipped recipe."""
    assignments = [f"{key}={value}" for key, value in overrides.items()]
    return fetch_weights(find_source(read_recipe(recipe, assignments))).path


def compiled(name: str, recipe: str, **overrides: Any) -> Path:
    """A shipped recipe for the CPU. In a key, `__` stands for a dot."""
    keys = {key.replace("__", "."): value for key, value in overrides.items()}
    return rbln_cli.compile(
        recipe, output=CACHE / "artifacts" / name, target="cpu", overrides=keys
    ).path


def alternate(sides: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Each side's median. They take turns, so that a noisy minute falls on all of them."""
    samples = [[side() for side in sides] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def machine() -> str:
    return f"{platform.processor_name()}, {platform.default_threads()} threads, {choose_isa().name}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Prints each row as it comes, and returns the whole table."""
    lines = []
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        lines.append("| " + " | ".join(map(str, row)) + " |")
        print(lines[-1], flush=True)
    print()
    return "\n".join(lines)


def print_sections(
    sections: Mapping[str, tuple[Sequence[str], Rows]], benchmark: str | None = None
) -> None:
    """Those that the command line names, or all of them. With the name of the `benchmark`, each
    table also replaces the one that the manual marks as measured by that section."""
    for name in sys.argv[1:] or sections:
        header, rows = sections[name]
        table = print_table(header, rows())
        if benchmark:
            _publish(f"<!-- measured: {benchmark} {name} -->", f"{table}\n\n({machine()})")


def _publish(mark: str, text: str) -> None:
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        before, found, rest = page.read_text().partition(mark)
        if found:
            page.write_text(f"{before}{mark}\n{text}\n{rest[rest.index('<!-- end -->') :]}")
