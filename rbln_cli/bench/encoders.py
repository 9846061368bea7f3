"""Times the tasks other than chat, on random ids and on images."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from rbln_cli.bench.base import NEW_TOKENS, PROMPT_TOKENS, Bench, Case, Sample, Sweep, unsuited
from rbln_cli.errors import RblnError, RequestError
from rbln_cli.prompt.images.loading import ImageInput, load_pages
from rbln_cli.prompt.inputs import TextInput
from rbln_cli.tasks.base.encoder import EncoderModel, EncoderOnlyModel

PHOTO_SHAPE = (480, 640, 3)


def plan_cases(model: EncoderModel[Any, Any], sweep: Sweep) -> list[Case]:
    text, decoder = model.manifest.text, model.manifest.decoder
    for key, applies in (("prompt_tokens", text), ("new_tokens", decoder), ("depth", False)):
        if any(sweep.get(key) or ()) and not applies:
            raise unsuited(key, model.task.name)

    def lengths(key: str, default: int, limit: int) -> Sequence[int]:
        values = sweep.get(key) or [min(default, limit)]
        if max(values) > limit:
            raise RblnError(f"{key} {max(values)} is past this artifact's {limit}; ask for fewer")
        return values

    prompt_tokens = lengths("prompt_tokens", PROMPT_TOKENS, text.max_seq_len if text else 0)
    new_tokens = lengths("new_tokens", NEW_TOKENS, decoder.max_seq_len - 1 if decoder else 0)
    return Case.combinations(sweep.get("batch_sizes") or [1], prompt_tokens, new_tokens)


class EncoderBench(Bench[EncoderModel[Any, Any]]):
    """A batch is `batch_size` texts, and that many copies of each image."""

    def _set_up(self, images: Sequence[ImageInput]) -> None:
        manifest = self.model.manifest
        if not images and not manifest.text:
            images = [self._random.integers(256, size=PHOTO_SHAPE, dtype=np.uint8)]
        self._images = [page for image in images for page in load_pages(image)]
        self.model.input_builder.check_images(self._images)
        if manifest.vision:
            self._image_tokens = len(self._images) * manifest.vision.tokens_per_tile

    def sample(self, new_tokens: int | None = None) -> Sample:
        text, case = self.model.manifest.text, self.case
        shape = (case.batch_size, case.prompt_tokens)
        texts = self._random.integers(text.vocab_size, size=shape).tolist() if text else []
        if isinstance(self.model, EncoderOnlyModel):
            return self._encode(self.model, texts)
        return self._summarize(texts, new_tokens or case.new_tokens)

    def _encode(self, model: EncoderOnlyModel, texts: list[list[int]]) -> Sample:
        lora = model.adapters.find(self._adapter)
        images = self._images * self.case.batch_size
        started = time.perf_counter()
        model.encode_texts([TextInput(ids, wanted=[0]) for ids in texts], lora)
        prefill_s = time.perf_counter() - started
        for image in images:
            model.encode(image=image, adapter=self._adapter)
        seconds = time.perf_counter() - started
        patches = self._image_tokens * self.case.batch_size
        return Sample(
            prefill_tokens_per_s=sum(map(len, texts)) / prefill_s if texts else patches / seconds,
            decode_tokens_per_s=None,
            ttft_ms=1000 * seconds,
            tpot_ms=None,
            vision_ms=1000 * (seconds - prefill_s) / len(images) if images else 0.0,
            inputs_per_s=self.case.batch_size / seconds,
        )

    def _summarize(self, texts: list[list[int]], new_tokens: int) -> Sample:
        self.case.check_batch_size(self.model.runner.slots)
        started = time.perf_counter()
        requests = [{"prompt_token_ids": ids, "adapter": self._adapter} for ids in texts]
        batch = self.model.run_batch(requests, max_new_tokens=new_tokens, ignore_eos=True)
        results: list[Any] = list(batch)
        seconds = time.perf_counter() - started
        for result in results:
            if isinstance(result, RequestError):
                raise result
        ttfts_ms = [result.timings.ttft_ms for result in results]
        prefill_s = max(ttfts_ms) / 1000
        step_s = (seconds - prefill_s) / (new_tokens - 1) if new_tokens > 1 else None
        return Sample(
            prefill_tokens_per_s=sum(map(len, texts)) / prefill_s,
            decode_tokens_per_s=step_s and len(texts) / step_s,
            ttft_ms=statistics.median(ttfts_ms),
            tpot_ms=step_s and 1000 * step_s,
            vision_ms=0.0,
            inputs_per_s=len(texts) / seconds,
        )
