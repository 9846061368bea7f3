"""Idefics3 and SmolVLM: a SigLIP tower, a pixel shuffle and a Llama decoder."""

from typing import Any

import torch
from torch import Tensor, nn

from rbln_cli.models import Family, ops
from rbln_cli.models.config import LayerConfig
from rbln_cli.models.family import ImageEncoder, TorchModel, text_prefixes, tower_prefixes
from rbln_cli.models.language_model import inner_decoder
from rbln_cli.models.layers import SensitiveLinear
from rbln_cli.models.vit import LAYER, TOWER, VisionTransformer


class Tower(VisionTransformer):
    """transformers buckets each patch's float32 coordinate. Unless the side is a power of two, some
    land a bucket short, so the same arithmetic is needed to get the same answer."""

    position_index: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__(config, TOWER, LayerConfig.from_hf(config, LAYER))
        side = self.grid[1]
        coordinates = torch.arange(side).float() * (1.0 / torch.tensor(side))
        buckets = torch.bucketize(coordinates, torch.arange(1 / side, 1.0, 1 / side), right=True)
        index = (buckets[:, None] * side + buckets).reshape(-1, 1)
        self.register_buffer("position_index", index.int(), persistent=False)

    def positions(self) -> Tensor:
        return ops.select_rows(super().positions(), ops.constant(self.position_index))


class Connector(nn.Module):
    def __init__(self, config: Any, side: int) -> None:
        super().__init__()
        self.side, self.factor = side, config.scale_factor
        inputs = config.vision_config.hidden_size * self.factor**2
        projection = SensitiveLinear(inputs, config.text_config.hidden_size, bias=False)
        self.modality_projection = nn.ModuleDict({"proj": projection})

    def forward(self, patches: Tensor) -> Tensor:
        return self.modality_projection["proj"](ops.space_to_depth(patches, self.factor, self.side))


def build(config: Any, family: Family) -> TorchModel:
    tower = Tower(config.vision_config)
    decoder, decoder_class = inner_decoder(config.text_config, config.tie_word_embeddings)
    vision = ImageEncoder(
        tower,
        "idefics3",
        Connector(config, tower.grid[1]),
        tokens_per_tile=(tower.grid[1] // config.scale_factor) ** 2,
        image_token_id=config.image_token_id,
    )
    return TorchModel(
        text_prefixes("decoder") | tower_prefixes("vision_model", "connector"),
        decoder=decoder,
        vision=vision,
        submodules={
            "decoder": ("text_model", decoder_class),
            "vision": ("vision_model", "Idefics3VisionTransformer"),
        },
    )
