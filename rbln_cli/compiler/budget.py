"""Spends `quantization.bits` on a decoder's matrices, each bit where it removes the most error."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rbln_cli.artifact import packing
from rbln_cli.artifact.manifest import Budget
from rbln_cli.compiler.capture import Trace, Weight
from rbln_cli.errors import RecipeError
from rbln_cli.models.layers import Sensitivity
from rbln_cli.recipe.schema import MAX_BITS
from rbln_cli.units import format_shares, round_up

# The square of each format's error, over that of the weights. Rotated weights are near to normal,
# and these are the figures for normal ones.
ERRORS = {"int4": 8.2e-3, "int5": 2.1e-3, "int4+int2": 5.7e-4, "int6": 5.3e-4}
ERRORS |= {"int4+int4": 4.1e-5, "int8": 3.7e-5}
LARGE_KL = 0.1  # at about this, a small model's likeliest token changes one time in six
# The kernels refine 64 panels of a head or more, so screening a small one would save little.
MIN_SCREENED_ROWS = 512 * packing.PANEL


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A matrix as it is packed: a fused linear, a table, or the same linear of every expert."""

    parts: list[Weight]
    depth: int
    panels: int
    count: int = 1  # of experts
    formats: tuple[str, ...]  # those that it may have, narrowest first
    is_table: bool = False  # its rows are read as embeddings
    shares_inputs: bool = True  # false for the experts' `down`, where each has its own

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def weights(self) -> int:
        return sum(math.prod(part.shape) for part in self.parts)

    @property
    def takes_factors(self) -> bool:
        return self.shares_inputs and not self.is_table

    def has_factors(self, format: str) -> bool:
        return self.takes_factors and format in packing.GRIDS

    def size_bytes(self, format: str) -> int:
        panel = sum(packing.panel_bytes(part, self.depth) for part in format.split("+"))
        factors = 4 * round_up(self.depth, packing.GROUP) if self.has_factors(format) else 0
        return self.count * self.panels * panel + factors


def screened_head(trace: Trace) -> str | None:
    """The name of a chat decoder's head, if it is large enough to be worth screening."""
    head = [node for node in trace.nodes if node.kind == "linear"][-1]
    return head.weights["weight"][0].name if head.width >= MIN_SCREENED_ROWS else None


def find_candidates(trace: Trace, target: str, dtype: str) -> list[Candidate]:
    """Every matrix of a chat decoder. `cuda` has no kernels for the widths between 4 and 8."""
    on_cpu = target == "cpu"
    plain = ("int4", "int5", "int6", "int8") if on_cpu else ("int4", "int8")
    split = ("int4", "int5", "int4+int2", "int4+int4") if on_cpu else plain
    tables = {node.weights["weight"][0].name for node in trace.nodes if node.kind == "embed"}
    head, found = screened_head(trace), {}

    def add(parts: list[Weight], depth: int, gated: bool, count: int = 1, **fields: bool) -> None:
        name, sensitivity = parts[0].name, max(part.sensitivity for part in parts)
        formats: tuple[str, ...] = split if name == head else plain
        if sensitivity >= Sensitivity.HIGH:
            formats = ("float32" if sensitivity is Sensitivity.EXACT else dtype,)
        widths = [math.prod(part.shape) // depth // count for part in parts]
        panels = packing.count_panels(packing.part_columns(widths, gated))
        found[name] = Candidate(
            parts=parts, depth=depth, panels=panels, count=count, formats=formats, **fields
        )

    for node in trace.nodes:
        if node.kind in ("linear", "embed"):
            parts = node.weights["weight"]
            depth = node.inputs["x"].width if node.kind == "linear" else node.width
            add(parts, depth, bool(node.attributes.get("gated")), is_table=parts[0].name in tables)
        elif node.kind == "experts":
            (gate,), (up,), (down,) = (node.weights[part] for part in ("gate", "up", "down"))
            count, inner, hidden = gate.shape
            add([gate, up], hidden, True, count)
            add([down], inner, False, count, shares_inputs=False)
    return list(found.values())


def spend(
    bits: float, candidates: Sequence[Candidate], costs: Mapping[str, float] | None = None
) -> Budget:
    """Starts from the narrowest formats, and takes the best widening that fits until none does.

    `costs` are sensitivity.py's. Without them, every weight is taken to matter alike.
    """
    weights = sum(candidate.weights for candidate in candidates)
    sizes = {c.name: {format: c.size_bytes(format) for format in c.formats} for c in candidates}
    cost = costs or {candidate.name: candidate.weights for candidate in candidates}
    formats = {candidate.name: candidate.formats[0] for candidate in candidates}
    spent, limit = sum(sizes[name][format] for name, format in formats.items()), bits * weights / 8
    if spent > limit:
        least = math.ceil(800 * spent / weights) / 100
        way_out = (
            f"raise it to {least} or more" if least <= MAX_BITS else "use quantization.weights"
        )
        raise RecipeError(
            f"quantization.bits is {bits:g}, and this model's matrices take {least} bits a weight "
            f"at their narrowest, scales and padding included; {way_out}"
        )
    while widenings := [
        (cost[name] * (ERRORS[now] - ERRORS[format]) / extra, extra, name, format)
        for name, now in formats.items()
        for format, size in sizes[name].items()
        if 0 < (extra := size - sizes[name][now]) <= limit - spent and ERRORS[format] < ERRORS[now]
    ]:
        _, extra, name, format = max(widenings)
        formats[name] = format
        spent += extra
    kl = sum(cost[name] * ERRORS.get(format, 0) for name, format in formats.items())
    counts: Counter[Any] = Counter()
    for candidate in candidates:
        counts[formats[candidate.name]] += candidate.weights
    order = sorted(counts, key=lambda format: -ERRORS.get(format, 0))
    return Budget(
        bits=bits,
        mean_bits=round(8 * spent / weights, 3),
        estimated_kl=float(f"{kl:.3g}") if costs else None,
        formats=formats,
        shares={format: float(f"{counts[format] / weights:.3g}") for format in order},
    )


def report(budget: Budget) -> list[str]:
    """What a compile says of its choices."""
    notes = [
        f"The weights have {budget.mean_bits:.2f} bits each: {format_shares(budget.shares)}. "
        f"Calibration estimates a mean KL of {budget.estimated_kl:.2g}"
    ]
    if (budget.estimated_kl or 0) > LARGE_KL:
        notes.append(
            "Warning: that error is large, and replies will often differ from the checkpoint's; "
            "raise quantization.bits, and compare with `rbln verify`"
        )
    return notes
