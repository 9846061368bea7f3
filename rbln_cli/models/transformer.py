"""The transformer layer that every family uses. A LayerConfig says how a family's differs.

The caller supplies the attention: over a KV cache, over the rows at hand, or over an encoder's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from rbln_cli.models import ops
from rbln_cli.models.config import LayerConfig
from rbln_cli.models.delta_net import DeltaNet
from rbln_cli.models.experts import Experts
from rbln_cli.models.layers import (
    LayerScale,
    Linear,
    MappedModule,
    SensitiveLinear,
    Sensitivity,
    UnitRMSNorm,
    make_norm,
    parameter,
)

# From q, k and v to the heads' outputs. A layer that shares another's keys and values gives only q.
Attend = Callable[..., Tensor]
Outputs = dict[str, Tensor]  # under transformers' names; the compiler drops those not asked for


class CrossAttention(NamedTuple):
    encoder_states: Tensor
    attend: Attend


class Layer(MappedModule):
    """Self-attention or a recurrence, cross-attention if the config names it, and an MLP."""

    def __init__(
        self,
        config: LayerConfig,
        cache: int = 0,
        linear: Callable[..., nn.Module] = Linear,
        **more_parts: Callable[[], nn.Module | nn.Parameter],
    ) -> None:
        """`cache` is the number of a decoder layer's first cache."""
        hidden, inner = config.hidden_size, config.intermediate_size
        q_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
        shapes = {
            "qkv": (hidden, q_size + 2 * kv_size),
            "q": (hidden, 2 * q_size if config.gated_heads else q_size),
            "cross_q": (hidden, q_size),
            **dict.fromkeys(("k", "v"), (hidden, kv_size)),
            **dict.fromkeys(
                ("cross_k", "cross_v"), (config.encoder_hidden_size or hidden, kv_size)
            ),
            **dict.fromkeys(("out", "cross_out"), (q_size, hidden)),
            **dict.fromkeys(("gate", "up"), (hidden, inner)),
            "gate_up": (hidden, 2 * inner),
            "down": (inner, hidden),
        }
        factories: dict[str, Any] = {
            part: partial(linear, *shape, bias=part not in config.no_bias)
            for part, shape in shapes.items()
        }
        factories["q_norm"] = factories["k_norm"] = partial(make_norm, config, config.head_dim)
        factories["v_norm"] = partial(UnitRMSNorm, config.head_dim, config.norm_eps)
        factories["sinks"] = partial(parameter, config.heads)
        factories["delta_net"] = partial(DeltaNet, config, cache)
        if experts := config.experts:
            has_bias = experts.limit is not None
            factories["router"] = partial(SensitiveLinear, hidden, experts.count, has_bias)
            factories["experts"] = partial(Experts, config)
            factories["shared_gate"] = partial(SensitiveLinear, hidden, 1, bias=False)
        for block in ("attention", "cross", "mlp"):
            factories[f"{block}_norm"] = partial(make_norm, config)
            factories[f"{block}_update_norm"] = partial(make_norm, config)
            factories[f"{block}_scale"] = partial(LayerScale, hidden)
        super().__init__(config.names, **factories | more_parts)
        self.config, self.cache = config, cache
        # In int4, those that write the residual stream would cost three times the others' error.
        self.set_sensitivity(Sensitivity.MEDIUM, "out", "cross_out", "down")

    def forward(
        self,
        x: Tensor,
        attend: Attend,
        cross: CrossAttention | None = None,
        kept_rows: Tensor | None = None,
        layer_input: Tensor | None = None,
    ) -> Tensor:
        """If `kept_rows` is given, the other rows are dropped after self-attention. `layer_input`
        has more features for each row of `x`, which are for this layer alone."""
        if layer_input is not None:
            x = ops.add(x, layer_input)
        heads = self._mix(self._pre_norm("attention", x), attend)
        if kept_rows is not None:
            x, heads = ops.select_rows(x, kept_rows), ops.select_rows(heads, kept_rows)
        x = self._add_residual("attention", x, self["out"](heads))
        if cross and "cross_q" in self:
            q = self["cross_q"](self._pre_norm("cross", x))
            k, v = self["cross_k"](cross.encoder_states), self["cross_v"](cross.encoder_states)
            x = self._add_residual("cross", x, self["cross_out"](cross.attend(q, k, v)))
        return self._add_residual("mlp", x, self.mlp_update(x))

    def mlp_update(self, x: Tensor) -> Tensor:
        x = self._pre_norm("mlp", x)
        if "experts" not in self:
            return self.feed_forward(x)
        update = self["experts"](x, self["router"](x))
        if "shared_gate" not in self:
            return update
        gate = ops.activate(self["shared_gate"](x), "sigmoid")
        return ops.add(update, ops.multiply(self.feed_forward(x), gate))

    def feed_forward(self, x: Tensor) -> Tensor:
        activation, inner = self.config.activation, self.config.intermediate_size
        if "gate_up" in self:
            both = self["gate_up"](x)
            gate = ops.activate(ops.slice_columns(both, 0, inner), activation)
            return self["down"](ops.multiply(gate, ops.slice_columns(both, inner, inner)))
        if "gate" not in self:
            return self["down"](ops.activate(self["up"](x), activation))
        gate = ops.activate(self["gate"](x), activation)
        return self["down"](ops.multiply(gate, self["up"](x)))

    def _mix(self, x: Tensor, attend: Attend) -> Tensor:
        """The heads' outputs. This is the only place where one row affects another."""
        config, dim = self.config, self.config.head_dim
        if "delta_net" in self:
            return self["delta_net"](x)
        if "qkv" in self:
            qkv, q_size, kv_size = self["qkv"](x), config.heads * dim, config.kv_heads * dim
            k, v = (ops.slice_columns(qkv, q_size + i * kv_size, kv_size) for i in range(2))
            return attend(ops.slice_columns(qkv, 0, q_size), k, v)
        q = self["q"](x)
        if not config.gated_heads:
            return attend(self.maybe_apply("q_norm", q), *self._keys_and_values(x))
        q, gate = (ops.slice_heads(q, 2 * dim, start, dim) for start in (0, dim))
        heads = attend(self.maybe_apply("q_norm", q), *self._keys_and_values(x))
        return ops.multiply(heads, ops.activate(gate, "sigmoid"))

    def _keys_and_values(self, x: Tensor) -> list[Tensor]:
        if "k" not in self:
            return []
        k = self["k"](x)
        keys = self.maybe_apply("k_norm", k)
        return [keys, self.maybe_apply("v_norm", self["v"](x) if "v" in self else k)]

    def _pre_norm(self, block: str, x: Tensor) -> Tensor:
        return self.maybe_apply(f"{block}_norm", x) if self.config.norm_first else x

    def _add_residual(self, block: str, x: Tensor, update: Tensor) -> Tensor:
        update = self.maybe_apply(f"{block}_update_norm", update)
        if self.config.residual_scale != 1:
            update = ops.scale(update, self.config.residual_scale)
        x = ops.add(x, self.maybe_apply(f"{block}_scale", update))
        return x if self.config.norm_first else self[f"{block}_norm"](x)


@dataclass
class EncoderAttention:
    """Attention with no KV cache. With `max_keys`, each call also adds its weights to `weights`."""

    config: LayerConfig
    max_keys: int | None = None
    sequence_ids: Tensor | None = None
    causal: bool = False
    centered_windows: bool = False
    bias: Tensor | None = None
    upcast: bool | None = None
    weights: list[Tensor] = field(default_factory=list)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        head_dim, scale = self.config.head_dim, self.config.attention_scale
        mask = self.sequence_ids, self.causal
        if self.max_keys:
            self.weights.append(ops.attention_weights(q, k, head_dim, scale, self.max_keys, *mask))
        ahead = window - 1 if window and self.centered_windows else None
        return ops.attention(
            q,
            k,
            v,
            head_dim,
            scale,
            *mask,
            window,
            self.config.softcap,
            ahead,
            self.bias,
            self.upcast,
        )


def numbered(name: str, tensors: list[Tensor]) -> Outputs:
    return {f"{name}.{index}": tensor for index, tensor in enumerate(tensors)}
