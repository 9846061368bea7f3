"""The language models: how each differs from Llama. With a head they chat, and without, embed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rbln_cli.artifact.manifest import Embedding
from rbln_cli.errors import RecipeError
from rbln_cli.models.family import TorchModel, text_prefixes
from rbln_cli.models.layers import Names
from rbln_cli.models.text import Decoder, TextConfig, TextEncoder, rope_frequencies
from rbln_cli.models.transformer import PROJECTIONS, LayerConfig

ATTENTION, MLP = ("q", "k", "v", "out"), ("gate", "up", "down")
LLAMA = PROJECTIONS | {"out": "self_attn.o_proj"} | {role: f"mlp.{role}_proj" for role in MLP}
LLAMA |= {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
QK_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
SANDWICH = {
    "attention_update_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_update_norm": "post_feedforward_layernorm",
}
OPT = PROJECTIONS | {"attention_norm": "self_attn_layer_norm", "mlp_norm": "final_layer_norm"}
OPT |= {"up": "fc1", "down": "fc2"}


def llama(config: Any, names: Names = LLAMA, **changes: Any) -> TextConfig:
    biases = {ATTENTION: "attention_bias", MLP: "mlp_bias"}
    unbiased = [
        r for roles, key in biases.items() if not getattr(config, key, False) for r in roles
    ]
    usual = {"rms_offset": 0.0, "unbiased": unbiased, "head_dim": getattr(config, "head_dim", None)}
    layer = LayerConfig.of(config, names, **usual | changes)
    return TextConfig(
        names={"tokens": "embed_tokens", "layers": "layers", "norm": "norm"},
        layer=layer,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        windows=(None,) * config.num_hidden_layers,
        frequencies={None: rope_frequencies(config, layer.head_dim, _rope_key(config, None))},
    )


def _rope_key(config: Any, window: int | None) -> str | None:
    """Some models have RoPE's settings for each kind of layer."""
    kind = "sliding_attention" if window else "full_attention"
    return kind if kind in config.rope_parameters else None


def _sliding(text: TextConfig, config: Any, kinds: list[str] | None = None) -> TextConfig:
    sizes = {"full_attention": None, "sliding_attention": config.sliding_window}
    windows = tuple(sizes[kind] for kind in kinds or config.layer_types)
    frequencies = {
        window: rope_frequencies(config, text.layer.head_dim, _rope_key(config, window))
        for window in sorted(set(windows), key=bool)
    }
    return replace(text, windows=windows, frequencies=frequencies)


def mistral(config: Any) -> TextConfig:
    text = llama(config, unbiased=ATTENTION + MLP)
    return _sliding(text, config, ["sliding_attention"] * config.num_hidden_layers)


def ministral(config: Any) -> TextConfig:
    return _sliding(llama(config, unbiased=ATTENTION + MLP), config)


def qwen2(config: Any) -> TextConfig:
    return _sliding(llama(config, unbiased=("out", *MLP)), config)


def qwen3(config: Any) -> TextConfig:
    return _sliding(llama(config, LLAMA | QK_NORMS), config)


def gemma(config: Any, names: Names = LLAMA, **changes: Any) -> TextConfig:
    return replace(
        llama(config, names, rms_offset=1.0, **changes),
        embed_scale=config.hidden_size**0.5,
        causal=not getattr(config, "use_bidirectional_attention", False),
        logit_softcap=None if config.model_type == "gemma" else config.final_logit_softcapping,
    )


def gemma2(config: Any) -> TextConfig:
    return _sliding(gemma(config, LLAMA | SANDWICH, softcap=config.attn_logit_softcapping), config)


def gemma3(config: Any) -> TextConfig:
    return _sliding(gemma(config, LLAMA | SANDWICH | QK_NORMS), config)


def opt(config: Any) -> TextConfig:
    if not config.layer_norm_elementwise_affine:
        raise RecipeError("OPT without layer_norm_elementwise_affine is not supported")
    names = {"tokens": "embed_tokens", "positions": "embed_positions", "layers": "layers"}
    if config.do_layer_norm_before and not config._remove_final_layer_norm:
        names["norm"] = "final_layer_norm"
    if config.word_embed_proj_dim != config.hidden_size:
        names |= {"project_in": "project_in", "project_out": "project_out"}
    unbiased = () if config.enable_bias else ATTENTION + MLP
    return TextConfig(
        names=names,
        layer=LayerConfig.of(
            config, OPT, norm_first=config.do_layer_norm_before, unbiased=unbiased
        ),
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        windows=(None,) * config.num_hidden_layers,
        embed_size=config.word_embed_proj_dim,
        position_offset=2,
    )


# By model_type: the start of transformers' class names, and the reading of a config.
KINDS: dict[str, tuple[str, Callable[[Any], TextConfig]]] = {
    "gemma": ("Gemma", gemma),
    "gemma2": ("Gemma2", gemma2),
    "gemma3_text": ("Gemma3", gemma3),
    "llama": ("Llama", llama),
    "ministral": ("Mistral", ministral),
    "mistral": ("Mistral", mistral),
    "opt": ("OPT", opt),
    "qwen2": ("Qwen2", qwen2),
    "qwen3": ("Qwen3", qwen3),
}


def text_config(config: Any, bidirectional: bool = False) -> TextConfig:
    if config.model_type not in KINDS:
        raise RecipeError(
            f"a {config.model_type} language model is not supported; these are: {', '.join(KINDS)}"
        )
    text = KINDS[config.model_type][1](config)
    if not (text.causal or bidirectional):
        raise RecipeError("use_bidirectional_attention is not supported for this model")
    if bidirectional and any(text.windows) and getattr(config, "is_causal", None) is False:
        raise RecipeError("is_causal: false is not supported for layers with a sliding window")
    return replace(text, causal=not bidirectional)


def inner_decoder(config: Any, tied_head: bool) -> tuple[Decoder, str]:
    """A multimodal model's, and its class. transformers does not cap such a model's logits."""
    text = replace(text_config(config), tied_head=tied_head, logit_softcap=None)
    return Decoder(text), f"{KINDS[config.model_type][0]}ForCausalLM"


def with_head(config: Any, _: object) -> TorchModel:
    if getattr(config, "is_causal", None) is False:
        raise RecipeError(
            "this checkpoint has is_causal: false, so it reads both ways and cannot chat; if it "
            "was trained to embed, set the recipe's task to embed"
        )
    text = replace(text_config(config), tied_head=config.tie_word_embeddings)
    return TorchModel(text_prefixes("decoder"), decoder=Decoder(text))


def headless(config: Any, _: object) -> TorchModel:
    return TorchModel(
        text_prefixes("text"),
        text=TextEncoder(
            text_config(config, bidirectional=getattr(config, "is_causal", None) is False)
        ),
        unused=r"text\.(lm_head|score)\.weight",
        copies={"text.embed_tokens.weight": ("text.lm_head.weight",)},
        embedding=Embedding(pooling="last"),
    )
