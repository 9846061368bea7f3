"""Turns noise into a latent image, in the steps of diffusers' pipelines and with their draws."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rbln_cli.artifact.manifest import Diffusion
from rbln_cli.engine import noise_schedulers
from rbln_cli.engine.job import Floats
from rbln_cli.engine.protocols import Condition, Diffuser
from rbln_cli.progress import Progress


@torch.inference_mode()
def denoise(
    runner: Diffuser,
    diffusion: Diffusion,
    scheduler_config: Mapping[str, Any],
    conditions: Sequence[Condition],
    steps: int,
    guidance_scale: float,
    seed: int,
    progress: Progress,
) -> Floats:
    """`conditions` are the prompt's, after the negative prompt's if the image is guided."""
    scheduler = noise_schedulers.start(scheduler_config, steps)
    name = type(scheduler).__name__
    if diffusion.is_xl and hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(0)
    generator = torch.Generator().manual_seed(seed)
    shape = (1, diffusion.latent_channels, *diffusion.latent_size)
    latents = torch.randn(shape, generator=generator) * scheduler.init_noise_sigma
    accepted = inspect.signature(scheduler.step).parameters
    options = {k: v for k, v in (("eta", 0.0), ("generator", generator)) if k in accepted}
    with progress.task("Denoising", len(scheduler.timesteps), "steps") as update:
        for done, timestep in enumerate(scheduler.timesteps):
            update(done)
            with noise_schedulers.explaining_errors(name):
                scaled = scheduler.scale_model_input(latents, timestep)[0].float().numpy()
            first, *guided = runner.predict(scaled, float(timestep), guidance_scale, conditions)
            prediction = first + guidance_scale * (guided[0] - first) if guided else first
            output = torch.from_numpy(np.ascontiguousarray(prediction[None]))
            with noise_schedulers.explaining_errors(name):
                latents = scheduler.step(output, timestep, latents, **options).prev_sample
    return latents[0].float().numpy()
