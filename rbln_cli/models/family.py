"""What a family hands to the compiler."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor, nn

from rbln_cli.artifact.manifest import Embedding, Vision
from rbln_cli.models.text import Decoder, TextEncoder
from rbln_cli.models.transformer import Outputs
from rbln_cli.models.vit import VisionTransformer

# Where transformers has kept a language model's tensors, across its versions and model classes.
_TEXT_ROOTS = (
    "",
    "model.",
    "language_model.",
    "language_model.model.",
    "model.language_model.",
    "text_model.",
    "model.text_model.",
)
_NEVER_READ = r".*\.rotary_emb\.inv_freq|.*\.position_ids|vision\.tower\.head\..*"


class ImageEncoder(nn.Module):
    """From a tile's pixels to rows that stand in for tokens. Other uses override `outputs`."""

    def __init__(
        self,
        tower: VisionTransformer,
        processor: str,
        projector: nn.Module | None = None,
        **spec: Any,
    ) -> None:
        super().__init__()
        self.tower, self.projector = tower, projector
        height, width = tower.size
        spec = {"tokens_per_tile": tower.lead + tower.patches} | spec
        self.spec = Vision(processor=processor, height=height, width=width, **spec)

    def forward(self, pixel_values: Tensor) -> Outputs:
        return self.outputs(*self.tower(pixel_values))

    def outputs(self, states: list[Tensor], found: Outputs) -> Outputs:
        assert self.projector
        return {"image_features": self.projector(found["last_hidden_state"])}


class TorchModel(nn.Module):
    def __init__(
        self,
        prefixes: Mapping[str, str],
        *,
        decoder: Decoder | None = None,
        text: TextEncoder | None = None,
        vision: ImageEncoder | None = None,
        submodules: Mapping[str, tuple[str, str]] = {},
        unused: str = "(?!)",
        copies: Mapping[str, tuple[str, ...]] = {},
        tie: tuple[str, str] | None = None,
        embedding: Embedding | None = None,
        interpolation: Literal["never", "when asked", "always"] = "never",
    ) -> None:
        """Names are ours: a role, then the path in that module.

        - `prefixes` turn the starts of a checkpoint's names into ours.
        - `submodules` give a role the vendor's folder and class, if it is not at the root.
        - `unused` matches tensors that a checkpoint may hold and the model does not read.
        - `copies` list where else a checkpoint may keep a tensor; with nowhere, it may be zeros.
        - `tie` is a head, and the table that the model reads in its place.
        - `interpolation` says when the tower takes other sizes than it was trained on.
        """
        super().__init__()
        self.decoder, self.text, self.vision = decoder, text, vision
        self.roles = [role for role in ("vision", "text", "decoder") if getattr(self, role)]
        self.folders = {role: submodules.get(role, ("",))[0] for role in self.roles}
        self.classes = {role: name for role, (_, name) in submodules.items()}
        self.prefixes, self.copies, self.tie = dict(prefixes), copies, tie
        self.unused = f"{_NEVER_READ}|{unused}"
        self.embedding, self.interpolation = embedding, interpolation
        if decoder and decoder.config.tied_head:
            self.tie = ("decoder.lm_head.weight", f"decoder.{decoder.names['tokens']}.weight")


def text_prefixes(role: str, start: str = "") -> dict[str, str]:
    return {
        f"{start}{root}{inner}": f"{role}." for root in _TEXT_ROOTS for inner in ("", "decoder.")
    }


def tower_prefixes(tower: str, projector: str | None = None, start: str = "") -> dict[str, str]:
    ours = {f"{tower}.": "vision.tower.", f"{tower}.vision_model.": "vision.tower."}
    ours |= {f"{projector}.": "vision.projector."} if projector else {}
    return {f"{start}{root}{name}": to for root in ("", "model.") for name, to in ours.items()}
