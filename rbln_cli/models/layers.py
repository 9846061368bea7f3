"""Layers that families share. Parameters are shapes on the meta device until they are loaded."""

from collections.abc import Callable
from enum import IntEnum
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from rbln_cli.models import ops
from rbln_cli.models.config import LayerConfig, Names


class Sensitivity(IntEnum):
    """How much quantizing a matrix hurts. A module states it for its own weight, as `sensitivity`,
    and the compiler keeps the sensitive matrices wider than the recipe asks."""

    LOW = 0  # the default: any format will do
    MEDIUM = 1  # int8 under `weights: int4`; a budget of bits measures it instead
    VOCABULARY = 2  # the head and the token table: int8, or int4 with a remainder
    HIGH = 3  # never quantized: routers, a tower's first and last linears, and a depth head
    EXACT = 4  # float32 whatever the dtype, so that its inputs are not rounded either


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class MappedModule(nn.Module):
    """A module whose parts, such as `self["q"]`, are stored at the paths that `names` gives them.
    One class thus serves many families, and its tensors keep their checkpoint's names."""

    def __init__(self, names: Names, **factories: Callable[[], nn.Module | nn.Parameter]) -> None:
        super().__init__()
        self.names = {part: path for part, path in names.items() if part in factories}
        for part, path in self.names.items():
            *parents, attribute = path.split(".")
            owner: nn.Module = self
            for name in parents:
                if not hasattr(owner, name):
                    owner.add_module(name, nn.Module())
                owner = getattr(owner, name)
            setattr(owner, attribute, factories[part]())

    def __contains__(self, part: str) -> bool:
        return part in self.names

    def __getitem__(self, part: str) -> Any:
        return attrgetter(self.names[part])(self)

    def get(self, part: str) -> Any:
        return self[part] if part in self.names else None

    def maybe_apply(self, part: str, x: Tensor) -> Tensor:
        return self[part](x) if part in self else x

    def set_sensitivity(self, sensitivity: Sensitivity, *parts: str) -> None:
        for part in parts:
            if part in self:
                self[part].sensitivity = sensitivity


class Table(nn.Module):
    """An embedding table, or the head that scores its tokens."""

    sensitivity = Sensitivity.VOCABULARY

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = parameter(rows, width)


class Linear(nn.Module):
    sensitivity = Sensitivity.LOW

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs)
        self.bias = parameter(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class SensitiveLinear(Linear):
    sensitivity = Sensitivity.HIGH


class LayerScale(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.lambda1 = parameter(size)

    def forward(self, x: Tensor) -> Tensor:
        return ops.multiply(x, ops.constant(self.lambda1))


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float, offset: float) -> None:
        super().__init__()
        self.weight = parameter(size)
        self.eps, self.offset = eps, offset

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps, self.offset)


class UnitRMSNorm(nn.Module):
    """An RMSNorm with no learned weight."""

    ones: Tensor

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.register_buffer("ones", torch.ones(size), persistent=False)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.ones, self.eps, 0.0)


class LayerNorm(nn.Module):
    bias: Tensor

    def __init__(self, size: int, eps: float, bias: bool = True) -> None:
        super().__init__()
        self.weight, self.eps = parameter(size), eps
        if bias:
            self.bias = parameter(size)
        else:
            self.register_buffer("bias", torch.zeros(size), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


def make_norm(config: LayerConfig, size: int | None = None) -> nn.Module:
    if config.rms_offset is None:
        return LayerNorm(size or config.hidden_size, config.norm_eps, "norms" not in config.no_bias)
    return RMSNorm(size or config.hidden_size, config.norm_eps, config.rms_offset)
