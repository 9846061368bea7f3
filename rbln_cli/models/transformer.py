"""The one transformer layer. A family says how it differs through a LayerConfig.

What a layer attends to is its caller's business: a cache, its own rows, or another model's.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from torch import Tensor, nn

from rbln_cli.models import ops
from rbln_cli.models.layers import (
    Assembly,
    LayerNorm,
    LayerScale,
    Linear,
    Names,
    RMSNorm,
    Sensitivity,
    activation_named,
)

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # from q, k and v to the heads
Outputs = dict[str, Tensor]  # under transformers' names; the compiler drops those not asked for

PROJECTIONS = {role: f"self_attn.{role}_proj" for role in ("q", "k", "v", "out")}


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    names: Names  # a part that is not named is not there
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    attention_scale: float
    activation: str
    norm_eps: float
    rms_offset: float | None = None  # None: layer norms
    norm_first: bool = True  # otherwise a norm follows each residual sum
    unbiased: Collection[str] = ()  # linears, by role
    softcap: float | None = None
    source_size: int | None = None  # the width of what cross-attention reads

    @classmethod
    def of(cls, config: Any, names: Names, **changes: Any) -> Self:
        """Reads what transformers' configs have in common, but no key that its class ignores."""

        def first(*keys: str, default: Any = None) -> Any:
            own = (getattr(config, key) for key in keys if hasattr(type(config), key))
            return next(filter(None, own), default)

        heads = changes.get("heads") or config.num_attention_heads
        head_dim = changes.pop("head_dim", None) or config.hidden_size // heads
        activation = first("hidden_activation", "hidden_act", "activation_function")
        shared = {
            "hidden_size": config.hidden_size,
            "intermediate_size": first("intermediate_size", "ffn_dim"),
            "heads": heads,
            "kv_heads": first("num_key_value_heads", default=heads),
            "head_dim": head_dim,
            "attention_scale": first("query_pre_attn_scalar", default=head_dim) ** -0.5,
            "activation": activation_named(activation),
            "norm_eps": first("rms_norm_eps", "layer_norm_eps", default=1e-5),
        }
        return cls(names=names, **shared | changes)

    def norm(self, size: int | None = None) -> nn.Module:
        if self.rms_offset is None:
            return LayerNorm(size or self.hidden_size, self.norm_eps)
        return RMSNorm(size or self.hidden_size, self.norm_eps, self.rms_offset)


class Layer(Assembly):
    def __init__(self, config: LayerConfig) -> None:
        hidden, inner, source = config.hidden_size, config.intermediate_size, config.source_size
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        shapes = {
            "qkv": (hidden, queries + 2 * keys),
            **dict.fromkeys(("q", "cross_q"), (hidden, queries)),
            **dict.fromkeys(("k", "v"), (hidden, keys)),
            **dict.fromkeys(("cross_k", "cross_v"), (source or hidden, keys)),
            **dict.fromkeys(("out", "cross_out"), (queries, hidden)),
            **dict.fromkeys(("gate", "up"), (hidden, inner)),
            "down": (inner, hidden),
        }
        makers: dict[str, Any] = {
            role: partial(Linear, *shape, role not in config.unbiased)
            for role, shape in shapes.items()
        }
        makers |= dict.fromkeys(("q_norm", "k_norm"), partial(config.norm, config.head_dim))
        for block in ("attention", "cross", "mlp"):
            makers[f"{block}_norm"] = makers[f"{block}_update_norm"] = config.norm
            makers[f"{block}_scale"] = partial(LayerScale, hidden)
        super().__init__(config.names, **makers)
        self.config = config
        # In int4, the linears that write the residual stream would cost three times the error of
        # all the others.
        self.set_sensitivity(Sensitivity.MEDIUM, "out", "cross_out", "down")

    def forward(
        self, x: Tensor, attend: Attend, source: "EncoderStates | None", keep: Tensor | None
    ) -> Tensor:
        """Only the rows that `keep` lists go on past the attention."""
        heads = attend(*self._project(self._enter("attention", x)))
        if keep is not None:
            x, heads = ops.select_rows(x, keep), ops.select_rows(heads, keep)
        x = self._leave("attention", x, self["out"](heads))
        if source and "cross_q" in self:
            q = self["cross_q"](self._enter("cross", x))
            heads = source.attend(q, self["cross_k"](source.rows), self["cross_v"](source.rows))
            x = self._leave("cross", x, self["cross_out"](heads))
        return self._leave("mlp", x, self.feed_forward(self._enter("mlp", x)))

    def feed_forward(self, x: Tensor) -> Tensor:
        if "gate" not in self:
            return self["down"](ops.activate(self["up"](x), self.config.activation))
        gate = ops.activate(self["gate"](x), self.config.activation)
        return self["down"](ops.multiply(gate, self["up"](x)))

    def _project(self, x: Tensor) -> list[Tensor]:
        if "qkv" in self:
            joined, width = self["qkv"](x), self.config.hidden_size
            return [ops.slice_columns(joined, i * width, width) for i in range(3)]
        q, k = (self.through(f"{role}_norm", self[role](x)) for role in "qk")
        return [q, k, self["v"](x)]

    def _enter(self, block: str, x: Tensor) -> Tensor:
        return self[f"{block}_norm"](x) if self.config.norm_first else x

    def _leave(self, block: str, x: Tensor, update: Tensor) -> Tensor:
        update = self.through(f"{block}_scale", self.through(f"{block}_update_norm", update))
        x = ops.add(x, update)
        return x if self.config.norm_first else self[f"{block}_norm"](x)


@dataclass(frozen=True)
class EncoderStates:
    """What cross-attention reads."""

    rows: Tensor
    attend: Attend


@dataclass
class Uncached:
    """Attention among rows that are all at hand. Given the most `keys`, it notes its weights."""

    config: LayerConfig
    keys: int | None = None
    sequences: Tensor | None = None
    causal: bool = False
    weights: list[Tensor] = field(default_factory=list)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        shape = self.config.head_dim, self.config.attention_scale
        mask = self.sequences, self.causal
        if self.keys:
            self.weights.append(ops.attention_weights(q, k, *shape, self.keys, *mask))
        return ops.attention(q, k, v, *shape, *mask, window, self.config.softcap)


def numbered(name: str, tensors: list[Tensor]) -> Outputs:
    return {f"{name}.{index}": tensor for index, tensor in enumerate(tensors)}
