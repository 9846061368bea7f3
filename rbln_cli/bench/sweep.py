"""The cases of a benchmark, and how one is timed.

Prompts are fresh random ids, so no cache can help, and replies ignore the end token. Sampling and
detokenizing are inside the timings.
"""

import itertools
import statistics
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import Struct

from rbln_cli import platform
from rbln_cli.engine.reply import Reply
from rbln_cli.errors import RblnError
from rbln_cli.prompt.images.loading import ImageInput
from rbln_cli.tasks.base.model import LoadedModel
from rbln_cli.tasks.chat import Model
from rbln_cli.units import ceil_div

PROMPT_TOKENS, NEW_TOKENS, REPEATS = 512, 128, 3


@dataclass(frozen=True)
class Case:
    batch_size: int
    prompt_tokens: int
    new_tokens: int
    depth: int = 0  # tokens already in each context, which are not timed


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


def sweeps(model: LoadedModel[Any], asked: Mapping[str, Sequence[int] | None]) -> dict[str, Any]:
    """Flags beat the recipe's `bench:`."""
    return model.manifest.recipe.get("bench", {}) | {k: v for k, v in asked.items() if v}


def combinations(*lists: Sequence[int]) -> list[Case]:
    return [Case(*values) for values in itertools.product(*map(dict.fromkeys, lists))]


class Timed(ABC):
    """One case, ready to be timed again and again."""

    model: LoadedModel[Any]
    case: Case
    _adapter: str | None
    _image_tokens: int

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
            found = values(name)
            return (max(found) - min(found)) / 2 / statistics.median(found) if found else None

        medians: Any = {
            n: statistics.median(values(n)) if values(n) else None for n in Sample.__struct_fields__
        }
        return Result(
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


def plan_cases(model: Model, asked: Mapping[str, Sequence[int] | None]) -> list[Case]:
    """Defaults shrink to fit the context."""
    decoder = model.decoder
    given = sweeps(model, asked)
    depths = given.get("depth") or [0]
    room = max(2, decoder.max_seq_len - max(depths))
    prompts = given.get("prompt_tokens")
    news = given.get("new_tokens") or [
        max(1, min(NEW_TOKENS, room - max(prompts or [room - room // 4])))
    ]
    prompts = prompts or [max(1, min(PROMPT_TOKENS, room - max(news)))]
    cases = combinations(given.get("batch_sizes") or [1], prompts, news, depths)
    for case in cases:
        _check(model, case)
    return cases


def _check(model: Model, case: Case) -> None:
    decoder = model.decoder
    if case.batch_size > decoder.batch_size:
        raise RblnError(
            f"batch size {case.batch_size} is above this artifact's {decoder.batch_size}; compile "
            f"it with --set batch_size={case.batch_size}"
        )
    if (length := case.depth + case.prompt_tokens + case.new_tokens) > decoder.max_seq_len:
        raise RblnError(
            f"depth {case.depth}, {case.prompt_tokens} prompt tokens and {case.new_tokens} new "
            f"ones make {length}, and max_seq_len is {decoder.max_seq_len}; ask for fewer"
        )


class Bench(Timed):
    model: Model

    def __init__(
        self,
        model: Model,
        case: Case,
        images: Sequence[ImageInput] = (),
        adapter: str | None = None,
    ) -> None:
        """With images, a prompt is the template's around them, filled up to `prompt_tokens`."""
        self.model, self._images, self._adapter = model, images, adapter
        self._random = np.random.default_rng()
        opening = model.build_prompt("", images=images) if images else None
        self._opening = opening.token_ids if opening else []
        self._image_tokens = opening.image_tokens if opening else 0
        if images and case.depth:
            raise RblnError("--depth keeps a context in the cache and --image must not; use one")
        length = max(case.prompt_tokens, len(self._opening))
        self.case = Case(case.batch_size, length, case.new_tokens, case.depth)
        _check(model, self.case)
        self._contexts = [self._ids(case.depth) for _ in range(case.batch_size)]

    def _ids(self, count: int) -> list[int]:
        manifest = self.model.manifest
        ids = self._random.integers(self.model.decoder.vocab_size, size=count)
        return (
            np.where(ids == manifest.vision.image_token_id, 0, ids).tolist()
            if manifest.vision
            else ids.tolist()
        )

    def _submit(self, ids: list[int], new_tokens: int, **more: Any) -> Reply:
        fields: dict[str, Any] = {
            "prompt_token_ids": ids,
            "max_new_tokens": new_tokens,
            "adapter": self._adapter,
        }
        fields |= more | {"ignore_eos": True, "stop": (), "speculate": False}
        reply = self.model.prepare(self.model.parse(fields))
        reply.use_caches = self.case.depth > 0
        self.model.submit(reply)
        return reply

    def sample(self, new_tokens: int | None = None) -> Sample:
        model, case = self.model, self.case
        new_tokens = new_tokens or case.new_tokens
        for context in filter(None, self._contexts):
            model.finish(self._submit(context, 1))
        # The first replies decode while later prompts are read. They get tokens to spare, so that
        # the batch stays full for as long as the last one is timed.
        chunks = ceil_div(case.prompt_tokens, model.decoder.prefill_chunk_size) + 1
        replies = [
            self._submit(
                context + self._opening + self._ids(case.prompt_tokens - len(self._opening)),
                new_tokens
                + (case.batch_size - 1 - row) * (1 << 20 if self._images else 2 * chunks),
                images=self._images,
            )
            for row, context in enumerate(self._contexts)
        ]
        try:
            while not all(reply.token_ids or reply.finished for reply in replies):
                model.step()
            before = sum(len(reply.token_ids) for reply in replies)
            last = max(replies, key=lambda reply: reply.first_token_at)
            while len(last.token_ids) < new_tokens and not last.finished:
                model.step()
        finally:
            for reply in replies:
                model.abandon(reply)
        records = [reply.completion() for reply in replies]
        vision = sum(reply.vision_seconds for reply in replies)
        reading = last.first_token_at - replies[0].started - vision
        writing = max(reply.last_token_at for reply in replies) - last.first_token_at
        written = sum(len(reply.token_ids) for reply in replies) - before
        return Sample(
            prefill_tokens_per_s=sum(r.usage.prompt_tokens - r.usage.cached_tokens for r in records)
            / reading,
            decode_tokens_per_s=written / writing if written else None,
            ttft_ms=statistics.median(record.timings.ttft_ms for record in records),
            tpot_ms=1000 * writing / (len(last.token_ids) - 1) if len(last.token_ids) > 1 else None,
            vision_ms=1000 * vision / len(replies),
        )
