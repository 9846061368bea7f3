"""The rules for a language model's recipe keys that hold on every target.

`compiler.settings` adds those of cpu and cuda, and `targets.npu.compile.rules` those of an NPU.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from rbln_cli.artifact.manifest import Vision
from rbln_cli.models.config import TextConfig
from rbln_cli.models.text import plan_caches
from rbln_cli.recipe.schema import Recipe


def dimensions(config: TextConfig) -> dict[str, Any]:
    """The fields of a manifest's Decoder that the model alone decides."""
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "kv_heads": config.layer.kv_heads,
        "head_dim": config.layer.head_dim,
        "windows": list(config.windows),
        "caches": plan_caches(config)[0],
        "position_axes": config.position_axes,
        "long_rope_after": config.long_rope_after,
        "deepstack_layers": config.deepstack_layers,
        "takes_embeddings": config.takes_embeddings,
    }


def batch_and_length(recipe: Recipe, config: TextConfig) -> dict[str, Any]:
    batch_size, decoder_batch_sizes = recipe.batch_sizes()
    return {
        "batch_size": batch_size,
        "decoder_batch_sizes": decoder_batch_sizes,
        "max_seq_len": recipe.max_seq_len or config.max_positions,
    }


def bidirectional_tokens(vision: Vision | None) -> int | None:
    """An image's tokens, if they attend to each other and so must be prefilled in one chunk."""
    return vision.tokens_per_tile if vision and vision.bidirectional else None


def phases(has_image_phase: bool) -> list[str]:
    return ["prefill", "image_prefill", "decode"] if has_image_phase else ["prefill", "decode"]


def errors(recipe: Recipe, config: TextConfig, compiled_phases: Sequence[str]) -> Iterator[str]:
    length, limit = recipe.max_seq_len, config.max_positions
    if length and length > limit:
        yield f"max_seq_len {length} is past the model's {limit} positions; use {limit} or less"
    batch_size, (largest, *_) = recipe.batch_sizes()
    if largest > batch_size:
        yield (
            f"decoder_batch_sizes has {largest}, which is above batch_size {batch_size}; remove "
            f"it, or set batch_size to {largest}"
        )
    if recipe.phases is not None and set(recipe.phases) != set(compiled_phases):
        yield f"phases must be [{', '.join(compiled_phases)}] for this model; leave it out"
    if recipe.logits_to_keep and "decode" not in compiled_phases:
        yield "logits_to_keep must be 0 for a model with no head; leave it out"
    elif (recipe.logits_to_keep or 0) > 1:
        yield "logits_to_keep must be 1, or 0 for every position"


def unused_keys(recipe: Recipe, config: TextConfig) -> list[str]:
    """If every layer has a sliding window, no cache is made of counted blocks."""
    is_paged = None in config.windows
    unused = ["kvcache_num_blocks"] if recipe.kvcache_num_blocks and not is_paged else []
    if recipe.state_snapshots is not None and not is_recurrent(config):
        unused.append("state_snapshots")
    return unused


def is_recurrent(config: TextConfig) -> bool:
    return any(layer.delta_net for layer in config.layers)
