"""The keys of a pipeline's configs that we honour, with diffusers' defaults. It loads no torch."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1, le=1 << 14)]
Depth = Annotated[int, Meta(ge=1, le=64)]
Widths = Annotated[tuple[Count, ...], Meta(min_length=1, max_length=8)]
# Not tuple[Count, Count]: in a union with a bounded number, that makes msgspec corrupt memory.
Pair = Annotated[tuple[Count, ...], Meta(min_length=2, max_length=2)]
Positive = Annotated[float, Meta(gt=0, le=1e6)]


class UNetConfig(Struct, frozen=True, kw_only=True):
    """A key that may be a list has a value for each level, from the finest to the coarsest."""

    sample_size: Count | Pair | None = None
    in_channels: Count = 4
    out_channels: Count = 4
    block_out_channels: Widths = (320, 640, 1280, 1280)
    down_block_types: tuple[Literal["CrossAttnDownBlock2D", "DownBlock2D"], ...] = (
        *("CrossAttnDownBlock2D",) * 3,
        "DownBlock2D",
    )
    mid_block_type: Literal["UNetMidBlock2DCrossAttn"] | None = "UNetMidBlock2DCrossAttn"
    up_block_types: tuple[Literal["CrossAttnUpBlock2D", "UpBlock2D"], ...] = (
        "UpBlock2D",
        *("CrossAttnUpBlock2D",) * 3,
    )
    layers_per_block: Depth | tuple[Depth, ...] = 2
    transformer_layers_per_block: Depth | tuple[Depth, ...] = 1
    attention_head_dim: Count | tuple[Count, ...] = 8  # despite its name, the number of heads
    cross_attention_dim: Count = 1280
    use_linear_projection: bool = False
    upcast_attention: bool | None = False  # whether its scores are too large for 16 bits
    norm_num_groups: Count = 32
    norm_eps: Positive = 1e-5
    time_cond_proj_dim: Count | None = None  # of the guidance scale's embedding, as in an LCM
    addition_embed_type: Literal["text_time"] | None = None  # XL's pooled prompt and image size
    addition_time_embed_dim: Count | None = None
    projection_class_embeddings_input_dim: Count | None = None

    def by_level(self, key: str) -> tuple[Any, ...]:
        value = getattr(self, key)
        return value if isinstance(value, tuple) else (value,) * len(self.block_out_channels)


class VaeConfig(Struct, frozen=True, kw_only=True):
    latent_channels: Count = 4
    block_out_channels: Widths = (64,)
    up_block_types: tuple[Literal["UpDecoderBlock2D"], ...] = ("UpDecoderBlock2D",)
    layers_per_block: Depth = 1
    norm_num_groups: Count = 32
    use_post_quant_conv: bool = True
    mid_block_add_attention: bool = True
    scaling_factor: Positive = 0.18215
    latents_mean: tuple[float, ...] | None = None
    latents_std: tuple[float, ...] | None = None
    force_upcast: bool = True  # whether its activations overflow float16

    @property
    def scale(self) -> int:
        """The pixels along a side of one latent."""
        return 2 ** (len(self.block_out_channels) - 1)


@dataclass(frozen=True, kw_only=True)
class PipelineConfig:
    text_encoders: dict[str, Any]  # transformers' configs, by folder
    unet: UNetConfig
    vae: VaeConfig
    latent_size: tuple[int, int]
    zeros_for_no_prompt: bool
    unknown_keys: dict[str, list[str]]  # by file

    @property
    def is_xl(self) -> bool:
        return len(self.text_encoders) > 1
