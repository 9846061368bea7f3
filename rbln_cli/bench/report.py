"""Runs a sweep. The report names the machine, and the share of its bandwidth that decode used."""

from collections.abc import Sequence
from typing import Any

import msgspec

from rbln_cli import platform
from rbln_cli.bench import chat, encoders, pipelines
from rbln_cli.bench.base import Bench, Case, Result, Sweep, median, unsuited
from rbln_cli.prompt.images.loading import ImageInput
from rbln_cli.tasks.base.encoder import EncoderModel
from rbln_cli.tasks.base.model import LoadedModel
from rbln_cli.tasks.chat import Model
from rbln_cli.tasks.text_to_image import ImageGenerator
from rbln_cli.version import __version__

REPEATS = 3


class Report(msgspec.Struct, frozen=True):
    machine: dict[str, Any]
    results: list[Result]


def plan_cases(model: LoadedModel[Any], flags: Sweep) -> list[Case]:
    """Flags override the recipe's `bench:`."""
    sweep = model.manifest.recipe.get("bench", {}) | {k: v for k, v in flags.items() if v}
    if isinstance(model, ImageGenerator):
        return pipelines.plan_cases(model, sweep)
    if sweep.get("steps"):
        raise unsuited("steps", model.task.name)
    if isinstance(model, EncoderModel):
        return encoders.plan_cases(model, sweep)
    assert isinstance(model, Model)
    return chat.plan_cases(model, sweep)


def prepare(
    model: LoadedModel[Any],
    cases: Sequence[Case],
    images: Sequence[ImageInput],
    adapter: str | None,
) -> list[Bench[Any]]:
    bench_class: Any = encoders.EncoderBench if isinstance(model, EncoderModel) else chat.ChatBench
    if isinstance(model, ImageGenerator):
        bench_class = pipelines.ImageBench
    return [bench_class(model, case, images, adapter) for case in cases]


def measure(
    model: LoadedModel[Any],
    cases: Sequence[Case],
    repeats: int | None = None,
    images: Sequence[ImageInput] = (),
    adapter: str | None = None,
) -> Report:
    repeats = repeats or model.manifest.recipe.get("bench", {}).get("repeats", REPEATS)
    benches = prepare(model, cases, images, adapter)
    results: list[Result] = []
    bandwidths: list[float] = []
    with model.progress.task("Measuring", len(cases) * (repeats + 1), "runs") as update:
        for bench in benches:
            bench.warm_up()
            samples, shares, peak = [], [], 0
            for done in range(1, repeats + 1):
                update(len(results) * (repeats + 1) + done)
                sample = bench.sample()
                samples.append(sample)
                peak = max(peak, platform.peak_memory_bytes())
                # Bandwidth varies on a shared machine, so it is measured again for each sample.
                if bandwidth := model.runner.measure_bandwidth():
                    bandwidths.append(bandwidth)
                    if sample.tpot_ms and isinstance(bench, chat.ChatBench):
                        shares.append(1000 * bench.step_bytes() / sample.tpot_ms / bandwidth)
                platform.reset_peak_memory()
            results.append(bench.result(samples, peak, median(shares)))
    machine = {
        "cpu": platform.processor_name(),
        "target": model.manifest.target,
        "isa": None,
        "threads": None,
        "memory_bandwidth_bytes_per_s": median(bandwidths),
    }
    return Report(machine | model.runner.describe() | {"rbln_version": __version__}, results)
