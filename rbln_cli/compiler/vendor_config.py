"""rbln_config.json for our own targets: the vendor's key names and nesting, with our values."""

from typing import Any

import msgspec

from rbln_cli.artifact.manifest import Manifest
from rbln_cli.compiler.settings import phases
from rbln_cli.graph import Graph
from rbln_cli.recipe.schema import Recipe
from rbln_cli.targets.npu.config import SUBMODULE_CLASSES, Config


def vendor_configs(
    manifest: Manifest, recipe: Recipe, graphs: dict[str, dict[str, Graph]]
) -> dict[str, Config]:
    """Each folder's config, by folder. The root's is under the empty name."""

    def header(name: str, role: str | None) -> Config:
        compiled = [_graph_entry(graph) for graph in graphs[role].values()] if role else []
        return {"cls_name": f"RBLN{name}Config", "dtype": manifest.dtype, "_compile_cfgs": compiled}

    decoder = _decoder_options(manifest, recipe)
    if manifest.vision is None:
        return {"": header(manifest.architecture, "decoder") | decoder}
    decoder_class, tower_class = SUBMODULE_CLASSES[manifest.architecture]
    tower: Config = {"batch_size": 1}
    if tower_class == "SiglipVisionModel":
        tower["image_size"] = [manifest.vision.image_size] * 2
    submodules = {
        manifest.modules["vision"].folder: header(tower_class, "vision") | tower,
        manifest.modules["decoder"].folder: header(decoder_class, "decoder") | decoder,
    }
    root = header(manifest.architecture, None) | {"batch_size": manifest.decoder.batch_size}
    return {"": root | submodules, **submodules}


def _graph_entry(graph: Graph) -> Config:
    inputs = []
    for name, index in graph.inputs.items():
        value = graph.values[index]
        rows = [value.rows, 1] if graph.name.startswith("decoder") else [1, value.rows]
        inputs.append([name, rows if value.dtype == "int32" else [*rows, value.width], value.dtype])
    return {
        "compiled_model_name": graph.name,
        "input_info": inputs,
        "npu": None,
        "num_devices": None,
    }


def _decoder_options(manifest: Manifest, recipe: Recipe) -> Config:
    decoder = manifest.decoder
    sliding = [layer for layer, window in enumerate(decoder.windows) if window]
    mixed = "hybrid" if None in decoder.windows else "sliding_window"
    quantization = msgspec.to_builtins(recipe.quantization) or {}

    def given(value: Any, derived: Any) -> Any:
        return derived if value is None else value

    options = {
        "batch_size": decoder.batch_size,
        "max_seq_len": decoder.max_seq_len,
        "use_inputs_embeds": given(recipe.use_inputs_embeds, manifest.vision is not None),
        "use_position_ids": given(recipe.use_position_ids, False),
        "use_attention_mask": given(recipe.use_attention_mask, False),
        "quantization": {k: v for k, v in quantization.items() if k in ("weights", "kv_caches")},
        "lora_config": _lora_config(manifest),
        "kvcache_block_size": decoder.kvcache_block_size,
        "prefill_chunk_size": decoder.prefill_chunk_size,
        "kvcache_num_blocks": decoder.kvcache_num_blocks or 0,
        "cache_impl": mixed if sliding else "static",
        "sliding_window": decoder.windows[sliding[0]] if sliding else None,
        "sliding_window_layers": sliding,
        "phases": phases(decoder),
        "logits_to_keep": given(recipe.logits_to_keep, 1),
        "output_hidden_states": bool(recipe.output_hidden_states),
        "decoder_batch_sizes": decoder.decoder_batch_sizes,
    }
    if decoder.image_prefill_chunk_size:
        options["image_prefill_chunk_size"] = decoder.image_prefill_chunk_size
    return options


def _lora_config(manifest: Manifest) -> Config | None:
    adapters = [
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
    return {"adapters": adapters, "max_lora_rank": max(ranks)} if adapters else None
