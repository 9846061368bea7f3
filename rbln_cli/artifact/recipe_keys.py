"""The keys that a manifest's `recipe` may have. A run honours some, so it must know them all.

The values are not checked again: the compile did that, and a push takes the local paths out.
"""

from typing import Any

from msgspec import defstruct

from rbln_cli.sampling import DENOISING_KEYS, Search

COMPONENTS = ("text_encoder", "text_encoder_2", "unet", "vae")  # a pipeline's, each with a section


def _section(keys: str, **sections: Any) -> Any:
    types = dict.fromkeys(keys.split(), Any) | sections
    fields = [(key, kind, None) for key, kind in types.items()]
    return defstruct("Section", fields, forbid_unknown_fields=True)


_QUANTIZATION = _section("weights bits kv_caches activations format dynamic")
_RECIPE = _section(
    """model revision subfolder target task dtype max_seq_len buckets enc_max_seq_len
    dec_max_seq_len batch_size decoder_batch_sizes prefill_chunk_size image_prefill_chunk_size
    kvcache_block_size kvcache_num_blocks memory_budget output_hidden_states output_attentions
    image image_size interpolate_pos_encoding pooling normalize attn_impl kvcache_partition_len
    num_devices use_inputs_embeds use_attention_mask use_position_ids logits_to_keep phases
    model_input_names npu device device_map activate_profiler timeout rbln_config
    max_image_tokens state_snapshots gguf_file variant scheduler scheduler_config""",
    **dict.fromkeys(COMPONENTS, _section("dtype batch_size", quantization=_QUANTIZATION)),
    quantization=_QUANTIZATION,
    vision_tower=_section("batch_size num_devices", quantization=_QUANTIZATION),
    adapters=dict[str, _section("path scaling_factor weight_name")],  # type: ignore[misc]
    lora_config=_section("max_lora_rank"),
    generation=_section(" ".join(("system", *DENOISING_KEYS, *Search.__struct_fields__))),
    bench=_section("prompt_tokens new_tokens batch_sizes depth steps repeats"),
)
# Decoding a manifest as this type looks at nothing but the keys of its recipe.
RecipeKeys = defstruct("RecipeKeys", [("recipe", _RECIPE, None)])
