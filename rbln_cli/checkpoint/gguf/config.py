"""Makes a config.json of a GGUF file's metadata. Where that is silent, llama.cpp's rule applies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from rbln_cli.checkpoint.gguf.metadata import Metadata, Unsupported
from rbln_cli.graph import Count

Config = dict[str, Any]
PerLayer = Count | list[Count]
Theta = Annotated[float, Meta(ge=1, le=1e30)]
FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class File:
    keys: Metadata  # the architecture's
    tensors: Mapping[str, tuple[int, ...]]  # their shapes
    read_vector: Callable[[str], list[float]]  # a small tensor


class Architecture(NamedTuple):
    model_type: str
    class_name: str
    read: Callable[[File, Config], Config]  # what it adds to the keys that all have
    interleaves_rope: bool = False  # the two halves of each head of q and k take turns
    adds_one_to_norms: bool = False


def _common(file: File) -> Config:
    get = file.keys.get
    hidden, heads = get("embedding_length", Count), get("attention.head_count", Count)
    head_dim = get("attention.key_length", Count, hidden // heads)
    layers = get("block_count", Count) - get("nextn_predict_layers", int, 0)
    if not head_dim:
        raise ValueError(f"it has {heads} heads, and a width of {hidden}")
    if not 0 < layers <= len(file.tensors):
        raise ValueError(f"it has {layers} layers, and {len(file.tensors)} tensors")
    file.keys.expect("attention.value_length", head_dim)
    file.keys.expect("attention.causal", True)
    file.keys.get("vocab_size", int, None)  # the token table says
    file.keys.get("rope.scaling.finetuned", bool, None)
    return {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": get("attention.head_count_kv", PerLayer, heads),
        "head_dim": head_dim,
        "max_position_embeddings": get("context_length", Count),
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **file.keys.present(PerLayer, intermediate_size="feed_forward_length"),
    }


def _rope(file: File, config: Config, theta: float = 1e4) -> Config:
    keys, get = file.keys, file.keys.get
    rope: Config = {"rope_type": "default", "rope_theta": get("rope.freq_base", Theta, theta)}
    if (width := get("rope.dimension_count", Count, config["head_dim"])) != config["head_dim"]:
        rope["partial_rotary_factor"] = width / config["head_dim"]
    factor = get("rope.scaling.factor", float, 0) or get("rope.scale_linear", float, 0)
    trained = get("rope.scaling.original_context_length", Count, config["max_position_embeddings"])
    kind = get("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise Unsupported(f"RoPE scaled by {kind!r:.40}")
    divisors = [
        name for name in ("rope_freqs", "rope_factors_short") if f"{name}.weight" in file.tensors
    ]
    if factor in (0, 1) or kind in ("none", "longrope"):
        return rope | (_divided_rope(file, config, divisors[0], trained) if divisors else {})
    if divisors:
        raise Unsupported(f"RoPE scaled both by {kind} and by {divisors[0]}")
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        names = {
            "attention_factor": "attn_factor",
            "beta_fast": "beta_fast",
            "beta_slow": "beta_slow",
        }
        rope |= keys.present(float, **{k: f"rope.scaling.yarn_{v}" for k, v in names.items()})
        rope |= keys.present(bool, truncate="rope.scaling.yarn_truncate")
        rope["original_max_position_embeddings"] = trained
    return rope


def _divided_rope(file: File, config: Config, name: str, trained: int) -> Config:
    """A tensor has a divisor for each frequency, as Llama 3's has. That is what LongRoPE takes."""
    short = file.read_vector(f"{name}.weight")
    long = short if name == "rope_freqs" else file.read_vector("rope_factors_long.weight")
    if not all(divisor > 0 for divisor in (*short, *long)):
        raise ValueError(f"its {name}.weight is not positive")
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "factor": config["max_position_embeddings"] / trained,
        "attention_factor": file.keys.get("rope.scaling.attn_factor", float, 1.0),
        "original_max_position_embeddings": trained,
    }


def _windows(file: File, config: Config, period: int, window: int = 0) -> Config:
    """The last layer of each period has full attention."""
    window = file.keys.get("attention.sliding_window", int, window)
    pattern = file.keys.get("attention.sliding_window_pattern", Count | list[bool], period)
    if isinstance(pattern, int):
        pattern = [(n + 1) % pattern > 0 for n in range(config["num_hidden_layers"])]
    types = [SLIDING if window and slides else FULL for slides in pattern]
    return {"sliding_window": window or None, "layer_types": types}


