"""A transformers config, translated once into frozen records. Importing this loads no torch."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from rbln_cli.errors import RecipeError
from rbln_cli.models.rope import Rope

# From our name for a part, such as "q", to its path in a checkpoint. An optional part, such as
# "q_norm", is absent unless it is listed.
Names = Mapping[str, str]

PROJECTIONS = {part: f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")}
_ACTIVATION_ALIASES = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "swish": "silu"}


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    count: int
    top_k: int
    intermediate_size: int
    normalize: bool = True  # whether the chosen experts' weights are made to add up to 1
    limit: float | None = None  # of gpt-oss's gate; its experts have biases too


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    """A recurrent layer's. Its value heads are the layer's `heads` and `head_dim`."""

    key_heads: int
    key_dim: int
    taps: int  # of its convolution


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
    no_bias: Collection[str] = ()  # the parts that are linears without a bias; or "norms"
    softcap: float | None = None
    encoder_hidden_size: int | None = None  # the width of what cross-attention attends to
    window: int | None = None  # the sliding window, or None for full attention
    rope: Rope | None = None
    residual_scale: float = 1.0  # multiplies what each block adds to the residual stream
    gated_heads: bool = False  # q gives each head a gate too, for its output
    causal_images: bool = False  # even where other layers let an image's tokens look ahead
    shares_kv_of: int | None = None  # the earlier layer whose keys and values it attends to
    layer_input_size: int = 0  # of the embedding that it gets for each token, as in Gemma 4
    delta_net: DeltaNetConfig | None = None  # in place of attention
    experts: ExpertsConfig | None = None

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
    layer: LayerConfig  # what the layers have in common, which the parts around them follow
    layers: tuple[LayerConfig, ...]
    vocab_size: int
    max_positions: int
    causal: bool = True
    embed_size: int | None = None  # if it differs from the layers' width
    embed_scale: float = 1.0
    position_offset: int = 0  # unused rows at the start of a table of learned positions
    padding_id: int | None = None  # if learned positions count from after it, as RoBERTa's do
    token_types: int = 0
    centered_windows: bool = False  # a window reaches as far ahead of a token as behind it
    logit_softcap: float | None = None
    logit_scale: float = 1.0
    deepstack_layers: int = 0  # after so many layers, an image adds more features to its rows
    takes_embeddings: bool = True  # false if the layers need each token's id

    @classmethod
    def from_hf(cls, config: Any, names: Names, layer: LayerConfig, **overrides: Any) -> Self:
        common = {
            "vocab_size": config.vocab_size,
            "max_positions": config.max_position_embeddings,
            "layers": (layer,) * config.num_hidden_layers,
        }
        return cls(names=names, layer=layer, **common | overrides)

    @property
    def hidden_size(self) -> int:
        """The width of the token embeddings and of the last hidden state."""
        return self.embed_size or self.layer.hidden_size

    @property
    def position_rows(self) -> int:
        """Of the table of learned positions."""
        unused = self.position_offset if self.padding_id is None else self.padding_id + 1
        return unused + self.max_positions

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(layer.window for layer in self.layers)

    @property
    def ropes(self) -> dict[int | None, Rope]:
        """By window, full attention first. Layers with the same window rotate alike."""
        layers = sorted(self.layers, key=lambda layer: bool(layer.window))
        return {layer.window: layer.rope for layer in layers if layer.rope}

    @property
    def position_axes(self) -> int:
        return max((rope.axes for rope in self.ropes.values()), default=1)

    @property
    def long_rope_after(self) -> int | None:
        return next((rope.long_after for rope in self.ropes.values()), None)

    def with_layers(self, changes: Callable[[int, LayerConfig], dict[str, Any]]) -> Self:
        """`changes` takes a layer's number and config, and gives the fields that are to differ."""
        layers = (replace(layer, **changes(n, layer)) for n, layer in enumerate(self.layers))
        return replace(self, layers=tuple(layers))


def activation_name(hf_name: str) -> str:
    from rbln_cli.models.ops import ACTIVATIONS

    name = _ACTIVATION_ALIASES.get(hf_name, hf_name)
    if name not in ACTIVATIONS:
        known = ", ".join([*ACTIVATIONS, *_ACTIVATION_ALIASES])
        raise RecipeError(f"the activation '{hf_name}' is not supported; these are: {known}")
    return name


def without(names: Names, *parts: str) -> dict[str, str]:
    return {part: path for part, path in names.items() if part not in parts}
