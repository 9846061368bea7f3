"""The manual's charts."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.common import machine

BLUE, ORANGE, GREY = "#2f6fb0", "#e08a2e", "#777777"


def _save(figure: Figure, path: Path) -> None:
    """With text as text, and with no date or random ids, so that a diff shows what changed."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rbln"}):
        figure.savefig(path, metadata={"Date": None})


def draw_ratios(ratios: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """`ratios` are by label, and then by phase."""
    figure = Figure(figsize=(9, 1.2 + 0.5 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for phase, offset, color in (("prefill", -0.2, BLUE), ("decode", 0.2, ORANGE)):
        found = {row: own[phase] for row, own in enumerate(ratios.values()) if phase in own}
        rows = [row + offset for row in found]
        bars = axes.barh(rows, list(found.values()), 0.38, color=color, label=phase.capitalize())
        axes.bar_label(bars, fmt="{:.1f}\N{MULTIPLICATION SIGN}", padding=3)
    axes.axvline(1, color="black", linewidth=1, label="llama.cpp")
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Times llama.cpp's speed. {machine()}")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    _save(figure, path)


def draw_errors(
    models: Mapping[str, Mapping[str, Sequence[tuple[str, float, float]]]], path: Path
) -> None:
    """By model and then by side, each format's name, megabytes and mean KL."""
    figure = Figure(figsize=(4.5 * len(models), 3.8), layout="constrained")
    panels = figure.subplots(1, len(models), squeeze=False, sharey=True)[0]
    for axes, (model, sides) in zip(panels, models.items(), strict=True):
        for (side, points), color in zip(sides.items(), (BLUE, ORANGE, GREY), strict=True):
            _, sizes, errors = zip(*points, strict=True)
            axes.semilogy(sizes, errors, "o-" if side == "rbln" else "s", color=color, label=side)
            for name, size, error in points if side == "llama.cpp" else ():
                axes.annotate(name, (size, error), (5, 2), textcoords="offset points")
        axes.set(title=model, xlabel="Weights, MB")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Mean KL from float32")
    panels[0].legend(frameon=False, loc="lower left")
    _save(figure, path)
