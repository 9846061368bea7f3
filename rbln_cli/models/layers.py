"""Layers that families share. Parameters are shapes on the meta device until they are loaded."""

import torch
from torch import Tensor, nn

from rbln_cli.errors import RecipeError
from rbln_cli.models import ops

_ACTIVATION_NAMES = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "swish": "silu"}


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


def activation_named(name: str) -> str:
    """Our name for one of transformers' activations."""
    ours = _ACTIVATION_NAMES.get(name, name)
    if ours not in ops.ACTIVATIONS:
        known = ", ".join([*ops.ACTIVATIONS, *_ACTIVATION_NAMES])
        raise RecipeError(f"the activation '{name}' is not supported; these are: {known}")
    return ours


class Table(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = parameter(rows, width)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs)
        self.bias = parameter(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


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
