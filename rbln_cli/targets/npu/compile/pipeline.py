"""Plans a diffusers pipeline for an NPU, and has optimum-rbln compile it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rbln_cli.artifact.manifest import SCHEDULER, VENDOR_CONFIG
from rbln_cli.checkpoint.pipeline.source import PipelineSource
from rbln_cli.compiler.plan import ModelPlan
from rbln_cli.compiler.settings import component_keys, module_dtype
from rbln_cli.compiler.vendor_config import Config, Inputs, VendorModule, pipeline_options
from rbln_cli.targets.npu import sdk
from rbln_cli.targets.npu.compile import adapters
from rbln_cli.targets.npu.families import USE_CPU


def errors(base: ModelPlan) -> Iterator[str]:
    assert base.diffusion
    if base.diffusion.guidance_size:
        yield (
            "optimum-rbln leaves out the guidance scale that this UNet takes (time_cond_proj_dim), "
            f"so its images would be wrong; fuse an LCM LoRA into a usual pipeline, or {USE_CPU}"
        )
    last = [*base.diffusion.text_encoders.values()][-1]
    if last.pooled_size not in (None, last.hidden_size):
        yield f"optimum-rbln takes XL's pooled prompt to be as wide as its encoder; {USE_CPU}"
    for role in base.model.roles:
        keys = component_keys(base.recipe, role)
        if keys.quantization and (keys.quantization.weights or keys.quantization.bits):
            yield f"the NPU cannot quantize a pipeline; move {role}.quantization under targets.cpu"
        if (keys.batch_size or 1) > (2 if role == "unet" else 1):
            yield f"{role}.batch_size {keys.batch_size} is more than one image uses; leave it out"


def plan_modules(base: ModelPlan, dtype: str) -> dict[str, VendorModule]:
    diffusion = base.diffusion
    assert diffusion
    modules = {"": VendorModule(base.source.architecture)}
    for role in base.model.roles:
        options = pipeline_options(diffusion, role)
        own = module_dtype(base.recipe, base.model, role, dtype)
        latents = [diffusion.latent_channels, *diffusion.latent_size]
        graphs: dict[str, Inputs]
        if role == "unet":
            usual = 2 if diffusion.is_guided(diffusion.guidance_scale) else 1
            options["batch_size"] = component_keys(base.recipe, role).batch_size or usual
            graphs = {"compiled_model": [["sample", [options["batch_size"], *latents], own]]}
        elif role == "vae":
            graphs = {"decoder": [["z", [1, *latents], own]]}
        else:
            graphs = {"compiled_model": [["input_ids", [1, diffusion.prompt_tokens], "int64"]]}
        modules[role] = VendorModule(base.model.classes[role], options, graphs, {"dtype": own})
    return modules


def compile_pipeline(
    base: ModelPlan, source: PipelineSource, planned: Config, options: Config, folder: Path
) -> None:
    """The vendor writes no config at the root, so we add one that holds each module's."""
    import diffusers

    diffusers.utils.logging.disable_progress_bar()
    from rbln_cli.engine import noise_schedulers

    scheduler = noise_schedulers.build(json.loads(base.assets[SCHEDULER]))
    pipeline = source.load(torch.float32, scheduler=None)  # its own may be one that we lack
    components: dict[str, Any] = {role: getattr(pipeline, role) for role in base.model.roles}
    for lora in base.fused:
        adapters.merge(torch.nn.ModuleDict(components), lora, base.model.prefixes)
    for role, component in components.items():
        torch.nn.Module.to(component, getattr(torch, planned[role]["dtype"]))
    sdk.vendor_class(source.architecture).from_pretrained(
        str(source.path),
        export=True,
        model_save_dir=folder,
        rbln_config=options,
        scheduler=scheduler,
        **components,
        **source.left_out(),
    )
    saved = {role: json.loads((folder / role / VENDOR_CONFIG).read_bytes()) for role in components}
    (folder / VENDOR_CONFIG).write_text(json.dumps(planned | saved))
