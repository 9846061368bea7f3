"""A GGUF file's tensors, widened, under transformers' names and in its layouts."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import dequantize

from rbln_cli.artifact.tensors import Array
from rbln_cli.checkpoint.gguf.config import Architecture, Config
from rbln_cli.checkpoint.gguf.header import TensorInfo
from rbln_cli.checkpoint.gguf.metadata import Unsupported
from rbln_cli.checkpoint.lazy import Matrix, Stack
from rbln_cli.platform import Buffer

Tensors = dict[str, Any]
_TOP = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_MLP = ("gate", "up", "down")
# A key with a dot names a tensor. One without names a module, whose weight and bias keep theirs.
_LAYER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in ("q", "k")},
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _MLP},
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps.weight": f"mlp.experts.{part}_proj" for part in (*_MLP, "gate_up")},
    **{f"ffn_{part}_exps.bias": f"mlp.experts.{part}_proj_bias" for part in _MLP},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _MLP},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = _GEMMA | {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{part}_exps.weight": f"experts.{part}_proj" for part in (*_MLP, "gate_up")},
}
_DELTA_NET = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv+z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta_alpha": "linear_attn.in_proj_b+a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_BY_TYPE = {
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": _GEMMA4,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET,
    "gpt_oss": {"ffn_gate_inp": "mlp.router"},
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
}
_IN_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


def transformers_name(name: str, config: Config) -> str | None:
    """None for a tensor that is not a parameter, or that belongs to a layer for drafting."""
    layer = re.fullmatch(r"blk\.(\d{1,6})\.(.*)", name)
    has_drafting = config["model_type"].startswith("qwen3_5")
    if name in _IN_CONFIG or (
        layer and has_drafting and int(layer[1]) >= config["num_hidden_layers"]
    ):
        return None
    names, prefix, rest = _TOP, "", name
    if layer:
        names = _LAYER | _BY_TYPE.get(config["model_type"], {})
        prefix, rest = f"model.layers.{layer[1]}.", layer[2]
    module, _, last = rest.rpartition(".")
    if rest in names:
        return prefix + names[rest]
    if module in names and last in ("weight", "bias"):
        return f"{prefix}{names[module]}.{last}"
    raise Unsupported(f"the tensor {name!r:.80}")


def check_type(name: str, info: TensorInfo) -> None:
    try:
        dequantize(np.zeros(GGML_QUANT_SIZES[info.type][1], np.uint8), info.type)
    except NotImplementedError:
        raise Unsupported(f"the type {info.type.name}, of {name!r:.80}") from None


def _widened(file: Buffer, info: TensorInfo) -> Any:
    if info.end > len(file):
        raise ValueError(f"it is cut short: it has {len(file):,} bytes, and needs {info.end:,}")
    stored = np.frombuffer(file, np.uint8, info.end - info.start, info.start).reshape(
        info.byte_shape
    )

    def matrix(rows: Array) -> Matrix:
        return Matrix(
            (len(rows), info.shape[-1]), partial(_widen_rows, rows, info.type, info.shape[-1])
        )

    if stored.ndim == 1:
        return matrix(stored[None])[:][0]
    if stored.ndim == 2:
        return matrix(stored)
    if stored.ndim == 3:
        return Stack(info.shape, Matrix.dtype, lambda number: matrix(stored[number]))
    raise ValueError("it has a tensor of four axes")


def _widen_rows(rows: Array, type: GGMLQuantizationType, width: int, numbers: Array) -> Array:
    if len(numbers) == 0:
        return np.empty((0, width), np.float32)
    with np.errstate(all="ignore"):  # packing refuses what is not finite
        return dequantize(rows[numbers], type)


def open_tensors(
    files: Mapping[str, tuple[Buffer, TensorInfo]], architecture: Architecture, config: Config
) -> Tensors:
    """Raises ValueError."""
    tensors: Tensors = {}
    for stored_name, (file, info) in files.items():
        if (name := transformers_name(stored_name, config)) is None:
            continue
        for own_name, tensor in _split(name, _widened(file, info), config):
            if own_name in tensors:
                raise ValueError(f"it has two tensors for {own_name}")
            tensors[own_name] = _restored(own_name, tensor, architecture, config)
    for name in [name for name in tensors if ".experts.gate_proj" in name]:
        gate, up = tensors.pop(name), tensors.pop(name.replace("gate_proj", "up_proj"), None)
        if up is None or up.shape != gate.shape:
            raise ValueError(f"its {name} has no up_proj of the same shape")
        fused = _fused_gpt_oss if architecture.model_type == "gpt_oss" else _fused
        tensors[name.replace("gate_proj", "gate_up_proj")] = fused(gate, up)
    return tensors


def _split(name: str, tensor: Any, config: Config) -> Iterator[tuple[str, Any]]:
    """Newer files join linears that read the same input."""
    if not (joined := re.fullmatch(r"(.*_)(\w+)\+(\w+)\.weight", name)):
        yield name, tensor
        return
    count = config["linear_num_value_heads"] * (
        config["linear_value_head_dim"] if joined[3] == "z" else 1
    )
    if not isinstance(tensor, Matrix):
        raise ValueError(f"its {name} is not a matrix")
    for part, rows in zip(
        joined.groups()[1:], np.split(np.arange(len(tensor)), [-count]), strict=True
    ):
        yield f"{joined[1]}{part}.weight", tensor.take(rows)


def _restored(name: str, tensor: Any, architecture: Architecture, config: Config) -> Any:
    """Undoes what the converter did to one tensor."""
    if ".linear_attn." in name:
        return _restored_delta_net(name.partition(".linear_attn.")[2], tensor, config)
    if architecture.adds_one_to_norms and name.endswith("norm.weight") and tensor.ndim == 1:
        return tensor - 1
    if architecture.interleaves_rope and re.search(r"\.[qk]_proj\.", name):
        return _permuted(tensor, _swapped(len(tensor), -1, config["head_dim"] // 2, 2, 1))
    if name.endswith("shared_expert_gate.weight"):
        return np.asarray(tensor).reshape(1, -1)
    if architecture.model_type == "gpt_oss" and name.endswith(".down_proj") and tensor.ndim == 3:
        return tensor.transpose(0, 2, 1)
    return tensor


def _swapped(count: int, *shape: int) -> Array:
    """The order of `count` rows once the middle two of four axes have changed places."""
    return np.arange(count).reshape(shape).transpose(0, 2, 1, 3).ravel()


def _permuted(tensor: Any, order: Array) -> Any:
    if isinstance(tensor, Stack) or len(tensor) != len(order):
        raise ValueError(f"a tensor of {list(tensor.shape)} does not fit its heads")
    return tensor.take(order) if isinstance(tensor, Matrix) else tensor[order]


def _restored_delta_net(part: str, tensor: Any, config: Config) -> Any:
    """The file has each key head's first value head, then each one's second, and so on."""
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    by_head, dim = _swapped(heads, 1, -1, key_heads, 1), config["linear_value_head_dim"]
    by_value = _swapped(heads * dim, 1, -1, key_heads, dim)
    keys = 2 * key_heads * config["linear_key_head_dim"]
    after_keys = np.concatenate([np.arange(keys), keys + by_value])
    match part:
        case "in_proj_qkv.weight":
            return _permuted(tensor, after_keys)
        case "conv1d.weight":
            return np.asarray(_permuted(tensor, after_keys))[:, None]
        case "in_proj_z.weight":
            return _permuted(tensor, by_value)
        case "in_proj_a.weight" | "in_proj_b.weight" | "dt_bias":
            return _permuted(tensor, by_head)
        case "A_log":
            with np.errstate(all="ignore"):
                return np.log(-np.asarray(_permuted(tensor, by_head)))
        case "out_proj.weight" if tensor.shape[1:] == by_value.shape:
            return Matrix(tensor.shape, lambda numbers: tensor.rows(numbers)[:, by_value])
    return tensor


def _fused(gate: Any, up: Any) -> Stack:
    if not isinstance(gate, Stack):
        raise ValueError("its experts are not stacked")
    count, inner, hidden = gate.shape

    def expert(number: int) -> Matrix:
        def rows(numbers: Array) -> Array:
            found, is_up = np.empty((len(numbers), hidden), np.float32), numbers >= inner
            found[~is_up] = gate[number][numbers[~is_up]]
            found[is_up] = up[number][numbers[is_up] - inner]
            return found

        return Matrix((2 * inner, hidden), rows)

    return Stack((count, 2 * inner, hidden), gate.dtype, expert)


def _fused_gpt_oss(gate: Any, up: Any) -> Stack | Array:
    """gpt-oss interleaves its gate and up rows, and stores its matrices transposed."""
    if not isinstance(gate, Stack):  # the biases
        return np.stack([gate[:], up[:]], axis=-1).reshape(len(gate), -1)
    both = _fused(gate, up)
    order = _swapped(both.shape[1], 1, 2, -1, 1)
    return Stack(both.shape, both.dtype, lambda number: both[number].take(order)).transpose(0, 2, 1)
