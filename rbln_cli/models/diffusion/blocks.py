"""The blocks that the UNet and the VAE share. Attributes have diffusers' names."""

from torch import Tensor, nn

from rbln_cli.models import ops
from rbln_cli.models.feature_maps import Conv, GroupNorm, Map, Size
from rbln_cli.models.layers import SensitiveLinear


class Resnet(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, groups: int, eps: float, time_size: int | None = None
    ) -> None:
        super().__init__()
        self.norm1, self.conv1 = GroupNorm(inputs, groups, eps, "silu"), Conv(inputs, outputs)
        self.time_emb_proj = SensitiveLinear(time_size, outputs) if time_size else None
        self.norm2, self.conv2 = GroupNorm(outputs, groups, eps, "silu"), Conv(outputs, outputs)
        self.conv_shortcut = Conv(inputs, outputs, size=1) if inputs != outputs else None

    def forward(self, x: Map, time: Tensor | None = None) -> Map:
        """`time` is one row, and is already activated."""
        update = self.conv1(self.norm1(x))
        if self.time_emb_proj:
            update = Map(ops.add(update.rows, self.time_emb_proj(time)), x.size)
        shortcut = self.conv_shortcut(x) if self.conv_shortcut else x
        return shortcut.plus(self.conv2(self.norm2(update)))


class Resample(nn.Module):
    """Halves a map with a stride of 2, or else enlarges it to a size."""

    def __init__(self, width: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = Conv(width, width, stride=stride)

    def forward(self, x: Map, size: Size | None = None) -> Map:
        return self.conv(x.resized(size, "nearest") if size else x)


class Block(nn.Module):
    """One level of a model. Any of its lists may stay empty."""

    def __init__(self) -> None:
        super().__init__()
        self.resnets, self.attentions = nn.ModuleList(), nn.ModuleList()
        self.downsamplers, self.upsamplers = nn.ModuleList(), nn.ModuleList()

    def layer(self, index: int, x: Map, time: Tensor | None, prompt: Tensor | None) -> Map:
        x = self.resnets[index](x, time)
        return self.attentions[index](x, prompt) if index < len(self.attentions) else x

    def forward(self, x: Map, time: Tensor | None = None, prompt: Tensor | None = None) -> Map:
        for index in range(len(self.resnets)):
            x = self.layer(index, x, time, prompt)
        return x
