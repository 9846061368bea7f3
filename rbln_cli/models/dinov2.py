"""DINOv2: a tower with scaled residuals, which takes any size. Its class token is its embedding."""

from typing import Any

from torch import Tensor

from rbln_cli.artifact.manifest import Embedding
from rbln_cli.errors import RecipeError
from rbln_cli.models import bert, ops
from rbln_cli.models.family import ImageEncoder, TorchModel
from rbln_cli.models.transformer import LayerConfig, Outputs
from rbln_cli.models.vit import Size, VisionTransformer

LAYER = bert.attention_names("attention", "attention") | {"up": "mlp.fc1", "down": "mlp.fc2"}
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


def tower(config: Any, size: Size | None) -> VisionTransformer:
    if config.model_type != "dinov2" or config.use_swiglu_ffn:
        raise RecipeError("this backbone is not supported; DINOv2 small, base and large are")
    layer = LayerConfig.of(
        config,
        LAYER,
        intermediate_size=int(config.hidden_size * config.mlp_ratio),
        unbiased=() if config.qkv_bias else ("q", "k", "v"),
    )
    return VisionTransformer(config, TOWER, layer, size)


class Embedder(ImageEncoder):
    def __init__(self, config: Any, size: Size | None) -> None:
        super().__init__(tower(config, size), "clip")
        self.tower.mark_output_sensitive()

    def outputs(self, states: list[Tensor], found: Outputs) -> Outputs:
        return found | {"pooler_output": ops.slice_rows(found["last_hidden_state"], 0, 1)}


def vision(config: Any, size: Size | None) -> TorchModel:
    return TorchModel(
        {"": "vision.tower."},
        vision=Embedder(config, size),
        unused=UNUSED,
        embedding=Embedding(),
        interpolation="always",
    )
