"""Idefics3 and SmolVLM: a SigLIP tower, a pixel shuffle and a Llama decoder."""

from typing import Any

import torch
from torch import Tensor, nn

from rbln_cli.artifact.manifest import Vision
from rbln_cli.errors import RecipeError
from rbln_cli.models import llama, ops
from rbln_cli.models.family import ImageEncoder, Model
from rbln_cli.models.layers import Linear
from rbln_cli.models.vit import VisionTransformer, patches_per_side


class Connector(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.factor = config.scale_factor
        inputs = config.vision_config.hidden_size * self.factor**2
        projection = Linear(inputs, config.text_config.hidden_size, bias=False)
        self.modality_projection = nn.ModuleDict({"proj": projection})

    def forward(self, patches: Tensor) -> Tensor:
        return self.modality_projection["proj"](ops.space_to_depth(patches, self.factor))


def position_index(side: int) -> Tensor:
    """transformers buckets each patch's float32 coordinate. Unless `side` is a power of two, some
    land a bucket short, so the same arithmetic is needed to get the same answer."""
    coordinates = torch.arange(side).float() * (1.0 / torch.tensor(side))
    buckets = torch.bucketize(coordinates, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return (buckets[:, None] * side + buckets).flatten()


def multimodal(config: Any) -> Model:
    if (kind := config.text_config.model_type) != "llama":
        raise RecipeError(f"Idefics3 with a {kind} decoder is not supported; with llama it is")
    side = patches_per_side(config.vision_config)
    spec = Vision(
        processor="idefics3",
        image_size=config.vision_config.image_size,
        tokens_per_tile=(side // config.scale_factor) ** 2,
        image_token_id=config.image_token_id,
        two_way=False,
    )
    tower = VisionTransformer(config.vision_config, position_index(side))
    return Model(
        llama.decoder(config.text_config, config.tie_word_embeddings),
        ImageEncoder(tower, Connector(config), spec),
        ("text_model", "vision_model", "connector"),
    )
