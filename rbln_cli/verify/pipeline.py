"""Compares a text-to-image artifact with diffusers: each module alone, then a whole image."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import numpy as np
import torch

from rbln_cli.artifact.tensors import open_tensors
from rbln_cli.checkpoint.find import fetch_weights, open_source
from rbln_cli.checkpoint.pipeline.lora import fetch_lora, peft_role
from rbln_cli.checkpoint.pipeline.lora_names import split_name
from rbln_cli.checkpoint.pipeline.source import PipelineSource
from rbln_cli.engine import noise_schedulers
from rbln_cli.engine.job import Floats
from rbln_cli.engine.protocols import Condition
from rbln_cli.errors import RblnError, RequestError
from rbln_cli.hub import client as hub
from rbln_cli.prompt.clip_prompts import tokenizer_folder
from rbln_cli.tasks.text_to_image import ImageGenerator, ImageSettings
from rbln_cli.verify import measure
from rbln_cli.verify.measure import Case, Check, Limits
from rbln_cli.verify.originals import located

PROMPT = "A lighthouse at dusk, seen from the café's terrace! 35 mm, f/1.8"
STEPS = 3  # at most: a wrong schedule shows by then, and each step of the reference is slow
SEED = 7


def find_checkpoint(model: ImageGenerator, name: str | None) -> PipelineSource:
    recipe = model.manifest.recipe
    with located(model, name) as location:
        source = open_source(location, None, None, model.progress)
        if not isinstance(source, PipelineSource):
            raise RblnError(f"{location.name} is not a pipeline; name this one's with --source")
        if recipe.get("variant") in source.variants:
            source.variant = recipe["variant"]
        source = fetch_weights(source, model.progress)
    assert isinstance(source, PipelineSource)
    if source.architecture != model.manifest.architecture:
        raise RblnError(f"{source.name} is not this artifact's model; name its own with --source")
    return source


def load_reference(
    model: ImageGenerator, source: PipelineSource, dtype: str, note: Callable[[str], None]
) -> Any:
    """With the recipe's scheduler and adapters, applied as diffusers' users apply them."""
    diffusers.utils.logging.set_verbosity_error()
    diffusers.utils.logging.disable_progress_bar()
    recipe = model.manifest.recipe
    try:
        is_kept = noise_schedulers.can_build(source.scheduler_config)
        replaced = {} if is_kept else {"scheduler": None}
        pipeline = source.load(getattr(torch, dtype), **replaced)
        pipeline.set_progress_bar_config(disable=True)
        if not is_kept:
            pipeline.scheduler = noise_schedulers.build(model.scheduler_config)
        elif recipe.get("scheduler") or recipe.get("scheduler_config"):
            kind = getattr(diffusers, recipe.get("scheduler", ""), type(pipeline.scheduler))
            options = recipe.get("scheduler_config", {})
            pipeline.scheduler = kind.from_config(pipeline.scheduler.config, **options)
        _add_adapters(pipeline, model, note)
    except RblnError:
        raise
    except Exception as error:  # diffusers and PEFT raise whatever their parsers do
        raise RblnError(f"diffusers cannot load {source.name} to compare with: {error}") from None
    return pipeline


def _add_adapters(pipeline: Any, model: ImageGenerator, note: Callable[[str], None]) -> None:
    scales = {}
    for number, (name, entry) in enumerate(model.manifest.adapters.items()):
        keys = model.manifest.recipe.get("adapters", {}).get(name, {})
        if "path" not in keys:
            raise RblnError(
                f"verify needs the file of adapter '{name}', and this has no path to it"
            )
        path = fetch_lora(hub.Location(keys["path"]), keys.get("weight_name"), model.progress)
        label = f"lora{number}"
        names = open_tensors(path).keys()
        if path.stem == "adapter_model":  # PEFT's own
            import peft

            module = getattr(pipeline, peft_role(path, names))
            peft.PeftModel.from_pretrained(module, path.parent, adapter_name=label)
        else:
            pipeline.load_lora_weights(path.parent, weight_name=path.name, adapter_name=label)
        scales[label] = entry.scaling_factor
        stored = len({parts[0] for parts in map(split_name, names) if parts})
        if (loaded := _count_layers(pipeline, model.diffusion.roles, label)) < stored:
            note(
                f"diffusers loads only {loaded} of the {stored} layers in adapter '{name}', so its "
                "image may differ for that reason alone; verify without it to check the rest"
            )
    if scales:
        pipeline.set_adapters(list(scales), list(scales.values()))


def _count_layers(pipeline: Any, roles: list[str], label: str) -> int:
    modules = (module for role in roles for module in getattr(pipeline, role).modules())
    return sum(label in getattr(module, "lora_A", ()) for module in modules)


class PipelineCases:
    """The reference makes one image. Each of our modules is then given the same inputs as its."""

    def __init__(self, model: ImageGenerator, pipeline: Any, text: str | None) -> None:
        self._model, self._pipeline = model, pipeline
        steps = min(STEPS, model.diffusion.steps)
        if model.scheduler_config.get("skip_prk_steps") is False:
            steps += 1  # its warm-up needs four
        self._settings = model.settings(
            model.parse({"prompt": text or PROMPT, "seed": SEED, "steps": steps})
        )

    def checks(self) -> list[Check]:
        faults, length = [], self._model.diffusion.prompt_tokens
        for role, prompts in self._model.prompts.items():
            tokenizer = getattr(self._pipeline, tokenizer_folder(role))
            for text in (self._settings.prompt, self._settings.negative_prompt or "", PROMPT * 20):
                full = self._pipeline.maybe_convert_prompt(text, tokenizer)
                theirs = tokenizer(full, padding="max_length", max_length=length, truncation=True)
                if prompts.token_ids(text, "prompt", truncate=True)[0] != theirs["input_ids"]:
                    faults.append(f"{role} gets other ids for {json.dumps(text[:40])}")
        return [measure.check("tokens", next(iter(faults), None))]

    def cases(self, limits: Limits) -> Iterator[Case]:
        model, settings = self._model, self._settings
        image, (args, inputs, prediction), (latents, pixels) = self._run_reference(settings)
        pooled = (inputs.get("added_cond_kwargs") or {}).get("text_embeds")
        theirs = [
            Condition(_floats(states), None if pooled is None else _floats(pooled[row, None]))
            for row, states in enumerate(inputs["encoder_hidden_states"])
        ]

        def compare(name: str, ours: Any, expected: Any) -> Case:
            ours, expected = (np.asarray(a).reshape(-1, np.shape(a)[-1]) for a in (ours, expected))
            return measure.compare_values(name, ours, expected, limits)

        ours = model.conditions(settings, truncate=True)
        yield compare("prompt", [each.states for each in ours], [each.states for each in theirs])
        if pooled is not None:
            yield compare("pooled prompt", [each.pooled for each in ours], _floats(pooled))
        noisy, timestep = _floats(args[0][0]), float(args[1])
        predicted = model.runner.predict(noisy, timestep, settings.guidance_scale, theirs)
        yield compare("unet", predicted, _floats(prediction))
        yield compare(
            "vae", model.runner.decode(_floats(latents[0])), _floats(pixels[0].permute(1, 2, 0))
        )
        name = f"image in {settings.steps} steps" if settings.steps > 1 else "image in 1 step"
        try:
            yield compare(name, model.decode(model.denoise(settings, ours)), image)
        except RequestError as error:
            yield measure.failed(name, f"the artifact gives no answer: {error}")

    def _run_reference(self, settings: ImageSettings) -> tuple[Floats, Any, Any]:
        """The image, the UNet's first call, and the VAE's input and output."""
        pipeline, diffusion = self._pipeline, self._model.diffusion
        calls: list[Any] = []
        decoded: list[Any] = []

        def decode(latents: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            output = type(pipeline.vae).decode(pipeline.vae, latents, *args, **kwargs)
            decoded.append((latents, output[0]))
            return output

        pipeline.vae.decode = decode
        pipeline.unet.register_forward_hook(
            lambda _, args, inputs, output: calls.append((args, inputs, output[0])),
            with_kwargs=True,
        )
        generator = torch.Generator().manual_seed(settings.seed)
        shape = (1, diffusion.latent_channels, *diffusion.latent_size)
        negative = {} if diffusion.guidance_size else {"negative_prompt": settings.negative_prompt}
        (image,) = pipeline(
            settings.prompt,
            height=diffusion.image_size[0],
            width=diffusion.image_size[1],
            num_inference_steps=settings.steps,
            guidance_scale=settings.guidance_scale,
            latents=torch.randn(shape, generator=generator).to(pipeline.dtype),
            generator=generator,
            output_type="np",
            **negative,
        ).images
        return image, calls[0], decoded[0]


def _floats(tensor: torch.Tensor) -> Floats:
    return tensor.detach().float().numpy()
