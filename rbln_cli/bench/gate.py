"""Compares a benchmark with an earlier one, for CI."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rbln_cli.bench.sweep import Result
from rbln_cli.errors import RblnError
from rbln_cli.textfile import read_json


class _Earlier(msgspec.Struct):
    batch_size: int
    prompt_tokens: int
    new_tokens: int
    depth: int = 0
    image_tokens: int = 0
    adapter: str | None = None
    prefill_tokens_per_s: float | None = None
    decode_tokens_per_s: float | None = None
    vision_ms: float | None = None


@dataclass(frozen=True)
class Change:
    case: str
    figure: str
    before: float
    now: float
    slower_percent: float  # the share of its speed that was lost


class Baseline:
    def __init__(self, path: Path) -> None:
        self._path, record = path, read_json(path, 1 << 26)
        self.machine = record["machine"] if isinstance(record.get("machine"), dict) else {}
        try:
            results = msgspec.convert(record.get("results"), list[_Earlier], strict=False)
        except msgspec.ValidationError as fault:
            raise RblnError(f"{path} is not the output of `rbln bench --json`: {fault}") from None
        self._results = {describe_case(result): result for result in results}

    def compare(self, results: Sequence[Result]) -> list[Change]:
        """A case with nothing to compare it to is an error: a gate must not pass by default."""
        changes = []
        for result in results:
            case, earlier = describe_case(result), self._results.get(describe_case(result))
            found = []
            for figure in ("prefill_tokens_per_s", "decode_tokens_per_s", "vision_ms"):
                if (before := getattr(earlier, figure, None)) and (now := getattr(result, figure)):
                    kept = before / now if figure.endswith("_ms") else now / before
                    found.append(Change(case, figure, before, now, 100 * (1 - kept)))
            if not found:
                raise RblnError(
                    f"{self._path} has no figures for {case}; run with the flags that made it, or "
                    "save a new one with --json"
                )
            changes += found
        return changes


def describe_case(result: Any) -> str:
    optional = {
        "depth": result.depth,
        "image tokens": result.image_tokens,
        "adapter": result.adapter,
    }
    parts = {"batch": result.batch_size, "prompt": result.prompt_tokens, "new": result.new_tokens}
    return ", ".join(f"{name} {value}" for name, value in (parts | optional).items() if value)
