"""Runs a sweep, and says what it ran on and how near decoding came to the memory's limit."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from rbln_cli import platform
from rbln_cli.artifact.memory import ELEMENT_BYTES
from rbln_cli.bench import encoders, sweep
from rbln_cli.bench.sweep import REPEATS, Bench, Case, Result, Timed
from rbln_cli.prompt.images.loading import ImageInput
from rbln_cli.tasks.base.encoder import EncoderModel
from rbln_cli.tasks.chat import Model
from rbln_cli.version import __version__

Loaded = Model | EncoderModel[Any, Any]


class Report(msgspec.Struct, frozen=True):
    machine: dict[str, Any]
    results: list[Result]


def plan_cases(model: Loaded, asked: Mapping[str, Sequence[int] | None]) -> list[Case]:
    return (
        sweep.plan_cases(model, asked)
        if isinstance(model, Model)
        else encoders.plan_cases(model, asked)
    )


def prepare(
    model: Loaded, cases: Sequence[Case], images: Sequence[ImageInput], adapter: str | None
) -> list[Timed]:
    kind: Any = Bench if isinstance(model, Model) else encoders.ReadingBench
    return [kind(model, case, images, adapter) for case in cases]


def measure(
    model: Loaded,
    cases: Sequence[Case],
    repeats: int | None = None,
    images: Sequence[ImageInput] = (),
    adapter: str | None = None,
) -> Report:
    repeats = repeats or model.manifest.recipe.get("bench", {}).get("repeats", REPEATS)
    benches = prepare(model, cases, images, adapter)
    results: list[Result] = []
    limits: list[float] = []
    with model.progress.task("Measuring", len(cases) * (repeats + 1), "runs") as update:
        for bench in benches:
            bench.warm_up()
            samples, shares, peak = [], [], 0
            for done in range(1, repeats + 1):
                update(len(results) * (repeats + 1) + done)
                samples.append(sample := bench.sample())
                peak = max(peak, platform.peak_memory_bytes())
                # On a shared machine the limit moves, so each sample is held against its own.
                if limit := model.runner.measure_bandwidth():
                    limits.append(limit)
                    if sample.tpot_ms and isinstance(model, Model):
                        shares.append(1000 * step_bytes(model, bench.case) / sample.tpot_ms / limit)
                platform.reset_peak_memory()
            results.append(bench.result(samples, peak, _median(shares)))
    facts: dict[str, Any] = {"cpu": platform.processor_name(), "target": model.manifest.target}
    facts |= {"isa": None, "threads": None, "memory_bandwidth_bytes_per_s": _median(limits)}
    return Report(facts | model.runner.describe() | {"rbln_version": __version__}, results)


def _median(values: list[float]) -> float | None:
    return statistics.median(values) if values else None


def step_bytes(model: Model, case: Case) -> int:
    """What one decode step must read: each matrix once, and each sequence's keys and values."""
    decoder, module = model.decoder, model.manifest.modules["decoder"]
    tensors, graph = model.artifact.weights(module), model.artifact.graphs(module)["prefill"]
    matrices = sum(tensors[op.tensors["weight"]].nbytes for op in graph.ops if op.kind == "linear")
    context = case.depth + case.prompt_tokens + case.new_tokens // 2
    tokens = sum(min(context, window or context) for window in decoder.windows)
    token_bytes = 2 * decoder.kv_heads * decoder.head_dim * ELEMENT_BYTES[decoder.cache_format]
    return matrices + case.batch_size * tokens * token_bytes
