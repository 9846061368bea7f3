"""Stable Diffusion 1.5's shape at 512 pixels, with random weights, against diffusers.

A step is guided, so it runs the UNet for two prompts. diffusers has its layout of channels last.
"""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import diffusers
import numpy as np
import torch
import transformers

import rbln_cli
from benchmarks import pipelines
from benchmarks.common import CACHE, RBLN, alternate, compiled, print_sections, run
from rbln_cli import platform
from rbln_cli.engine.protocols import Condition
from rbln_cli.units import format_bytes

FORMATS = {"int8": "int8", "float16": None}
TIMESTEP = 500.0


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def load_theirs(kind: Any, name: str, dtype: torch.dtype) -> Any:
    model = kind.from_pretrained(CACHE / "sd15" / name, variant="fp16", torch_dtype=dtype)
    return model.to(memory_format=torch.channels_last)


def best_dtype() -> torch.dtype:
    """By the time of one convolution. Without instructions for them, 16 bits are far slower."""

    def time_of(dtype: torch.dtype) -> float:
        layer, x = torch.nn.Conv2d(320, 320, 3).to(dtype), torch.randn(2, 320, 64, 64).to(dtype)
        return min(seconds(partial(layer, x)) for _ in range(3))

    return min((torch.float32, torch.bfloat16, torch.float16), key=time_of)


def error(ours: Any, exact: torch.Tensor) -> str:
    difference = torch.as_tensor(np.array(ours) if isinstance(ours, list) else ours).float() - exact
    return f"{difference.square().mean().sqrt() / exact.std():.2g}"


def rows() -> Iterator[list[str]]:
    source, dtype = pipelines.save("sd15", CACHE / "sd15"), best_dtype()
    paths = [
        compiled(f"sd15-{name}", "sd15", model=str(source), quantization__weights=weights)
        for name, weights in FORMATS.items()
    ]
    runners: list[Any] = [
        rbln_cli.load(path, progress=rbln_cli.Progress()).runner for path in paths
    ]
    torch.manual_seed(0)
    latents, prompts = torch.randn(1, 4, 64, 64), torch.randn(2, 77, 768)
    conditions = [Condition(states.numpy(), None) for states in prompts]

    def their_sides(dtype: torch.dtype) -> tuple[Callable[[], Any], Callable[[], Any]]:
        unet = load_theirs(diffusers.UNet2DConditionModel, "unet", dtype)
        vae = load_theirs(diffusers.AutoencoderKL, "vae", dtype)
        z = latents.to(dtype)
        return (
            lambda: unet(torch.cat([z, z]), TIMESTEP, prompts.to(dtype)).sample,
            lambda: vae.decode(z).sample[0].permute(1, 2, 0),
        )

    exact_step, exact_image = (side() for side in their_sides(torch.float32))
    steps, decodes = ([side] for side in their_sides(dtype))
    steps += [partial(r.predict, latents[0].numpy(), TIMESTEP, 7.5, conditions) for r in runners]
    decodes += [partial(runner.decode, latents[0].numpy()) for runner in runners]
    errors = [
        (error(s(), exact_step), error(d(), exact_image))
        for s, d in zip(steps, decodes, strict=True)
    ]
    step_s = alternate([partial(seconds, side) for side in steps], rounds=5)
    decode_s = alternate([partial(seconds, side) for side in decodes], rounds=3)
    names = [
        f"diffusers, {str(dtype).removeprefix('torch.')}",
        *(f"rbln, {name}" for name in FORMATS),
    ]
    for side, name in enumerate(names):
        peak = ""
        if side:
            flags = ("-p", "a cat", "--steps", 1, "--json", "-o", CACHE / "sd15.png")
            ran = run(*RBLN, "run", paths[side - 1], *flags)
            assert json.loads(ran.stdout)["width"] == 512
            peak = format_bytes(ran.peak_bytes)
        yield [
            name,
            *(f"{step_s[side]:.2f} s", f"{step_s[0] / step_s[side]:.2f}", errors[side][0]),
            *(f"{decode_s[side]:.1f} s", f"{decode_s[0] / decode_s[side]:.2f}", errors[side][1]),
            peak,
        ]


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    diffusers.utils.logging.set_verbosity_error()
    torch.set_num_threads(platform.default_threads())
    torch.set_grad_enabled(False)
    header = ("", "A step", "Ratio", "Error", "The VAE", "Ratio", "Error", "Peak of `rbln run`")
    print_sections({"sd15": (header, rows)}, "diffusion")
