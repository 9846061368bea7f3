"""The task text-to-image: a diffusion pipeline generates the image that a prompt describes."""

import io
import itertools
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rbln_cli.artifact.manifest import SCHEDULER
from rbln_cli.engine.job import Floats
from rbln_cli.engine.protocols import Condition, Diffuser
from rbln_cli.errors import RequestError, require_extra
from rbln_cli.prompt.clip_prompts import ClipPrompts
from rbln_cli.tasks.base.encoder import EncoderModel, Record
from rbln_cli.tasks.base.model import BatchItem, result_or_error
from rbln_cli.tasks.base.request import TaskRequest
from rbln_cli.tasks.base.task import CardExample, Display, InputNames, Task
from rbln_cli.textfile import is_valid, parse_json, user_path

if TYPE_CHECKING:
    from PIL import Image

SEEDS = range(1 << 64)  # those of torch's generator
RANDOM_SEEDS = 1 << 32  # so that one survives JavaScript and a spreadsheet
NAME_CHARACTERS = 48  # of a prompt, in the name of its image


class ImageSettings(NamedTuple):
    """All that decides an image, with the defaults filled in. Its PNG records them."""

    prompt: str
    negative_prompt: str | None
    seed: int
    steps: int
    guidance_scale: float


class ImageGenerator(EncoderModel[Diffuser, Record]):
    def _open(self) -> None:
        require_extra("diffusers", "The task text-to-image", "diffusers")
        assert self.manifest.diffusion
        self.diffusion = diffusion = self.manifest.diffusion
        self.prompts = {
            role: ClipPrompts(self.artifact, role, diffusion.prompt_tokens, encoder.vocab_size)
            for role, encoder in diffusion.text_encoders.items()
        }
        try:
            self.scheduler_config = parse_json(self.artifact.text(SCHEDULER), "it", RequestError)
        except RequestError as error:
            raise self.artifact.damaged(SCHEDULER, error) from None

    def generate_image(
        self,
        prompt: str,
        *,
        negative_prompt: str | None = None,
        steps: int | None = None,
        guidance_scale: float | None = None,
        seed: int | None = None,
        truncate: bool = False,
    ) -> "Image.Image":
        """A setting that is left out is the recipe's, or else the pipeline's; a seed is drawn at
        random. The image's `info` holds them all."""
        fields = {"prompt": prompt, "negative_prompt": negative_prompt, "steps": steps}
        more = {"guidance_scale": guidance_scale, "seed": seed, "truncate": truncate}
        request = self.parse(fields | more)
        return self.render(self.settings(request), request.truncate)

    def run_requests(self, requests: Iterable[BatchItem]) -> Iterator[Record | RequestError]:
        written: set[Path] = set()
        for item in requests:
            if isinstance(item, TaskRequest):
                yield result_or_error(self._write_image, item, written)
            elif item is not None:
                yield item

    def settings(self, request: TaskRequest) -> ImageSettings:
        self._require(request.prompt is not None, "a prompt")
        self.adapters.find(request.adapter)
        recipe, scale = self.recipe_generation, request.guidance_scale
        scale = self.diffusion.guidance_scale if scale is None else scale
        seed = next(
            seed
            for seed in (request.sampling.seed, recipe.seed, secrets.randbelow(RANDOM_SEEDS))
            if seed is not None
        )
        if seed not in SEEDS:
            raise RequestError(
                f"seed must be from 0 to {SEEDS[-1]}, not {seed}; leave it out for a random one"
            )
        negative = (
            recipe.negative_prompt if request.negative_prompt is None else request.negative_prompt
        )
        if negative and not is_valid(negative):  # even one with no effect is recorded in the PNG
            raise RequestError("the negative prompt is not valid Unicode; save or pass it as UTF-8")
        if negative and not self.diffusion.is_guided(scale):
            cause = (
                "in this model" if self.diffusion.guidance_size else "unless guidance is above 1"
            )
            self.progress.note(f"The negative prompt has no effect {cause}")
        steps = request.steps or self.diffusion.steps
        return ImageSettings(request.prompt or "", negative, seed, steps, scale)

    def conditions(self, settings: ImageSettings, truncate: bool) -> list[Condition]:
        """The negative prompt's comes first, if the image is guided."""
        prompt = self._encode(settings.prompt, "prompt", truncate)
        if not self.diffusion.is_guided(settings.guidance_scale):
            return [prompt]
        if settings.negative_prompt is None and self.diffusion.zeros_for_no_prompt:
            pooled = None if prompt.pooled is None else np.zeros_like(prompt.pooled)
            return [Condition(np.zeros_like(prompt.states), pooled), prompt]
        return [self._encode(settings.negative_prompt or "", "negative prompt", truncate), prompt]

    def _encode(self, text: str, what: str, truncate: bool) -> Condition:
        parts, most_cut = [], 0
        for role, prompts in self.prompts.items():
            ids, cut = prompts.token_ids(text, what, truncate)
            parts.append(self.runner.encode_prompt(role, ids))
            most_cut = max(most_cut, cut)
        if most_cut:
            self.progress.note(f"Left out the last {most_cut:,} tokens of the {what}")
        return Condition(np.concatenate([part.states for part in parts], axis=1), parts[-1].pooled)

    def denoise(self, settings: ImageSettings, conditions: list[Condition]) -> Floats:
        from rbln_cli.engine.denoising import denoise

        return denoise(
            self.runner,
            self.diffusion,
            self.scheduler_config,
            conditions,
            settings.steps,
            settings.guidance_scale,
            settings.seed,
            self.progress,
        )

    def decode(self, latents: Floats) -> Floats:
        """[height, width, 3], from 0 to 1."""
        diffusion = self.diffusion
        if diffusion.latents_mean and diffusion.latents_std:
            mean, std = np.array([diffusion.latents_mean, diffusion.latents_std], np.float32)
            latents = latents * std[:, None, None] / diffusion.scaling_factor + mean[:, None, None]
        else:
            latents = latents / diffusion.scaling_factor
        with self.progress.task("Decoding the image"):
            pixels = self.runner.decode(latents)
        if not np.isfinite(pixels).all():
            raise RequestError(
                "the image holds NaN or infinity; lower the guidance or an adapter's scale, or "
                "compile with --set dtype=float32"
            )
        return (pixels / 2 + 0.5).clip(0, 1)

    def render(self, settings: ImageSettings, truncate: bool) -> "Image.Image":
        from PIL import Image

        with self._lock:
            pixels = self.decode(self.denoise(settings, self.conditions(settings, truncate)))
        image = Image.fromarray((255 * pixels).round().astype(np.uint8))
        image.info.update(item for item in settings._asdict().items() if item[1] is not None)
        return image

    def _write_image(self, request: TaskRequest, written: set[Path]) -> Record:
        settings = self.settings(request)
        path = None if request.output is None else _writable_path(request.output, written)
        image = self.render(settings, request.truncate)
        try:
            path = path or _new_path(settings)
            path.write_bytes(_as_png(image))
        except OSError as error:
            raise RequestError(f"cannot write {error.filename or path}: {error.strerror}") from None
        written.add(path.resolve())
        size = {"width": image.width, "height": image.height}
        return {"output": str(path), **size, "seed": settings.seed}


