"""Classifies every key of a checkpoint's config.json as honoured, harmless, refused or noted.

transformers ignores a key that a model's class does not use, and so do the families. The danger is
in the keys that its base classes and Auto classes act on for every model.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from rbln_cli.engine import generation_config
from rbln_cli.errors import RecipeError
from rbln_cli.models.decoders import DECODERS


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Wherever transformers reads one of these, the family reads it too, or refuses the value.
HONOURED = words("""
    model_type architectures dtype torch_dtype quantization_config compression_config
    tie_word_embeddings is_causal
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim
    num_key_value_heads max_position_embeddings hidden_act hidden_activation activation_function
    rms_norm_eps layer_norm_eps attention_bias mlp_bias qkv_bias query_pre_attn_scalar
    rope_parameters rope_scaling rope_theta rope_local_base_freq partial_rotary_factor
    original_max_position_embeddings sliding_window use_sliding_window max_window_layers layer_types
    sliding_window_pattern _sliding_window_pattern use_bidirectional_attention
    attn_logit_softcapping final_logit_softcapping
    ffn_dim do_layer_norm_before _remove_final_layer_norm word_embed_proj_dim enable_bias
    layer_norm_elementwise_affine type_vocab_size position_embedding_type is_decoder
    add_cross_attention is_encoder_decoder d_model scale_embedding encoder_layers encoder_ffn_dim
    encoder_attention_heads decoder_layers decoder_ffn_dim decoder_attention_heads
    text_config vision_config qformer_config vlm_config backbone_config text_config_dict
    vision_config_dict image_size patch_size num_channels projection_dim vision_use_head
    mm_tokens_per_image image_token_id image_token_index scale_factor projector_hidden_act
    vision_feature_select_strategy vision_feature_layer multimodal_projector_bias
    image_grid_pinpoints num_query_tokens cross_attention_frequency encoder_hidden_size
    use_decoder_only_language_model embedding_dim mlp_ratio use_swiglu_ffn out_features out_indices
    _out_features _out_indices apply_layernorm reassemble_hidden_size reassemble_factors
    neck_hidden_sizes fusion_hidden_size head_in_index head_hidden_size depth_estimation_type
    max_depth tokenizer_class transformers_weights
    no_rope_layers no_rope_layer_interval embedding_multiplier attention_multiplier
    residual_multiplier num_experts num_local_experts num_experts_per_tok moe_intermediate_size
    shared_expert_intermediate_size norm_topk_prob decoder_sparse_step mlp_only_layers swiglu_limit
    swiglu_alpha full_attention_interval linear_conv_kernel_dim linear_key_head_dim
    linear_value_head_dim linear_num_key_heads linear_num_value_heads
    depth num_heads in_channels spatial_merge_size temporal_patch_size out_hidden_size window_size
    fullatt_block_indexes num_position_embeddings deepstack_visual_indexes
    global_head_dim num_global_key_value_heads attention_k_eq_v num_kv_shared_layers
    use_double_wide_mlp hidden_size_per_layer_input vocab_size_per_layer_input enable_moe_block
    top_k_experts pooling_kernel_size position_embedding_size use_clipped_linears standardize
    mm_embed_dim mm_posemb_size model_patch_size output_proj_dims
    id2label num_labels problem_type sbert_ce_default_activation_function sentence_transformers
    dim hidden_dim n_heads n_layers activation relative_attention_num_buckets norm_eps norm_bias
    local_attention global_attn_every_n_layers global_rope_theta local_rope_theta decoder_bias
    classifier_pooling classifier_bias classifier_activation