def _experts(
    file: File, count_key: str, size_key: str, top_key: str = "num_experts_per_tok"
) -> Config:
    keys = file.keys
    keys.expect("expert_gating_func", 1)  # softmax
    keys.expect("expert_group_count", 0, 1)
    keys.expect("expert_group_used_count", 0, 1)
    count, top_k = keys.get("expert_count", Count), keys.get("expert_used_count", Count)
    if top_k > count:
        raise ValueError(f"it uses {top_k} of {count} experts")
    size = keys.present(Count, **{size_key: "expert_feed_forward_length"})
    return {count_key: count, top_key: top_k, **size}


def _plain(file: File, config: Config) -> Config:
    return {"rope_parameters": _rope(file, config)}


def _llama(file: File, config: Config) -> Config:
    biases = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
    return _plain(file, config) | {key: name in file.tensors for key, name in biases.items()}


def _mixtral(file: File, config: Config) -> Config:
    return _plain(file, config) | _experts(file, "num_local_experts", "intermediate_size")


def _qwen3_moe(file: File, config: Config) -> Config:
    layers = range(config["num_hidden_layers"])
    dense = [n for n in layers if f"blk.{n}.ffn_gate_inp.weight" not in file.tensors]
    experts = _experts(file, "num_experts", "moe_intermediate_size")
    return _llama(file, config) | experts | {"norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen3_5(file: File, config: Config) -> Config:
    get, layers = file.keys.get, config["num_hidden_layers"]
    interval, heads = get("full_attention_interval", Count, 4), get("ssm.time_step_rank", Count)
    usual = [(n + 1) % interval > 0 for n in range(layers)]
    recurrent = get("attention.recurrent_layers", list[bool], usual)[:layers]
    sections = get("rope.dimension_sections", list[int])[:3]
    rope = {"partial_rotary_factor": 1.0, "mrope_section": sections, "mrope_interleaved": True}
    return {
        "rope_parameters": rope | _rope(file, config),
        "layer_types": ["linear_attention" if is_linear else FULL for is_linear in recurrent],
        "linear_conv_kernel_dim": get("ssm.conv_kernel", Count),
        "linear_key_head_dim": get("ssm.state_size", Count),
        "linear_num_key_heads": get("ssm.group_count", Count),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": get("ssm.inner_size", Count) // heads,
    }


def _qwen3_5_moe(file: File, config: Config) -> Config:
    shared = {
        "shared_expert_intermediate_size": file.keys.get("expert_shared_feed_forward_length", Count)
    }
    return _qwen3_5(file, config) | _experts(file, "num_experts", "moe_intermediate_size") | shared


def _gpt_oss(file: File, config: Config) -> Config:
    """Early files do not say that its YaRN has no truncation."""
    rope = _rope(file, config)
    if rope["rope_type"] == "yarn":
        rope.setdefault("truncate", False)
    experts = _experts(file, "num_local_experts", "intermediate_size")
    return {"rope_parameters": rope} | _windows(file, config, 2) | experts


def _phi3(file: File, config: Config) -> Config:
    rope, length = _rope(file, config), config["max_position_embeddings"]
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": rope.get("original_max_position_embeddings", length),
        "sliding_window": file.keys.get("attention.sliding_window", int, 0) or None,
    }


def _smollm3(file: File, config: Config) -> Config:
    usual = [(n + 1) % 4 > 0 for n in range(config["num_hidden_layers"])]
    rotates = file.keys.get("attention.rope_pattern", list[bool], usual)
    return _llama(file, config) | {"no_rope_layers": list(map(int, rotates))}


def _granite(file: File, config: Config) -> Config:
    file.keys.expect("rope.scaling.finetuned", True)  # here, false means no RoPE
    scales = file.keys.present(
        float,
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )
    usual = {"attention_multiplier": config["head_dim"] ** -0.5}
    return _llama(file, config) | usual | {key: value for key, value in scales.items() if value}


def _gemma_scale(config: Config, layers_of_27b: int) -> Config:
    """The file does not say how scores are scaled, and only the 27B models differ."""
    width = config["hidden_size"] // config["num_attention_heads"]
    is_27b = config["num_hidden_layers"] == layers_of_27b
    return {"query_pre_attn_scalar": width if is_27b else config["head_dim"]}


def _soft_cap(file: File, key: str, default: float = 0.0) -> Config:
    return {key: file.keys.get(key, float, default) or None}


def _gemma2(file: File, config: Config) -> Config:
    caps = _soft_cap(file, "attn_logit_softcapping", 50) | _soft_cap(
        file, "final_logit_softcapping", 30
    )
    return _plain(file, config) | _windows(file, config, 2, 4096) | _gemma_scale(config, 46) | caps


def _two_ropes(file: File, full: Config) -> Config:
    sliding = {
        "rope_type": "default",
        "rope_theta": file.keys.get("rope.freq_base_swa", Theta, 1e4),
    }
    return {"rope_parameters": {FULL: full, SLIDING: sliding}}


