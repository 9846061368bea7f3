"""Gemma 3: sliding and global layers, and a SigLIP tower whose tokens attend both ways."""

import math
from typing import Any

from torch import Tensor, nn

from rbln_cli.artifact.manifest import Vision
from rbln_cli.errors import RecipeError
from rbln_cli.models import ops
from rbln_cli.models.decoder import Decoder, DecoderConfig, rope_frequencies
from rbln_cli.models.family import ImageEncoder, Model
from rbln_cli.models.layers import RMSNorm, activation_named, parameter
from rbln_cli.models.vit import VisionTransformer, patches_per_side


def decoder(config: Any, tied_head: bool, logit_softcap: float | None) -> Decoder:
    if getattr(config, "use_bidirectional_attention", False):
        raise RecipeError("use_bidirectional_attention is not supported: it makes an encoder")
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    return Decoder(
        DecoderConfig(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            max_positions=config.max_position_embeddings,
            windows=tuple(windows[kind] for kind in config.layer_types),
            frequencies={
                windows[kind]: rope_frequencies(config, config.head_dim, kind)
                for kind in sorted(set(config.layer_types))
            },
            activation=activation_named(config.hidden_activation),
            attention_scale=config.query_pre_attn_scalar**-0.5,
            norm_eps=config.rms_norm_eps,
            tied_head=tied_head,
            attention_bias=config.attention_bias,
            norm_offset=1.0,
            embed_scale=config.hidden_size**0.5,
            qk_norm=True,
            sandwich_norms=True,
            logit_softcap=logit_softcap,
        )
    )


class Projector(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        tower = config.vision_config
        self.factor = patches_per_side(tower) // math.isqrt(config.mm_tokens_per_image)
        self.mm_soft_emb_norm = RMSNorm(tower.hidden_size, tower.layer_norm_eps, offset=1.0)
        self.mm_input_projection_weight = parameter(
            tower.hidden_size, config.text_config.hidden_size
        )

    def forward(self, patches: Tensor) -> Tensor:
        pooled = self.mm_soft_emb_norm(ops.average_pool(patches, self.factor))
        return ops.linear(pooled, self.mm_input_projection_weight, axes=(1, 0))


def text(config: Any) -> Model:
    return Model(decoder(config, config.tie_word_embeddings, config.final_logit_softcapping))


def multimodal(config: Any) -> Model:
    spec = Vision(
        processor="gemma3",
        image_size=config.vision_config.image_size,
        tokens_per_tile=config.mm_tokens_per_image,
        image_token_id=config.image_token_id,
        two_way=True,
    )
    return Model(
        # transformers caps the logits of the text-only class alone.
        decoder(config.text_config, config.tie_word_embeddings, logit_softcap=None),
        ImageEncoder(VisionTransformer(config.vision_config), Projector(config), spec),
        ("language_model", "vision_tower", "multi_modal_projector"),
    )
