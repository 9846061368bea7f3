"""Llama, and what is built like it: SmolLM2 and Llama 3."""

from typing import Any

from rbln_cli.models.decoder import Decoder, DecoderConfig, rope_frequencies
from rbln_cli.models.family import Model
from rbln_cli.models.layers import activation_named


def decoder(config: Any, tied_head: bool) -> Decoder:
    return Decoder(
        DecoderConfig(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            max_positions=config.max_position_embeddings,
            windows=(None,) * config.num_hidden_layers,
            frequencies={None: rope_frequencies(config, config.head_dim)},
            activation=activation_named(config.hidden_act),
            attention_scale=config.head_dim**-0.5,
            norm_eps=config.rms_norm_eps,
            tied_head=tied_head,
            attention_bias=config.attention_bias,
            mlp_bias=config.mlp_bias,
        )
    )


def text(config: Any) -> Model:
    return Model(decoder(config, config.tie_word_embeddings))