""")
HARMLESS = (
    # Settings for training.
    words("""
    initializer_range initializer_factor init_std logit_scale_init_value layerscale_value dropout
    attention_dropout activation_dropout hidden_dropout hidden_dropout_prob classifier_dropout
    classif_dropout attention_probs_dropout_prob drop_path_rate layerdrop encoder_layerdrop
    decoder_layerdrop gradient_checkpointing pretraining_tp finetuning_task neftune_noise_alpha
    ignore_index tf_legacy_loss use_mask_token loss_type resid_pdrop embd_pdrop
    router_aux_loss_coef router_jitter_noise output_router_logits qa_dropout seq_classif_dropout
    embedding_dropout mlp_dropout initializer_cutoff_factor sinusoidal_pos_embds sparse_prediction
    sparse_pred_ignore_index
    """)
    # How transformers computes, and what it returns.
    | words("""
    use_cache return_dict output_attentions output_hidden_states output_past torchscript
    chunk_size_feed_forward attn_implementation _attn_implementation _attn_implementation_autoset
    _attn_implementation_internal _flash_attn_2_enabled experts_implementation fusion_config
    _experts_implementation _experts_implementation_internal distributed_config use_bfloat16
    reshape_hidden_states deterministic_flash_attn reference_compile repad_logits_with_grad
    """)
    # Settings for heads, layers and models that we do not run.
    | words("""
    label2id _num_labels cls_token_id token_classification_bias embedding_size
    projection_size image_text_hidden_size use_qformer_text_input unpadded_vocab_size
    chain_hidden_post_norm mtp_hidden_states_first mtp_layer_types logits_mup_width_multiplier
    cross_attention_hidden_size tie_encoder_decoder sep_token_id _pad_token_id mlp_layer_types
    first_k_dense_replace mtp_mlp_layer_types mtp_per_layer_config num_mtp_layers ple_layer_ids
    number_of_conv_states qk_head_dim pretrained_cfg mtp_num_hidden_layers
    mtp_use_dedicated_embeddings audio_config audio_token_id boa_token_id eoa_token_id
    eoa_token_index video_token_id tokens_per_second
    """)
    # Labels, figures that follow from others, and leftovers that transformers does not read.
    | words("""
    transformers_version name_or_path _name_or_path _commit_hash model_name transformers.js_config
    unsloth_version unsloth_fixed boi_token_id boi_token_index eoi_token_id eoi_token_index
    image_seq_length num_image_tokens num_positions _vocab_size stage_names pruned_heads prefix
    task_specific_params is_llama_config perceiver_config pixel_shuffle_factor use_resampler
    use_base_siglip size max_image_size use_image_newline_parameter backbone backbone_kwargs
    use_pretrained_backbone use_timm_backbone tie_weights_
    language name vision_start_token_id vision_end_token_id vision_token_id
    in_chans spatial_patch_size attn_output_gate mamba_ssm_dtype experts_per_token
    initial_context_length default_output_length vision_soft_tokens_per_image num_soft_tokens
    interpolate_factor full_attn_mod
    """)
)
# transformers acts on these for any model, and we do not. Each is harmless at the value given.
UNSUPPORTED: dict[str, Any] = {
    "configuration_files": None,
    "per_layer_config": None,
    "attention_chunk_size": None,
    "kv_sharing_modes": None,
    "logits_scaling": 1,
}
# The exceptions: the families that read one of those, by the start of their model_type.
_READ_BY = {"logits_scaling": "granite", "per_layer_config": "gemma4"}
NOTED = {
    "auto_map": "names code of its own, which is never run: it is read as transformers' own class",
    "custom_pipelines": "names a pipeline of its own, which is never run",
}
KNOWN = HONOURED | HARMLESS | UNSUPPORTED.keys() | NOTED.keys() | generation_config.KNOWN
_PARTS = ("text_config", "vision_config", "qformer_config", "vlm_config", "backbone_config")


def parts(config: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yields a config and those nested in it, each after the dotted prefix of its keys."""
    yield path, config
    for key in _PARTS:
        if isinstance(config.get(key), dict):
            yield from parts(config[key], f"{path}{key}.")


def check(name: str, config: Mapping[str, Any], family_is_causal: bool | None) -> None:
    for path, part in parts(config):
        for key, neutral in UNSUPPORTED.items():
            is_read = key in _READ_BY and str(config.get("model_type")).startswith(_READ_BY[key])
            if part.get(key) not in (None, neutral, {}, []) and not is_read:
                raise unsupported(name, "config.json", path + key)
        causal = part.get("is_causal")
        expected = path.endswith("text_config.") if path else family_is_causal
        family_reads_it = causal is False and not path and part.get("model_type") in DECODERS
        if causal not in (None, expected) and not family_reads_it:
            raise unsupported(name, "config.json", f"{path}is_causal")


def unsupported(name: str, file: str, what: str) -> RecipeError:
    return RecipeError(
        f"{name} has {what} in its {file}, which would change the answers and is not supported; "
        "run it with its own library, or if it is there by mistake, compile a copy without it"
    )


def caveats(config: Mapping[str, Any]) -> Iterator[str]:
    for key, meaning in NOTED.items():
        if config.get(key):
            yield f"The checkpoint's {key} {meaning}"
    for path, part in parts(config):
        decoder = DECODERS.get(str(part.get("model_type")))
        window, max_positions = part.get("sliding_window"), part.get("max_position_embeddings")
        if not (decoder and decoder.ignores_sliding_window and isinstance(window, int)):
            continue
        if not max_positions or window < max_positions:
            yield (
                f"The checkpoint's {path}sliding_window is ignored, as its model class ignores it; "
                f"transformers' generate would still forget all but the last {window} tokens"
            )


def unknown_keys(config: Mapping[str, Any]) -> Iterator[str]:
    """A key whose value is null or false asks for nothing, and is left out."""
    for path, part in parts(config):
        for key, value in part.items():
            if key not in KNOWN and value is not None and value is not False:
                yield path + key
