"""The decoder-only language models: how each differs from Llama. Importing this loads no torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rbln_cli.errors import RecipeError
from rbln_cli.models.config import (
    PROJECTIONS,
    DeltaNetConfig,
    ExpertsConfig,
    LayerConfig,
    Names,
    TextConfig,
    without,
)
from rbln_cli.models.rope import read_rope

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


PHI3 = without(LLAMA, "q", "k", "v", "gate", "up") | {
    "qkv": "self_attn.qkv_proj",
    "gate_up": "mlp.gate_up_proj",
}
DELTA_NET = {"delta_net": "linear_attn", "out": "linear_attn.out_proj"}
EXPERTS = {"router": "mlp.gate", "experts": "mlp.experts"}
SHARED_EXPERT = {part: f"mlp.shared_expert.{part}_proj" for part in MLP}
SHARED_EXPERT["shared_gate"] = "mlp.shared_expert_gate"


def llama(
    config: Any, names: Names = LLAMA, partial_rope: bool = False, **overrides: Any
) -> TextConfig:
    no_bias = [] if getattr(config, "attention_bias", False) else [*ATTENTION]
    no_bias += [] if getattr(config, "mlp_bias", False) else MLP
    usual = {"rms_offset": 0.0, "no_bias": no_bias, "head_dim": getattr(config, "head_dim", None)}
    layer = LayerConfig.from_hf(config, names, **usual | overrides)
    rope = read_rope(config, layer.head_dim, None, partial_rope)
    stack = {"tokens": "embed_tokens", "layers": "layers", "norm": "norm"}
    length = max(config.max_position_embeddings, rope.max_positions)
    return TextConfig.from_hf(config, stack, replace(layer, rope=rope), max_positions=length)


def _by_layer(by_type: dict[str, Any], layer_types: list[str]) -> list[Any]:
    if unknown := set(layer_types) - by_type.keys():
        raise RecipeError(
            f"this family cannot have the layer type '{min(unknown)}'; run it with transformers"
        )
    return [by_type[layer_type] for layer_type in layer_types]


def with_windows(text: TextConfig, config: Any, layer_types: list[str] | None = None) -> TextConfig:
    """Gives each layer the sliding window, and the RoPE, of its type."""
    sizes = {"full_attention": None, "sliding_attention": config.sliding_window}
    windows = _by_layer(sizes, layer_types or config.layer_types)
    head_dim = text.layer.head_dim
    is_partial = bool(text.layer.rope and text.layer.rope.width < head_dim)
    ropes = {size: read_rope(config, head_dim, size, is_partial) for size in set(windows)}
    return text.with_layers(lambda n, _: {"window": windows[n], "rope": ropes[windows[n]]})


def with_one_window(text: TextConfig, config: Any) -> TextConfig:
    return with_windows(text, config, ["sliding_attention"] * config.num_hidden_layers)


def with_experts(
    text: TextConfig,
    experts: ExpertsConfig,
    names: Names = EXPERTS,
    dense_layers: Sequence[int] = (),
) -> TextConfig:
    """Puts experts in place of the MLP."""

    def changes(number: int, layer: LayerConfig) -> dict[str, Any]:
        if number in dense_layers:
            return {}
        return {"experts": experts, "names": without(layer.names, *MLP) | dict(names)}

    return text.with_layers(changes)


def mistral(config: Any) -> TextConfig:
    return with_one_window(llama(config, no_bias=ATTENTION + MLP), config)


def mixtral(config: Any) -> TextConfig:
    experts = ExpertsConfig(
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
    )
    return with_experts(mistral(config), experts)


def ministral(config: Any) -> TextConfig:
    return with_windows(llama(config, no_bias=ATTENTION + MLP), config)


def qwen2(config: Any) -> TextConfig:
    return with_windows(llama(config, no_bias=("out", *MLP)), config)


def qwen3(config: Any) -> TextConfig:
    return with_windows(llama(config, LLAMA | QK_NORMS), config)


def qwen3_vl(config: Any) -> TextConfig:
    return llama(config, LLAMA | QK_NORMS)


def _qwen_experts(config: Any, normalize: bool = True) -> ExpertsConfig:
    return ExpertsConfig(
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        normalize=normalize,
    )


def qwen3_vl_moe(config: Any, normalize: bool = True) -> TextConfig:
    dense = [
        n
        for n in range(config.num_hidden_layers)
        if n in config.mlp_only_layers or (n + 1) % config.decoder_sparse_step
    ]
    return with_experts(qwen3_vl(config), _qwen_experts(config, normalize), dense_layers=dense)


def qwen3_moe(config: Any) -> TextConfig:
    return with_one_window(qwen3_vl_moe(config, config.norm_topk_prob), config)


def qwen3_5(config: Any, **overrides: Any) -> TextConfig:
    if "full_attention" not in config.layer_types:
        raise RecipeError("a Qwen3.5 model with no full_attention layer is not supported")
    names = LLAMA | QK_NORMS
    text = llama(config, names, partial_rope=True, rms_offset=1.0, gated_heads=True, **overrides)
    recurrent = {
        "names": without(LLAMA, *ATTENTION) | DELTA_NET,
        "no_bias": ("out", *MLP),
        "heads": config.linear_num_value_heads,
        "head_dim": config.linear_value_head_dim,
        "rope": None,
        "delta_net": DeltaNetConfig(
            key_heads=config.linear_num_key_heads,
            key_dim=config.linear_key_head_dim,
            taps=config.linear_conv_kernel_dim,
        ),
    }
    changes = _by_layer({"linear_attention": recurrent, "full_attention": {}}, config.layer_types)
    return text.with_layers(lambda n, _: changes[n])


def qwen3_5_moe(config: Any) -> TextConfig:
    text = qwen3_5(config, intermediate_size=config.shared_expert_intermediate_size)
    return with_experts(text, _qwen_experts(config), EXPERTS | SHARED_EXPERT)


def gpt_oss(config: Any) -> TextConfig:
    if getattr(config, "swiglu_alpha", 1.702) != 1.702:
        raise RecipeError("gpt-oss is supported with its own swiglu_alpha of 1.702 only")
    experts = ExpertsConfig(
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        limit=float(getattr(config, "swiglu_limit", 7.0)),
    )
    text = llama(config, LLAMA | {"sinks": "self_attn.sinks"}, activation="quick_gelu")
    return with_experts(with_windows(text, config), experts, EXPERTS | {"router": "mlp.router"})


def phi3(config: Any) -> TextConfig:
    text = llama(config, PHI3, partial_rope=True, no_bias=("qkv", "out", "gate_up", "down"))
    # Some checkpoints name a window that is longer than any sequence.
    has_window = config.sliding_window and config.sliding_window < text.max_positions
    return with_one_window(text, config) if has_window else text


def smollm3(config: Any) -> TextConfig:
    text = with_windows(llama(config), config)
    return text.with_layers(lambda n, _: {} if config.no_rope_layers[n] else {"rope": None})


def granite(config: Any) -> TextConfig:
    text = llama(
        config,
        attention_scale=float(config.attention_multiplier),
        residual_scale=float(config.residual_multiplier),
    )
    embed_scale = float(config.embedding_multiplier)
    return replace(text, embed_scale=embed_scale, logit_scale=1 / config.logits_scaling)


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
    text = with_windows(gemma(config, LLAMA | SANDWICH_NORMS | QK_NORMS), config)
    if text.causal:
        return text
    # transformers turns a bidirectional window w into w // 2 + 1, or in some releases into w // 2.
    # We need the first, and a probe with w = 2 shows which this release gives.
    probe = type(config)(use_bidirectional_attention=True, sliding_window=2)
    query_row = 2 - probe.sliding_window
    text = text.with_layers(lambda _, layer: {"window": layer.window and layer.window + query_row})
    return replace(text, centered_windows=True)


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
    unused: str = "(?!)"  # a regex for stored tensors that its class does not read

    def architecture(self, task: str) -> str:
        return self.class_prefix + ("ForCausalLM" if task == "chat" else "Model")


_CHAT = ("chat",)
_QWEN3_5_UNUSED = r"decoder\.(mtp|visual)\..*"  # a drafting layer, and a tower beside a text model

# By model_type. Any of these may also be the language model of a multimodal family.
DECODERS = {
    "llama": DecoderFamily("Llama", llama, ignores_sliding_window=True),
    "mistral": DecoderFamily("Mistral", mistral),
    "ministral": DecoderFamily("Mistral", ministral, tasks=()),  # a mistral with layer_types
    "qwen2": DecoderFamily("Qwen2", qwen2),
    "qwen3": DecoderFamily("Qwen3", qwen3),
    "qwen3_moe": DecoderFamily("Qwen3Moe", qwen3_moe, _CHAT),
    "qwen2_5_vl_text": DecoderFamily("Qwen2", qwen2, tasks=()),
    "qwen3_vl_text": DecoderFamily("Qwen3", qwen3_vl, tasks=()),
    "qwen3_vl_moe_text": DecoderFamily("Qwen3Moe", qwen3_vl_moe, tasks=()),
    "qwen3_5_text": DecoderFamily("Qwen3_5", qwen3_5, _CHAT, unused=_QWEN3_5_UNUSED),
    "qwen3_5_moe_text": DecoderFamily("Qwen3_5Moe", qwen3_5_moe, _CHAT, unused=_QWEN3_5_UNUSED),
    "mixtral": DecoderFamily("Mixtral", mixtral, _CHAT),
    "gpt_oss": DecoderFamily("GptOss", gpt_oss, _CHAT),
    "phi3": DecoderFamily("Phi3", phi3, _CHAT),
    "smollm3": DecoderFamily("SmolLM3", smollm3, _CHAT),
    "granite": DecoderFamily("Granite", granite, _CHAT, ignores_sliding_window=True),
    "gemma": DecoderFamily("Gemma", gemma, ignores_sliding_window=True),
    "gemma2": DecoderFamily("Gemma2", gemma2),
    "gemma3_text": DecoderFamily("Gemma3", gemma3, _CHAT),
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
