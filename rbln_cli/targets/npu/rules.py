"""Resolves a recipe's decoder options for an NPU, and finds all that the vendor's compiler would
refuse or get wrong. It needs no SDK and no weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rbln_cli.recipe.schema import Recipe
from rbln_cli.targets.npu.chips import ATOM, CHUNK_MULTIPLE, SHORTEST_PARTITION, Chip, chip_named
from rbln_cli.units import round_up

GEMMA_CHUNK_SIZE = 256
_DERIVED_SWITCHES = ("use_inputs_embeds", "use_attention_mask", "use_position_ids")
LANGUAGE_KEYS = (  # that other models have no use for
    "attn_impl",
    "kvcache_partition_len",
    "kvcache_block_size",
    "kvcache_num_blocks",
    "decoder_batch_sizes",
    "prefill_chunk_size",
    "logits_to_keep",
    "phases",
    *_DERIVED_SWITCHES,
)


@dataclass(frozen=True)
class Traits:
    """What the rules need to know about a language model."""

    max_positions: int
    windows: tuple[int | None, ...]
    gemma: bool  # Gemma 3
    multimodal: bool
    bidirectional_tokens: int | None  # in one image
    head: bool  # without one, it has only a prefill
    causal: bool


def decoder_options(recipe: Recipe, traits: Traits, chip: Chip) -> dict[str, Any]:
    """In the vendor's words, with its defaults written out."""
    batch_size, sizes = recipe.batch_sizes()
    length = recipe.max_seq_len or traits.max_positions
    flash = recipe.attn_impl == "flash_attn" or bool(recipe.kvcache_partition_len)
    partition = (recipe.kvcache_partition_len or chip.partition_len) if flash else None
    chunk = traits.bidirectional_tokens or (
        GEMMA_CHUNK_SIZE if traits.gemma else chip.prefill_chunk_size
    )
    chunk = recipe.prefill_chunk_size or (chunk if traits.causal else length)
    masked = traits.gemma or not traits.causal
    options: dict[str, Any] = {
        "batch_size": batch_size,
        "decoder_batch_sizes": sizes,
        "max_seq_len": length,
        "attn_impl": "flash_attn" if flash else "eager",
        "kvcache_partition_len": partition,
        "kvcache_block_size": partition or length,
        "kvcache_num_blocks": recipe.kvcache_num_blocks or (0 if flash else batch_size),
        "prefill_chunk_size": chunk,
        "use_inputs_embeds": traits.multimodal or traits.gemma or bool(recipe.use_inputs_embeds),
        "use_attention_mask": masked or bool(recipe.use_attention_mask),
        "use_position_ids": masked,
        "logits_to_keep": 0 if recipe.logits_to_keep == 0 else int(traits.head),
        "output_hidden_states": bool(recipe.output_hidden_states),
        "phases": ["prefill", "decode"],
    }
    if traits.gemma:  # without an image phase, even a text-only Gemma's prefill is two-way
        options["phases"] = ["prefill", "image_prefill", "decode"]
        options["image_prefill_chunk_size"] = chunk
    if not traits.head:
        options["phases"] = ["prefill"]
        del options["decoder_batch_sizes"]
    if None not in traits.windows:  # no layer is paged, so blocks cost nothing
        options["kvcache_num_blocks"] = full_blocks(options)
    return options


