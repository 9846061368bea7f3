"""SigLIP's vision tower, which other families use too, and the head that pools it."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from rbln_cli.artifact.manifest import Embedding
from rbln_cli.models import Family, ops
from rbln_cli.models.config import LayerConfig
from rbln_cli.models.family import ImageEncoder, TorchModel
from rbln_cli.models.layers import Linear, Sensitivity, parameter
from rbln_cli.models.transformer import Layer, Outputs
from rbln_cli.models.vit import LAYER, MLP, TOWER, VisionTransformer


def tower(config: Any) -> VisionTransformer:
    return VisionTransformer(config, TOWER, LayerConfig.from_hf(config, LAYER))


class Pooler(Layer):
    """One learned query attends to the patches, and an MLP follows."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__(replace(config, names={"mlp_norm": "layernorm"} | MLP))
        self.set_sensitivity(Sensitivity.HIGH, "down")
        width = config.hidden_size
        self.probe = parameter(width)
        self.attention: Any = nn.Module()
        self.attention.in_proj_weight = parameter(3 * width, width)
        self.attention.in_proj_bias = parameter(3 * width)
        self.attention.out_proj = Linear(width, width)

    def pool(self, patches: Tensor) -> Tensor:
        config, width = self.config, self.config.hidden_size
        in_proj = self.attention.in_proj_weight, self.attention.in_proj_bias
        probe_qkv = ops.linear(ops.constant(self.probe), *in_proj)
        patch_qkv = ops.linear(patches, *in_proj)
        q = ops.slice_columns(probe_qkv, 0, width)
        k = ops.slice_columns(patch_qkv, width, width)
        v = ops.slice_columns(patch_qkv, 2 * width, width)
        x = self.attention.out_proj(ops.attention(q, k, v, config.head_dim, config.attention_scale))
        return ops.add(x, self.feed_forward(self["mlp_norm"](x)))


class Embedder(ImageEncoder):
    def __init__(self, config: Any) -> None:
        super().__init__(tower(config), "siglip")
        self.head = Pooler(self.tower.config) if getattr(config, "vision_use_head", True) else None
        if self.head is None:
            self.tower.mark_output_sensitive()

    def project(self, states: list[Tensor], outputs: Outputs) -> Outputs:
        if self.head is None:
            return outputs
        return outputs | {"pooler_output": self.head.pool(outputs["last_hidden_state"])}


def build(config: Any, family: Family) -> TorchModel:
    paths = {"": "vision.tower.", "head.": "vision.head."}
    return TorchModel(
        {root + name: path for root in ("", "vision_model.") for name, path in paths.items()},
        vision=Embedder(getattr(config, "vision_config", config)),
        unused=r"vision\.tower\.(text_model\..*|logit_scale|logit_bias)",
        embedding=Embedding(),
        interpolation="when asked",
    )
