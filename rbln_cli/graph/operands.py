"""Every kind of op that a compiled graph may hold, with every operand and attribute it may have.

The names are the parameters in `models/ops.py`, and those that the compiler adds as it fuses ops
and packs weights. An executor reads only the names that it knows, so the reader refuses any other.
"""

from typing import NamedTuple

from rbln_cli.graph import Op


class Operands(NamedTuple):
    """Each field lists the names, separated by spaces, that the same field of an `Op` may have."""

    inputs: str
    tensors: str = ""
    attributes: str = ""


OPERANDS = {
    "linear": Operands(
        "x residual",
        "weight bias remainder input_factors",
        "format remainder_format activation gated",
    ),
    "convolution": Operands("x residual", "weight bias", "format columns stride"),
    "embed": Operands("ids given", "weight remainder", "format remainder_format count scale"),
    "lookup": Operands("ids", "table scales", "format scale default_id"),
    "mask_rows": Operands("x ids"),
    "constant": Operands("", "table"),
    "rms_norm": Operands("x residual", "weight", "eps offset"),
    "layer_norm": Operands("x residual", "weight bias", "eps"),
    "group_norm": Operands("x", "weight bias", "groups eps activation"),
    "activate": Operands("x", attributes="activation scale"),
    "scale": Operands("x", attributes="factor offset"),
    "clamp": Operands("x", "low high"),
    "add": Operands("x y"),
    "multiply": Operands("x y"),
    "add_positions": Operands("x index factors", "table", "offset stride"),
    "select_rows": Operands("x index"),
    "merge_rows": Operands("x index", attributes="count average"),
    "mean_rows": Operands("x sequences index"),
    "slice_heads": Operands("x", attributes="head_dim start count"),
    "slice_rows": Operands("x", attributes="start count"),
    "concat": Operands("x y", attributes="axis"),
    "rotary_angles": Operands("positions", "frequencies", "scale"),
    "rotary": Operands("x angles", attributes="head_dim start"),
    "attention": Operands(
        "q k v sequences bias",
        attributes="head_dim scale causal window ahead softcap quantized upcast",
    ),
    "attention_weights": Operands("q k sequences", attributes="head_dim scale keys causal"),
    "paged_attention": Operands(
        "q k v positions ends index", "sinks", "head_dim scale window softcap cache"
    ),
    "cross_attention": Operands("q k v slots ends", attributes="head_dim scale cache"),
    "causal_convolution": Operands("x", "weight", "activation cache"),
    "gated_delta": Operands("x a b", "a_log dt_bias", "key_heads key_dim cache"),
    "experts": Operands(
        "x logits",
        "gate_up down gate_up_bias down_bias scales input_factors",
        "format down_format intermediate_size top_k normalize activation limit",
    ),
    "space_to_depth": Operands("x", attributes="factor columns"),
    "depth_to_space": Operands("x", attributes="factor columns"),
    "average_pool": Operands("x", attributes="factor columns"),
    "resize": Operands("x", attributes="columns height width mode align_corners"),
}
# The kind of cache that an op's attribute `cache` must name, by its number in the manifest.
CACHE_KINDS = {
    "paged_attention": "paged",
    "cross_attention": "cross",
    "causal_convolution": "state",
    "gated_delta": "state",
}
_FORMATS = ("float32", "float16", "bfloat16", "fp8", "int8", "int6", "int5", "int4")
# The values of the attributes that are text.
CHOICES = {
    "activation": ("silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "sigmoid", "tanh"),
    "format": _FORMATS,
    "down_format": _FORMATS,
    "remainder_format": ("int4", "int2"),
    "mode": ("nearest", "bilinear", "bicubic"),
}
_SETS = {kind: [set(names.split()) for names in known] for kind, known in OPERANDS.items()}


def find_unknown(op: Op) -> str | None:
    """Describes something in the op that the table lacks, such as "the linear input 'mask'"."""
    if op.kind not in _SETS:
        return f"the kind {op.kind!r:.60}"
    inputs, tensors, attributes = _SETS[op.kind]
    for noun, names, known in (
        ("input", op.inputs, inputs),
        ("tensor", op.tensors, tensors),
        ("attribute", op.attributes, attributes),
    ):
        if not known.issuperset(names):
            return f"the {op.kind} {noun} {min(names.keys() - known)!r:.60}"
    for name, value in op.attributes.items():
        if name in CHOICES and value not in CHOICES[name]:
            return f"the {op.kind} {name} {value!r:.60}"
    return None
