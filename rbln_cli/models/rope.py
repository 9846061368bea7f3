"""Rotary position embeddings (RoPE), read from a transformers config. This loads no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from rbln_cli.errors import RecipeError

if TYPE_CHECKING:
    from torch import Tensor

# Dynamic RoPE changes its frequencies only past max_position_embeddings, where no artifact goes.
KINDS = ("default", "linear", "llama3", "yarn", "longrope", "dynamic", "proportional")


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: "Tensor"  # [pairs], or [axes, pairs] as `ops.rotary_angles` takes them
    scale: float = 1.0  # of the cosines and sines
    long_after: int | None = None  # LongRoPE: a longer sequence is placed on the second axis
    max_positions: int = 0  # what YaRN stretches the trained length to

    @property
    def axes(self) -> int:
        return len(self.frequencies) if self.frequencies.ndim == 2 else 1

    @property
    def width(self) -> int:
        """How many of a head's columns it rotates."""
        return 2 * self.frequencies.shape[-1]

    def over_axes(self, axis_of_pair: Sequence[int], axes: int) -> Self:
        """Assigns each frequency to one of several position axes (M-RoPE)."""
        import torch

        if self.axes > 1 or 2 * len(axis_of_pair) != self.width:
            raise RecipeError("the checkpoint's mrope_section does not fit its RoPE and its heads")
        follows = torch.arange(axes)[:, None] == torch.tensor(axis_of_pair)
        return replace(self, frequencies=self.frequencies * follows)


def plain_frequencies(theta: float, width: int) -> "Tensor":
    import torch

    return 1.0 / theta ** (torch.arange(0, width, 2).float() / width)


def read_rope(config: Any, head_dim: int, window: int | None, partial: bool = False) -> Rope:
    """Some models have separate settings for sliding and full attention. `partial` says that the
    model's class can rotate just the start of each head."""
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    key = "sliding_attention" if window else "full_attention"
    layer_type = key if key in config.rope_parameters else None
    rope = config.rope_parameters.get(key, config.rope_parameters)
    kind, fraction = rope["rope_type"], rope.get("partial_rotary_factor", 1)
    if kind not in KINDS:
        raise RecipeError(f"RoPE of {rope} is not supported; these are: {', '.join(KINDS)}")
    if fraction != 1 and not partial and kind != "proportional":
        raise RecipeError(
            f"RoPE of {rope} is not supported: a {config.model_type} model rotates whole heads; "
            "compile a copy without partial_rotary_factor"
        )
    if kind == "default":
        return Rope(plain_frequencies(rope["rope_theta"], int(head_dim * fraction)))
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    trained = rope.get("original_max_position_embeddings")
    if kind == "longrope":
        long, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=trained + 1, layer_type=layer_type)
        if torch.equal(frequencies, long):
            return Rope(frequencies, scale)
        return Rope(torch.stack([frequencies, long]), scale, long_after=trained)
    stretched = int(trained * (rope.get("factor") or 1)) if kind == "yarn" else 0
    return Rope(frequencies, scale, max_positions=stretched)
