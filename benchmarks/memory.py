"""`inspect`'s estimate against the measured peak, and memory over a long batch."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import shapes
from benchmarks.common import RBLN, compiled, print_table, run
from rbln_cli.units import format_bytes


def peak(artifact: Path, lines: Iterable[dict[str, Any]]) -> int:
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
        file.flush()
        return run(*RBLN, "run", artifact, "--input", file.name, "--ignore-eos").peak_bytes


def with_a_full_cache(artifact: Path) -> tuple[str, str, str, str]:
    summary = json.loads(run(*RBLN, "inspect", artifact, "--json").stdout)
    cache, generator = summary["cache"], np.random.default_rng(0)
    tokens = max(pool["num_blocks"] * pool["block_size"] for pool in cache["pools"])
    lines: list[dict[str, Any]] = [
        {"prompt_token_ids": generator.integers(40_000, size=1016).tolist(), "max_new_tokens": 8}
        for _ in range(tokens // 1000 + 1)
    ]
    if len(summary["modules"]) > 1:
        lines.append({"images": [str(Path("cat.jpg").resolve())], "max_new_tokens": 8})
    measured, estimate = peak(artifact, lines), summary["memory"]["total_bytes"]
    return (
        artifact.name,
        format_bytes(estimate),
        format_bytes(measured),
        f"{estimate / measured - 1:+.1%}",
    )


def mixed(count: int) -> Iterator[dict[str, Any]]:
    generator = np.random.default_rng(0)
    for number in range(count):
        ids = [number % 3] * 32 + generator.integers(
            40_000, size=generator.integers(1, 60)
        ).tolist()
        sampling = {"temperature": number % 2, "max_new_tokens": int(generator.integers(1, 24))}
        yield {"prompt_token_ids": ids, **sampling}


if __name__ == "__main__":
    artifacts = [
        compiled("smollm2-8k-cache", "smollm2", kvcache_num_blocks=512),
        compiled("smolvlm", "smolvlm"),
        compiled("gemma3-1b-2k", "gemma3-1b", model=shapes.gemma3("1b"), max_seq_len=2048),
    ]
    print_table(
        ("Artifact", "Estimate", "Measured peak", "Error"), map(with_a_full_cache, artifacts)
    )
    tight = compiled("smollm2-tight", "smollm2", max_seq_len=128, kvcache_num_blocks=24)
    rows = ((count, format_bytes(peak(tight, mixed(count)))) for count in (100, 1000))
    print_table(("Requests through 24 blocks", "Peak"), rows)
