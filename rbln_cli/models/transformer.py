"""The transformer layer that every family uses. A LayerConfig says how a family's differs.

The caller supplies the attention: over a KV cache, over the rows at hand, or over an encoder's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from rbln_cli.models import ops
from rbln_cli.models.config import LayerConfig
from rbln_cli.models.layers import LayerScale, Linear, MappedModule, Sensitivity, make_norm

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # from q, k and v to the heads' outputs
Outputs = dict[str, Tensor]  # under transformers' names; the compiler drops those not asked for


class CrossAttention(NamedTuple):
    encoder_states: Tensor
    attend: Attend


class Layer(MappedModule):
    """Self-attention, cross-attention if the config names it, and an MLP."""

    def __init__(self, config: LayerConfig) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        q_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
        shapes = {
            "qkv": (hidden, q_size + 2 * kv_size),
            **dict.fromkeys(("q", "cross_q"), (hidden, q_size)),
            **dict.fromkeys(("k", "v"), (hidden, kv_size)),
            **dict.fromkeys(
                ("cross_k", "cross_v"), (config.encoder_hidden_size or hidden, kv_size)
            ),
            **dict.fromkeys(("out", "cross_out"), (q_size, hidden)),
            **dict.fromkeys(("gate", "up"), (hidden, inner)),
            "down": (inner, hidden),
        }
        factories: dict[str, Any] = {
            part: partial(Linear, *shape, bias=part not in config.no_bias)
            for part, shape in shapes.items()
        }
        factories["q_norm"] = factories["k_norm"] = partial(make_norm, config, config.head_dim)
        for block in ("attention", "cross", "mlp"):
            factories[f"{block}_norm"] = partial(make_norm, config)
            factories[f"{block}_update_norm"] = partial(make_norm, config)
            factories[f"{block}_scale"] = partial(LayerScale, hidden)
        super().__init__(config.names, **factories)
        self.config = config
        # In int4, those that write the residual stream would cost three times the others' error.
        self.set_sensitivity(Sensitivity.MEDIUM, "out", "cross_out", "down")

    def forward(
        self, x: Tensor, attend: Attend, cross: CrossAttention | None, kept_rows: Tensor | None
    ) -> Tensor:
        """If `kept_rows` is given, the other rows are dropped after self-attention."""
        heads = attend(*self._qkv(self._pre_norm("attention", x)))
        if kept_rows is not None:
            x, heads = ops.select_rows(x, kept_rows), ops.select_rows(heads, kept_rows)
        x = self._add_residual("attention", x, self["out"](heads))
        if cross and "cross_q" in self:
            q = self["cross_q"](self._pre_norm("cross", x))
            k, v = self["cross_k"](cross.encoder_states), self["cross_v"](cross.encoder_states)
            x = self._add_residual("cross", x, self["cross_out"](cross.attend(q, k, v)))
        return self._add_residual("mlp", x, self.feed_forward(self._pre_norm("mlp", x)))

    def feed_forward(self, x: Tensor) -> Tensor:
        if "gate" not in self:
            return self["down"](ops.activate(self["up"](x), self.config.activation))
        gate = ops.activate(self["gate"](x), self.config.activation)
        return self["down"](ops.multiply(gate, self["up"](x)))

    def _qkv(self, x: Tensor) -> list[Tensor]:
        if "qkv" in self:
            qkv, width = self["qkv"](x), self.config.hidden_size
            return [ops.slice_columns(qkv, i * width, width) for i in range(3)]
        q = self.maybe_apply("q_norm", self["q"](x))
        k = self.maybe_apply("k_norm", self["k"](x))
        return [q, k, self["v"](x)]

    def _pre_norm(self, block: str, x: Tensor) -> Tensor:
        return self[f"{block}_norm"](x) if self.config.norm_first else x

    def _add_residual(self, block: str, x: Tensor, update: Tensor) -> Tensor:
        update = self.maybe_apply(f"{block}_update_norm", update)
        x = ops.add(x, self.maybe_apply(f"{block}_scale", update))
        return x if self.config.norm_first else self[f"{block}_norm"](x)


@dataclass
class EncoderAttention:
    """Attention with no KV cache. With `max_keys`, each call also adds its weights to `weights`."""

    config: LayerConfig
    max_keys: int | None = None
    sequence_ids: Tensor | None = None
    causal: bool = False
    weights: list[Tensor] = field(default_factory=list)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        head_dim, scale = self.config.head_dim, self.config.attention_scale
        mask = self.sequence_ids, self.causal
        if self.max_keys:
            self.weights.append(ops.attention_weights(q, k, head_dim, scale, self.max_keys, *mask))
        return ops.attention(q, k, v, head_dim, scale, *mask, window, self.config.softcap)


def numbered(name: str, tensors: list[Tensor]) -> Outputs:
    return {f"{name}.{index}": tensor for index, tensor in enumerate(tensors)}
