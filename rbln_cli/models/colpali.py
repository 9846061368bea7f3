"""ColPali: a bidirectional PaliGemma gives a short vector for each token of a page or a query."""

from typing import Any

from torch import Tensor, nn

from rbln_cli.models import Family, decoders, siglip
from rbln_cli.models.family import ImageEncoder, TorchModel, text_prefixes, tower_prefixes
from rbln_cli.models.layers import Linear, SensitiveLinear
from rbln_cli.models.text import TextEncoder
from rbln_cli.models.transformer import Outputs


class Retriever(TextEncoder):
    takes_embeddings = True

    def __init__(self, config: Any) -> None:
        super().__init__(decoders.text_config(config.vlm_config.text_config, bidirectional=True))
        self.embedding_proj_layer = Linear(self.config.hidden_size, config.embedding_dim)

    def run_head(self, hidden: Tensor, query_position: Tensor, sequences: Tensor) -> Outputs:
        return {"embeddings": self.embedding_proj_layer(hidden)}


def build(config: Any, family: Family) -> TorchModel:
    vlm = config.vlm_config
    projector = nn.Sequential()
    projector.linear = SensitiveLinear(vlm.vision_config.hidden_size, vlm.text_config.hidden_size)
    tower = siglip.tower(vlm.vision_config)
    text = Retriever(config)
    text_class = decoders.DECODERS[vlm.text_config.model_type].architecture("embed")
    return TorchModel(
        text_prefixes("text", "vlm.")
        | {"embedding_proj_layer.": "text.embedding_proj_layer."}
        | tower_prefixes("vision_tower", "multi_modal_projector", "vlm."),
        text=text,
        vision=ImageEncoder(tower, "colpali", projector, image_token_id=vlm.image_token_id),
        submodules={
            "text": ("vlm/language_model", text_class),
            "vision": ("vlm/vision_tower", "SiglipVisionModel"),
        },
        unused=r"text\.lm_head\.weight",
        fallbacks={"text.embed_tokens.weight": ("text.lm_head.weight",)},
    )
