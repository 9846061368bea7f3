"""Plans a diffusers pipeline, as `plan_model` does a transformers checkpoint."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.manifest import SCHEDULER, Diffusion, PromptEncoder
from rbln_cli.checkpoint import assets, audit
from rbln_cli.checkpoint.model_config import unsupported
from rbln_cli.checkpoint.pipeline import lora
from rbln_cli.checkpoint.pipeline.config import INDEX
from rbln_cli.checkpoint.pipeline.source import PipelineSource
from rbln_cli.checkpoint.source import Source
from rbln_cli.compiler.plan import ModelPlan
from rbln_cli.engine import noise_schedulers
from rbln_cli.errors import RblnError, RecipeError
from rbln_cli.hub import client as hub
from rbln_cli.models.clip import end_token_id
from rbln_cli.models.diffusion.config import PipelineConfig
from rbln_cli.models.family import TorchModel
from rbln_cli.prompt.clip_prompts import tokenizer_folder
from rbln_cli.recipe.schema import Generation, Recipe
from rbln_cli.sampling import DENOISING_KEYS

# Each pipeline's own defaults: its steps, and its guidance scale.
_DEFAULTS = {
    "StableDiffusionPipeline": (50, 7.5),
    "StableDiffusionXLPipeline": (50, 5.0),
    "LatentConsistencyModelPipeline": (4, 8.5),
}
_VARIANT_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
SIDE_MULTIPLE = 8  # diffusers asks for this, whatever the VAE


def plan_pipeline(recipe: Recipe, source: Source, adapter_files: Mapping[str, Path]) -> ModelPlan:
    assert isinstance(source, PipelineSource)
    config = source.config()
    config = replace(config, latent_size=_latent_size(recipe, config))
    _check_keys(recipe)
    model = source.family.build(config)
    diffusion = _describe(recipe, source, config)
    scheduler = _scheduler_config(recipe, source, diffusion.steps)
    collect_assets = cache(partial(_collect_assets, source, diffusion, scheduler))
    if source.weight_files or source.variants:  # a folder of settings alone can be planned too
        source.check_weight_files()
        collect_assets()  # refuses a bad tokenizer before the download
    return ModelPlan(
        recipe=recipe,
        source=source,
        config=config,
        model=model,
        diffusion=diffusion,
        fused=_read_adapters(recipe, adapter_files, model, config),
        collect_assets=collect_assets,
        declared_dtype=recipe.dtype or _VARIANT_DTYPES.get(recipe.variant or ""),
        caveats=[_safety_caveat(source)],
        notes=[*_file_notes(source), *audit.unknown_key_notes(config.unknown_keys)],
    )


def _latent_size(recipe: Recipe, config: PipelineConfig) -> tuple[int, int]:
    if recipe.image_size is None:
        return config.latent_size
    scale = config.vae.scale
    step = max(scale, SIDE_MULTIPLE)
    if any(side % step for side in recipe.image_size):
        valid = [max(step, round(side / step) * step) for side in recipe.image_size]
        raise RecipeError(
            f"this VAE makes images whose sides are multiples of {step} pixels, so image_size "
            f"cannot be {list(recipe.image_size)}; use {valid}"
        )
    return recipe.image_size[0] // scale, recipe.image_size[1] // scale


def _check_keys(recipe: Recipe) -> None:
    allowed = (*DENOISING_KEYS, "seed")
    for key in Generation.__struct_fields__:
        if key not in allowed and getattr(recipe.generation, key, None) is not None:
            raise RecipeError(f"generation.{key} is for a model that writes text; remove it")
    for key in ("output_hidden_states", "output_attentions"):
        if getattr(recipe, key):
            raise RecipeError(f"a pipeline has no {key}; remove it")


def _describe(recipe: Recipe, source: PipelineSource, config: PipelineConfig) -> Diffusion:
    unet, vae, generation = config.unet, config.vae, recipe.generation or Generation()
    steps, guidance_scale = _DEFAULTS[source.architecture]
    if generation.guidance_scale is not None:
        guidance_scale = generation.guidance_scale
    if source.architecture.startswith("LatentConsistency") and not unet.time_cond_proj_dim:
        raise unsupported(source.name, "unet/config.json", "no time_cond_proj_dim")
    is_normalized = config.is_xl and vae.latents_mean and vae.latents_std  # the others ignore them
    encoders = {
        role: PromptEncoder(
            vocab_size=text.vocab_size,
            hidden_size=text.hidden_size,
            pooled_size=text.projection_dim if role == "text_encoder_2" else None,
            end_token_id=end_token_id(text),
        )
        for role, text in config.text_encoders.items()
    }
    return Diffusion(
        latent_channels=vae.latent_channels,
        latent_size=config.latent_size,
        vae_scale=vae.scale,
        scaling_factor=vae.scaling_factor,
        latents_mean=vae.latents_mean if is_normalized else None,
        latents_std=vae.latents_std if is_normalized else None,
        text_encoders=encoders,
        prompt_tokens=config.text_encoders["text_encoder"].max_position_embeddings,
        zeros_for_no_prompt=config.zeros_for_no_prompt,
        timestep_size=unet.block_out_channels[0],
        guidance_size=unet.time_cond_proj_dim,
        side_size=unet.addition_time_embed_dim if config.is_xl else None,
        steps=generation.steps or steps,
        guidance_scale=guidance_scale,
    )


def _scheduler_config(recipe: Recipe, source: PipelineSource, steps: int) -> dict[str, Any]:
    own, options = source.scheduler_config, recipe.scheduler_config or {}
    name = recipe.scheduler or own["_class_name"]
    is_kept = noise_schedulers.can_build(own)
    try:
        scheduler = (
            noise_schedulers.build(own) if is_kept else noise_schedulers.derive(own, name, options)
        )
        if source.architecture == "StableDiffusionPipeline":
            noise_schedulers.correct_old_config(scheduler)
        if is_kept and (recipe.scheduler or options):
            scheduler = noise_schedulers.derive(scheduler.config, name, options)
        config = noise_schedulers.config_of(scheduler)
        noise_schedulers.try_a_step(config, steps)
    except RblnError as error:
        raise RecipeError(str(error)) from None
    if (
        source.architecture.startswith("LatentConsistency")
        and config["_class_name"] != "LCMScheduler"
    ):
        raise RecipeError("a latent consistency model needs 'scheduler: LCMScheduler'")
    return config


def _read_adapters(
    recipe: Recipe, files: Mapping[str, Path], model: TorchModel, config: PipelineConfig
) -> list[Lora]:
    shapes = {
        name.removesuffix(".weight"): tuple(tensor.shape)
        for name, tensor in model.named_parameters()
        if tensor.ndim > 1 and "embeddings." not in name
    }
    return [
        lora.read_lora(name, path, shapes, config.unet, recipe.adapters[name].scaling_factor)
        for name, path in files.items()
    ]


def _safety_caveat(source: PipelineSource) -> str:
    entry = source.json(INDEX).get("safety_checker")
    if isinstance(entry, list) and any(entry):
        return "The pipeline's safety checker is not run, so its images are not filtered"
    return "This pipeline has no safety checker, so its images are not filtered"


def _file_notes(source: PipelineSource) -> Iterator[str]:
    lacking = [part for part in source.components if not source.files_of(part, source.variant)]
    if source.variant and 0 < len(lacking) < len(source.components):
        yield f"{', '.join(lacking)} has no variant {source.variant}, and gives its usual weights"


def _collect_assets(
    source: PipelineSource, diffusion: Diffusion, scheduler: dict[str, Any]
) -> dict[str, str]:
    files = {SCHEDULER: json.dumps(scheduler, indent=2) + "\n"}
    for role in diffusion.text_encoders:
        folder = tokenizer_folder(role)
        names = [name.partition("/")[2] for name in source.names if name.startswith(f"{folder}/")]
        part = Source(f"{source.name}/{folder}", hub.Folder(source.path / folder, names))
        tokenizer = assets.tokenizer_files(part) if names else {}
        if not tokenizer:
            raise RecipeError(f"{source.name} has no vocabulary in {folder}/; save it again")
        _check_tokenizer(part, json.loads(tokenizer["tokenizer_config.json"]), diffusion)
        files |= {f"{folder}/{name}": text for name, text in tokenizer.items()}
    return files


def _check_tokenizer(source: Source, settings: dict[str, Any], diffusion: Diffusion) -> None:
    usual = {"padding_side": "right", "truncation_side": "right"}
    for key, value in (usual | {"model_max_length": diffusion.prompt_tokens}).items():
        if settings.get(key, value) != value:
            raise unsupported(source.name, "tokenizer_config.json", f"{key}: {settings[key]}")
