"""Times the task text-to-image: a whole image, and within it the prompt, a step and the VAE."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from rbln_cli.bench.base import Bench, Case, Result, Sample, Sweep, unsuited
from rbln_cli.prompt.images.loading import ImageInput
from rbln_cli.tasks.text_to_image import ImageGenerator

STEPS = 4  # at most, by default: every step takes as long
PROMPT = "a lighthouse at dusk"


@dataclass(frozen=True)
class ImageCase(Case):
    steps: int = STEPS


class ImageSample(Sample, frozen=True, kw_only=True):
    """`ttft_ms` is the time of the whole image."""

    step_ms: float  # at the artifact's own guidance scale
    vae_ms: float


class ImageResult(Result, frozen=True, kw_only=True):
    steps: int
    step_ms: float
    vae_ms: float


def plan_cases(model: ImageGenerator, sweep: Sweep) -> list[Case]:
    for key in ("prompt_tokens", "new_tokens", "batch_sizes", "depth"):
        if sweep.get(key):
            raise unsuited(key, model.task.name)
    steps = sweep.get("steps") or [min(STEPS, model.diffusion.steps)]
    return [ImageCase(1, model.diffusion.prompt_tokens, 0, steps=n) for n in dict.fromkeys(steps)]


class ImageBench(Bench[ImageGenerator]):
    result_class = ImageResult
    case: ImageCase

    def _set_up(self, images: Sequence[ImageInput]) -> None:
        if images:
            raise unsuited("image", self.model.task.name)
        fields = {"prompt": PROMPT, "steps": self.case.steps, "adapter": self._adapter}
        self._settings = self.model.settings(self.model.parse(fields))

    def sample(self, new_tokens: int | None = None) -> Sample:
        model, started = self.model, time.perf_counter()
        conditions = model.conditions(self._settings, truncate=True)
        encoded = time.perf_counter()
        latents = model.denoise(self._settings, conditions)
        denoised = time.perf_counter()
        model.decode(latents)
        ended = time.perf_counter()
        tokens = self.case.prompt_tokens * sum(bool(each.states.any()) for each in conditions)
        return ImageSample(
            prefill_tokens_per_s=tokens / (encoded - started),
            decode_tokens_per_s=None,
            ttft_ms=1000 * (ended - started),
            tpot_ms=None,
            vision_ms=0.0,
            inputs_per_s=1 / (ended - started),
            step_ms=1000 * (denoised - encoded) / self.case.steps,
            vae_ms=1000 * (ended - denoised),
        )
