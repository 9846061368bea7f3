"""What a family hands to the compiler."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import structs
from torch import Tensor, nn

from rbln_cli.artifact.manifest import Embedding, Patches, Vision
from rbln_cli.models.layers import Table
from rbln_cli.models.text import Decoder, TextEncoder
from rbln_cli.models.transformer import Outputs
from rbln_cli.models.vit import Size, VisionTransformer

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
    """A vision tower and its projector, which turn an image tile into rows for a language model.
    A family with other outputs overrides `project`."""

    def __init__(
        self,
        tower: VisionTransformer,
        processor: str,
        projector: nn.Module | None = None,
        **spec_fields: Any,
    ) -> None:
        super().__init__()
        self.tower, self.projector = tower, projector
        self._spec_fields = spec_fields | {"processor": processor}

    @property
    def spec(self) -> Vision:
        """The manifest's record of this encoder, at the tower's present size."""
        height, width = self.tower.size
        fields: dict[str, Any] = {"tokens_per_tile": self.tower.num_tokens} | self._spec_fields
        return Vision(height=height, width=width, **fields)

    def forward(self, pixel_values: Tensor) -> Outputs:
        return self.project(*self.tower(pixel_values))

    def project(self, states: list[Tensor], outputs: Outputs) -> Outputs:
        """From the tower's hidden states and outputs to the graph's outputs."""
        assert self.projector
        return {"image_features": self.projector(outputs["last_hidden_state"])}


class PatchEncoder(nn.Module):
    """Turns an image of any shape into rows for a language model. Its `forward` takes the inputs
    that prompt/images/patches.py makes, and gives `image_features`."""

    token_limit: int | None = None  # the most that the model can give an image, if there is a limit

    def __init__(self, patches: Patches, **spec_fields: Any) -> None:
        super().__init__()
        side = patches.size * patches.merge
        self.spec = Vision(
            height=side, width=side, tokens_per_tile=1, patches=patches, **spec_fields
        )

    def set_budget(self, default_tokens: int, max_tokens: int) -> None:
        """No parameter depends on either."""
        assert self.spec.patches
        patches = structs.replace(self.spec.patches, default_tokens=default_tokens)
        self.spec = structs.replace(self.spec, tokens_per_tile=max_tokens, patches=patches)


class TorchModel(nn.Module):
    def __init__(
        self,
        prefixes: Mapping[str, str],
        *,
        decoder: Decoder | None = None,
        text: TextEncoder | None = None,
        vision: ImageEncoder | PatchEncoder | None = None,
        parts: Mapping[str, nn.Module] = {},
        submodules: Mapping[str, tuple[str, str]] = {},
        unused: str = "(?!)",
        fallbacks: Mapping[str, tuple[str, ...]] = {},
        embedding: Embedding | None = None,
        interpolation: Literal["never", "when asked", "always"] = "never",
        left_out: Sequence[str] = (),
        notes: Sequence[str] = (),
        unquantized: Sequence[str] = (),
        overflows_float16: Sequence[str] = (),
    ) -> None:
        """Our name for a tensor is its role, then its path in there. The roles are decoder, text,
        vision, and the names of any other `parts`.

        - `prefixes` map the starts of a checkpoint's tensor names to ours.
        - `submodules` give a role optimum-rbln's folder and class, if it is not at the root.
        - `unused` is a regex for tensors that a checkpoint may hold and the model does not read.
        - `fallbacks` list the names to try for a missing tensor. An empty list means zeros.
        - `interpolation` says when the tower takes another size than it was trained on.
        - `left_out` are name prefixes of unused layers, which an adapter may hold too.
        - `notes` tell the user what the compile leaves out, or cannot do.
        - `unquantized` are the roles that only their own section of a recipe can quantize.
        - `overflows_float16` are the roles whose activations are too large for that format.
        """
        super().__init__()
        self.decoder, self.text, self.vision = decoder, text, vision
        self.roles = [role for role in ("vision", "text", "decoder") if getattr(self, role)]
        for role, part in parts.items():
            self.add_module(role, part)
            self.roles.append(role)
        self.unquantized, self.overflows_float16 = unquantized, overflows_float16
        self.folders = {role: submodules.get(role, ("",))[0] for role in self.roles}
        self.classes = {role: name for role, (_, name) in submodules.items()}
        self.prefixes, self.fallbacks = dict(prefixes), fallbacks
        self.left_out = left_out
        self.unused = "|".join([_NEVER_READ, unused, *(f"{re.escape(s)}.*" for s in left_out)])
        self.embedding, self.interpolation, self.notes = embedding, interpolation, [*notes]
        self.tie: tuple[str, str] | None = None  # a tied head's name, then its token table's
        if decoder and decoder.lm_head is None:
            self.tie = ("decoder.lm_head.weight", f"decoder.{decoder.names['tokens']}.weight")

    def resize_tower(self, size: Size) -> None:
        """No parameter depends on the size. A tower that never interpolates is left as it is."""
        if isinstance(self.vision, ImageEncoder) and self.interpolation != "never":
            self.vision.tower.size = size

    def untie_head(self) -> None:
        """Gives a model with a `tie` a head of its own, for a checkpoint in which they differ."""
        assert self.decoder
        self.decoder.lm_head = Table(*self.decoder["tokens"].weight.shape)
        self.tie = None


def text_prefixes(role: str, start: str = "") -> dict[str, str]:
    roots = [root + inner for root in _TEXT_ROOTS for inner in ("", "decoder.")]
    return {start + root: f"{role}." for root in roots}


def tower_prefixes(tower: str, projector: str | None = None, start: str = "") -> dict[str, str]:
    paths = {f"{tower}.": "vision.tower.", f"{tower}.vision_model.": "vision.tower."}
    if projector:
        paths[f"{projector}."] = "vision.projector."
    return {start + root + name: path for root in ("", "model.") for name, path in paths.items()}
