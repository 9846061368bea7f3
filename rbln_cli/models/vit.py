"""The vision transformer of every tower. It takes an image tile as [height * width, 3] rows."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from rbln_cli.models import ops
from rbln_cli.models.config import PROJECTIONS, LayerConfig, Names
from rbln_cli.models.layers import MappedModule, Sensitivity, make_norm, parameter
from rbln_cli.models.transformer import EncoderAttention, Layer, Outputs, numbered

Size = tuple[int, int]  # height and width

MLP = {"up": "mlp.fc1", "down": "mlp.fc2"}
LAYER = PROJECTIONS | {"attention_norm": "layer_norm1", "mlp_norm": "layer_norm2"} | MLP
TOWER = {
    "patches": "embeddings.patch_embedding",
    "positions": "embeddings.position_embedding.weight",
    "layers": "encoder.layers",
    "norm": "post_layernorm",
}


class PatchEmbedding(nn.Module):
    """A convolution whose stride is its size, which is a linear over each patch's pixels."""

    sensitivity = Sensitivity.HIGH

    def __init__(self, width: int, size: int, bias: bool) -> None:
        super().__init__()
        self.size = size
        self.weight = parameter(width, 3, size, size)
        self.bias = parameter(width) if bias else None

    def forward(self, pixels: Tensor, columns: int) -> Tensor:
        patches = ops.space_to_depth(pixels, self.size, columns)
        return ops.linear(patches, self.weight, self.bias, axes=(0, 2, 3, 1))


class VisionTransformer(MappedModule):
    def __init__(self, config: Any, names: Names, layer: LayerConfig) -> None:
        width, patch_size = layer.hidden_size, config.patch_size
        self.config = layer
        self.size: Size = (config.image_size, config.image_size)  # see TorchModel.resize_tower
        self.num_class_tokens = 1 if "class_token" in names else 0
        self._trained_side = config.image_size // patch_size
        super().__init__(
            names,
            patches=partial(PatchEmbedding, width, patch_size, "patches" not in layer.no_bias),
            class_token=partial(parameter, width),
            positions=partial(parameter, self.num_class_tokens + self._trained_side**2, width),
            embed_norm=partial(make_norm, layer),
            layers=lambda: nn.ModuleList(Layer(layer) for _ in range(config.num_hidden_layers)),
            norm=partial(make_norm, layer),
        )

    @property
    def grid(self) -> Size:
        return self.size[0] // self["patches"].size, self.size[1] // self["patches"].size

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def num_tokens(self) -> int:
        return self.num_class_tokens + self.patches

    def mark_output_sensitive(self) -> None:
        """For a tower with no projector or head, whose own last linear gives the result."""
        for layer in self["layers"][-1:]:
            layer.set_sensitivity(Sensitivity.HIGH, "down")

    def positions(self) -> Tensor:
        """The position embeddings, interpolated if the grid is not the one trained on."""
        table, side = ops.constant(self["positions"]), self._trained_side
        if self.grid == (side, side):
            return table
        grid = ops.slice_rows(table, self.num_class_tokens, side**2)
        grid = ops.resize(grid, side, *self.grid, "bicubic", align_corners=False)
        return ops.concat(ops.slice_rows(table, 0, 1), grid, 0) if self.num_class_tokens else grid

    def forward(self, pixels: Tensor) -> tuple[list[Tensor], Outputs]:
        """Returns each layer's input followed by the last one's output, and the named outputs."""
        x = self["patches"](pixels, self.size[1])
        if self.num_class_tokens:
            x = ops.concat(ops.constant(self["class_token"]), x, 0)
        states = [self.maybe_apply("embed_norm", ops.add(x, self.positions()))]
        attention = EncoderAttention(self.config, max_keys=self.num_tokens)
        for layer in self["layers"]:
            states.append(layer(states[-1], attention, None, None))
        outputs = numbered("hidden_states", states) | numbered("attentions", attention.weights)
        return states, outputs | {"last_hidden_state": self["norm"](states[-1])}

    def drop_class_token(self, x: Tensor) -> Tensor:
        return ops.slice_rows(x, 1, self.patches) if self.num_class_tokens else x
