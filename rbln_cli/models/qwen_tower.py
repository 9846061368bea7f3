"""The vision towers of the Qwen models. Both rotate by a patch's row and column, and end by merging
each square of patches into one token."""

import math
from functools import partial, reduce
from typing import Any

from torch import Tensor, nn

from rbln_cli.artifact.manifest import Patches
from rbln_cli.models import ops
from rbln_cli.models.config import LayerConfig, Names
from rbln_cli.models.family import PatchEncoder
from rbln_cli.models.layers import (
    LayerNorm,
    Linear,
    MappedModule,
    RMSNorm,
    SensitiveLinear,
    Sensitivity,
    Table,
    parameter,
)
from rbln_cli.models.rope import Rope, plain_frequencies
from rbln_cli.models.transformer import Layer, Outputs

EPS = 1e-6
BLOCK = {"qkv": "attn.qkv", "out": "attn.proj", "attention_norm": "norm1", "mlp_norm": "norm2"}
QWEN3_MLP = {"up": "mlp.linear_fc1", "down": "mlp.linear_fc2"}
QWEN25_MLP = {part: f"mlp.{part}_proj" for part in ("gate", "up", "down")}
QWEN3_MERGER = {"norm": "norm", "up": "linear_fc1", "down": "linear_fc2"}
QWEN25_MERGER = {"norm": "ln_q", "up": "mlp.0", "down": "mlp.2"}


class FramesEmbedding(nn.Module):
    """A convolution over a few frames of a video. An image is the same frame each time."""

    sensitivity = Sensitivity.HIGH

    def __init__(self, config: Any, bias: bool) -> None:
        super().__init__()
        self.frames, side = config.temporal_patch_size, config.patch_size
        self.weight = parameter(config.hidden_size, 3, self.frames, side, side)
        self.bias = parameter(config.hidden_size) if bias else None

    def forward(self, patches: Tensor) -> Tensor:
        frames = reduce(partial(ops.concat, axis=1), [patches] * self.frames)
        return ops.linear(frames, self.weight, self.bias, axes=(0, 2, 3, 4, 1))


class Merger(MappedModule):
    def __init__(self, config: Any, names: Names, norm: LayerNorm | RMSNorm) -> None:
        count = config.spatial_merge_size**2
        width = count * config.hidden_size
        super().__init__(
            names,
            norm=lambda: norm,
            up=partial(Linear, width, width),
            down=partial(SensitiveLinear, width, config.out_hidden_size),
        )
        self.count, self.merges_first = count, len(norm.weight) == width

    def forward(self, x: Tensor, first_patches: Tensor) -> Tensor:
        if self.merges_first:
            x = self["norm"](ops.merge_rows(x, first_patches, self.count))
        else:
            x = ops.merge_rows(self["norm"](x), first_patches, self.count)
        return self["down"](ops.activate(self["up"](x), "gelu"))


class QwenTower(PatchEncoder):
    rope: Tensor
    deepstack: tuple[int, ...] = ()  # the layers whose outputs the decoder gets too

    def __init__(self, config: Any, layer: LayerConfig, bias: bool, **patch_fields: int) -> None:
        tower = config.vision_config
        size, merge = tower.patch_size, tower.spatial_merge_size
        patches = Patches(size=size, merge=merge, default_tokens=1, **patch_fields)
        super().__init__(patches, processor="qwen_vl", image_token_id=config.image_token_id)
        self.config, self.hf_class = layer, type(tower).__name__.replace("Config", "Model")
        self.patch_embed = nn.ModuleDict({"proj": FramesEmbedding(tower, bias)})
        self.blocks = nn.ModuleList(Layer(layer) for _ in range(tower.depth))
        theta = (getattr(tower, "rope_parameters", None) or {}).get("rope_theta", 10000.0)
        one_axis = plain_frequencies(theta, layer.head_dim // 2)
        axes = [0] * len(one_axis) + [1] * len(one_axis)
        frequencies = Rope(one_axis.repeat(2)).over_axes(axes, 2).frequencies
        self.register_buffer("rope", frequencies, persistent=False)

    def attend(
        self, angles: Tensor, windows: Tensor | None, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        q, k = ops.rotary(q, angles), ops.rotary(k, angles)
        return ops.attention(q, k, v, self.config.head_dim, self.config.attention_scale, windows)


def _layer(tower: Any, mlp: Names, **overrides: Any) -> LayerConfig:
    names = BLOCK | dict(mlp)
    return LayerConfig.from_hf(tower, names, heads=tower.num_heads, norm_eps=EPS, **overrides)


class Qwen25Tower(QwenTower):
    """Most of its layers attend within windows."""

    def __init__(self, config: Any) -> None:
        tower = config.vision_config
        window = tower.window_size // tower.spatial_merge_size // tower.patch_size
        layer = _layer(tower, QWEN25_MLP, rms_offset=0.0)
        super().__init__(config, layer, bias=False, window=window)
        self.hf_class = "Qwen2_5_VisionTransformerPretrainedModel"
        self.global_layers = tower.fullatt_block_indexes
        self.merger = Merger(tower, QWEN25_MERGER, RMSNorm(tower.hidden_size, EPS, 0.0))

    def forward(
        self, pixel_values: Tensor, position_ids: Tensor, query_position: Tensor, window_ids: Tensor
    ) -> Outputs:
        x = self.patch_embed["proj"](pixel_values)
        angles = ops.rotary_angles(position_ids, self.rope)
        for number, block in enumerate(self.blocks):
            windows = None if number in self.global_layers else window_ids
            x = block(x, partial(self.attend, angles, windows))
        return {"image_features": self.merger(x, query_position)}


class Qwen3Tower(QwenTower):
    """It stretches a table of positions over the image. A token's features are the last layer's,
    and then those of each deepstack layer."""

    def __init__(self, config: Any) -> None:
        tower = config.vision_config
        side = math.isqrt(tower.num_position_embeddings)
        super().__init__(config, _layer(tower, QWEN3_MLP), bias=True, table_side=side)
        self.pos_embed = Table(tower.num_position_embeddings, tower.hidden_size)
        self.merger = Merger(tower, QWEN3_MERGER, LayerNorm(tower.hidden_size, EPS))
        if config.model_type.startswith("qwen3_vl"):
            self.deepstack = tuple(tower.deepstack_visual_indexes)
        merged = tower.hidden_size * tower.spatial_merge_size**2
        self.deepstack_merger_list = nn.ModuleList(
            Merger(tower, QWEN3_MERGER, LayerNorm(merged, EPS)) for _ in self.deepstack
        )

    def forward(
        self,
        pixel_values: Tensor,
        position_ids: Tensor,
        query_position: Tensor,
        table_index: Tensor,
        table_weights: Tensor,
    ) -> Outputs:
        x = self.patch_embed["proj"](pixel_values)
        for corner in range(4):
            index, factors = (ops.slice_columns(t, corner, 1) for t in (table_index, table_weights))
            x = ops.add_positions(x, self.pos_embed.weight, index, factors=factors)
        attend = partial(self.attend, ops.rotary_angles(position_ids, self.rope), None)
        early = []
        for number, block in enumerate(self.blocks):
            x = block(x, attend)
            if number in self.deepstack:
                merger = self.deepstack_merger_list[self.deepstack.index(number)]
                early.append(merger(x, query_position))
        features = [self.merger(x, query_position), *early]
        return {"image_features": reduce(partial(ops.concat, axis=1), features)}
