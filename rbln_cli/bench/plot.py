"""Draws a benchmark's results as a bar chart."""

from importlib import util
from pathlib import Path

from rbln_cli.bench.baseline import describe_case
from rbln_cli.bench.report import Report
from rbln_cli.errors import RblnError

FORMATS = (".png", ".svg", ".pdf")


def check_plottable(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise RblnError(f"--plot writes {', '.join(FORMATS)}; {path} is none of them")
    if not util.find_spec("matplotlib"):
        raise RblnError("--plot needs the extra 'plot': pip install matplotlib")


def plot(report: Report, title: str, path: Path) -> None:
    """Bars are medians, and dots are samples."""
    from matplotlib.figure import Figure

    results = report.results
    figure = Figure(figsize=(10, 1.6 + 0.45 * len(results)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, phase in zip(panels, ("prefill", "decode"), strict=True):
        name = f"{phase}_tokens_per_s"
        medians = [getattr(result, name) or 0 for result in results]
        bars = axes.barh(range(len(results)), medians, color="#9ec5e8")
        axes.bar_label(bars, fmt="{:,.1f}", label_type="center")
        for row, result in enumerate(results):
            rates = [getattr(sample, name) or 0 for sample in result.samples]
            axes.plot(rates, [row] * len(rates), "k.")
        axes.set_xlabel(f"{phase.capitalize()}, tokens/s")
    panels[0].set_yticks(range(len(results)), map(describe_case, results), parse_math=False)
    panels[0].invert_yaxis()
    figure.savefig(path)