def full_blocks(options: dict[str, Any]) -> int:
    return options["batch_size"] * (options["max_seq_len"] // options["kvcache_block_size"])


def min_blocks(options: dict[str, Any]) -> int:
    if options["attn_impl"] == "eager":
        return options["batch_size"]
    partitions = options["max_seq_len"] // options["kvcache_block_size"]
    return min(full_blocks(options), max(partitions, options["batch_size"]) + 1)


def faults(recipe: Recipe, traits: Traits | None, npu: str | None) -> list[str]:
    chip, found = chip_named(npu), []
    if chip is None:
        found.append(
            f"npu '{npu}' is unknown; use a name like RBLN-CA22 (ATOM) or RBLN-CR03 (REBEL)"
        )
    if traits is None:
        return found
    chip = chip or ATOM
    options = decoder_options(recipe, traits, chip)
    for rule in (_chunk_faults, _attention_faults, _cache_faults, _derived_key_faults):
        found += rule(recipe, traits, chip, options)
    return found


def _chunk_faults(
    recipe: Recipe, traits: Traits, chip: Chip, options: dict[str, Any]
) -> Iterator[str]:
    chunk, tile = options["prefill_chunk_size"], traits.bidirectional_tokens
    if not traits.causal:
        yield from _bidirectional_faults(traits, options)
    elif tile and tile % CHUNK_MULTIPLE:
        yield (
            f"this model's images have {tile} tokens, and the NPU needs a multiple of "
            f"{CHUNK_MULTIPLE}; use --target cpu"
        )
    elif tile and chunk != tile:
        yield f"prefill_chunk_size {chunk} must equal an image's tokens; set it to {tile}"
    elif chunk % CHUNK_MULTIPLE:
        valid = 1 << (max(chunk, CHUNK_MULTIPLE) - 1).bit_length()
        yield f"prefill_chunk_size {chunk} must be a multiple of {CHUNK_MULTIPLE}, such as {valid}"
    else:
        # The vendor does not check this, and a padded last chunk then runs past the cache.
        for key in ("max_seq_len", "kvcache_partition_len"):
            if (size := options[key]) and size % chunk:
                valid = max(chunk, size // chunk * chunk)
                yield (
                    f"{key} {size} must be a multiple of prefill_chunk_size {chunk}, "
                    f"such as {valid}"
                )
    if traits.gemma and (given := recipe.image_prefill_chunk_size) not in (None, tile or chunk):
        yield f"image_prefill_chunk_size {given} must equal the text's; set it to {tile or chunk}"
    window = max(filter(None, traits.windows), default=0)
    if window + chunk > chip.max_window_and_chunk:
        yield (
            f"the sliding window {window} plus prefill_chunk_size {chunk} is past {chip.name}'s "
            f"{chip.max_window_and_chunk}; lower the chunk, or use --target cpu"
        )
    if None not in traits.windows and options["use_attention_mask"]:
        way_out = "use --target cpu" if traits.gemma else "leave use_attention_mask out"
        yield f"the NPU needs at least one layer with full attention to take a mask; {way_out}"


def _bidirectional_faults(traits: Traits, options: dict[str, Any]) -> Iterator[str]:
    """Tokens see those after them only within a chunk, so a whole text must be one."""
    length, chunk = options["max_seq_len"], options["prefill_chunk_size"]
    if length % CHUNK_MULTIPLE:
        valid = round_up(length, CHUNK_MULTIPLE)
        yield f"max_seq_len {length} must be a multiple of {CHUNK_MULTIPLE}, such as {valid}"
    if chunk != length:
        yield f"prefill_chunk_size {chunk} must equal max_seq_len for this model; leave it out"
    if options["attn_impl"] != "eager":
        yield "this model reads a text as one chunk, which cannot span partitions; use eager"
    if length > (window := min(filter(None, traits.windows), default=length)):
        yield f"optimum-rbln ignores this model's sliding window; set max_seq_len to {window}"


def _attention_faults(
    recipe: Recipe, traits: Traits, chip: Chip, options: dict[str, Any]
) -> Iterator[str]:
    length, partition = options["max_seq_len"], options["kvcache_partition_len"]
    if length > traits.max_positions:
        yield f"max_seq_len {length} is past the model's limit; set it to {traits.max_positions}"
    if partition is None:
        if length > chip.max_eager_tokens:
            yield (
                f"max_seq_len {length} is past {chip.name}'s limit for eager attention; set it to "
                f"{chip.max_eager_tokens}, or set attn_impl: flash_attn"
            )
        return
    if recipe.attn_impl == "eager":
        yield "kvcache_partition_len is for flash attention; drop it, or set attn_impl: flash_attn"
    step = math.lcm(CHUNK_MULTIPLE, options["prefill_chunk_size"])
    allowed = range(round_up(SHORTEST_PARTITION, step), chip.longest_partition + 1, step)
    fitting = [size for size in allowed if length % size == 0 and length >= 2 * size]
    best = min(fitting, key=lambda size: abs(size - partition), default=None)
    if not SHORTEST_PARTITION <= partition <= chip.longest_partition:
        yield (
            f"kvcache_partition_len {partition} is outside {chip.name}'s {SHORTEST_PARTITION} to "
            f"{chip.longest_partition}; set it to {best or SHORTEST_PARTITION}"
        )
    if length % partition or length < 2 * partition:
        longer = f"max_seq_len to {max(2 * partition, length // partition * partition)}"
        yield (
            f"max_seq_len {length} must be two or more whole partitions of kvcache_partition_len "
            f"{partition}; set {f'kvcache_partition_len to {best}' if best else longer}"
        )


def _cache_faults(
    recipe: Recipe, traits: Traits, chip: Chip, options: dict[str, Any]
) -> Iterator[str]:
    batch_size, block = options["batch_size"], options["kvcache_block_size"]
    if (largest := options.get("decoder_batch_sizes", [1])[0]) > batch_size:
        yield (
            f"decoder_batch_sizes has {largest}, above batch_size {batch_size}; "
            f"set batch_size to {largest}"
        )
    if recipe.kvcache_block_size not in (None, block):
        yield (
            f"kvcache_block_size {recipe.kvcache_block_size} must be {block} with "
            f"{options['attn_impl']} attention; set that, or move the key under targets.cpu"
        )
    if 0 < (blocks := options["kvcache_num_blocks"]) < (fewest := min_blocks(options)):
        yield f"kvcache_num_blocks {blocks} is too few; use from {fewest} to {full_blocks(options)}"


def _derived_key_faults(
    recipe: Recipe, traits: Traits, chip: Chip, options: dict[str, Any]
) -> Iterator[str]:
    for key in _DERIVED_SWITCHES:
        if getattr(recipe, key) not in (None, options[key]):
            needed = str(options[key]).lower()
            yield f"{key} must be {needed}, or this model fails or answers wrongly; leave it out"
    if recipe.phases is not None and set(recipe.phases) != set(options["phases"]):
        yield f"phases must be [{', '.join(options['phases'])}] for this model; leave it out"
    if not traits.head and recipe.logits_to_keep:
        yield "logits_to_keep must be 0 for a model with no head; leave it out"
    elif (recipe.logits_to_keep or 0) > 1:
        yield "logits_to_keep must be 1, or 0 for every position"
    elif recipe.logits_to_keep == 0 and traits.head and any(traits.windows) and not traits.gemma:
        yield "logits_to_keep must be 1 with a sliding window, whose prefill gives one row"
