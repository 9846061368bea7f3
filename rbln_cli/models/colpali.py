"""ColPali: PaliGemma reads a page or a query both ways, and gives a short vector for each token."""

from typing import Any

from torch import nn

from rbln_cli.models import decoders, siglip
from rbln_cli.models.family import ImageEncoder, TorchModel, text_prefixes, tower_prefixes
from rbln_cli.models.layers import Linear, Sensitivity
from rbln_cli.models.text import Packed, TextEncoder
from rbln_cli.models.transformer import EncoderStates, Outputs


class Retriever(TextEncoder):
    takes_embeddings = True

    def __init__(self, config: Any) -> None:
        super().__init__(decoders.text_config(config.vlm_config.text_config, bidirectional=True))
        self.embedding_proj_layer = Linear(self.config.hidden_size, config.embedding_dim)

    def encode(self, rows: Packed, source: EncoderStates | None = None) -> Outputs:
        found = super().encode(rows)
        return found | {"embeddings": self.embedding_proj_layer(found["last_hidden_state"])}


def retriever(config: Any, _: object) -> TorchModel:
    vlm, projector = config.vlm_config, nn.Sequential()
    projector.add_module(
        "linear",
        Linear(
            vlm.vision_config.hidden_size, vlm.text_config.hidden_size, sensitivity=Sensitivity.HIGH
        ),
    )
    tower = siglip.tower(vlm.vision_config)
    prefixes = text_prefixes("text", "vlm.") | {
        "embedding_proj_layer.": "text.embedding_proj_layer."
    }
    return TorchModel(
        prefixes | tower_prefixes("vision_tower", "multi_modal_projector", "vlm."),
        text=Retriever(config),
        vision=ImageEncoder(tower, "colpali", projector, image_token_id=vlm.image_token_id),
        submodules={
            "text": (
                "vlm/language_model",
                f"{decoders.KINDS[vlm.text_config.model_type][0]}Model",
            ),
            "vision": ("vlm/vision_tower", "SiglipVisionModel"),
        },
        unused=r"text\.lm_head\.weight",
        copies={"text.embed_tokens.weight": ("text.lm_head.weight",)},
    )
