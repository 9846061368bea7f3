"""BLIP-2: learned queries read a tower through the Q-Former, and go before a decoder's prompt."""

from typing import Any

from torch import Tensor, nn

from rbln_cli.errors import RecipeError
from rbln_cli.models import bert, decoders, ops
from rbln_cli.models.family import ImageEncoder, TorchModel, text_prefixes, tower_prefixes
from rbln_cli.models.layers import Linear, Sensitivity, parameter
from rbln_cli.models.transformer import EncoderStates, Layer, LayerConfig, Uncached
from rbln_cli.models.vit import LAYER, TOWER, Size, VisionTransformer

TOWER_LAYER = {role: path for role, path in LAYER.items() if role not in ("q", "k", "v")}
TOWER_LAYER |= {"qkv": "self_attn.qkv", "out": "self_attn.projection"}
QUERY_LAYER = bert.attention_names("attention", "attention") | {
    "up": "intermediate_query.dense",
    "down": "output_query.dense",
    "mlp_norm": "output_query.LayerNorm",
}
CROSS = {
    "cross_norm" if role == "attention_norm" else f"cross_{role}": path
    for role, path in bert.attention_names("crossattention", "attention").items()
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
        own = config.qformer_config
        plain, self.config = (
            LayerConfig.of(own, names, norm_first=False, source_size=own.encoder_hidden_size)
            for names in (QUERY_LAYER, QUERY_LAYER | CROSS)
        )
        self.query_tokens = parameter(config.num_query_tokens, own.hidden_size)
        self.layernorm = plain.norm()
        self.layer = nn.ModuleList(
            Layer(plain if index % own.cross_attention_frequency else self.config)
            for index in range(own.num_hidden_layers)
        )
        self.language_projection = Linear(
            own.hidden_size, config.text_config.hidden_size, sensitivity=Sensitivity.HIGH
        )

    def forward(self, patches: Tensor) -> Tensor:
        x, attention = self.layernorm(ops.constant(self.query_tokens)), Uncached(self.config)
        for layer in self.layer:
            x = layer(x, attention, EncoderStates(patches, attention), None)
        return self.language_projection(x)


def multimodal(config: Any, size: Size | None) -> TorchModel:
    if config.image_token_id is None:
        raise RecipeError(
            "this BLIP-2 checkpoint has no image_token_index, which transformers needs too; use "
            "its latest revision"
        )
    own, text = config.vision_config, config.text_config
    names = TOWER | {"positions": "embeddings.position_embedding"}
    names["class_token"] = "embeddings.class_embedding"
    layer = LayerConfig.of(own, TOWER_LAYER, unbiased=() if own.qkv_bias else ["qkv"])
    decoder, kind = decoders.inner_decoder(text, text.tie_word_embeddings)
    vision = ImageEncoder(
        VisionTransformer(own, names, layer, size),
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
            "decoder": ("language_model", kind),
            "vision": ("vision_model", "Blip2VisionModel"),
        },
        unused=r"vision\.projector\.layer\.\d+\.(intermediate|output)\..*",  # for matching text
        interpolation="when asked",
    )
