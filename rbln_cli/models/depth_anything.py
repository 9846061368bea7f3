"""Depth Anything: a DINOv2 tower's layers become maps of four sizes, fused from coarse to fine."""

from typing import Any

import torch
from torch import Tensor, nn

from rbln_cli.models import Family, dinov2, ops
from rbln_cli.models.family import ImageEncoder, TorchModel
from rbln_cli.models.feature_maps import Map, Size
from rbln_cli.models.feature_maps import SensitiveConv as Conv
from rbln_cli.models.layers import Sensitivity, parameter
from rbln_cli.models.transformer import Outputs


class Upsample(nn.Module):
    """A transposed convolution whose stride is its size: a linear gives each cell's pixels."""

    sensitivity = Sensitivity.HIGH

    def __init__(self, width: int, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.weight, self.bias = parameter(width, width, factor, factor), parameter(width)

    def forward(self, x: Map) -> Map:
        cells = ops.linear(x.rows, self.weight, axes=(2, 3, 1, 0))
        rows = ops.add(ops.depth_to_space(cells, self.factor, x.size[1]), ops.constant(self.bias))
        return Map(rows, (x.size[0] * self.factor, x.size[1] * self.factor))


def _reassemble_layer(inputs: int, width: int, factor: float) -> nn.Sequential:
    steps = nn.Sequential()
    steps.add_module("projection", Conv(inputs, width, size=1))
    if factor > 1:
        steps.add_module("resize", Upsample(width, int(factor)))
    elif factor < 1:
        steps.add_module("resize", Conv(width, width, stride=int(1 / factor)))
    return steps


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution1, self.convolution2 = Conv(width, width), Conv(width, width)

    def forward(self, x: Map) -> Map:
        return x.plus(self.convolution2(self.convolution1(x.activated()).activated()))


class Fusion(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.residual_layer1, self.residual_layer2 = Residual(width), Residual(width)
        self.projection = Conv(width, width, size=1)

    def forward(self, coarser: Map | None, x: Map, size: Size) -> Map:
        if coarser is not None:
            x = coarser.plus(self.residual_layer1(x))
        # A projection of each pixel commutes with resizing, and is cheaper before it.
        return self.projection(self.residual_layer2(x)).resized(size)


class Estimator(ImageEncoder):
    max_depth: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__(dinov2.tower(config.backbone_config), "dpt")
        self.config = config
        width, widths = config.fusion_hidden_size, config.neck_hidden_sizes
        self.reassembly = nn.ModuleList(
            _reassemble_layer(config.reassemble_hidden_size, outputs, factor)
            for outputs, factor in zip(widths, config.reassemble_factors, strict=True)
        )
        self.convs = nn.ModuleList(Conv(inputs, width, bias=False) for inputs in widths)
        self.fusion = nn.ModuleList(Fusion(width) for _ in widths)
        self.conv1 = Conv(width, width // 2)
        self.conv2 = Conv(width // 2, config.head_hidden_size)
        self.conv3 = Conv(config.head_hidden_size, 1, size=1)
        self.register_buffer("max_depth", torch.tensor([float(config.max_depth)]), persistent=False)

    def project(self, states: list[Tensor], outputs: Outputs) -> Outputs:
        config, backbone, tower = self.config, self.config.backbone_config, self.tower
        maps = []
        stages = zip(backbone.out_indices, self.reassembly, self.convs, strict=True)
        for index, reassemble, conv in stages:
            x = tower["norm"](states[index]) if backbone.apply_layernorm else states[index]
            maps.append(conv(reassemble(Map(tower.drop_class_token(x), tower.grid))))
        # Each fusion resizes to the next finer map, and the last to twice the finest.
        height, width = maps[0].size
        sizes = [(2 * height, 2 * width), *(finer.size for finer in maps[:-1])]
        fused: list[Map] = []
        for fusion in self.fusion:
            coarser = fused[-1] if fused else None
            fused.append(fusion(coarser, maps.pop(), sizes.pop()))
        fine = self.conv1(fused[config.head_in_index]).resized(tower.size)
        activation = "sigmoid" if config.depth_estimation_type == "metric" else "relu"
        depth = self.conv3(self.conv2(fine).activated()).activated(activation).rows
        return {"predicted_depth": ops.multiply(depth, ops.constant(self.max_depth))}


def build(config: Any, family: Family) -> TorchModel:
    prefixes = {
        "backbone.": "vision.tower.",
        "neck.": "vision.",
        "head.": "vision.",
        "neck.reassemble_stage.layers.": "vision.reassembly.",
        "neck.fusion_stage.layers.": "vision.fusion.",
    }
    vision = Estimator(config)
    return TorchModel(prefixes, vision=vision, unused=dinov2.UNUSED, interpolation="always")
