"""Writes rbln_config.json in optimum-rbln's key names and nesting, for every target.

On cpu and cuda it holds our own values. For an NPU it is what we expect the vendor to save, which
a dry run shows; the artifact gets the vendor's own.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rbln_cli.artifact.manifest import Decoder, Diffusion, Manifest, Text
from rbln_cli.compiler.decoder_rules import phases
from rbln_cli.compiler.task_keys import INPUT_NAMES
from rbln_cli.graph import Graph
from rbln_cli.recipe.schema import Recipe

Config = dict[str, Any]
Inputs = list[list[Any]]  # each is [name, shape, dtype]

_CONTAINERS = {"vlm": "PaliGemmaModel"}  # the class of each folder that only holds others
_UNSAVED_OPTIONS = ("num_devices", "memory_budget")
_FIXED_TOWERS = ("idefics3", "blip2")  # by processor: the vendor has no key for their image size


@dataclass
class VendorModule:
    """One folder of an artifact, as optimum-rbln sees it."""

    architecture: str
    options: Config = field(default_factory=dict)
    graphs: dict[str, Inputs] = field(default_factory=dict)
    derived: Config = field(default_factory=dict)  # saved after the options, but not passed in


def outer_modules(architecture: str, folders: Iterable[str]) -> dict[str, VendorModule]:
    """The root, and any module between it and these folders."""
    parents = [folder.rpartition("/")[0] for folder in folders]
    containers = {parent: VendorModule(_CONTAINERS[parent]) for parent in parents if parent}
    return {"": VendorModule(architecture)} | containers


def nest(by_folder: dict[str, Config]) -> Config:
    """Puts each folder's config into its parent's, in place, and returns the root's."""
    for folder, config in by_folder.items():
        if folder:
            parent, _, name = folder.rpartition("/")
            by_folder[parent][name] = config
    return by_folder[""]


def render(
    modules: dict[str, VendorModule], dtype: str, npu: str | None = None
) -> dict[str, Config]:
    """Each folder's rbln_config.json, which holds its submodules' too. The root's is under ""."""
    configs: dict[str, Config] = {}
    for folder, module in modules.items():
        device = {"npu": npu, "num_devices": module.options.get("num_devices")}
        graphs = [
            {"compiled_model_name": name, "input_info": inputs, **device}
            for name, inputs in module.graphs.items()
        ]
        class_name = f"RBLN{module.architecture}Config"
        configs[folder] = {"cls_name": class_name, "dtype": dtype, "_compile_cfgs": graphs}
    nest(configs)
    for folder, module in modules.items():
        saved = {key: value for key, value in module.options.items() if key not in _UNSAVED_OPTIONS}
        configs[folder].update(saved | module.derived)
    return configs


def cache_options(windows: Sequence[int | None]) -> Config:
    window = max(filter(None, windows), default=None)
    kind = "hybrid" if None in windows else "sliding_window"
    return {"cache_impl": kind if window else "static", "sliding_window": window}


def model_input_names(recipe: Recipe, text: Text) -> list[str]:
    return list(recipe.model_input_names or INPUT_NAMES[: 3 if text.token_types else 2])


def vendor_configs(
    manifest: Manifest, recipe: Recipe, graphs: dict[str, dict[str, Graph]], classes: dict[str, str]
) -> dict[str, Config]:
    """The configs of a cpu or cuda artifact, by folder."""
    folders = {role: module.folder for role, module in manifest.modules.items()}
    modules = outer_modules(manifest.architecture, folders.values())
    for role, folder in folders.items():
        modules[folder] = VendorModule(
            classes.get(role, manifest.architecture),
            _options(manifest, recipe, role),
            {name: _graph_inputs(graph) for name, graph in graphs[role].items()},
        )
    batched = manifest.text or manifest.decoder
    modules[""].options["batch_size"] = batched.batch_size if batched else 1
    if manifest.text and manifest.decoder:
        modules[""].options["enc_max_seq_len"] = manifest.text.max_seq_len
    return render(modules, manifest.dtype)


