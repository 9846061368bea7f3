"""CLIP: a text model and a vision model, together or alone, with or without their projections."""

from functools import partial
from typing import Any

from torch import Tensor

from rbln_cli.artifact.manifest import Embedding
from rbln_cli.models import ops
from rbln_cli.models.family import ImageEncoder, TorchModel
from rbln_cli.models.layers import Linear, Sensitivity, parameter
from rbln_cli.models.text import Packed, TextConfig, TextEncoder
from rbln_cli.models.transformer import EncoderStates, LayerConfig, Outputs
from rbln_cli.models.vit import LAYER, TOWER, Size, VisionTransformer

TEXT = {"tokens": "embeddings.token_embedding", "positions": "embeddings.position_embedding"}
TEXT["layers"] = "encoder.layers"
TEXT_PREFIXES = {"text_model.": "text.", "text_projection.": "text.projection."}
VISION_PREFIXES = {"vision_model.": "vision.tower.", "visual_projection.": "vision.projector."}


def tower(config: Any, size: Size | None = None) -> VisionTransformer:
    names = TOWER | {"class_token": "embeddings.class_embedding", "embed_norm": "pre_layrnorm"}
    return VisionTransformer(
        config, names, LayerConfig.of(config, LAYER, unbiased=["patches"]), size
    )


class VisionModel(ImageEncoder):
    def __init__(self, config: Any, size: Size | None, projected: int | None) -> None:
        super().__init__(tower(config, size), "clip")
        if projected:
            self.projector = Linear(
                config.hidden_size, projected, bias=False, sensitivity=Sensitivity.HIGH
            )
        else:
            self.tower.mark_output_sensitive()

    def outputs(self, states: list[Tensor], found: Outputs) -> Outputs:
        pooled = self.tower["norm"](ops.slice_rows(states[-1], 0, 1))
        found = found | {"last_hidden_state": states[-1]}
        if self.projector is None:
            return found | {"pooler_output": pooled}
        return found | {"image_embeds": self.projector(pooled)}


class TextModel(TextEncoder):
    def __init__(self, config: Any, projected: int | None) -> None:
        super().__init__(
            TextConfig(
                names=TEXT,
                layer=LayerConfig.of(config, LAYER),
                vocab_size=config.vocab_size,
                max_positions=config.max_position_embeddings,
                windows=(None,) * config.num_hidden_layers,
            )
        )
        self.final_layer_norm = self.config.layer.norm()  # the last hidden state comes before it
        self.projection = Linear(config.hidden_size, projected, bias=False) if projected else None
        # Old configs give 2 for the end token, which is really the last of the vocabulary.
        end = None if config.eos_token_id == 2 else config.eos_token_id
        self.embedding = Embedding(pooling="end", end_token_id=end)

    def encode(self, rows: Packed, source: EncoderStates | None = None) -> Outputs:
        found = super().encode(rows)
        found["last_hidden_state"] = self.final_layer_norm(found["last_hidden_state"])
        pooled = ops.select_rows(found["last_hidden_state"], rows.query_position)
        if self.projection is None:
            return found | {"pooler_output": pooled}
        return found | {"text_embeds": self.projection(pooled)}


def both(config: Any, size: Size | None) -> TorchModel:
    reader = TextModel(config.text_config, config.projection_dim)
    model = TorchModel(
        TEXT_PREFIXES | VISION_PREFIXES,
        text=reader,
        vision=VisionModel(config.vision_config, size, config.projection_dim),
        submodules={
            "text": ("text_model", "CLIPTextModelWithProjection"),
            "vision": ("vision_model", "CLIPVisionModelWithProjection"),
        },
        embedding=reader.embedding,
        interpolation="when asked",
    )
    model.logit_scale = parameter(1)
    return model


def text(config: Any, _: object, projected: bool = False) -> TorchModel:
    reader = TextModel(config, config.projection_dim if projected else None)
    return TorchModel({"": "text."} | TEXT_PREFIXES, text=reader, embedding=reader.embedding)


def vision(config: Any, size: Size | None, projected: bool = False) -> TorchModel:
    return TorchModel(
        {"": "vision.tower."} | VISION_PREFIXES,
        vision=VisionModel(config, size, config.projection_dim if projected else None),
        embedding=Embedding(),
        interpolation="when asked",
    )


projected_text, projected_vision = partial(text, projected=True), partial(vision, projected=True)
