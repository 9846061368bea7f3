"""Fills in what a recipe leaves out for our own targets, and refuses what cannot be honoured."""

from collections.abc import Iterator

import msgspec

from rbln_cli.artifact import manifest
from rbln_cli.artifact.memory import blocks_per_sequence
from rbln_cli.checkpoint.source import Source
from rbln_cli.compiler.encoder_settings import keys_for_other_models, num_beams, summary_length
from rbln_cli.errors import RecipeError
from rbln_cli.models.family import TorchModel
from rbln_cli.recipe.schema import Recipe, VisionTower
from rbln_cli.targets import RUNTIME_KEYS

CHUNK_SIZE = 256
BLOCK_SIZE = 16
MAX_HEAD_DIM = 256
MAX_STEP_ROWS = 1 << 16
NPU_KEYS = (
    "npu",
    "num_devices",
    "attn_impl",
    "kvcache_partition_len",
    "rbln_config",
    *RUNTIME_KEYS,
)


def weight_format(recipe: Recipe, model: TorchModel, role: str, dtype: str) -> str:
    """A tower that feeds a language model is not quantized along with it."""
    quantization = recipe.quantization
    if model.vision and role == "vision":
        own = recipe.vision_tower.quantization if recipe.vision_tower else None
        quantization = own or (quantization if model.vision.spec.image_token_id is None else None)
    asked = quantization.weights if quantization else None
    if asked == "fp8":
        raise RecipeError("quantization.weights: fp8 is for npu only; use int8 here")
    if asked == "int4" and (role != "decoder" or model.text):
        part = "a vision tower" if role == "vision" else "an encoder"
        raise RecipeError(f"{part} is bound by arithmetic, so int4 gains nothing; use int8")
    return "float16" if asked == "fp16" else asked or dtype


def decoder_settings(
    recipe: Recipe, source: Source, model: TorchModel, text: manifest.Text | None, dtype: str
) -> manifest.Decoder | None:
    if model.decoder is None:
        return None
    config, (batch_size, sizes) = model.decoder.config, recipe.batch_sizes()
    tile = (
        model.vision.spec.tokens_per_tile
        if model.vision and model.vision.spec.bidirectional
        else None
    )
    cache = recipe.quantization.kv_caches if recipe.quantization else None
    narrow = "bfloat16" if recipe.target == "cuda" and not cache else "float16"
    exact = "float32" if dtype == "float32" and not cache else narrow
    settings = manifest.Decoder(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        kv_heads=config.layer.kv_heads,
        head_dim=config.layer.head_dim,
        windows=list(config.windows),
        max_seq_len=recipe.max_seq_len or config.max_positions,
        batch_size=batch_size,
        decoder_batch_sizes=sizes,
        prefill_chunk_size=recipe.prefill_chunk_size or CHUNK_SIZE,
        image_prefill_chunk_size=tile and (recipe.image_prefill_chunk_size or tile),
        kvcache_block_size=recipe.kvcache_block_size or BLOCK_SIZE,
        kvcache_num_blocks=recipe.kvcache_num_blocks or None,
        memory_budget=recipe.memory_budget,
        cache_format="fp8" if cache == "fp8" else exact,  # type: ignore[arg-type]
    )
    if text:  # beams share their past, so each token is a block of its own
        rows, length = text.batch_size * num_beams(recipe, source), summary_length(recipe, model)
        return msgspec.structs.replace(
            settings,
            max_seq_len=length,
            batch_size=rows,
            decoder_batch_sizes=[rows],
            kvcache_block_size=1,
            kvcache_num_blocks=rows * length,
        )
    faults = [*_size_faults(settings, model, config.max_positions)]
    faults += _derived_key_faults(recipe, settings, model)
    if faults:
        raise RecipeError("\n".join(faults))
    return settings


def phases(settings: manifest.Decoder) -> list[str]:
    return ["prefill", *["image_prefill"] * bool(settings.image_prefill_chunk_size), "decode"]