def _gemma3(file: File, config: Config) -> Config:
    found = _two_ropes(file, _rope(file, config)) | _windows(file, config, 6)
    return found | _gemma_scale(config, 62) | _soft_cap(file, "final_logit_softcapping")


def _gemma4(file: File, config: Config) -> Config:
    keys, full_dim = file.keys, config["head_dim"]
    head_dim, windows = keys.get("attention.key_length_swa", Count), _windows(file, config, 6)
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        keys.expect(key, head_dim)
    keys.expect("rope.dimension_count", full_dim)
    divisors = file.read_vector("rope_freqs.weight")  # a huge one stops a pair from turning
    rope = {"rope_type": "proportional", "rope_theta": keys.get("rope.freq_base", Theta)}
    rope["partial_rotary_factor"] = 2 * divisors.count(1) / full_dim
    first = {kind: windows["layer_types"].index(kind) for kind in (FULL, SLIDING)}
    layers, widths = config["num_hidden_layers"], keys.get("feed_forward_length", PerLayer)
    kv_heads = config["num_key_value_heads"]
    kv_heads = kv_heads if isinstance(kv_heads, list) else [kv_heads] * layers
    widths = widths if isinstance(widths, list) else [widths]
    found = {
        "head_dim": head_dim,
        "global_head_dim": full_dim,
        "num_key_value_heads": kv_heads[first[SLIDING]],
        "num_global_key_value_heads": kv_heads[first[FULL]],
        "attention_k_eq_v": f"blk.{first[FULL]}.attn_v.weight" not in file.tensors,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int, 0),
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int, 0),
    }
    if shape := file.tensors.get("per_layer_token_embd.weight"):
        found["vocab_size_per_layer_input"] = shape[0]
    if keys.get("expert_count", int, 0):
        found |= _experts(file, "num_experts", "moe_intermediate_size", "top_k_experts")
        found["enable_moe_block"] = True
    return found | windows | _two_ropes(file, rope) | _soft_cap(file, "final_logit_softcapping")


# By general.architecture. Mistral's files say llama, and so do Mixtral's.
ARCHITECTURES = {
    "llama": Architecture("llama", "Llama", _llama, interleaves_rope=True),
    "qwen2": Architecture("qwen2", "Qwen2", _plain),
    "qwen3": Architecture("qwen3", "Qwen3", _llama),
    "qwen3moe": Architecture("qwen3_moe", "Qwen3Moe", _qwen3_moe),
    "qwen35": Architecture("qwen3_5_text", "Qwen3_5", _qwen3_5, adds_one_to_norms=True),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text", "Qwen3_5Moe", _qwen3_5_moe, adds_one_to_norms=True
    ),
    "gpt-oss": Architecture("gpt_oss", "GptOss", _gpt_oss),
    "phi3": Architecture("phi3", "Phi3", _phi3),
    "smollm3": Architecture("smollm3", "SmolLM3", _smollm3, interleaves_rope=True),
    "granite": Architecture("granite", "Granite", _granite, interleaves_rope=True),
    "gemma": Architecture("gemma", "Gemma", _plain, adds_one_to_norms=True),
    "gemma2": Architecture("gemma2", "Gemma2", _gemma2, adds_one_to_norms=True),
    "gemma3": Architecture("gemma3_text", "Gemma3", _gemma3, adds_one_to_norms=True),
    "gemma4": Architecture("gemma4_text", "Gemma4", _gemma4),
}
_MIXTRAL = Architecture("mixtral", "Mixtral", _mixtral, interleaves_rope=True)


def find_architecture(metadata: dict[str, Any]) -> tuple[Architecture, Metadata]:
    general = Metadata(metadata, "general.")
    general.expect("type", "model")  # and not an adapter, a vision tower or an importance matrix
    if (name := general.get("architecture", str)) not in ARCHITECTURES:
        raise Unsupported(f"the architecture {name!r:.60}")
    if rotated := [key for key in metadata if ".hadamard." in key]:
        raise Unsupported(f"weights that were rotated ({rotated[0]:.60})")
    keys = Metadata(metadata, f"{name}.")
    has_experts = name == "llama" and keys.get("expert_count", int, 0)
    return _MIXTRAL if has_experts else ARCHITECTURES[name], keys


def make_config(architecture: Architecture, file: File, vocab_size: int) -> Config:
    config = _common(file) | {"vocab_size": vocab_size}
    config |= architecture.read(file, config)
    file.keys.check_all_read()
    for key in ("num_key_value_heads", "intermediate_size"):
        if isinstance(config.get(key), list):
            raise Unsupported(f"another {key} for each layer")
    if config["num_attention_heads"] % config["num_key_value_heads"]:
        raise ValueError("its attention.head_count_kv does not divide its attention.head_count")
    name = f"{architecture.class_name}ForCausalLM"
    return {"model_type": architecture.model_type, "architectures": [name], **config}
