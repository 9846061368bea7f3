"""The one vision transformer. It takes a tile as [height * width, 3] rows."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from rbln_cli.models import ops
from rbln_cli.models.layers import Assembly, Names, Sensitivity, parameter
from rbln_cli.models.transformer import PROJECTIONS, Layer, LayerConfig, Outputs, Uncached, numbered

Size = tuple[int, int]  # height and width

LAYER = PROJECTIONS | {"attention_norm": "layer_norm1", "mlp_norm": "layer_norm2"}
LAYER |= {"up": "mlp.fc1", "down": "mlp.fc2"}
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


class VisionTransformer(Assembly):
    def __init__(
        self, config: Any, names: Names, layer: LayerConfig, size: Size | None = None
    ) -> None:
        """At another `size` than it was trained on, its positions are interpolated."""
        patch_size, trained_size = config.patch_size, config.image_size
        self.size = size or (trained_size, trained_size)
        self.grid = (self.size[0] // patch_size, self.size[1] // patch_size)
        self.patches, self._side = self.grid[0] * self.grid[1], trained_size // patch_size
        self.lead, self.config = int("class_token" in names), layer  # rows before the patches
        super().__init__(
            names,
            patches=partial(
                PatchEmbedding, layer.hidden_size, patch_size, "patches" not in layer.unbiased
            ),
            class_token=partial(parameter, layer.hidden_size),
            positions=partial(parameter, self.lead + self._side**2, layer.hidden_size),
            embed_norm=layer.norm,
            layers=lambda: nn.ModuleList(Layer(layer) for _ in range(config.num_hidden_layers)),
            norm=layer.norm,
        )

    def mark_output_sensitive(self) -> None:
        """For a tower with no projector or head, whose own last linear gives the result."""
        for layer in self["layers"][-1:]:
            layer.set_sensitivity(Sensitivity.HIGH, "down")

    def positions(self) -> Tensor:
        table, side = ops.constant(self["positions"]), self._side
        if self.grid == (side, side):
            return table
        grid = ops.slice_rows(table, self.lead, side**2)
        grid = ops.resize(grid, side, *self.grid, "bicubic", align_corners=False)
        return ops.concat(ops.slice_rows(table, 0, 1), grid, 0) if self.lead else grid

    def forward(self, pixels: Tensor) -> tuple[list[Tensor], Outputs]:
        """What goes into each layer and comes out of the last; and the tower's outputs."""
        x = self["patches"](pixels, self.size[1])
        if self.lead:
            x = ops.concat(ops.constant(self["class_token"]), x, 0)
        states = [self.through("embed_norm", ops.add(x, self.positions()))]
        attention = Uncached(self.config, keys=self.lead + self.patches)
        for layer in self["layers"]:
            states.append(layer(states[-1], attention, None, None))
        found = numbered("hidden_states", states) | numbered("attentions", attention.weights)
        return states, found | {"last_hidden_state": self["norm"](states[-1])}

    def without_lead(self, x: Tensor) -> Tensor:
        return ops.slice_rows(x, self.lead, self.patches) if self.lead else x
