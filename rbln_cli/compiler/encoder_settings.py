"""What a recipe and a checkpoint say about the tasks other than chat, on every target."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from rbln_cli.artifact.manifest import Embedding, Text
from rbln_cli.compiler.assets import generation_config, stored_image_settings
from rbln_cli.compiler.source import Source
from rbln_cli.errors import RecipeError, listing, suggest
from rbln_cli.models.family import Model
from rbln_cli.prompt.tiler import final_size
from rbln_cli.recipe.schema import Recipe
from rbln_cli.sampling import SEARCH_KEYS

# On a CPU, more would push a step's activations out of the caches. A GPU wants all that it can get.
STEP_ROWS = {"cpu": 512, "cuda": 8192, "npu": 2048}
MAX_STEP_ROWS = 1 << 17
INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
# sentence-transformers' names for each way to pool: in its older configs, and in its newer.
_POOLINGS = {
    "cls": ("cls_token", "cls"),
    "mean": ("mean_tokens", "mean"),
    "max": ("max_tokens", "max"),
    "mean_sqrt_len": ("mean_sqrt_len_tokens",),
    "last": ("lasttoken",),
}
# Settings that would change a summary and that the search lacks, with their neutral values.
_UNSUPPORTED_SEARCH: dict[str, Any] = {"num_beam_groups": 1, "encoder_repetition_penalty": 1.0}
_UNSUPPORTED_SEARCH |= {"encoder_no_repeat_ngram_size": 0, "renormalize_logits": False}
_UNSUPPORTED_SEARCH |= dict.fromkeys(
    (
        "bad_words_ids",
        "force_words_ids",
        "sequence_bias",
        "suppress_tokens",
        "begin_suppress_tokens",
        "exponential_decay_length_penalty",
    )
)


def tower_size(recipe: Recipe, source: Source, model: Model) -> tuple[int, int] | None:
    """The size to build the tower for, if it is not the one that `model` has."""
    if model.vision is None:
        return None
    size, tower = recipe.image_size, model.vision.tower
    if size is None and model.interpolation == "always":
        size = final_size(stored_image_settings(source) | (recipe.image or {}))
    if size is None or size == tower.size:
        return None
    own, patch = "{} by {}".format(*tower.size), tower["patches"].size
    if model.interpolation == "never":
        raise RecipeError(f"this model's tower takes {own} pixels; leave image_size out")
    if model.interpolation == "when asked" and not recipe.interpolate_pos_encoding:
        raise RecipeError(
            f"this tower was trained on {own} pixels; for another image_size, set "
            "interpolate_pos_encoding: true"
        )
    if min(size) < patch or (source.family.task == "depth" and any(side % patch for side in size)):
        valid = [max(patch, round(side / patch) * patch) for side in size]
        raise RecipeError(f"image_size must be whole patches of {patch} pixels, such as {valid}")
    return size


def check_task_keys(recipe: Recipe, source: Source, model: Model) -> None:
    if faults := list(_task_faults(recipe, source, model)):
        raise RecipeError("\n".join(faults))


def _task_faults(recipe: Recipe, source: Source, model: Model) -> Iterator[str]:
    task = source.family.task
    searched = [key for key in SEARCH_KEYS if getattr(recipe.generation, key, None) is not None]
    if task == "chat" and searched:
        yield f"generation.{searched[0]} is for the task summarize; remove it"
    if model.decoder and len(recipe.buckets or ()) > 1:
        yield f"max_seq_len can be a list only for an encoder; set it to {recipe.max_seq_len}"
    rotary = model.text is not None and bool(model.text.config.frequencies)
    if recipe.output_attentions and (model.decoder or rotary or task == "depth"):
        yield "output_attentions is for CLIP, SigLIP, DINOv2 and BERT; remove it"
    if model.text:
        for name in set(recipe.model_input_names or ()) - set(INPUT_NAMES):
            yield f"model_input_names cannot have '{name}'; {suggest(name, INPUT_NAMES)}"
    if task == "summarize":
        stored = generation_config(source, source.config())
        unsupported = _UNSUPPORTED_SEARCH.items()
        if keys := [key for key, idle in unsupported if stored.get(key) not in (None, [], idle)]:
            yield f"{source.name} generates with {listing(keys)}, which is not supported"


def keys_for_other_models(recipe: Recipe, model: Model) -> list[str]:
    """Keys that the recipe gives, and that concern a part which this model lacks."""
    parts = {
        ("image", "vision_tower", "image_size", "interpolate_pos_encoding"): model.vision,
        ("max_seq_len",): model.text or model.decoder,
        ("generation",): model.decoder,
        ("enc_max_seq_len", "dec_max_seq_len"): model.text and model.decoder,
        ("pooling",): model.text and model.embedding,
        ("normalize",): model.embedding,
    }
    given = (key for keys, part in parts.items() if not part for key in keys)
    return [key for key in given if getattr(recipe, key) not in (None, {})]


def text_settings(recipe: Recipe, source: Source, model: Model) -> Text | None:
    if model.text is None:
        return None
    config, key = model.text.config, "max_seq_len"
    if model.decoder and recipe.enc_max_seq_len:
        key = "enc_max_seq_len"
    trained = (
        source.json("sentence_bert_config.json").get("max_seq_length") if model.embedding else None
    )
    length = getattr(recipe, key) or min(trained or MAX_STEP_ROWS, config.max_positions)
    if length > (limit := min(config.max_positions, MAX_STEP_ROWS)):
        raise RecipeError(f"{key} {length} is past the model's {limit} positions; lower it")
    if model.vision and model.text.takes_embeddings and length <= model.vision.spec.tokens_per_tile:
        raise RecipeError(
            f"max_seq_len {length} cannot hold a page of {model.vision.spec.tokens_per_tile} "
            "tokens and its prompt; raise it"
        )
    batch_size = recipe.batch_size or 1
    rows = min(
        batch_size * length, recipe.prefill_chunk_size or STEP_ROWS[recipe.target], MAX_STEP_ROWS
    )
    return Text(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=config.max_positions,
        token_types=config.token_types,
        max_seq_len=length,
        batch_size=batch_size,
        step_rows=length if model.decoder else max(length, rows),
    )


def num_beams(recipe: Recipe, source: Source) -> int:
    asked = recipe.generation.num_beams if recipe.generation else None
    return asked or generation_config(source, source.config()).get("num_beams") or 1


def summary_length(recipe: Recipe, model: Model) -> int:
    assert model.decoder
    length, limit = recipe.dec_max_seq_len, model.decoder.config.max_positions
    if length and not 2 <= length <= limit:
        raise RecipeError(f"dec_max_seq_len must be from 2 to the model's {limit}, not {length}")
    return length or limit


def embedding_settings(recipe: Recipe, source: Source, model: Model) -> Embedding | None:
    if model.embedding is None:
        return None
    own = model.embedding.pooling == "end"
    if own and recipe.pooling:
        raise RecipeError("CLIP takes the row of a text's end token; leave pooling out")
    asked = {"pooling": recipe.pooling, "normalize": recipe.normalize}
    stored = {} if own or not model.text else _sentence_transformers(source, recipe)
    given = {key: value for key, value in asked.items() if value is not None}
    return msgspec.structs.replace(model.embedding, **stored | given)


def _sentence_transformers(source: Source, recipe: Recipe) -> dict[str, Any]:
    if not source.has("modules.json"):
        return {}
    try:
        kinds = [
            step["type"].rpartition(".")[2] for step in json.loads(source.text("modules.json"))
        ]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise RecipeError(f"{source.path}/modules.json is damaged; download it again") from None
    if others := set(kinds) - {"Transformer", "Pooling", "Normalize"}:
        raise RecipeError(
            f"{source.name} ends in sentence-transformers' {listing(others)}, which is not "
            "supported; Pooling and Normalize are"
        )
    general, pooling = map(
        source.json, ("config_sentence_transformers.json", "1_Pooling/config.json")
    )
    prefix = (general.get("prompts") or {}).get(general.get("default_prompt_name")) or ""
    found = {
        "normalize": "Normalize" in kinds,
        "prefix": prefix,
        "lower_case": bool(source.json("sentence_bert_config.json").get("do_lower_case")),
    }
    if recipe.pooling or "Pooling" not in kinds:
        return found
    named = pooling.get("pooling_mode") or []
    modes = [named] if isinstance(named, str) else list(named)
    modes += [
        k.removeprefix("pooling_mode_")
        for k, on in pooling.items()
        if k.startswith("pooling_mode_") and on
    ]
    ours = [name for name, theirs in _POOLINGS.items() if len(modes) == 1 and modes[0] in theirs]
    if not ours or (prefix and not pooling.get("include_prompt", True)):
        raise RecipeError(
            f"the pooling in {source.path}/1_Pooling/config.json is missing or not supported; "
            "choose one with the recipe's pooling"
        )
    return found | {"pooling": ours[0]}
