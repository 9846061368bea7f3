"""Gemma 3 with images: a pooled SigLIP tower, whose tokens attend to each other bidirectionally."""

import math
from typing import Any

from torch import Tensor, nn

from rbln_cli.models import Family, ops, siglip
from rbln_cli.models.family import ImageEncoder, TorchModel, text_prefixes, tower_prefixes
from rbln_cli.models.language_model import inner_decoder
from rbln_cli.models.layers import RMSNorm, Sensitivity, parameter


class Projector(nn.Module):
    sensitivity = Sensitivity.HIGH

    def __init__(self, config: Any, side: int) -> None:
        super().__init__()
        tower, text = config.vision_config, config.text_config
        self.side, self.factor = side, side // math.isqrt(config.mm_tokens_per_image)
        self.mm_soft_emb_norm = RMSNorm(tower.hidden_size, tower.layer_norm_eps, offset=1.0)
        self.mm_input_projection_weight = parameter(tower.hidden_size, text.hidden_size)

    def forward(self, patches: Tensor) -> Tensor:
        pooled = self.mm_soft_emb_norm(ops.average_pool(patches, self.factor, self.side))
        return ops.linear(pooled, self.mm_input_projection_weight, axes=(1, 0))


def build(config: Any, family: Family) -> TorchModel:
    tower = siglip.tower(config.vision_config)
    decoder, decoder_class = inner_decoder(config.text_config, config.tie_word_embeddings)
    vision = ImageEncoder(
        tower,
        "gemma3",
        Projector(config, tower.grid[1]),
        tokens_per_tile=config.mm_tokens_per_image,
        image_token_id=config.image_token_id,
        bidirectional=True,
    )
    return TorchModel(
        text_prefixes("decoder") | tower_prefixes("vision_tower", "multi_modal_projector"),
        decoder=decoder,
        vision=vision,
        submodules={
            "decoder": ("language_model", decoder_class),
            "vision": ("vision_tower", "SiglipVisionModel"),
        },
    )
