"""What a family hands to the compiler."""

from torch import Tensor, nn

from rbln_cli.artifact.manifest import Vision
from rbln_cli.models.decoder import Decoder

# Where transformers has kept a decoder's tensors, across its versions and model classes.
_DECODER_PREFIXES = (
    "",
    "model.",
    "language_model.",
    "language_model.model.",
    "model.language_model.",
    "text_model.",
    "model.text_model.",
)


class ImageEncoder(nn.Module):
    """From a tile's pixels to rows that stand in for tokens."""

    def __init__(self, tower: nn.Module, projector: nn.Module, spec: Vision) -> None:
        super().__init__()
        self.tower, self.projector, self.spec = tower, projector, spec

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        return {"image_features": self.projector(self.tower(pixel_values))}


class Model(nn.Module):
    # Tensors that checkpoints may hold and no model reads, as patterns over our names.
    UNUSED = r".*\.rotary_emb\.inv_freq|.*\.position_ids|vision\.tower\.head\..*"

    def __init__(
        self,
        decoder: Decoder,
        vision: ImageEncoder | None = None,
        names: tuple[str, str, str] = ("", "", ""),
    ) -> None:
        """`names` are transformers' for the decoder, the tower and the projector. The first two
        are also the vendor's, and name the artifact's folders."""
        super().__init__()
        self.decoder, self.vision = decoder, vision
        self.folders = {"decoder": names[0], "vision": names[1]}
        self.prefixes = dict.fromkeys(_DECODER_PREFIXES, "decoder.")
        for root in ("", "model.") if vision else ():
            self.prefixes[f"{root}{names[1]}."] = "vision.tower."
            self.prefixes[f"{root}{names[1]}.vision_model."] = "vision.tower."
            self.prefixes[f"{root}{names[2]}."] = "vision.projector."
