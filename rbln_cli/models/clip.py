"""CLIP: a text model and a vision model, together or alone, with or without their projections."""

from typing import Any

from torch import Tensor

from rbln_cli.artifact.manifest import Embedding
from rbln_cli.models import Family, ops
from rbln_cli.models.config import LayerConfig, TextConfig
from rbln_cli.models.family import ImageEncoder, TorchModel
from rbln_cli.models.layers import Linear, SensitiveLinear, make_norm, parameter
from rbln_cli.models.text import TextEncoder
from rbln_cli.models.transformer import Outputs
from rbln_cli.models.vit import LAYER, TOWER, VisionTransformer

STACK = {
    "tokens": "embeddings.token_embedding",
    "positions": "embeddings.position_embedding",
    "layers": "encoder.layers",
}
TEXT_PREFIXES = {"text_model.": "text.", "text_projection.": "text.projection."}
VISION_PREFIXES = {"vision_model.": "vision.tower.", "visual_projection.": "vision.projector."}


def tower(config: Any) -> VisionTransformer:
    names = TOWER | {"class_token": "embeddings.class_embedding", "embed_norm": "pre_layrnorm"}
    return VisionTransformer(config, names, LayerConfig.from_hf(config, LAYER, no_bias=["patches"]))


def end_token_id(config: Any) -> int | None:
    """None means the last of the vocabulary, for which old configs give 2."""
    return None if config.eos_token_id == 2 else int(config.eos_token_id)


class VisionModel(ImageEncoder):
    def __init__(self, config: Any, projection_dim: int | None) -> None:
        super().__init__(tower(config), "clip")
        if projection_dim:
            self.projector = SensitiveLinear(config.hidden_size, projection_dim, bias=False)
        else:
            self.tower.mark_output_sensitive()

    def project(self, states: list[Tensor], outputs: Outputs) -> Outputs:
        pooled = self.tower["norm"](ops.slice_rows(states[-1], 0, 1))
        outputs["last_hidden_state"] = states[-1]  # CLIP's final norm is for the class token alone
        if self.projector is None:
            return outputs | {"pooler_output": pooled}
        return outputs | {"image_embeds": self.projector(pooled)}


class TextModel(TextEncoder):
    def __init__(self, config: Any, projection_dim: int | None) -> None:
        super().__init__(TextConfig.from_hf(config, STACK, LayerConfig.from_hf(config, LAYER)))
        width = config.hidden_size
        # This is not the stack's norm, because the last of `hidden_states` comes before it.
        self.final_layer_norm = make_norm(self.config.layer)
        self.projection = Linear(width, projection_dim, bias=False) if projection_dim else None
        self.embedding = Embedding(pooling="end", end_token_id=end_token_id(config))

    def run_head(self, hidden: Tensor, query_position: Tensor, sequences: Tensor) -> Outputs:
        hidden = self.final_layer_norm(hidden)
        pooled = ops.select_rows(hidden, query_position)
        if self.projection is None:
            return {"last_hidden_state": hidden, "pooler_output": pooled}
        return {"last_hidden_state": hidden, "text_embeds": self.projection(pooled)}


def _dual_encoder(config: Any) -> TorchModel:
    text = TextModel(config.text_config, config.projection_dim)
    model = TorchModel(
        TEXT_PREFIXES | VISION_PREFIXES,
        text=text,
        vision=VisionModel(config.vision_config, config.projection_dim),
        submodules={
            "text": ("text_model", "CLIPTextModelWithProjection"),
            "vision": ("vision_model", "CLIPVisionModelWithProjection"),
        },
        embedding=text.embedding,
        interpolation="when asked",
    )
    model.logit_scale = parameter(1)
    return model


def build(config: Any, family: Family) -> TorchModel:
    if family.architecture == "CLIPModel":
        return _dual_encoder(config)
    has_projection = family.architecture.endswith("WithProjection")
    projection_dim = config.projection_dim if has_projection else None
    if family.architecture.startswith("CLIPText"):
        text = TextModel(config, projection_dim)
        return TorchModel({"": "text."} | TEXT_PREFIXES, text=text, embedding=text.embedding)
    return TorchModel(
        {"": "vision.tower."} | VISION_PREFIXES,
        vision=VisionModel(config, projection_dim),
        embedding=Embedding(),
        interpolation="when asked",
    )
