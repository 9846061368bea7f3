"""Runs a sweep, and says what it ran on and how near decoding came to the memory's limit."""

from collections.abc import Sequence
from typing import Any

import msgspec

from rbln_cli import machine
from rbln_cli.artifact.memory import ELEMENT_BYTES
from rbln_cli.bench.sweep import REPEATS, Bench, Case, Result
from rbln_cli.prompt.picture import PictureLike
from rbln_cli.tasks.model import Model
from rbln_cli.version import __version__


class Report(msgspec.Struct, frozen=True):
    machine: dict[str, Any]
    results: list[Result]


def measure(
    model: Model,
    cases: Sequence[Case],
    repeats: int | None = None,
    images: Sequence[PictureLike] = (),
    adapter: str | None = None,
) -> Report:
    repeats = repeats or model.manifest.recipe.get("bench", {}).get("repeats", REPEATS)
    benches = [Bench(model, case, images, adapter) for case in cases]
    results: list[Result] = []
    with model.progress.task("Measuring", len(cases) * (repeats + 1), "runs") as update:
        for bench in benches:
            bench.warm_up()
            samples = []
            for done in range(1, repeats + 1):
                update(len(results) * (repeats + 1) + done)
                samples.append(bench.sample())
            results.append(bench.result(samples))
    facts: dict[str, Any] = {"cpu": machine.processor_name(), "target": model.manifest.target}
    facts |= {"isa": None, "threads": None, "memory_bandwidth_bytes_per_s": None}
    facts |= model.runner.describe() | {"rbln_version": __version__}
    if bandwidth := facts["memory_bandwidth_bytes_per_s"]:
        results = [_with_share(model, result, float(bandwidth)) for result in results]
    return Report(facts, results)


def _with_share(model: Model, result: Result, bandwidth: float) -> Result:
    if not result.tpot_ms:
        return result
    context = result.depth + result.prompt_tokens + result.new_tokens // 2
    read = step_bytes(model, result.batch_size, context) / (result.tpot_ms / 1000)
    return msgspec.structs.replace(result, bandwidth_share=read / bandwidth)


def step_bytes(model: Model, batch_size: int, context: int) -> int:
    """What one decode step must read: each matrix once, and each sequence's keys and values."""
    decoder, module = model.manifest.decoder, model.manifest.modules["decoder"]
    tensors, graph = model.artifact.weights(module), model.artifact.graphs(module)["prefill"]
    matrices = sum(tensors[op.tensors["weight"]].nbytes for op in graph.ops if op.kind == "linear")
    tokens = sum(min(context, window or context) for window in decoder.windows)
    token_bytes = 2 * decoder.kv_heads * decoder.head_dim * ELEMENT_BYTES[decoder.cache_format]
    return matrices + batch_size * tokens * token_bytes