def _size_faults(settings: manifest.Decoder, model: TorchModel, limit: int) -> Iterator[str]:
    blocks = settings.kvcache_num_blocks
    if settings.max_seq_len > limit:
        yield f"max_seq_len {settings.max_seq_len} is past the model's {limit} positions; lower it"
    if settings.head_dim > MAX_HEAD_DIM or settings.head_dim % 2:
        yield f"head_dim {settings.head_dim} is not supported; even sizes to {MAX_HEAD_DIM} are"
    if (largest := settings.decoder_batch_sizes[0]) > settings.batch_size:
        yield (
            f"decoder_batch_sizes has {largest}, which is above batch_size {settings.batch_size}; "
            "remove it, or raise batch_size"
        )
    for key in ("batch_size", "prefill_chunk_size", "image_prefill_chunk_size"):
        if (rows := getattr(settings, key) or 0) > MAX_STEP_ROWS:
            yield f"{key} {rows} is past the limit of {MAX_STEP_ROWS}; lower it"
    if blocks and None in settings.windows and blocks < (needed := blocks_per_sequence(settings)):
        size = settings.kvcache_block_size
        yield (
            f"kvcache_num_blocks {blocks} holds {blocks * size} tokens in blocks of {size}, and "
            f"one sequence of max_seq_len {settings.max_seq_len} needs {needed} blocks; raise the "
            "count, or lower max_seq_len"
        )
    chunk, tile = (
        settings.image_prefill_chunk_size,
        model.vision and model.vision.spec.tokens_per_tile,
    )
    if chunk and tile and chunk < tile:
        yield (
            f"image_prefill_chunk_size {chunk} cannot hold one image of {tile} tokens; set it to "
            f"{tile} or more"
        )


def _derived_key_faults(
    recipe: Recipe, settings: manifest.Decoder, model: TorchModel
) -> Iterator[str]:
    """Our graphs always take ids, embeddings and positions, mask by position, and return the
    logits of any rows. That honours these keys, unless they ask for something else."""
    if recipe.use_inputs_embeds is False and model.vision:
        yield "use_inputs_embeds cannot be false: images enter as embeddings; leave it out"
    if (recipe.logits_to_keep or 0) > 1:
        yield "logits_to_keep must be 1, or 0 for every position"
    if recipe.phases is not None and set(recipe.phases) != set(phases(settings)):
        yield f"phases must be [{', '.join(phases(settings))}] for this model; leave it out"
    if set(recipe.model_input_names or ()) - {"input_ids", "attention_mask", "position_ids"}:
        yield "model_input_names is for encoders, and a decoder's inputs are fixed; leave it out"


def unused_keys(recipe: Recipe, model: TorchModel, settings: manifest.Decoder | None) -> list[str]:
    """Keys that the recipe gives and that change nothing for this model on this target."""
    idle = [key for key in NPU_KEYS if getattr(recipe, key) is not None]
    tower = recipe.vision_tower or VisionTower()
    sections = {
        "quantization": (recipe.quantization, ("activations", "format", "dynamic")),
        "vision_tower": (tower, ("batch_size", "num_devices")),
        "vision_tower.quantization": (tower.quantization, ("activations", "kv_caches")),
    }
    for name, (section, keys) in sections.items():
        idle += [f"{name}.{key}" for key in keys if getattr(section, key, None) is not None]
    idle += keys_for_other_models(recipe, model)
    if model.text or not settings:
        cached = ["kvcache_block_size", "kvcache_num_blocks", "decoder_batch_sizes"]
        cached += [] if settings else ["memory_budget"]
        return idle + [key for key in cached if getattr(recipe, key)]
    if recipe.kvcache_num_blocks and None not in settings.windows:
        idle.append("kvcache_num_blocks")
    return idle + ["image_prefill_chunk_size"] * bool(
        recipe.image_prefill_chunk_size and not settings.image_prefill_chunk_size
    )
