"""ModernBERT: pre-norm layers with RoPE and a gated MLP, most of which attend within a window."""

from dataclasses import replace
from typing import Any

from rbln_cli.models import Family
from rbln_cli.models.config import LayerConfig, TextConfig, activation_name, without
from rbln_cli.models.family import TorchModel
from rbln_cli.models.heads import Head, with_head
from rbln_cli.models.rope import read_rope

STACK = {
    "tokens": "embeddings.tok_embeddings",
    "embed_norm": "embeddings.norm",
    "layers": "layers",
    "norm": "final_norm",
}
LAYER = {
    "attention_norm": "attn_norm",
    "qkv": "attn.Wqkv",
    "out": "attn.Wo",
    "mlp_norm": "mlp_norm",
    "gate_up": "mlp.Wi",
    "down": "mlp.Wo",
}
# The parts that each key of the config gives a bias to.
_BIASES = {
    "attention_bias": ("qkv", "out"),
    "mlp_bias": ("gate_up", "down"),
    "norm_bias": ("norms",),
    "classifier_bias": ("head_dense",),
    "decoder_bias": ("decoder",),
}


def _text_config(config: Any) -> TextConfig:
    no_bias = [part for key, parts in _BIASES.items() if not getattr(config, key) for part in parts]
    layer = LayerConfig.from_hf(config, LAYER, no_bias=no_bias, norm_eps=config.norm_eps)
    windows = {"full_attention": None, "sliding_attention": config.local_attention // 2 + 1}

    def changes(number: int, _: LayerConfig) -> dict[str, Any]:
        window = windows[config.layer_types[number]]
        # Layer 0 has no attention norm, since the embeddings' norm comes just before it.
        names = LAYER if number else without(LAYER, "attention_norm")
        return {"names": names, "window": window, "rope": read_rope(config, layer.head_dim, window)}

    text = TextConfig.from_hf(config, STACK, layer, causal=False, centered_windows=True)
    return text.with_layers(changes)


def build(config: Any, family: Family) -> TorchModel:
    shared = Head("head.dense", activation_name(config.classifier_activation), "head.norm")
    by_token = replace(shared, out="classifier")
    heads = {
        "fill-mask": shared,
        "answer": by_token,
        "tag": by_token,
        "classify": replace(by_token, takes_mean=config.classifier_pooling == "mean"),
    }
    prefixes = dict.fromkeys(("", "model."), "text.")
    return with_head(config, family.task, _text_config(config), heads, prefixes)
