"""Fills in what a recipe leaves out for cpu and cuda, and refuses what they cannot honour."""

from collections.abc import Iterator, Mapping
from typing import Literal

import msgspec

from rbln_cli.artifact.manifest import MIXED, Decoder, Module, Text
from rbln_cli.artifact.memory import blocks_per_sequence
from rbln_cli.artifact.recipe_keys import COMPONENTS
from rbln_cli.checkpoint.source import Source
from rbln_cli.compiler import decoder_rules
from rbln_cli.compiler.encoder_settings import num_beams, summary_length
from rbln_cli.compiler.task_keys import keys_for_other_models
from rbln_cli.errors import RecipeError
from rbln_cli.models.config import TextConfig
from rbln_cli.models.family import TorchModel
from rbln_cli.recipe import RUNTIME_KEYS
from rbln_cli.recipe.schema import Component, Recipe, VisionTower

CHUNK_SIZE = 256
BLOCK_SIZE = 16
MAX_HEAD_DIM = 512
SNAPSHOTS_PER_REQUEST = 3  # the most useful of those that engine/state_cache.py lists
MAX_DECODER_ROWS = 1 << 16
_NPU_COMPILE_KEYS = ("npu", "num_devices", "attn_impl", "kvcache_partition_len", "rbln_config")
_NPU_KEYS = (*_NPU_COMPILE_KEYS, *RUNTIME_KEYS)


def component_keys(recipe: Recipe, role: str) -> Component:
    """The recipe's section for one module of a pipeline. It is empty for any other role."""
    return (getattr(recipe, role) if role in COMPONENTS else None) or Component()


def module_dtype(recipe: Recipe, model: TorchModel, role: str, dtype: str) -> str:
    if dtype == "float16" and role in model.overflows_float16:
        dtype = "float32"
    return component_keys(recipe, role).dtype or dtype


def weight_format(
    recipe: Recipe, model: TorchModel, role: str, dtype: str, is_quantized: bool
) -> str:
    """A checkpoint that `is_quantized` goes to int8, unless the recipe names a format."""
    quantization, own = recipe.quantization, component_keys(recipe, role)
    if own.quantization or own.dtype or role in model.unquantized:
        quantization = own.quantization
    if model.vision and role == "vision":
        if recipe.vision_tower and recipe.vision_tower.quantization:
            quantization = recipe.vision_tower.quantization
        elif model.vision.spec.image_token_id is not None:
            quantization = None  # a tower that feeds a language model is not quantized with it
    format: str | None = quantization.weights if quantization else None
    if quantization and quantization.bits:
        format = MIXED
    elif is_quantized and not (format or recipe.dtype or role == "vision"):
        format = "int8"
    if format == "fp8":
        raise RecipeError("quantization.weights: fp8 is for npu only; use int8 here")
    if format in ("int4", MIXED) and (role != "decoder" or model.text):
        parts = {"vision": "a vision tower", **dict.fromkeys(COMPONENTS, "a pipeline")}
        part = parts.get(role, "a model that encodes whole texts")
        if format == MIXED:
            raise RecipeError(
                f"{part} is bound by arithmetic, so `bits` gains nothing; leave it out, and use "
                "'weights: int8'"
            )
        raise RecipeError(f"{part} is bound by arithmetic, so int4 gains nothing; use int8")
    return "float16" if format == "fp16" else format or dtype


def widening_notes(source: Source, modules: Mapping[str, Module]) -> Iterator[str]:
    if not source.is_quantized:
        return
    formats = {module.format for role, module in modules.items() if role != "vision"}
    if formats & {"int4", MIXED}:
        yield (
            f"{source.name} is already quantized, so its weights are rounded a second time; the "
            "unquantized checkpoint would give a better model of this size"
        )
    if source.layout and source.layout.rounds_activations:
        yield "Only the checkpoint's weights are read: activations are not rounded as it describes"


def _cache_format(recipe: Recipe, dtype: str) -> Literal["float32", "float16", "bfloat16", "fp8"]:
    if recipe.quantization and recipe.quantization.kv_caches:
        return "fp8" if recipe.quantization.kv_caches == "fp8" else "float16"
    if dtype == "float32":
        return "float32"
    return "bfloat16" if recipe.target == "cuda" else "float16"


def _state_snapshots(recipe: Recipe, config: TextConfig) -> int:
    if not decoder_rules.is_recurrent(config):
        return 0
    default = SNAPSHOTS_PER_REQUEST * (recipe.batch_sizes()[0] + 1)
    return default if recipe.state_snapshots is None else recipe.state_snapshots


