"""The cases of a benchmark, the records of its results, and the base class that times a case."""

import itertools
import statistics
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from msgspec import Struct

from rbln_cli import platform
from rbln_cli.errors import RblnError
from rbln_cli.prompt.images.loading import ImageInput
from rbln_cli.tasks.base.model import LoadedModel

PROMPT_TOKENS, NEW_TOKENS = 512, 128
ModelT = TypeVar("ModelT", bound=LoadedModel[Any])
Sweep = Mapping[str, Sequence[int] | None]  # the values to try, by their key under `bench:`


@dataclass(frozen=True)
class Case:
    batch_size: int
    prompt_tokens: int
    new_tokens: int
    depth: int = 0  # tokens already in each context, which are not timed

    @staticmethod
    def combinations(*lists: Sequence[int]) -> "list[Case]":
        return [Case(*values) for values in itertools.product(*map(dict.fromkeys, lists))]

    def check_batch_size(self, limit: int) -> None:
        if (size := self.batch_size) > limit:
            advice = f"compile it with --set batch_size={size}"
            raise RblnError(f"batch size {size} is above this artifact's {limit}; {advice}")


class Sample(Struct, frozen=True, kw_only=True):
    """Rates are summed over the batch. A reply of one token has no decode figures."""

    prefill_tokens_per_s: float
    decode_tokens_per_s: float | None
    ttft_ms: float
    tpot_ms: float | None
    vision_ms: float
    inputs_per_s: float | None = None  # for the tasks other than chat


class Result(Sample, frozen=True, kw_only=True):
    """The medians of its samples."""

    batch_size: int
    prompt_tokens: int
    new_tokens: int
    depth: int
    image_tokens: int
    adapter: str | None
    prefill_spread: float  # half the samples' range, over their median
    decode_spread: float | None
    peak_rss_bytes: int
    samples: list[Sample]
    bandwidth_share: float | None = None


class Bench(ABC, Generic[ModelT]):
    """One case, ready to be timed repeatedly."""

    result_class: type[Result] = Result

    def __init__(
        self,
        model: ModelT,
        case: Case,
        images: Sequence[ImageInput] = (),
        adapter: str | None = None,
    ) -> None:
        self.model, self.case, self._adapter = model, case, adapter
        self._random = np.random.default_rng()
        self._image_tokens = 0
        self._set_up(images)

    @abstractmethod
    def _set_up(self, images: Sequence[ImageInput]) -> None: ...

    @abstractmethod
    def sample(self, new_tokens: int | None = None) -> Sample: ...

    def warm_up(self) -> None:
        """Brings the weights in from disk, and touches the pages that such a prompt uses."""
        platform.reset_peak_memory()
        self.sample(min(self.case.new_tokens, 4))

    def result(self, samples: list[Sample], peak_bytes: int, share: float | None) -> Result:
        def values(name: str) -> list[float]:
            return [value for sample in samples if (value := getattr(sample, name)) is not None]

        def spread(name: str) -> Any:
            rates = values(name)
            return (max(rates) - min(rates)) / 2 / statistics.median(rates) if rates else None

        medians: Any = {name: median(values(name)) for name in samples[0].__struct_fields__}
        return self.result_class(
            **medians,
            **vars(self.case),
            image_tokens=self._image_tokens,
            adapter=self._adapter,
            prefill_spread=spread("prefill_tokens_per_s"),
            decode_spread=spread("decode_tokens_per_s"),
            peak_rss_bytes=peak_bytes,
            samples=samples,
            bandwidth_share=share,
        )


def median(values: list[float]) -> float | None:
    return statistics.median(values) if values else None


def unsuited(key: str, task: str) -> RblnError:
    """The error for a flag of `rbln bench` that this task has no use for."""
    return RblnError(f"--{key.replace('_', '-')} does not suit the task {task}; drop it")
