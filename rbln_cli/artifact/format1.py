"""All that is known of format version 1, the format of release 0.1.0.

A key that a format 1 manifest lacks takes its field's default, which must mean what 0.1.0 did.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from rbln_cli.artifact.manifest import FORMAT_VERSION, Cache, Embedding, Manifest
from rbln_cli.graph import Graph, Op

# What format 1 lacks: whole kinds of op, and operands of the kinds that it has.
_NEWER_KINDS = {
    *("lookup", "mask_rows", "scale", "clamp", "merge_rows", "slice_heads"),
    *("causal_convolution", "gated_delta", "experts", "mean_rows", "group_norm"),
}
_NEWER_SETTINGS = {
    *("presence_penalty", "frequency_penalty", "logit_bias"),
    *("think", "chat_template_kwargs", "keep_special_tokens"),
}
_NEWER_OPERANDS = {
    "add_positions": {"factors", "stride"},
    "convolution": {"residual"},
    "rotary_angles": {"scale"},
    "rotary": {"head_dim", "start"},
    "attention": {"ahead", "bias"},
    "paged_attention": {"index", "sinks"},
}


def needed_version(manifest: Manifest, graphs: Iterable[Graph] = ()) -> int:
    """1, unless the artifact uses what 0.1.0 would ignore, and so answer wrongly."""
    embedding = manifest.embedding or Embedding()
    uses_newer_keys = (
        embedding.messages
        or embedding.dimensions
        or embedding.pooling == "weighted_mean"
        or (embedding.prefix and not embedding.include_prompt)
        or embedding.dense
        or manifest.classes
        or manifest.diffusion
        or (manifest.text and manifest.text.padding_id is not None)
        or any(adapter.has_chat_format for adapter in manifest.adapters.values())
        or any(module.budget for module in manifest.modules.values())
        or not _NEWER_SETTINGS.isdisjoint(manifest.recipe.get("generation", ()))
        or (manifest.vision and manifest.vision.patches)
        or (manifest.decoder and manifest.decoder.position_axes > 1)
        or (manifest.decoder and manifest.decoder.caches != _caches(manifest))
    )
    ops = [op for graph in graphs for op in graph.ops]
    # 0.1.0 screens a head for every request, which it could do only to an int4 decoder's.
    screens_int8 = (
        any("remainder" in op.tensors for op in ops)
        and manifest.modules["decoder"].format == "int8"
    )
    return FORMAT_VERSION if uses_newer_keys or screens_int8 or any(map(_is_newer, ops)) else 1


def _is_newer(op: Op) -> bool:
    operands = {*op.inputs, *op.tensors, *op.attributes}
    return op.kind in _NEWER_KINDS or not operands.isdisjoint(_NEWER_OPERANDS.get(op.kind, ()))


def _caches(manifest: Manifest) -> list[Cache]:
    """Each layer has a paged cache of one shape, and after an encoder a cross cache too."""
    decoder = manifest.decoder
    assert decoder
    cross = Cache(kind="cross", heads=decoder.kv_heads, head_dim=decoder.head_dim)
    paged = [replace(cross, kind="paged", window=window) for window in decoder.windows]
    return paged + [cross] * len(paged) if manifest.text else paged


def with_caches(manifest: Manifest) -> Manifest:
    if manifest.decoder is None or manifest.decoder.caches:
        return manifest
    return replace(manifest, decoder=replace(manifest.decoder, caches=_caches(manifest)))


def with_cache_numbers(graph: Graph) -> Graph:
    """0.1.0's attention ops do not name their caches, and take them in the order of `_caches`."""
    kinds = ("paged_attention", "cross_attention")
    users = [i for kind in kinds for i, op in enumerate(graph.ops) if op.kind == kind]
    ops = list(graph.ops)
    for number, index in enumerate(users):
        ops[index] = replace(ops[index], attributes={"cache": number} | ops[index].attributes)
    return replace(graph, ops=ops)


def has_generation_in_model_config(manifest: Manifest) -> bool:
    """For a checkpoint with no generation_config.json, 0.1.0 left the settings in config.json."""
    return bool(manifest.source.files) and "generation_config.json" not in manifest.source.files
