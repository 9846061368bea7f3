"""DINOv2: a tower with scaled residuals, which takes any size. Its class token is its embedding."""

from typing import Any

from torch import Tensor

from rbln_cli.artifact.manifest import Embedding
from rbln_cli.errors import RecipeError
from rbln_cli.models import Family, bert, ops
from rbln_cli.models.config import LayerConfig
from rbln_cli.models.family import ImageEncoder, TorchModel
from rbln_cli.models.transformer import Outputs
from rbln_cli.models.vit import MLP, VisionTransformer

LAYER = bert.attention_names("attention", "attention") | MLP
LAYER |= {"attention_norm": "norm1", "attention_scale": "layer_scale1"}
LAYER |= {"mlp_norm": "norm2", "mlp_scale": "layer_scale2"}
TOWER = {
    "patches": "embeddings.patch_embeddings.projection",
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "layers": "encoder.layer",
    "norm": "layernorm",
}
UNUSED = r"vision\.tower\.embeddings\.mask_token"


def tower(config: Any) -> VisionTransformer:
    if config.model_type != "dinov2" or config.use_swiglu_ffn:
        raise RecipeError("this backbone is not supported; DINOv2 small, base and large are")
    layer = LayerConfig.from_hf(
        config,
        LAYER,
        intermediate_size=int(config.hidden_size * config.mlp_ratio),
        no_bias=() if config.qkv_bias else ("q", "k", "v"),
    )
    return VisionTransformer(config, TOWER, layer)


class Embedder(ImageEncoder):
    def __init__(self, config: Any) -> None:
        super().__init__(tower(config), "clip")
        self.tower.mark_output_sensitive()

    def project(self, states: list[Tensor], outputs: Outputs) -> Outputs:
        return outputs | {"pooler_output": ops.slice_rows(outputs["last_hidden_state"], 0, 1)}


def build(config: Any, family: Family) -> TorchModel:
    return TorchModel(
        {"": "vision.tower."},
        vision=Embedder(config),
        unused=UNUSED,
        embedding=Embedding(),
        interpolation="always",
    )