def _writable_path(name: str, written: set[Path]) -> Path:
    """An image may take minutes, so its file is checked first."""
    path = user_path(name, RequestError)
    if path.suffix.lower() != ".png" or not name.isprintable():
        raise RequestError(f"an image is written as PNG; name a file such as out.png, not {name!r}")
    try:
        if path.resolve() in written:
            raise RequestError(f"an earlier line has written {path}; choose another output")
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise RequestError(f"cannot write {path}; choose another output")
    except OSError as error:
        raise RequestError(f"cannot write {path}: {error.strerror}") from None
    return path


def _new_path(settings: ImageSettings) -> Path:
    """Creates a file that is named after the prompt and the seed. None is ever replaced."""
    words = "-".join(re.findall(r"\w+", settings.prompt.lower()))[:NAME_CHARACTERS].rstrip("-")
    stem = f"{words or 'image'}-{settings.seed}"
    for number in itertools.count(1):
        path = Path(f"{stem}-{number}.png" if number > 1 else f"{stem}.png")
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        break
    return path


def _as_png(image: "Image.Image") -> bytes:
    from PIL import PngImagePlugin

    text, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    for key, value in image.info.items():
        text.add_itxt(str(key), str(value))
    image.save(buffer, "PNG", pnginfo=text)
    return buffer.getvalue()


def _display(result: dict[str, Any], names: InputNames) -> Display:
    note = "Wrote an image {width} wide and {height} high, from the seed {seed}".format(**result)
    return Display(result["output"], note=note)


TASK = Task(
    name="text-to-image",
    model_class=ImageGenerator,
    method="generate_image",
    fields=("prompt", "negative_prompt", "steps", "guidance_scale", "seed", "output"),
    modules=[{"text_encoder", "unet", "vae"}, {"text_encoder", "text_encoder_2", "unet", "vae"}],
    auto_class="DiffusionPipeline",
    card=CardExample("text-to-image", '-p "a lighthouse at dusk" -o out.png'),
    columns=("output", "width", "height", "seed"),
    usage='-p "a lighthouse at dusk" -o out.png',
    stdin_field="prompt",
    stdin_advice="leave -p out to take the prompt from it",
    display=_display,
)
