"""rbln_config.json for our own targets: the vendor's key names and nesting, with our values."""

from typing import Any

import msgspec

from rbln_cli.artifact.manifest import Decoder, Manifest
from rbln_cli.compiler.encoder_settings import INPUT_NAMES
from rbln_cli.compiler.settings import phases
from rbln_cli.graph import Graph
from rbln_cli.recipe.schema import Recipe
from rbln_cli.targets.npu.config import Config


def vendor_configs(
    manifest: Manifest, recipe: Recipe, graphs: dict[str, dict[str, Graph]], classes: dict[str, str]
) -> dict[str, Config]:
    """Each folder's config, by folder. The root's is under the empty name."""

    def header(name: str) -> Config:
        return {"cls_name": f"RBLN{name}Config", "dtype": manifest.dtype, "_compile_cfgs": []}

    found = {"": header(manifest.architecture)}
    for role, module in manifest.modules.items():
        parent, _, name = module.folder.rpartition("/")
        if parent not in found:  # ColPali's
            found[parent] = found[""][parent] = header("PaliGemmaModel")
        if name:
            found[module.folder] = found[parent][name] = header(
                classes.get(role, manifest.architecture)
            )
        found[module.folder]["_compile_cfgs"] += map(_graph_entry, graphs[role].values())
        found[module.folder].update(_options(manifest, recipe, role))
    sized = manifest.text or manifest.decoder
    found[""]["batch_size"] = sized.batch_size if sized else 1
    if manifest.text and manifest.decoder:
        found[""]["enc_max_seq_len"] = manifest.text.max_seq_len
    return found


def _options(manifest: Manifest, recipe: Recipe, role: str) -> Config:
    decoder, text, vision = manifest.decoder, manifest.text, manifest.vision
    outputs = {
        key: bool(getattr(recipe, key)) for key in ("output_hidden_states", "output_attentions")
    }
    if role == "vision" and vision:
        if vision.processor in ("idefics3", "blip2"):  # the vendor has no other keys for these
            return {"batch_size": 1}
        size = {"batch_size": 1, "image_size": [vision.height, vision.width]}
        interpolates = {"interpolate_pos_encoding": bool(recipe.interpolate_pos_encoding)}
        return size | interpolates | (outputs if vision.image_token_id is None else {})
    if role == "text" and text:
        names = recipe.model_input_names or INPUT_NAMES[: 3 if text.token_types else 2]
        lengths = list(recipe.buckets) if recipe.buckets else text.max_seq_len
        return {
            "batch_size": text.batch_size,
            "max_seq_len": lengths,
            "model_input_names": list(names),
        } | outputs
    assert decoder
    return (
        {"dec_max_seq_len": decoder.max_seq_len}
        if text
        else _decoder_options(manifest, decoder, recipe)
    )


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


def _decoder_options(manifest: Manifest, decoder: Decoder, recipe: Recipe) -> Config:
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
