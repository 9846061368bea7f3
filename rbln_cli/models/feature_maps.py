"""Layers over feature maps, for the models that have convolutions."""

from typing import NamedTuple

from torch import Tensor, nn

from rbln_cli.models import ops
from rbln_cli.models.layers import Sensitivity, parameter
from rbln_cli.units import ceil_div

Size = tuple[int, int]  # height, width


class Map(NamedTuple):
    rows: Tensor  # [height * width, channels]
    size: Size

    def activated(self, activation: str = "relu") -> "Map":
        return Map(ops.activate(self.rows, activation), self.size)

    def resized(self, size: Size, mode: str = "bilinear") -> "Map":
        rows = ops.resize(self.rows, self.size[1], *size, mode, align_corners=mode != "nearest")
        return Map(rows, size)

    def plus(self, other: "Map") -> "Map":
        return Map(ops.add(self.rows, other.rows), self.size)


class Conv(nn.Module):
    sensitivity = Sensitivity.LOW

    def __init__(
        self, inputs: int, outputs: int, size: int = 3, stride: int = 1, bias: bool = True
    ) -> None:
        super().__init__()
        self.size, self.stride = size, stride
        self.weight = parameter(outputs, inputs, size, size)
        self.bias = parameter(outputs) if bias else None

    def forward(self, x: Map) -> Map:
        if self.size == 1:
            return Map(ops.linear(x.rows, self.weight, self.bias, axes=(0, 2, 3, 1)), x.size)
        rows = ops.convolution(x.rows, self.weight, self.bias, x.size[1], self.stride)
        return Map(rows, (ceil_div(x.size[0], self.stride), ceil_div(x.size[1], self.stride)))


class SensitiveConv(Conv):
    sensitivity = Sensitivity.HIGH


class GroupNorm(nn.Module):
    def __init__(self, width: int, groups: int, eps: float, activation: str | None = None) -> None:
        super().__init__()
        self.weight, self.bias = parameter(width), parameter(width)
        self.groups, self.eps, self.activation = groups, eps, activation

    def forward(self, x: Map) -> Map:
        rows = ops.group_norm(
            x.rows, self.weight, self.bias, self.groups, self.eps, self.activation
        )
        return Map(rows, x.size)
