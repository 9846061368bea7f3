"""Checks a recipe against all that an NPU allows, and plans its artifact."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from rbln_cli.artifact.manifest import Manifest
from rbln_cli.artifact.recipe_keys import COMPONENTS
from rbln_cli.artifact.tensors import tensor_names
from rbln_cli.checkpoint.experts import is_mxfp4
from rbln_cli.checkpoint.quantized.layouts import declares_quantization
from rbln_cli.checkpoint.source import Source, is_gguf
from rbln_cli.compiler import decoder_rules
from rbln_cli.compiler.plan import ModelPlan, Plan, plan_adapters
from rbln_cli.compiler.task_keys import keys_for_other_models
from rbln_cli.compiler.vendor_config import VendorModule, render
from rbln_cli.errors import RecipeError
from rbln_cli.models.family import PatchEncoder
from rbln_cli.models.layers import Linear
from rbln_cli.recipe import RUNTIME_KEYS
from rbln_cli.recipe.schema import Keys
from rbln_cli.targets.npu import chips, limits, sdk
from rbln_cli.targets.npu import config as vendor
from rbln_cli.targets.npu.compile import adapters as npu_adapters
from rbln_cli.targets.npu.compile import pipeline
from rbln_cli.targets.npu.compile.modules import plan_modules
from rbln_cli.targets.npu.compile.rules import INPUT_SWITCHES, LanguageModel
from rbln_cli.targets.npu.manifest import manifest_fields

_SUBMODULES = (
    *("language_model", "text_model", "vision_tower", "vision_model", "visual", "qformer", "vlm"),
    *COMPONENTS,
)
_LANGUAGE_MODEL_KEYS = (
    *("attn_impl", "kvcache_partition_len", "kvcache_block_size", "kvcache_num_blocks"),
    *("decoder_batch_sizes", "prefill_chunk_size", "logits_to_keep", "phases", *INPUT_SWITCHES),
    *("memory_budget", "image_prefill_chunk_size"),
)


@dataclass(frozen=True, kw_only=True)
class NpuPlan(Plan):
    npu: str | None  # the device to compile for
    modules: dict[str, VendorModule]  # by folder


def plan_artifact(base: ModelPlan) -> NpuPlan:
    recipe, model, architecture = base.recipe, base.model, base.source.architecture
    if any(map(is_gguf, base.source.weight_files)):
        raise RecipeError(
            "optimum-rbln cannot read GGUF; name the model's own checkpoint, or use --target cpu"
        )
    if errors := list(limits.model_errors(model, architecture, base.config)):
        raise RecipeError("\n".join(errors))
    if isinstance(model.vision, PatchEncoder) and (patches := model.vision.spec.patches):
        # Images are padded to the compiled size, so no room is kept beyond the recipe's budget.
        model.vision.set_budget(patches.default_tokens, patches.default_tokens)
        base = replace(base, vision=model.vision.spec)
    npu = recipe.npu or next(iter(sdk.devices()), None)
    is_quantized = bool(msgspec.to_builtins(recipe.quantization))
    text_config = limits.language_config(model, architecture)
    language = LanguageModel(base, text_config, chips.chip_named(npu)) if text_config else None
    linears = {name: part for name, part in model.named_modules() if isinstance(part, Linear)}
    shapes = {name: (len(part.weight), part.weight.shape[1]) for name, part in linears.items()}
    adapters = plan_adapters(base, shapes)
    merge_reason = npu_adapters.merge_reason(adapters, model, architecture)
    if npu and not chips.find_chip(npu):
        errors.append(
            f"npu '{npu}' is unknown; use a name like RBLN-CA22 (ATOM) or RBLN-CR03 (REBEL)"
        )
    if language:
        errors += language.errors()
    errors += limits.key_errors(recipe, model, architecture)
    errors += _quantization_errors(base)
    if base.diffusion:
        errors += pipeline.errors(base)
    errors += _passthrough_errors(recipe.rbln_config or {})
    if merge_reason and len(adapters) > 1:
        errors.append(
            f"{merge_reason}, so it can take only one, merged into the weights, and the recipe has "
            f"{len(adapters)}; compile one artifact for each, with --set adapters.NAME=null for "
            "the others, or use --target cpu"
        )
    if errors:
        raise RecipeError("\n".join(errors))

    dtype = "float32" if is_quantized else base.declared_dtype or _implied_dtype(base)
    modules = plan_modules(base, language, dtype)
    config = render(modules, dtype, npu)[""]
    used_keys = {key for module in modules.values() for key in module.options}
    memory_budget = recipe.memory_budget if "memory_budget" in used_keys else None
    manifest = Manifest(
        **manifest_fields(model, config, memory_budget),
        caveats=limits.caveats(model, architecture) + base.caveats,
        task=base.source.family.task,
        text=base.text,
        embedding=base.embedding,
        classes=base.classes,
        diffusion=base.diffusion,
        adapters=base.fused_entries()
        | {
            name: msgspec.structs.replace(adapter.entry, merged=bool(merge_reason))
            for name, adapter in adapters.items()
        },
    )
    notes = list(language.notes()) if language else []
    if npu == "RBLN-CA02":
        notes.append("RBLN-CA02 is at the end of its life, and the SDK may drop it")
    if merge_reason:
        notes.append(f"Adapter '{next(iter(adapters))}' is merged, and always on: {merge_reason}")
    return NpuPlan(
        base=base,
        manifest=manifest,
        vendor_config=config,
        adapters=adapters,
        unused_keys=list(_unused_keys(base, language, used_keys)),
        target_notes=notes,
        checks_tensors=not is_quantized,  # transformers would fill a missing tensor with noise
        npu=npu,
        modules=modules,
    )


def _implied_dtype(base: ModelPlan) -> str:
    """Qwen's configs state it only for the language model, and gpt-oss's not at all."""
    if base.diffusion:  # as diffusers loads one
        return "float32"
    stated = str(base.config.get_text_config().dtype).removeprefix("torch.")
    if stated in ("bfloat16", "float16", "float32"):
        return stated
    return "bfloat16" if is_mxfp4(base.config) else "float32"


def _quantization_errors(base: ModelPlan) -> Iterator[str]:
    source, decoder = base.source, base.model.decoder
    asked = msgspec.to_builtins(base.recipe.quantization)
    is_declared = declares_quantization(source)
    if is_declared and not asked and not is_mxfp4(base.config):
        yield f"{source.name} is quantized; say how, with quantization.weights"
    if not asked:
        return
    if "bits" in asked:
        yield "quantization.bits is for cpu and cuda; move it under targets.cpu"
        return
    if asked.get("weights", "fp16") == asked.get("activations", "fp16") == "fp16":
        yield "quantization needs weights or activations other than fp16, such as weights: fp8"
    if not decoder or len(base.model.roles) > 1 or any(decoder.config.windows):
        yield (
            "the NPU quantizes only text models that chat and have no sliding window; move "
            "quantization under targets.cpu"
        )
    elif any(layer.experts or layer.delta_net for layer in decoder.config.layers):
        yield (
            "rbln does not pass quantization to optimum-rbln for experts or recurrent layers; move "
            "the key under targets.cpu"
        )
    if not (base.diffusion or is_declared or _has_scales(source)):
        yield (
            f"quantization on npu loads a checkpoint that is already quantized, and {source.name} "
            "is not; name one that is, or move the key under targets.cpu"
        )
    if base.adapter_folders:
        yield "the NPU cannot add adapters to a quantized checkpoint; merge them before quantizing"


def _has_scales(source: Source) -> bool:
    with suppress(OSError, ValueError):
        files = source.path.glob("model*.safetensors")
        return any("scale" in name for file in files for name in tensor_names(file))
    return False


def _passthrough_errors(options: vendor.Config) -> Iterator[str]:
    """A recipe key under `rbln_config` would reach the vendor without being checked."""
    for key, value in options.items():
        if key in _SUBMODULES:
            yield from _passthrough_errors(value if isinstance(value, dict) else {})
        elif key in Keys.__struct_fields__ and key not in RUNTIME_KEYS:
            yield f"rbln_config is for options that a recipe does not name; move {key} out of it"


def _unused_keys(base: ModelPlan, language: LanguageModel | None, used: set[str]) -> Iterator[str]:
    """Keys that the recipe gives and that reach none of the vendor's options."""
    recipe, model = base.recipe, base.model
    yield from keys_for_other_models(recipe, model)
    yield from (key for key in _LANGUAGE_MODEL_KEYS if getattr(recipe, key) and key not in used)
    if language:
        yield from decoder_rules.unused_keys(recipe, language.config)
        if language.is_recurrent and recipe.state_snapshots is not None:
            yield "state_snapshots"
    runs_singly = (language and not language.has_head) or model.roles == ["vision"]
    if (recipe.batch_size or 1) > 1 and runs_singly:
        yield "batch_size"
    if len(recipe.buckets or ()) > 1 and "model_input_names" not in used:
        yield "a list for max_seq_len"
    if recipe.output_attentions and model.text:
        yield "output_attentions for texts"
    if recipe.dtype and "quantization" in used:
        yield "dtype"
