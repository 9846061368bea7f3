"""The one vision transformer. It takes a square tile as [height * width, 3] rows."""

from typing import Any

import torch
from torch import Tensor, nn

from rbln_cli.models import ops
from rbln_cli.models.layers import LayerNorm, Linear, Table, activation_named, parameter


class PatchEmbedding(nn.Module):
    """A convolution whose stride is its size, which is a linear over each patch's pixels."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.patch_size = size = config.patch_size
        self.weight = parameter(config.hidden_size, config.num_channels, size, size)
        self.bias = parameter(config.hidden_size)

    def forward(self, pixels: Tensor) -> Tensor:
        patches = ops.space_to_depth(pixels, self.patch_size)
        return ops.linear(patches, self.weight, self.bias, axes=(0, 2, 3, 1))


class Embeddings(nn.Module):
    position_index: Tensor

    def __init__(self, config: Any, position_index: Tensor) -> None:
        super().__init__()
        self.patch_embedding = PatchEmbedding(config)
        self.position_embedding = Table(len(position_index), config.hidden_size)
        self.register_buffer("position_index", position_index.int(), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patch_embedding(pixels)
        return ops.add_positions(patches, self.position_embedding.weight, self.position_index)


class Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.head_dim = hidden // config.num_attention_heads
        self.q_proj = Linear(hidden, hidden, bias=True)
        self.k_proj = Linear(hidden, hidden, bias=True)
        self.v_proj = Linear(hidden, hidden, bias=True)
        self.out_proj = Linear(hidden, hidden, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        return self.out_proj(ops.attention(q, k, v, self.head_dim, self.head_dim**-0.5))


class MLP(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.activation = activation_named(config.hidden_act)
        self.fc1 = Linear(config.hidden_size, config.intermediate_size, bias=True)
        self.fc2 = Linear(config.intermediate_size, config.hidden_size, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(ops.activate(self.fc1(x), self.activation))


class Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.layer_norm1 = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.self_attn = Attention(config)
        self.layer_norm2 = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor) -> Tensor:
        x = ops.add(x, self.self_attn(self.layer_norm1(x)))
        return ops.add(x, self.mlp(self.layer_norm2(x)))


class Encoder(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(Layer(config) for _ in range(config.num_hidden_layers)))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class VisionTransformer(nn.Module):
    def __init__(self, config: Any, position_index: Tensor | None = None) -> None:
        """`position_index` gives each patch's row in the position table; by default, its own."""
        super().__init__()
        if position_index is None:
            position_index = torch.arange(patches_per_side(config) ** 2)
        self.embeddings = Embeddings(config, position_index)
        self.encoder = Encoder(config)
        self.post_layernorm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.post_layernorm(self.encoder(self.embeddings(pixels)))


def patches_per_side(config: Any) -> int:
    return config.image_size // config.patch_size
