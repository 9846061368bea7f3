"""Has optimum-rbln compile a checkpoint, and moves what it saves into the artifact."""

import copy
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import torch
import transformers

from rbln_cli.artifact.manifest import VENDOR_CONFIG, Manifest
from rbln_cli.artifact.writer import Staging
from rbln_cli.checkpoint.pipeline.source import PipelineSource
from rbln_cli.checkpoint.source import Source
from rbln_cli.compiler.plan import WeightSources, write_assets
from rbln_cli.compiler.vendor_config import nest
from rbln_cli.errors import RecipeError
from rbln_cli.progress import Progress
from rbln_cli.recipe import RUNTIME_KEYS
from rbln_cli.targets.npu import config as vendor
from rbln_cli.targets.npu import sdk
from rbln_cli.targets.npu.compile import adapters, patches, pipeline
from rbln_cli.targets.npu.compile.plan import NpuPlan
from rbln_cli.targets.npu.families import npu_family
from rbln_cli.targets.npu.manifest import manifest_fields

_VENDOR_FILES = ("*.rbln", "*.pth", "config.json", "*/generation_config.json", "model_index.json")
_HALF_PROJECTIONS = {"text_model": "text_projection", "vision_model": "visual_projection"}


def check_sdk(plan: NpuPlan) -> None:
    for module in vendor.loadable(plan.vendor_config).values():
        sdk.vendor_class(vendor.architecture(module))
    if plan.npu is None:
        raise RecipeError(
            "no NPU is visible here, so name one to compile for, as in --set npu=RBLN-CA22"
        )


def write_artifact(
    plan: NpuPlan, weights: WeightSources, staging: Staging, progress: Progress
) -> Manifest:
    configs = {}
    with TemporaryDirectory(dir=staging.folder) as scratch:
        saved = Path(scratch, "saved")
        with progress.task("Compiling with optimum-rbln"), redirect_stdout(sys.stderr):
            _compile(plan, weights.source, _vendor_options(plan, Path(scratch)), saved)
        for path in sorted(filter(Path.is_file, saved.rglob("*"))):
            name = path.relative_to(saved)
            if name.name == VENDOR_CONFIG:
                config = configs[name.as_posix()] = json.loads(path.read_bytes())
                # Plain optimum-rbln will not load unless each lora_path exists, from wherever it
                # is run. Our own loader ignores the path, so for us the artifact can be moved.
                for entry in vendor.adapters(vendor.language_model(config)):
                    entry["lora_path"] = str(staging.destination / "adapters" / entry["lora_name"])
                staging.write_json(name.as_posix(), config)
            elif any(map(name.match, _VENDOR_FILES)):
                staging.adopt(name.as_posix(), path)
    write_assets(plan, weights.source, staging)
    budget = plan.manifest.decoder.memory_budget if plan.manifest.decoder else None
    fields = manifest_fields(plan.base.model, configs[VENDOR_CONFIG], budget)
    return msgspec.structs.replace(plan.manifest, **fields)


def _vendor_options(plan: NpuPlan, scratch: Path) -> vendor.Config:
    """The `rbln_config` argument. The vendor changes what it is given, so it gets a copy."""
    by_folder = {folder: dict(module.options) for folder, module in plan.modules.items()}
    switched = [plan.adapters[n].lora for n, a in plan.manifest.adapters.items() if not a.merged]
    for options in by_folder.values():
        if switched and "phases" in options:  # the language model
            options["lora_config"] = adapters.write_plain(switched, scratch)
    merged = _overlay(nest(by_folder), plan.base.recipe.rbln_config or {})
    return copy.deepcopy(merged) | {"npu": plan.npu, "create_runtimes": False}


def _overlay(options: vendor.Config, passthrough: vendor.Config) -> vendor.Config:
    merged = dict(options)
    for key, value in passthrough.items():
        if key not in RUNTIME_KEYS:
            is_section = key in options and isinstance(value, dict)
            merged[key] = _overlay(options[key], value) if is_section else value
    return merged


def _compile(plan: NpuPlan, source: Source, options: vendor.Config, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    model, architecture = plan.base.model, source.architecture
    dtype = getattr(torch, plan.manifest.dtype)
    try:
        if isinstance(source, PipelineSource):
            pipeline.compile_pipeline(plan.base, source, plan.vendor_config, options, folder)
            return
        hf_model = _load(source, options, dtype)
        for name, adapter in plan.adapters.items():
            if plan.manifest.adapters[name].merged:
                adapters.merge(hf_model, adapter.lora, model.prefixes)
        patches.patch_model(hf_model, model, architecture, dtype)
        if npu_family(architecture).separate:
            _compile_halves(plan, hf_model, options, folder)
        else:
            vendor_class = patches.patched_class(model, architecture)
            with patches.causal_image_layers(model, architecture):
                vendor_class.from_model(hf_model, rbln_config=options, model_save_dir=folder)
    except (RuntimeError, TypeError, ValueError) as error:
        raise RecipeError(f"optimum-rbln cannot compile {source.name}: {error}") from None


def _load(source: Source, options: vendor.Config, dtype: torch.dtype) -> Any:
    if options.get("quantization"):
        vendor_class = sdk.vendor_class(source.architecture)
        config, _ = vendor_class.prepare_rbln_config(rbln_config=copy.deepcopy(options))
        return vendor_class.get_pytorch_model(model_id=str(source.path), rbln_config=config)
    if npu_family(source.architecture).needs_mxfp4:  # transformers would unpack the experts
        hf_model = sdk.vendor_class(source.architecture).get_pytorch_model(
            str(source.path), dtype=dtype
        )
        hf_model.tie_weights()
        return hf_model
    # The default attention gives no weights, and the vendor would not notice until a run.
    eager = any(o.get("output_attentions") for o in (options, options.get("vision_model", {})))
    return getattr(transformers, source.architecture).from_pretrained(
        source.path, dtype=dtype, attn_implementation="eager" if eager else None
    )


def _compile_halves(plan: NpuPlan, hf_model: Any, options: vendor.Config, folder: Path) -> None:
    """The vendor has no class for CLIP, so each half is a folder that it can load by itself."""
    folder.mkdir()
    root = dict(plan.vendor_config)
    shared = {key: value for key, value in options.items() if key not in _HALF_PROJECTIONS}
    for name in vendor.submodules(root):
        architecture = plan.modules[name].architecture
        config = getattr(hf_model, name).config
        config.projection_dim = hf_model.projection_dim
        config.architectures = [architecture]
        with torch.device("meta"):
            half = getattr(transformers, architecture)(config)
        for attribute in (name, _HALF_PROJECTIONS[name]):
            setattr(half, attribute, getattr(hf_model, attribute))
        sdk.vendor_class(architecture).from_model(
            half.eval(), rbln_config=shared | options[name], model_save_dir=folder / name
        )
        root[name] = json.loads((folder / name / VENDOR_CONFIG).read_bytes())
    (folder / VENDOR_CONFIG).write_text(json.dumps(root))
