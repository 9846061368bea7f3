"""BERT, and the encoders that keep its layer: RoBERTa, XLM-R, DistilBERT and MPNet."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rbln_cli.errors import RecipeError
from rbln_cli.models import Family, ops
from rbln_cli.models.config import LayerConfig, TextConfig, activation_name
from rbln_cli.models.family import TorchModel
from rbln_cli.models.heads import Head, with_head
from rbln_cli.models.layers import parameter

STACK = {
    "tokens": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "embed_norm": "embeddings.LayerNorm",
    "layers": "encoder.layer",
}
TOKEN_TYPES = {"token_types": "embeddings.token_type_embeddings"}
MLP = {"mlp_norm": "output.LayerNorm", "up": "intermediate.dense", "down": "output.dense"}
ROBERTA_HEADS = {
    "fill-mask": Head("dense", "gelu", "layer_norm"),
    "classify": Head("classifier.dense", "tanh", out="classifier.out_proj"),
}
DISTILBERT_LAYER = {
    **{part: f"attention.{part}_lin" for part in ("q", "k", "v", "out")},
    "attention_norm": "sa_layer_norm",
    "up": "ffn.lin1",
    "down": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}
MPNET_LAYER = MLP | {
    **{part: f"attention.attn.{part[0]}" for part in ("q", "k", "v", "out")},
    "attention_norm": "attention.LayerNorm",
}


def attention_names(block: str, inner: str) -> dict[str, str]:
    qkv = {"q": f"{inner}.query", "k": f"{inner}.key", "v": f"{inner}.value"}
    names = qkv | {"out": "output.dense", "attention_norm": "output.LayerNorm"}
    return {part: f"{block}.{path}" for part, path in names.items()}


def _prefixes(*starts: str) -> Mapping[str, str]:
    return dict.fromkeys(("", *starts), "text.")


def _bert_config(config: Any) -> TextConfig:
    position_type = getattr(config, "position_embedding_type", "absolute")
    if config.is_decoder or position_type != "absolute":
        raise RecipeError("BERT as a decoder, or with relative positions, is not supported")
    layer = LayerConfig.from_hf(
        config, attention_names("attention", "self") | MLP, norm_first=False
    )
    types = config.type_vocab_size
    return TextConfig.from_hf(config, STACK | TOKEN_TYPES, layer, causal=False, token_types=types)


def _after_padding(text: TextConfig, padding_id: int | None) -> TextConfig:
    if padding_id is None or not 0 <= padding_id < text.max_positions - 1:
        raise RecipeError(
            f"this model counts positions from its pad_token_id, which is {padding_id}; correct "
            "it in config.json"
        )
    return replace(text, padding_id=padding_id, max_positions=text.max_positions - padding_id - 1)


def _bert(config: Any, task: str) -> TorchModel:
    text = _bert_config(config)
    heads = {
        "fill-mask": Head("dense", text.layer.activation, "LayerNorm"),
        "classify": Head("pooler.dense", "tanh", out="classifier"),
    }
    prefixes = _prefixes("bert.", "cls.predictions.", "cls.predictions.transform.")
    return with_head(config, task, text, heads, prefixes)


def _roberta(config: Any, task: str) -> TorchModel:
    text = _after_padding(_bert_config(config), config.pad_token_id)
    return with_head(config, task, text, ROBERTA_HEADS, _prefixes("roberta.", "lm_head."))


def _distilbert(config: Any, task: str) -> TorchModel:
    layer = LayerConfig(
        names=DISTILBERT_LAYER,
        hidden_size=config.dim,
        intermediate_size=config.hidden_dim,
        heads=config.n_heads,
        kv_heads=config.n_heads,
        head_dim=config.dim // config.n_heads,
        attention_scale=(config.dim // config.n_heads) ** -0.5,
        activation=activation_name(config.activation),
        norm_eps=1e-12,
        norm_first=False,
    )
    text = TextConfig.from_hf(config, STACK | {"layers": "transformer.layer"}, layer, causal=False)
    heads = {
        "fill-mask": Head("vocab_transform", layer.activation, "vocab_layer_norm"),
        "classify": Head("pre_classifier", "relu", out="classifier"),
    }
    prefixes = {**_prefixes("distilbert."), "vocab_projector.": "text.decoder."}
    return with_head(config, task, text, heads, prefixes)


class RelativeBias(nn.Module):
    """MPNet's, which all its layers share. Half of the buckets are for keys after the query. In
    each half, near distances have one each, and the rest share them on a logarithmic scale."""

    BUCKETS, MAX_DISTANCE = 32, 128  # transformers reads neither from the config
    buckets: Tensor

    def __init__(self, rows: int, heads: int) -> None:
        super().__init__()
        self.weight = parameter(rows, heads)
        distances = torch.arange(-self.MAX_DISTANCE, self.MAX_DISTANCE + 1)
        half, exact, sizes = self.BUCKETS // 2, self.BUCKETS // 4, distances.abs()
        scaled = torch.log(sizes.clamp(min=1) / exact) / math.log(self.MAX_DISTANCE / exact)
        far = (exact + (scaled * exact).long()).clamp(max=half - 1)
        buckets = torch.where(sizes < exact, sizes, far) + half * (distances > 0)
        self.register_buffer("buckets", buckets.int()[:, None], persistent=False)

    def forward(self) -> Tensor:
        return ops.select_rows(ops.constant(self.weight), ops.constant(self.buckets))


def _mpnet(config: Any, task: str) -> TorchModel:
    if (rows := config.relative_attention_num_buckets) < RelativeBias.BUCKETS:
        raise RecipeError(f"MPNet needs 32 relative_attention_num_buckets, and this has {rows}")
    layer = LayerConfig.from_hf(config, MPNET_LAYER, norm_first=False)
    stack = STACK | {"relative_bias": "encoder.relative_attention_bias"}
    text = _after_padding(TextConfig.from_hf(config, stack, layer, causal=False), 1)
    parts = {"relative_bias": partial(RelativeBias, rows, layer.heads)}
    return with_head(config, task, text, ROBERTA_HEADS, _prefixes("mpnet.", "lm_head."), parts)


def build(config: Any, family: Family) -> TorchModel:
    builders = {"bert": _bert, "distilbert": _distilbert, "mpnet": _mpnet}
    return builders.get(family.model_type, _roberta)(config, family.task)
