"""Measures the distance between two outputs. A `fault` says why a case or a check failed."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from rbln_cli.artifact.manifest import MIXED, Budget, Manifest
from rbln_cli.engine.job import Floats

# What each rounding may add: mean KL, and relative error. Each is a few times what real weights
# show (docs/performance.md), and far below what a wrong mask, scale or tensor gives.
ALLOWANCES = {
    "float32": (1e-6, 1e-3),
    "float16": (1e-4, 0.01),
    "bfloat16": (2e-3, 0.06),
    "int8": (0.02, 0.25),
    "int6": (0.05, 0.35),
    "int5": (0.1, 0.45),
    "int4": (0.2, 0.6),
    "fp8": (0.05, 0.25),
}
_SPLIT_HEADS = {"int4+int2": "int6", "int4+int4": "int8"}
# Stands for a distance that cannot be measured. JSON has no infinity, and jq takes null to be
# less than any limit.
UNMEASURABLE = 1e30


class Limits(Struct, frozen=True):
    mean_kl: float
    relative_error: float | None


class Case(Struct, frozen=True):
    """A comparison of numbers, which may differ by rounding."""

    name: str
    ok: bool
    positions: int
    max_abs_diff: float
    # The error's size beside the logits' own spread, where that is worst. KL says little about a
    # model that is unsure of everything, as an untrained one is.
    relative_error: float
    mean_kl: float | None  # these two are for logits alone
    top1_agreement: float | None
    fault: str | None


class Check(Struct, frozen=True):
    """A comparison that must come out the same at any precision."""

    name: str
    ok: bool
    fault: str | None


def check(name: str, fault: str | None) -> Check:
    return Check(name, fault is None, fault)


def limits_for(
    manifest: Manifest, stored_dtype: str, reference_dtype: str, isa: str | None = None
) -> Limits:
    """Weights kept in the checkpoint's own format lose nothing, unless their inputs are rounded."""
    weights = {module.format for module in manifest.modules.values()}
    formats = (weights - {stored_dtype, MIXED}) | {"float32", reference_dtype}
    if manifest.decoder:
        formats.add(manifest.decoder.cache_format)
    if (
        manifest.target == "npu"
        or (manifest.target == "cuda" and weights != {"float32"})
        or (isa == "avx512bf16" and "bfloat16" in weights)
    ):
        formats.add("bfloat16")  # computed in 16 bits
    allowances = [ALLOWANCES[name] for name in sorted(formats)]
    allowances += [_allowance(m.budget) for m in manifest.modules.values() if m.budget]
    mean_kl, relative_error = np.sum(allowances, axis=0)
    return Limits(float(mean_kl), float(relative_error))


def _allowance(budget: Budget) -> tuple[float, float]:
    """The mean of its formats' allowances, over the weights."""
    each = [ALLOWANCES[_SPLIT_HEADS.get(format, format)] for format in budget.shares]
    mean_kl, relative_error = np.array([*budget.shares.values()]) @ each
    return mean_kl, relative_error


def failed(name: str, fault: str, positions: int = 1, logits: bool = False) -> Case:
    """A case whose two sides cannot be compared."""
    mean_kl, agreement = (UNMEASURABLE, 0.0) if logits else (None, None)
    return Case(name, False, positions, UNMEASURABLE, UNMEASURABLE, mean_kl, agreement, fault)


def compare(
    name: str, ours: Floats, theirs: Floats, limits: Limits, fault: str | None = None
) -> Case:
    """Both are logits, [positions, vocab_size]."""
    if cause := _incomparable(ours, theirs):
        return failed(name, cause, len(ours), logits=True)
    rows = np.array([_distances(a, b) for a, b in zip(ours, theirs, strict=True)])
    largest, relative = rows[:, :2].max(axis=0).tolist()
    mean_kl, agreement = rows[:, 2:].mean(axis=0).tolist()
    fault = fault or _above(limits, mean_kl, relative)
    return Case(name, fault is None, len(rows), largest, relative, mean_kl, agreement, fault)


def compare_values(
    name: str, ours: Floats, theirs: Floats, limits: Limits, fault: str | None = None
) -> Case:
    """For what is not logits. Both are [rows, width], and the error is over all of them."""
    if cause := _incomparable(ours, theirs):
        return failed(name, cause, len(ours))
    expected = theirs.astype(np.float64)
    errors = ours - expected
    relative = float(np.sqrt(np.mean(errors**2)) / max(expected.std(), 1e-30))
    fault = fault or _above(limits, None, relative)
    largest = float(np.abs(errors).max())
    return Case(name, fault is None, len(ours), largest, relative, None, None, fault)


def merge(name: str, windows: Sequence[Case], limits: Limits) -> Case:
    """One case for a text that was compared in windows. Its mean KL is judged as a whole, so give
    the windows `for_windows(limits)`."""
    mean_kl, agreement = mean(windows, "mean_kl"), mean(windows, "top1_agreement")
    relative = max(window.relative_error for window in windows)
    faults = (window.fault for window in windows if window.fault)
    fault = next(faults, None) or _above(limits, mean_kl, relative)
    if len(windows) > 1:
        name += f" in {len(windows)} windows"
    positions = sum(window.positions for window in windows)
    largest = max(window.max_abs_diff for window in windows)
    return Case(name, fault is None, positions, largest, relative, mean_kl, agreement, fault)


def for_windows(limits: Limits) -> Limits:
    """Without the limit on mean KL, which says little over a few positions."""
    return Limits(np.inf, limits.relative_error)


def for_steps(limits: Limits) -> Limits:
    """For a few decode steps, which are too few for a mean but must keep some limit."""
    if limits.relative_error is None:
        return Limits(10 * limits.mean_kl, None)
    return for_windows(limits)


def mean(cases: Sequence[Case], field: str) -> float | None:
    """Over the positions of the cases that have this figure."""
    cases = [case for case in cases if getattr(case, field) is not None]
    values = [getattr(case, field) for case in cases]
    weights = [case.positions for case in cases]
    return float(np.average(values, weights=weights)) if cases else None


def _incomparable(ours: Floats, theirs: Floats) -> str | None:
    if not np.isfinite(ours).all():
        return "the artifact's outputs hold NaN or infinity"
    if not np.isfinite(theirs).all():
        return "the reference's outputs hold NaN or infinity"
    if ours.shape != theirs.shape:
        return f"the outputs have the shape {ours.shape}, and the reference's {theirs.shape}"
    return None


def _above(limits: Limits, mean_kl: float | None, relative: float) -> str | None:
    if mean_kl is not None and mean_kl > limits.mean_kl:
        return f"mean KL {mean_kl:.2g} is above {limits.mean_kl:.2g}"
    if limits.relative_error is not None and relative > limits.relative_error:
        return f"relative error {relative:.2g} is above {limits.relative_error:.2g}"
    return None


def _distances(ours: Floats, theirs: Floats) -> tuple[float, float, float, float]:
    """One position's largest difference, relative error, KL and top-1 agreement."""
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    log_a, log_b = (x - x.max() - np.log(np.exp(x - x.max()).sum()) for x in (a, b))
    kl = np.maximum(0, (np.exp(log_b) * (log_b - log_a)).sum())
    return np.abs(a - b).max(), (a - b).std() / max(b.std(), 1e-30), kl, a.argmax() == b.argmax()
