"""SigLIP's vision tower, which other families use too, and the head that pools it."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from rbln_cli.artifact.manifest import Embedding
from rbln_cli.models import ops
from rbln_cli.models.family import ImageEncoder, TorchModel
from rbln_cli.models.layers import Linear, Sensitivity, parameter
from rbln_cli.models.transformer import Layer, LayerConfig, Outputs
from rbln_cli.models.vit import LAYER, TOWER, Size, VisionTransformer


def tower(config: Any, size: Size | None = None) -> VisionTransformer:
    return VisionTransformer(config, TOWER, LayerConfig.of(config, LAYER), size)


class Pooler(Layer):
    """One learned query attends to the patches, and an MLP follows."""

    def __init__(self, config: LayerConfig) -> None:
        names = {"mlp_norm": "layernorm", "up": "mlp.fc1", "down": "mlp.fc2"}
        super().__init__(replace(config, names=names))
        self.set_sensitivity(Sensitivity.HIGH, "down")
        width = config.hidden_size
        self.probe, self.attention = parameter(width), nn.Module()
        self.attention.in_proj_weight = parameter(3 * width, width)
        self.attention.in_proj_bias = parameter(3 * width)
        self.attention.out_proj = Linear(width, width)

    def pool(self, patches: Tensor) -> Tensor:
        config, width = self.config, self.config.hidden_size
        attention: Any = self.attention
        asked, seen = (
            ops.linear(x, attention.in_proj_weight, attention.in_proj_bias)
            for x in (ops.constant(self.probe), patches)
        )
        q = ops.slice_columns(asked, 0, width)
        k, v = (ops.slice_columns(seen, start, width) for start in (width, 2 * width))
        x = attention.out_proj(ops.attention(q, k, v, config.head_dim, config.attention_scale))
        return ops.add(x, self.feed_forward(self["mlp_norm"](x)))


class Embedder(ImageEncoder):
    def __init__(self, config: Any, size: Size | None) -> None:
        super().__init__(tower(config, size), "siglip")
        self.head = Pooler(self.tower.config) if getattr(config, "vision_use_head", True) else None
        if self.head is None:
            self.tower.mark_output_sensitive()

    def outputs(self, states: list[Tensor], found: Outputs) -> Outputs:
        if self.head is None:
            return found
        return found | {"pooler_output": self.head.pool(found["last_hidden_state"])}


def vision(config: Any, size: Size | None) -> TorchModel:
    prefixes = {
        f"{root}{part}": ours
        for root in ("", "vision_model.")
        for part, ours in (("", "vision.tower."), ("head.", "vision.head."))
    }
    return TorchModel(
        prefixes,
        vision=Embedder(getattr(config, "vision_config", config), size),
        unused=r"vision\.tower\.(text_model\..*|logit_scale|logit_bias)",
        embedding=Embedding(),
        interpolation="when asked",
    )