def _graph_inputs(graph: Graph) -> Inputs:
    inputs = []
    for name, index in graph.inputs.items():
        value = graph.values[index]
        rows = [value.rows, 1] if graph.name.startswith("decoder") else [1, value.rows]
        inputs.append([name, rows if value.dtype == "int32" else [*rows, value.width], value.dtype])
    return inputs


def pipeline_options(diffusion: Diffusion, role: str) -> Config:
    if role == "unet":
        sizes = {"sample_size": list(diffusion.latent_size), "max_seq_len": diffusion.prompt_tokens}
        return {"batch_size": 1} | sizes
    if role == "vae":
        sizes = {"sample_size": list(diffusion.image_size), "vae_scale_factor": diffusion.vae_scale}
        return {"batch_size": 1, "uses_encoder": False} | sizes
    return {"batch_size": 1}


def _options(manifest: Manifest, recipe: Recipe, role: str) -> Config:
    if manifest.diffusion:
        return pipeline_options(manifest.diffusion, role)
    outputs = {k: bool(getattr(recipe, k)) for k in ("output_hidden_states", "output_attentions")}
    if role == "vision" and (vision := manifest.vision):
        options: Config = {"batch_size": 1}
        if vision.patches:
            options["max_seq_len"] = vision.tokens_per_tile * vision.patches.merge**2
        elif vision.processor not in _FIXED_TOWERS:
            options["image_size"] = [vision.height, vision.width]
            options["interpolate_pos_encoding"] = bool(recipe.interpolate_pos_encoding)
        return options | outputs if vision.image_token_id is None else options
    if role == "text" and (text := manifest.text):
        return {
            "batch_size": text.batch_size,
            "max_seq_len": list(recipe.buckets) if recipe.buckets else text.max_seq_len,
            "model_input_names": model_input_names(recipe, text),
        } | outputs
    assert manifest.decoder
    if manifest.text:
        return {"dec_max_seq_len": manifest.decoder.max_seq_len}
    return _decoder_options(manifest, manifest.decoder, recipe)


def _decoder_options(manifest: Manifest, decoder: Decoder, recipe: Recipe) -> Config:
    quantization = msgspec.to_builtins(recipe.quantization) or {}
    if "bits" in quantization:  # it overrides `weights`, and the vendor has no word for it
        quantization.pop("weights", None)
    options = {
        "batch_size": decoder.batch_size,
        "max_seq_len": decoder.max_seq_len,
        "use_inputs_embeds": bool(recipe.use_inputs_embeds or manifest.vision),
        "use_position_ids": bool(recipe.use_position_ids),
        "use_attention_mask": bool(recipe.use_attention_mask),
        "quantization": {k: v for k, v in quantization.items() if k in ("weights", "kv_caches")},
        "lora_config": _lora_config(manifest),
        "kvcache_block_size": decoder.kvcache_block_size,
        "prefill_chunk_size": decoder.prefill_chunk_size,
        "kvcache_num_blocks": decoder.kvcache_num_blocks or 0,
        **cache_options(decoder.windows),
        "sliding_window_layers": [layer for layer, window in enumerate(decoder.windows) if window],
        "phases": phases(bool(decoder.image_prefill_chunk_size)),
        "logits_to_keep": 0 if recipe.logits_to_keep == 0 else 1,
        "output_hidden_states": bool(recipe.output_hidden_states),
        "decoder_batch_sizes": decoder.decoder_batch_sizes,
    }
    if decoder.image_prefill_chunk_size:
        options["image_prefill_chunk_size"] = decoder.image_prefill_chunk_size
    return options


def _lora_config(manifest: Manifest) -> Config | None:
    entries = [
        {
            "lora_int_id": number,
            "lora_name": name,
            "lora_path": adapter.path,
            "r": adapter.rank,
            "target_modules": adapter.target_modules,
            "scaling_factor": adapter.scaling_factor,
        }
        for number, (name, adapter) in enumerate(manifest.adapters.items(), 1)
    ]
    ranks = [adapter.rank for adapter in manifest.adapters.values()]
    return {"adapters": entries, "max_lora_rank": max(ranks)} if entries else None
