"""LLaVA-NeXT: chosen layers of a tower, and an MLP. Its image processor arranges the tiles."""

from functools import reduce
from typing import Any

from torch import Tensor, nn

from rbln_cli.errors import RecipeError
from rbln_cli.models import Family, clip, ops, siglip
from rbln_cli.models.config import activation_name
from rbln_cli.models.family import ImageEncoder, TorchModel, text_prefixes, tower_prefixes
from rbln_cli.models.language_model import inner_decoder
from rbln_cli.models.layers import Linear, SensitiveLinear, parameter
from rbln_cli.models.transformer import Outputs

# A tile's rows must be its patches alone, so the strategy has to suit the tower.
_TOWERS = {
    ("clip_vision_model", "default"): (clip.tower, "CLIPVisionModel"),
    ("siglip_vision_model", "full"): (siglip.tower, "SiglipVisionModel"),
}


class Projector(nn.Module):
    def __init__(self, config: Any, layers: int) -> None:
        super().__init__()
        hidden, bias = config.text_config.hidden_size, config.multimodal_projector_bias
        self.activation = activation_name(config.projector_hidden_act)
        self.linear_1 = Linear(config.vision_config.hidden_size * layers, hidden, bias)
        self.linear_2 = SensitiveLinear(hidden, hidden, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_2(ops.activate(self.linear_1(x), self.activation))


class Encoder(ImageEncoder):
    """Gives a row for each patch, and then `image_newline`, which ends each line of patches."""

    def __init__(self, config: Any) -> None:
        tower_type = config.vision_config.model_type
        strategy = config.vision_feature_select_strategy
        if (tower_type, strategy) not in _TOWERS:
            raise RecipeError(
                f"a {tower_type} with vision_feature_select_strategy '{strategy}' is not "
                "supported; CLIP with 'default' and SigLIP with 'full' are"
            )
        make_tower, self.tower_class = _TOWERS[tower_type, strategy]
        tower = make_tower(config.vision_config)
        layers = config.vision_feature_layer
        self.feature_layers = [layers] if isinstance(layers, int) else list(layers)
        super().__init__(
            tower,
            "llava_next",
            Projector(config, len(self.feature_layers)),
            tokens_per_tile=tower.patches + 1,
            image_token_id=config.image_token_id,
        )
        self.image_newline = parameter(config.text_config.hidden_size)

    def project(self, states: list[Tensor], outputs: Outputs) -> Outputs:
        assert self.projector
        joined = reduce(lambda x, y: ops.concat(x, y, 1), (states[i] for i in self.feature_layers))
        patches = self.projector(self.tower.drop_class_token(joined))
        return {"image_features": ops.concat(patches, ops.constant(self.image_newline), 0)}


def build(config: Any, family: Family) -> TorchModel:
    decoder, decoder_class = inner_decoder(config.text_config, config.tie_word_embeddings)
    vision = Encoder(config)
    prefixes = text_prefixes("decoder") | tower_prefixes("vision_tower", "multi_modal_projector")
    return TorchModel(
        prefixes | dict.fromkeys(("image_newline", "model.image_newline"), "vision.image_newline"),
        decoder=decoder,
        vision=vision,
        submodules={
            "decoder": ("language_model", decoder_class),
            "vision": ("vision_tower", vision.tower_class),
        },
    )
