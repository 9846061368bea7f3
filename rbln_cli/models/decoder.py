"""The one decoder. A family says how it differs through a DecoderConfig."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rbln_cli.errors import RecipeError
from rbln_cli.models import ops
from rbln_cli.models.layers import Linear, RMSNorm, Table


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    windows: tuple[int | None, ...]  # for each layer; None where it sees the whole context
    frequencies: dict[int | None, Tensor]  # RoPE's, for each window
    activation: str
    attention_scale: float
    norm_eps: float
    tied_head: bool
    attention_bias: bool = False
    mlp_bias: bool = False
    norm_offset: float = 0.0
    embed_scale: float = 1.0
    qk_norm: bool = False
    sandwich_norms: bool = False  # attention and the MLP are normed on the way out as well
    logit_softcap: float | None = None

    def norm(self, size: int | None = None) -> RMSNorm:
        return RMSNorm(size or self.hidden_size, self.norm_eps, self.norm_offset)


def rope_frequencies(config: Any, head_dim: int, layer_type: str | None = None) -> Tensor:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = rope["rope_type"]
    if kind not in ("default", "linear", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
        raise RecipeError(f"RoPE of {rope} is not supported; default, linear and llama3 are")
    if kind == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    return ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)[0]


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig, window: int | None) -> None:
        super().__init__()
        self.config, self.window = config, window
        hidden, bias = config.hidden_size, config.attention_bias
        self.q_proj = Linear(hidden, config.heads * config.head_dim, bias)
        self.k_proj = Linear(hidden, config.kv_heads * config.head_dim, bias)
        self.v_proj = Linear(hidden, config.kv_heads * config.head_dim, bias)
        self.o_proj = Linear(config.heads * config.head_dim, hidden, bias)
        self.q_norm = config.norm(config.head_dim) if config.qk_norm else nn.Identity()
        self.k_norm = config.norm(config.head_dim) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, angles: Tensor, positions: Tensor, ends: Tensor) -> Tensor:
        """The heads, before `o_proj`."""
        q = ops.rotary(self.q_norm(self.q_proj(x)), angles)
        k = ops.rotary(self.k_norm(self.k_proj(x)), angles)
        head_dim, scale = self.config.head_dim, self.config.attention_scale
        return ops.paged_attention(
            q, k, self.v_proj(x), positions, ends, head_dim, scale, self.window
        )


class GatedMLP(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.activation = config.activation
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        gate = ops.activate(self.gate_proj(x), self.activation)
        return self.down_proj(ops.multiply(gate, self.up_proj(x)))


class Layer(nn.Module):
    def __init__(self, config: DecoderConfig, window: int | None) -> None:
        super().__init__()
        self.sandwich = config.sandwich_norms
        self.input_layernorm = config.norm()
        self.self_attn = Attention(config, window)
        self.post_attention_layernorm = config.norm()
        self.mlp = GatedMLP(config)
        if self.sandwich:
            self.pre_feedforward_layernorm = config.norm()
            self.post_feedforward_layernorm = config.norm()

    def forward(
        self, x: Tensor, angles: Tensor, positions: Tensor, ends: Tensor, keep: Tensor | None
    ) -> Tensor:
        heads = self.self_attn(self.input_layernorm(x), angles, positions, ends)
        if keep is not None:
            x, heads = ops.select_rows(x, keep), ops.select_rows(heads, keep)
        attended = self.self_attn.o_proj(heads)
        if self.sandwich:
            x = ops.add(x, self.post_attention_layernorm(attended))
            update = self.mlp(self.pre_feedforward_layernorm(x))
            return ops.add(x, self.post_feedforward_layernorm(update))
        x = ops.add(x, attended)
        return ops.add(x, self.mlp(self.post_attention_layernorm(x)))


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.output_hidden_states = False
        self.embed_tokens = Table(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config, window) for window in config.windows)
        self.norm = config.norm()
        if not config.tied_head:
            self.lm_head = Table(config.vocab_size, config.hidden_size)
        for window, frequencies in config.frequencies.items():
            self.register_buffer(f"rope_{window or 'global'}", frequencies, persistent=False)

    def forward(
        self,
        input_ids: Tensor,
        inputs_embeds: Tensor,
        cache_position: Tensor,
        attention_end: Tensor,
        query_position: Tensor,
    ) -> dict[str, Tensor]:
        """Outputs have a row for each row that `query_position` lists."""
        config, outputs = self.config, {}
        x = ops.embed(input_ids, inputs_embeds, self.embed_tokens.weight, config.embed_scale)
        angles = {
            window: ops.rotary_angles(cache_position, getattr(self, f"rope_{window or 'global'}"))
            for window in config.frequencies
        }
        for index, (layer, window) in enumerate(zip(self.layers, config.windows, strict=True)):
            if self.output_hidden_states:
                outputs[f"hidden_states.{index}"] = ops.select_rows(x, query_position)
            # Past the last attention, no row affects another: those not wanted are dropped.
            keep = query_position if index == len(self.layers) - 1 else None
            x = layer(x, angles[window], cache_position, attention_end, keep)
        x = outputs[f"hidden_states.{len(self.layers)}"] = self.norm(x)
        logits = ops.linear(x, (self.embed_tokens if config.tied_head else self.lm_head).weight)
        if config.logit_softcap:
            logits = ops.activate(logits, "tanh", config.logit_softcap)
        return outputs | {"logits": logits}
