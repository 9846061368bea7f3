"""Layers that families share. Parameters are shapes on the meta device until they are loaded."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from rbln_cli.errors import RecipeError
from rbln_cli.models import ops

_ACTIVATION_NAMES = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "swish": "silu"}


Names = Mapping[str, str]  # from what a part is for, to what checkpoints call it


class Sensitivity(IntEnum):
    """How much quantizing a matrix hurts. A module states it for its own weight, as `sensitivity`,
    and the compiler keeps the sensitive matrices wider than the recipe asks."""

    LOW = 0  # the default: any format will do
    MEDIUM = 1  # int8 at the least
    VOCABULARY = 2  # the head and the token table: int8, or int4 with a remainder
    HIGH = 3  # never quantized: a tower's patch embedding, its last linear and a depth head


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


def activation_named(name: str) -> str:
    """Our name for one of transformers' activations."""
    ours = _ACTIVATION_NAMES.get(name, name)
    if ours not in ops.ACTIVATIONS:
        known = ", ".join([*ops.ACTIVATIONS, *_ACTIVATION_NAMES])
        raise RecipeError(f"the activation '{name}' is not supported; these are: {known}")
    return ours


class Assembly(nn.Module):
    """Has the parts that `names` lists, under those names: so one class serves families that spell
    their tensors differently, and errors and adapters speak each family's words."""

    def __init__(self, names: Names, **makers: Callable[[], nn.Module | nn.Parameter]) -> None:
        super().__init__()
        self.names = {role: path for role, path in names.items() if role in makers}
        for role, path in self.names.items():
            *parents, last = path.split(".")
            owner: nn.Module = self
            for name in parents:
                if not hasattr(owner, name):
                    owner.add_module(name, nn.Module())
                owner = getattr(owner, name)
            setattr(owner, last, makers[role]())

    def __contains__(self, role: str) -> bool:
        return role in self.names

    def __getitem__(self, role: str) -> Any:
        return attrgetter(self.names[role])(self)

    def through(self, role: str, x: Tensor) -> Tensor:
        """Applies a part, if this family has it."""
        return self[role](x) if role in self else x

    def set_sensitivity(self, sensitivity: Sensitivity, *roles: str) -> None:
        for role in roles:
            if role in self:
                self[role].sensitivity = sensitivity


class Table(nn.Module):
    sensitivity = Sensitivity.VOCABULARY

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = parameter(rows, width)


class Linear(nn.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool = True,
        sensitivity: Sensitivity = Sensitivity.LOW,
    ) -> None:
        super().__init__()
        self.sensitivity = sensitivity
        self.weight = parameter(outputs, inputs)
        self.bias = parameter(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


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


class LayerNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.bias = parameter(size), parameter(size)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)
