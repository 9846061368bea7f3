"""BLIP-2: a Q-Former's learned queries attend to a tower, and go before a decoder's prompt."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from rbln_cli.errors import RecipeError
from rbln_cli.models import Family, bert, ops
from rbln_cli.models.config import LayerConfig, without
from rbln_cli.models.family import ImageEncoder, TorchModel, text_prefixes, tower_prefixes
from rbln_cli.models.language_model import inner_decoder
from rbln_cli.models.layers import SensitiveLinear, make_norm, parameter
from rbln_cli.models.transformer import CrossAttention, EncoderAttention, Layer
from rbln_cli.models.vit import LAYER, TOWER, VisionTransformer

TOWER_NAMES = TOWER | {
    "positions": "embeddings.position_embedding",
    "class_token": "embeddings.class_embedding",
}
TOWER_LAYER = without(LAYER, "q", "k", "v")
TOWER_LAYER |= {"qkv": "self_attn.qkv", "out": "self_attn.projection"}
QUERY_LAYER = bert.attention_names("attention", "attention") | {
    "up": "intermediate_query.dense",
    "down": "output_query.dense",
    "mlp_norm": "output_query.LayerNorm",
}
CROSS = {
    "cross_norm" if part == "attention_norm" else f"cross_{part}": path
    for part, path in bert.attention_names("crossattention", "attention").items()
}
PREFIXES = {
    "query_tokens": "vision.projector.query_tokens",
    "qformer.": "vision.projector.",
    "qformer.encoder.": "vision.projector.",
    "language_projection.": "vision.projector.language_projection.",
}


class QFormer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        qformer, text_size = config.qformer_config, config.text_config.hidden_size
        self.config = LayerConfig.from_hf(qformer, QUERY_LAYER, norm_first=False)
        with_cross = replace(
            self.config, names=QUERY_LAYER | CROSS, encoder_hidden_size=qformer.encoder_hidden_size
        )
        self.query_tokens = parameter(config.num_query_tokens, qformer.hidden_size)
        self.layernorm = make_norm(self.config)
        self.layer = nn.ModuleList(
            Layer(with_cross if index % qformer.cross_attention_frequency == 0 else self.config)
            for index in range(qformer.num_hidden_layers)
        )
        self.language_projection = SensitiveLinear(qformer.hidden_size, text_size)

    def forward(self, patches: Tensor) -> Tensor:
        attention = EncoderAttention(self.config)
        x = self.layernorm(ops.constant(self.query_tokens))
        for layer in self.layer:
            x = layer(x, attention, CrossAttention(patches, attention), None)
        return self.language_projection(x)


def build(config: Any, family: Family) -> TorchModel:
    if config.image_token_id is None:
        raise RecipeError(
            "this BLIP-2 checkpoint has no image_token_index, which transformers needs too; use "
            "its latest revision"
        )
    tower, text = config.vision_config, config.text_config
    layer = LayerConfig.from_hf(tower, TOWER_LAYER, no_bias=() if tower.qkv_bias else ["qkv"])
    decoder, decoder_class = inner_decoder(text, text.tie_word_embeddings)
    vision = ImageEncoder(
        VisionTransformer(tower, TOWER_NAMES, layer),
        "blip2",
        QFormer(config),
        tokens_per_tile=config.num_query_tokens,
        image_token_id=config.image_token_id,
    )
    return TorchModel(
        text_prefixes("decoder") | tower_prefixes("vision_model") | PREFIXES,
        decoder=decoder,
        vision=vision,
        submodules={
            "decoder": ("language_model", decoder_class),
            "vision": ("vision_model", "Blip2VisionModel"),
        },
        unused=r"vision\.projector\.layer\.\d+\.(intermediate|output)\..*",  # MLPs for text input
        interpolation="when asked",
    )
