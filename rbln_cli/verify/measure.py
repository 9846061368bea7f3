"""How far two sets of logits are apart, and how far they may be."""

import numpy as np
from msgspec import Struct

from rbln_cli.artifact.manifest import Manifest
from rbln_cli.engine.job import Floats

# What each rounding may add: mean KL, and relative error. Each is a few times what real weights
# show (docs/performance.md), and far below what a wrong mask, scale or tensor gives.
ALLOWANCES = {
    "float32": (1e-6, 1e-3),
    "float16": (1e-4, 0.01),
    "bfloat16": (2e-3, 0.06),
    "int8": (0.02, 0.25),
    "int4": (0.2, 0.6),
    "fp8": (0.05, 0.25),
}


class Limits(Struct, frozen=True):
    mean_kl: float
    relative_error: float | None


class Case(Struct, frozen=True):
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


def limits_for(manifest: Manifest, stored_dtype: str, reference_dtype: str) -> Limits:
    """Weights kept in the checkpoint's own format lose nothing."""
    formats = {module.format for module in manifest.modules.values()} - {stored_dtype}
    formats |= {
        "float32",
        reference_dtype,
        *([manifest.decoder.cache_format] if manifest.decoder else ()),
    }
    exact = all(module.format == "float32" for module in manifest.modules.values())
    if manifest.target == "npu" or (manifest.target == "cuda" and not exact):  # computed in 16 bits
        formats.add("bfloat16")
    mean_kl, relative_error = np.sum([ALLOWANCES[format] for format in formats], axis=0).tolist()
    return Limits(mean_kl, relative_error)


def compare(
    name: str, ours: Floats, theirs: Floats, limits: Limits, fault: str | None = None
) -> Case:
    """Both are [positions, vocab_size]."""
    with np.errstate(all="ignore"):
        rows = np.array([_distances(a, b) for a, b in zip(ours, theirs, strict=True)])
    rows = np.nan_to_num(rows, nan=1e30, posinf=1e30)
    largest, relative = rows[:, :2].max(axis=0).tolist()
    mean_kl, agreement = rows[:, 2:].mean(axis=0).tolist()
    if mean_kl > limits.mean_kl:
        fault = fault or f"mean KL {mean_kl:.2g} is above {limits.mean_kl:.2g}"
    if limits.relative_error is not None and relative > limits.relative_error:
        fault = fault or f"relative error {relative:.2g} is above {limits.relative_error:.2g}"
    return Case(name, fault is None, len(rows), largest, relative, mean_kl, agreement, fault)


def compare_values(
    name: str, ours: Floats, theirs: Floats, limits: Limits, fault: str | None
) -> Case:
    """For what is not logits. Both are [rows, width], and the error is over all of them."""
    errors = np.nan_to_num(ours.astype(np.float64) - theirs, nan=1e30, posinf=1e30, neginf=1e30)
    relative = float(np.sqrt(np.mean(errors**2)) / max(float(theirs.std()), 1e-30))
    if limits.relative_error is not None and relative > limits.relative_error:
        fault = fault or f"relative error {relative:.2g} is above {limits.relative_error:.2g}"
    return Case(
        name, fault is None, len(ours), float(np.abs(errors).max()), relative, None, None, fault
    )


def _distances(ours: Floats, theirs: Floats) -> tuple[float, float, float, float]:
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    log_a, log_b = (x - x.max() - np.log(np.exp(x - x.max()).sum()) for x in (a, b))
    kl = np.maximum(0, (np.exp(log_b) * (log_b - log_a)).sum())
    return np.abs(a - b).max(), (a - b).std() / max(b.std(), 1e-30), kl, a.argmax() == b.argmax()
