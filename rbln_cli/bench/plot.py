"""Draws a benchmark's results as a bar chart."""

from pathlib import Path

from rbln_cli.bench.baseline import describe_case
from rbln_cli.bench.pipelines import ImageResult
from rbln_cli.bench.report import Report
from rbln_cli.errors import RblnError, require_extra

FORMATS = (".png", ".svg", ".pdf")
_PANELS = {"prefill_tokens_per_s": "Prefill, tokens/s", "decode_tokens_per_s": "Decode, tokens/s"}
_IMAGE_PANELS = {"step_ms": "A step, ms", "vae_ms": "The VAE, ms"}


def check_plottable(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise RblnError(f"--plot writes {', '.join(FORMATS)}; {path} is none of them")
    require_extra("plot", "--plot", "matplotlib")


def plot(report: Report, title: str, path: Path) -> None:
    """Bars are medians, and dots are samples."""
    from matplotlib.figure import Figure

    results = report.results
    figure = Figure(figsize=(10, 1.6 + 0.45 * len(results)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(1, 2, sharey=True)
    labels = _IMAGE_PANELS if isinstance(results[0], ImageResult) else _PANELS
    for axes, (name, label) in zip(panels, labels.items(), strict=True):
        medians = [getattr(result, name) or 0 for result in results]
        bars = axes.barh(range(len(results)), medians, color="#9ec5e8")
        axes.bar_label(bars, fmt="{:,.1f}", label_type="center")
        for row, result in enumerate(results):
            rates = [getattr(sample, name) or 0 for sample in result.samples]
            axes.plot(rates, [row] * len(rates), "k.")
        axes.set_xlabel(label)
    panels[0].set_yticks(range(len(results)), map(describe_case, results), parse_math=False)
    panels[0].invert_yaxis()
    figure.savefig(path)
