"""A transformers config, translated once into frozen records. Importing this loads no torch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from rbln_cli.errors import RecipeError

if TYPE_CHECKING:
    from torch import Tensor

# From our name for a part, such as "q", to its path in a checkpoint. An optional part, such as
# "q_norm", is absent unless it is listed.
Names = Mapping[str, str]

PROJECTIONS = {part: f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")}
_ACTIVATION_ALIASES = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "swish": "silu"}


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    names: Names
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    attention_scale: float
    activation: str
    norm_eps: float
    rms_offset: float | None = None  # added to an RMSNorm's weight; None selects LayerNorm
    norm_first: bool = True  # pre-norm; otherwise a norm follows each residual sum
    no_bias: Collection[str] = ()  # the parts that are linears without a bias
    softcap: float | None = None
    encoder_hidden_size: int | None = None  # the width of what cross-attention attends to

    @classmethod
    def from_hf(cls, config: Any, names: Names, **overrides: Any) -> Self:
        """Reads what transformers' configs have in common, but no key that its class ignores."""

        def first(*keys: str, default: Any = None) -> Any:
            values = (getattr(config, key) for key in keys if hasattr(type(config), key))
            return next(filter(None, values), default)

        heads = overrides.get("heads") or config.num_attention_heads
        head_dim = overrides.pop("head_dim", None) or config.hidden_size // heads
        activation = first("hidden_activation", "hidden_act", "activation_function")
        common = {
            "hidden_size": config.hidden_size,
            "intermediate_size": first("intermediate_size", "ffn_dim"),
            "heads": heads,
            "kv_heads": first("num_key_value_heads", default=heads),
            "head_dim": head_dim,
            "attention_scale": first("query_pre_attn_scalar", default=head_dim) ** -0.5,
            "activation": activation_name(activation),
            "norm_eps": first("rms_norm_eps", "layer_norm_eps", default=1e-5),
        }
        return cls(names=names, **common | overrides)


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    names: Names
    layer: LayerConfig
    vocab_size: int
    max_positions: int
    windows: tuple[int | None, ...]  # each layer's sliding window, or None for full attention
    frequencies: Mapping[int | None, "Tensor"] = field(default_factory=dict)  # RoPE's, by window
    causal: bool = True
    embed_size: int | None = None  # if it differs from the layers' width
    embed_scale: float = 1.0
    position_offset: int = 0  # unused rows at the start of a table of learned positions
    token_types: int = 0
    logit_softcap: float | None = None

    @classmethod
    def from_hf(cls, config: Any, names: Names, layer: LayerConfig, **overrides: Any) -> Self:
        common = {
            "vocab_size": config.vocab_size,
            "max_positions": config.max_position_embeddings,
            "windows": (None,) * config.num_hidden_layers,
        }
        return cls(names=names, layer=layer, **common | overrides)

    @property
    def hidden_size(self) -> int:
        """The width of the token embeddings and of the last hidden state."""
        return self.embed_size or self.layer.hidden_size


def activation_name(hf_name: str) -> str:
    from rbln_cli.models.ops import ACTIVATIONS

    name = _ACTIVATION_ALIASES.get(hf_name, hf_name)
    if name not in ACTIVATIONS:
        known = ", ".join([*ACTIVATIONS, *_ACTIVATION_ALIASES])
        raise RecipeError(f"the activation '{hf_name}' is not supported; these are: {known}")
    return name


def rope_frequencies(config: Any, head_dim: int, window: int | None) -> "Tensor":
    """Some models have separate RoPE settings for sliding and full attention."""
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    key = "sliding_attention" if window else "full_attention"
    layer_type = key if key in config.rope_parameters else None
    rope = config.rope_parameters.get(key, config.rope_parameters)
    kind = rope["rope_type"]
    if kind not in ("default", "linear", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
        raise RecipeError(f"RoPE of {rope} is not supported; default, linear and llama3 are")
    if kind == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    return ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)[0]