def decoder_settings(
    recipe: Recipe, source: Source, model: TorchModel, text: Text | None, dtype: str
) -> Decoder | None:
    if model.decoder is None:
        return None
    config = model.decoder.config
    image_tokens = decoder_rules.bidirectional_tokens(model.vision.spec if model.vision else None)
    settings = Decoder(
        **decoder_rules.dimensions(config),
        **decoder_rules.batch_and_length(recipe, config),
        prefill_chunk_size=recipe.prefill_chunk_size or CHUNK_SIZE,
        image_prefill_chunk_size=image_tokens and (recipe.image_prefill_chunk_size or image_tokens),
        kvcache_block_size=recipe.kvcache_block_size or BLOCK_SIZE,
        kvcache_num_blocks=recipe.kvcache_num_blocks or None,
        memory_budget=recipe.memory_budget,
        cache_format=_cache_format(recipe, dtype),
        state_snapshots=_state_snapshots(recipe, config),
    )
    if text:  # beams share their past, so each token is a block of its own
        rows = text.batch_size * num_beams(recipe, source)
        length = summary_length(recipe, model)
        return msgspec.structs.replace(
            settings,
            max_seq_len=length,
            batch_size=rows,
            decoder_batch_sizes=[rows],
            kvcache_block_size=1,
            kvcache_num_blocks=rows * length,
        )
    errors = list(decoder_rules.errors(recipe, config, decoder_rules.phases(bool(image_tokens))))
    errors += _size_errors(settings, image_tokens)
    # Our graphs always take ids, embeddings and positions, and mask by position. That honours the
    # keys that choose inputs, unless they ask for something else.
    if recipe.use_inputs_embeds is False and model.vision:
        errors.append("use_inputs_embeds cannot be false: images enter as embeddings; leave it out")
    if set(recipe.model_input_names or ()) - {"input_ids", "attention_mask", "position_ids"}:
        errors.append(
            "model_input_names is for encoders, and a decoder's inputs are fixed; leave it out"
        )
    if errors:
        raise RecipeError("\n".join(errors))
    return settings


def _size_errors(settings: Decoder, image_tokens: int | None) -> Iterator[str]:
    for size in sorted({cache.head_dim for cache in settings.caches if cache.kind != "state"}):
        if size > MAX_HEAD_DIM or size % 2:
            yield f"head_dim {size} is not supported; even sizes to {MAX_HEAD_DIM} are"
    for key in ("batch_size", "prefill_chunk_size", "image_prefill_chunk_size"):
        if (rows := getattr(settings, key) or 0) > MAX_DECODER_ROWS:
            yield f"{key} {rows} is past the limit of {MAX_DECODER_ROWS}; lower it"
    blocks, size = settings.kvcache_num_blocks, settings.kvcache_block_size
    if blocks and None in settings.windows and blocks < (needed := blocks_per_sequence(settings)):
        yield (
            f"kvcache_num_blocks {blocks} holds {blocks * size} tokens in blocks of {size}, and "
            f"one sequence of max_seq_len {settings.max_seq_len} needs {needed} blocks; raise the "
            "count, or lower max_seq_len"
        )
    chunk = settings.image_prefill_chunk_size
    if chunk and image_tokens and chunk < image_tokens:
        yield (
            f"image_prefill_chunk_size {chunk} cannot hold one image of {image_tokens} tokens; "
            f"set it to {image_tokens} or more"
        )


def unused_keys(recipe: Recipe, model: TorchModel, settings: Decoder | None) -> list[str]:
    """Keys that the recipe gives and that change nothing for this model on this target."""
    unused = [key for key in _NPU_KEYS if getattr(recipe, key) is not None]
    tower = recipe.vision_tower or VisionTower()
    sections: dict[str, tuple[object, tuple[str, ...]]] = {
        "quantization": (recipe.quantization, ("activations", "format", "dynamic")),
        "vision_tower": (tower, ("batch_size", "num_devices")),
        "vision_tower.quantization": (tower.quantization, ("activations", "kv_caches")),
    }
    for role in set(COMPONENTS).intersection(model.roles):
        own = component_keys(recipe, role)
        sections[role] = (own, ("batch_size",))
        sections[f"{role}.quantization"] = (own.quantization, ("activations", "kv_caches"))
    for name, (section, keys) in sections.items():
        unused += [f"{name}.{key}" for key in keys if getattr(section, key, None) is not None]
    unused += keys_for_other_models(recipe, model)
    if model.text or not (model.decoder and settings):
        cache_keys = ["kvcache_block_size", "kvcache_num_blocks", "decoder_batch_sizes"]
        if not settings:
            cache_keys.append("memory_budget")
        return unused + [key for key in cache_keys if getattr(recipe, key)]
    unused += decoder_rules.unused_keys(recipe, model.decoder.config)
    if recipe.image_prefill_chunk_size and not settings.image_prefill_chunk_size:
        unused.append("image_prefill_chunk_size")
    return unused
