"""Gemma 4's image encoders: a tower over any grid of patches, or the unified model's embedder."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from rbln_cli.artifact.manifest import Patches
from rbln_cli.errors import RecipeError
from rbln_cli.models import ops
from rbln_cli.models.config import LayerConfig
from rbln_cli.models.decoders import ATTENTION, LLAMA, MLP, QK_NORMS, SANDWICH_NORMS
from rbln_cli.models.family import PatchEncoder
from rbln_cli.models.layers import (
    LayerNorm,
    Linear,
    SensitiveLinear,
    Sensitivity,
    UnitRMSNorm,
    parameter,
)
from rbln_cli.models.rope import plain_frequencies
from rbln_cli.models.transformer import Layer, Outputs

LAYER = LLAMA | SANDWICH_NORMS | QK_NORMS | {"v_norm": "self_attn.v_norm"}
_PATHS = (
    *("vision_tower.", "vision_tower.encoder.", "vision_tower.patch_embedder."),
    *("vision_embedder.", "embed_vision.", "embed_vision.multimodal_embedder."),
)
PREFIXES = {root + path: "vision." for root in ("", "model.") for path in _PATHS}


class ClippedLinear(nn.Module):
    """Some towers were trained with limits on each linear's inputs and outputs."""

    def __init__(self, is_clipped: bool, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.linear, self.is_clipped = Linear(inputs, outputs, bias), is_clipped
        if is_clipped:
            self.input_min, self.input_max = parameter(1), parameter(1)
            self.output_min, self.output_max = parameter(1), parameter(1)

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_clipped:
            return self.linear(x)
        x = self.linear(ops.clamp(x, self.input_min, self.input_max))
        return ops.clamp(x, self.output_min, self.output_max)


class Embedder(PatchEncoder):
    """What the two have in common: the processor, and the last step into the decoder's width."""

    def __init__(self, config: Any, size: int, merge: int, width: int) -> None:
        super().__init__(
            Patches(size=size, merge=merge, default_tokens=1),
            processor="gemma4",
            image_token_id=config.image_token_id,
            bidirectional=config.text_config.use_bidirectional_attention == "vision",
        )
        self.last_norm = UnitRMSNorm(width, config.vision_config.rms_norm_eps)
        self.embedding_projection = SensitiveLinear(width, config.text_config.hidden_size, False)

    def project(self, x: Tensor) -> Outputs:
        return {"image_features": self.embedding_projection(self.last_norm(x))}


class Gemma4Tower(Embedder):
    rope: Tensor

    def __init__(self, config: Any) -> None:
        tower = config.vision_config
        size, width = tower.patch_size, tower.hidden_size
        super().__init__(config, size, tower.pooling_kernel_size, width)
        self.pooled, self.table_size = tower.pooling_kernel_size**2, tower.position_embedding_size
        self.config = layer = LayerConfig.from_hf(
            tower,
            LAYER,
            head_dim=tower.head_dim,
            attention_scale=1.0,
            rms_offset=0.0,
            no_bias=ATTENTION + MLP,
        )
        if layer.head_dim % 4:
            raise RecipeError("the vision tower's head_dim must be a multiple of 4")
        linear = partial(ClippedLinear, tower.use_clipped_linears)
        self.input_proj = Linear(3 * size**2, width, bias=False)
        # The tower magnifies rounding, and these two are small enough to keep whole.
        self.input_proj.sensitivity = self.embedding_projection.sensitivity = Sensitivity.EXACT
        self.position_embedding_table = parameter(2, self.table_size, width)
        self.layers = nn.ModuleList(Layer(layer, 0, linear) for _ in range(tower.num_hidden_layers))
        self.std_bias = parameter(width) if tower.standardize else None
        self.std_scale = parameter(width) if tower.standardize else None
        frequencies = plain_frequencies(tower.rope_parameters["rope_theta"], layer.head_dim // 2)
        self.register_buffer("rope", frequencies, persistent=False)

    def forward(
        self, pixel_values: Tensor, position_ids: Tensor, query_position: Tensor
    ) -> Outputs:
        row, column = (ops.slice_columns(position_ids, axis, 1) for axis in range(2))
        x = self.input_proj(ops.scale(pixel_values, 2.0, -1.0))
        x = ops.add_positions(x, self.position_embedding_table, column)
        x = ops.add_positions(x, self.position_embedding_table, row, self.table_size)
        across, down = ops.rotary_angles(column, self.rope), ops.rotary_angles(row, self.rope)
        dim = self.config.head_dim

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            """The first half of a head turns with the patch's column, and the rest with its row."""
            q, k = (ops.rotary(ops.rotary(t, across, dim), down, dim, dim // 2) for t in (q, k))
            return ops.attention(q, k, v, dim, self.config.attention_scale)

        for layer in self.layers:
            x = layer(x, attend)
        x = ops.merge_rows(x, query_position, self.pooled, average=True)
        x = ops.scale(x, self.config.hidden_size**0.5)
        if self.std_bias is not None and self.std_scale is not None:
            x = ops.add(x, ops.scale(ops.constant(self.std_bias), -1.0))
            x = ops.multiply(x, ops.constant(self.std_scale))
        return self.project(x)


class UnifiedEmbedder(Embedder):
    """Each token is one large patch, projected straight into the decoder."""

    def __init__(self, config: Any) -> None:
        tower = config.vision_config
        size, width = tower.model_patch_size, tower.mm_embed_dim
        super().__init__(config, size, 1, width)
        # An image's tokens all see each other, even past the window, where our attention stops.
        self.token_limit = config.text_config.sliding_window if self.spec.bidirectional else None
        self.patch_ln1 = LayerNorm(3 * size**2, 1e-5)
        self.patch_dense = SensitiveLinear(3 * size**2, width)
        self.patch_ln2, self.pos_norm = LayerNorm(width, 1e-5), LayerNorm(width, 1e-5)
        self.pos_embedding = parameter(tower.mm_posemb_size, 2, width)

    def forward(
        self, pixel_values: Tensor, position_ids: Tensor, query_position: Tensor
    ) -> Outputs:
        row, column = (ops.slice_columns(position_ids, axis, 1) for axis in range(2))
        x = self.patch_ln2(self.patch_dense(self.patch_ln1(pixel_values)))
        x = ops.add_positions(x, self.pos_embedding, column, 0, stride=2)
        x = ops.add_positions(x, self.pos_embedding, row, 1, stride=2)
        return self.project(self.pos_norm(ops.select_rows(x, query_position)))
