"""Times the tasks other than chat, on random ids and on images."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rbln_cli.bench import sweep
from rbln_cli.bench.sweep import Case, Sample, Timed
from rbln_cli.errors import RblnError, RequestError
from rbln_cli.prompt.images.loading import ImageInput, load_pages
from rbln_cli.prompt.record import TextInput
from rbln_cli.tasks.base.encoder import EncoderModel, EncoderOnlyModel

PHOTO_SHAPE = (480, 640, 3)


def plan_cases(
    model: EncoderModel[Any, Any], asked: Mapping[str, Sequence[int] | None]
) -> list[Case]:
    text, decoder, given = model.manifest.text, model.manifest.decoder, sweep.sweeps(model, asked)
    for key, suits in (("prompt_tokens", text), ("new_tokens", decoder), ("depth", False)):
        if any(given.get(key) or ()) and not suits:
            flag = key.replace("_", "-")
            raise RblnError(f"--{flag} does not suit the task {model.manifest.task}; drop it")
    limits = {"prompt_tokens": text.max_seq_len if text else 0}
    limits["new_tokens"] = decoder.max_seq_len - 1 if decoder else 0
    lengths = []
    for (key, limit), default in zip(
        limits.items(), (sweep.PROMPT_TOKENS, sweep.NEW_TOKENS), strict=True
    ):
        lengths.append(given.get(key) or [min(default, limit)])
        if max(lengths[-1]) > limit:
            raise RblnError(
                f"{key} {max(lengths[-1])} is past this artifact's {limit}; ask for fewer"
            )
    return sweep.combinations(given.get("batch_sizes") or [1], *lengths)


class ReadingBench(Timed):
    """A batch is so many texts; with images, or with no text model, so many of each image."""

    model: EncoderModel[Any, Any]

    def __init__(
        self,
        model: EncoderModel[Any, Any],
        case: Case,
        images: Sequence[ImageInput] = (),
        adapter: str | None = None,
    ) -> None:
        self.model, self.case, self._adapter = model, case, adapter
        self._random, manifest = np.random.default_rng(), model.manifest
        if not images and not manifest.text:
            images = [self._random.integers(256, size=PHOTO_SHAPE, dtype=np.uint8)]
        self._images = [page for image in images for page in load_pages(image)]
        model.input_builder.check_images(self._images)
        tile_tokens = manifest.vision.tokens_per_tile if manifest.vision else 0
        self._image_tokens = len(self._images) * tile_tokens

    def sample(self, new_tokens: int | None = None) -> Sample:
        text, case = self.model.manifest.text, self.case
        shape = (case.batch_size, case.prompt_tokens)
        texts = self._random.integers(text.vocab_size, size=shape).tolist() if text else []
        if isinstance(self.model, EncoderOnlyModel):
            return self._encode(self.model, texts)
        return self._summarize(texts, new_tokens or case.new_tokens)

    def _encode(self, model: EncoderOnlyModel, texts: list[list[int]]) -> Sample:
        lora, images = model.adapters.find(self._adapter), self._images * self.case.batch_size
        started = time.perf_counter()
        model.encode_texts([TextInput(ids, wanted=[0]) for ids in texts], lora)
        reading = time.perf_counter() - started
        for image in images:
            model.encode(image=image, adapter=self._adapter)
        seconds = time.perf_counter() - started
        patches = self._image_tokens * self.case.batch_size
        return Sample(
            prefill_tokens_per_s=sum(map(len, texts)) / reading if texts else patches / seconds,
            decode_tokens_per_s=None,
            ttft_ms=1000 * seconds,
            tpot_ms=None,
            vision_ms=1000 * (seconds - reading) / len(images) if images else 0.0,
            inputs_per_s=self.case.batch_size / seconds,
        )

    def _summarize(self, texts: list[list[int]], new_tokens: int) -> Sample:
        if len(texts) > (slots := self.model.runner.slots):
            raise RblnError(
                f"batch size {len(texts)} is above this artifact's {slots}; compile it with --set "
                f"batch_size={len(texts)}"
            )
        started = time.perf_counter()
        requests = [{"prompt_token_ids": ids, "adapter": self._adapter} for ids in texts]
        results: list[Any] = list(
            self.model.run_batch(requests, max_new_tokens=new_tokens, ignore_eos=True)
        )
        seconds = time.perf_counter() - started
        if faults := [result for result in results if isinstance(result, RequestError)]:
            raise faults[0]
        firsts = [result.timings.ttft_ms for result in results]
        reading = max(firsts) / 1000
        step = (seconds - reading) / (new_tokens - 1) if new_tokens > 1 else None
        return Sample(
            prefill_tokens_per_s=sum(map(len, texts)) / reading,
            decode_tokens_per_s=step and len(texts) / step,
            ttft_ms=statistics.median(firsts),
            tpot_ms=step and 1000 * step,
            vision_ms=0.0,
            inputs_per_s=len(texts) / seconds,
        )
