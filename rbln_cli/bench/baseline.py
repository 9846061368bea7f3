"""Compares a benchmark with an earlier one, for CI."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rbln_cli.bench.base import Result
from rbln_cli.errors import RblnError
from rbln_cli.textfile import read_json

FIGURES = ("prefill_tokens_per_s", "decode_tokens_per_s", "vision_ms", "step_ms", "vae_ms")
_SAVE_AGAIN = "run with the flags that made it, or save a new one with --json"


class _SavedResult(msgspec.Struct):
    batch_size: int
    prompt_tokens: int
    new_tokens: int
    depth: int = 0
    image_tokens: int = 0
    adapter: str | None = None
    prefill_tokens_per_s: float | None = None
    decode_tokens_per_s: float | None = None
    vision_ms: float | None = None
    steps: int = 0
    step_ms: float | None = None
    vae_ms: float | None = None


@dataclass(frozen=True)
class Change:
    case: str
    figure: str
    before: float
    now: float
    slower_percent: float  # the share of its speed that was lost


class Baseline:
    def __init__(self, path: Path) -> None:
        self._path = path
        record = read_json(path, 1 << 26)
        self.machine = record["machine"] if isinstance(record.get("machine"), dict) else {}
        try:
            results = msgspec.convert(record.get("results"), list[_SavedResult], strict=False)
        except msgspec.ValidationError as error:
            raise RblnError(f"{path} is not the output of `rbln bench --json`: {error}") from None
        self._results = results
        for result in results:
            for figure in FIGURES:
                if not 0 <= (value := getattr(result, figure) or 0) < math.inf:
                    raise RblnError(
                        f"{path} has {value} for {figure} at {describe_case(result)}, which no run "
                        "can be compared with; save a new one with --json"
                    )

    def compare(self, results: Sequence[Result]) -> list[Change]:
        """A figure with nothing to compare it to is an error: a gate must not pass by default."""
        changes: list[Change] = []
        for result in results:
            case = describe_case(result)
            matches = [saved for saved in self._results if describe_case(saved) == case]
            if not matches:
                raise RblnError(f"{self._path} has no figures for {case}; {_SAVE_AGAIN}")
            for saved in matches:
                changes += self._changes(case, saved, result)
        return changes

    def _changes(self, case: str, saved: _SavedResult, result: Result) -> Iterator[Change]:
        for figure in FIGURES:
            before, now = getattr(saved, figure), getattr(result, figure, None)
            if now and not before:
                raise RblnError(f"{self._path} has no {figure} for {case}; {_SAVE_AGAIN}")
            if before and not (now and math.isfinite(now)):
                raise RblnError(
                    f"{self._path} has {figure} for {case}, and this run does not; {_SAVE_AGAIN}"
                )
            if before and now:
                speed_ratio = before / now if figure.endswith("_ms") else now / before
                yield Change(case, figure, before, now, 100 * (1 - speed_ratio))


def describe_case(result: Result | _SavedResult) -> str:
    parts = {
        "batch": result.batch_size,
        "prompt": result.prompt_tokens,
        "new": result.new_tokens,
        "depth": result.depth,
        "steps": getattr(result, "steps", 0),
        "image tokens": result.image_tokens,
        "adapter": result.adapter,
    }
    return ", ".join(f"{name} {value}" for name, value in parts.items() if value)
