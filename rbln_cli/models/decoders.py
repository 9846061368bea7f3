"""The decoder-only language models: how each differs from Llama. Importing this loads no torch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from rbln_cli.errors import RecipeError
from rbln_cli.models.config import PROJECTIONS, LayerConfig, Names, TextConfig, rope_frequencies

ATTENTION, MLP = ("q", "k", "v", "out"), ("gate", "up", "down")
LLAMA = PROJECTIONS | {
    "out": "self_attn.o_proj",
    **{part: f"mlp.{part}_proj" for part in MLP},
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
}
QK_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
SANDWICH_NORMS = {
    "attention_update_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_update_norm": "post_feedforward_layernorm",
}
OPT = PROJECTIONS | {
    "attention_norm": "self_attn_layer_norm",
    "mlp_norm": "final_layer_norm",
    "up": "fc1",
    "down": "fc2",
}


def llama(config: Any, names: Names = LLAMA, **overrides: Any) -> TextConfig:
    no_bias = [] if getattr(config, "attention_bias", False) else [*ATTENTION]
    no_bias += [] if getattr(config, "mlp_bias", False) else MLP
    usual = {"rms_offset": 0.0, "no_bias": no_bias, "head_dim": getattr(config, "head_dim", None)}
    layer = LayerConfig.from_hf(config, names, **usual | overrides)
    stack = {"tokens": "embed_tokens", "layers": "layers", "norm": "norm"}
    frequencies = {None: rope_frequencies(config, layer.head_dim, None)}
    return TextConfig.from_hf(config, stack, layer, frequencies=frequencies)


def with_windows(text: TextConfig, config: Any, layer_types: list[str] | None = None) -> TextConfig:
    """Gives each layer the sliding window, and the RoPE, of its type."""
    sizes = {"full_attention": None, "sliding_attention": config.sliding_window}
    windows = tuple(sizes[layer_type] for layer_type in layer_types or config.layer_types)
    frequencies = {
        window: rope_frequencies(config, text.layer.head_dim, window)
        for window in sorted(set(windows), key=bool)  # full attention first
    }
    return replace(text, windows=windows, frequencies=frequencies)


def mistral(config: Any) -> TextConfig:
    text = llama(config, no_bias=ATTENTION + MLP)
    return with_windows(text, config, ["sliding_attention"] * config.num_hidden_layers)


def ministral(config: Any) -> TextConfig:
    return with_windows(llama(config, no_bias=ATTENTION + MLP), config)


def qwen2(config: Any) -> TextConfig:
    return with_windows(llama(config, no_bias=("out", *MLP)), config)


def qwen3(config: Any) -> TextConfig:
    return with_windows(llama(config, LLAMA | QK_NORMS), config)


def gemma(config: Any, names: Names = LLAMA, **overrides: Any) -> TextConfig:
    return replace(
        llama(config, names, rms_offset=1.0, **overrides),
        embed_scale=config.hidden_size**0.5,
        causal=not getattr(config, "use_bidirectional_attention", False),
        logit_softcap=None if config.model_type == "gemma" else config.final_logit_softcapping,
    )


def gemma2(config: Any) -> TextConfig:
    text = gemma(config, LLAMA | SANDWICH_NORMS, softcap=config.attn_logit_softcapping)
    return with_windows(text, config)


def gemma3(config: Any) -> TextConfig:
    return with_windows(gemma(config, LLAMA | SANDWICH_NORMS | QK_NORMS), config)


def opt(config: Any) -> TextConfig:
    if not config.layer_norm_elementwise_affine:
        raise RecipeError("OPT without layer_norm_elementwise_affine is not supported")
    norm_first, embed_size = config.do_layer_norm_before, config.word_embed_proj_dim
    stack = {"tokens": "embed_tokens", "positions": "embed_positions", "layers": "layers"}
    if norm_first and not config._remove_final_layer_norm:
        stack["norm"] = "final_layer_norm"
    if embed_size != config.hidden_size:
        stack |= {"project_in": "project_in", "project_out": "project_out"}
    no_bias = () if config.enable_bias else ATTENTION + MLP
    layer = LayerConfig.from_hf(config, OPT, norm_first=norm_first, no_bias=no_bias)
    return TextConfig.from_hf(config, stack, layer, embed_size=embed_size, position_offset=2)


class DecoderFamily(NamedTuple):
    class_prefix: str  # the start of transformers' class names
    read_config: Callable[[Any], TextConfig]
    tasks: tuple[str, ...] = ("chat", "embed")  # FAMILIES gets a row for each
    ignores_sliding_window: bool = False  # as its transformers class does

    def architecture(self, task: str) -> str:
        return self.class_prefix + ("ForCausalLM" if task == "chat" else "Model")


# By model_type. Any of these may also be the language model of a multimodal family.
DECODERS = {
    "llama": DecoderFamily("Llama", llama, ignores_sliding_window=True),
    "mistral": DecoderFamily("Mistral", mistral),
    "ministral": DecoderFamily("Mistral", ministral, tasks=()),  # a mistral with layer_types
    "qwen2": DecoderFamily("Qwen2", qwen2),
    "qwen3": DecoderFamily("Qwen3", qwen3),
    "gemma": DecoderFamily("Gemma", gemma, ignores_sliding_window=True),
    "gemma2": DecoderFamily("Gemma2", gemma2),
    "gemma3_text": DecoderFamily("Gemma3", gemma3, tasks=("chat",)),
    "opt": DecoderFamily("OPT", opt, ignores_sliding_window=True),
}


def text_config(config: Any, bidirectional: bool = False) -> TextConfig:
    if config.model_type not in DECODERS:
        known = ", ".join(sorted(DECODERS))
        raise RecipeError(
            f"a {config.model_type} language model is not supported; these are: {known}"
        )
    text = DECODERS[config.model_type].read_config(config)
    if not (text.causal or bidirectional):
        raise RecipeError("use_bidirectional_attention is not supported for this model")
    if bidirectional and any(text.windows) and getattr(config, "is_causal", None) is False:
        raise RecipeError("is_causal: false is not supported for layers with a sliding window")
    return replace(text, causal=not bidirectional)
