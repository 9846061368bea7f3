"""Settles the tower, text encoder, embedding and beam settings, which every target shares."""

import math
from typing import Any

import msgspec

from rbln_cli.artifact.manifest import Classes, Embedding, Text
from rbln_cli.artifact.recipe_keys import COMPONENTS
from rbln_cli.checkpoint import sentence_transformers
from rbln_cli.checkpoint.assets import image_settings, stored_generation_config
from rbln_cli.checkpoint.audit import is_chat
from rbln_cli.checkpoint.processor_config import stored_image_settings
from rbln_cli.checkpoint.sentence_transformers import SentenceSettings
from rbln_cli.checkpoint.source import Source
from rbln_cli.engine import generation_config
from rbln_cli.errors import RecipeError, suggest
from rbln_cli.models.family import PatchEncoder, TorchModel
from rbln_cli.prompt.images.processors import make_image_processor
from rbln_cli.prompt.images.processors.base import PatchProcessor, final_size
from rbln_cli.recipe.schema import Recipe
from rbln_cli.sampling import CHAT_KEYS, DENOISING_KEYS, SEARCH_KEYS

# Tokens in an encoder's step. On a CPU, more would push its activations out of the caches.
STEP_ROWS = {"cpu": 512, "cuda": 8192, "npu": 2048}
MAX_STEP_ROWS = 1 << 17
# A tower that takes any shape has room for this many tokens, unless the recipe asks for more.
USUAL_IMAGE_TOKENS = 4096
INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def resize_tower(recipe: Recipe, source: Source, model: TorchModel) -> None:
    """Gives the tower the recipe's image size or, if it takes any, the image processor's."""
    if model.vision is None:
        return
    if isinstance(model.vision, PatchEncoder):
        _set_image_budget(recipe, source, model, model.vision)
        return
    size, tower = recipe.image_size, model.vision.tower
    if size is None and model.interpolation == "always":
        size = final_size(stored_image_settings(source) | (recipe.image or {}))
    if size is None or size == tower.size:
        return
    trained = "{} by {}".format(*tower.size)
    if model.interpolation == "never":
        raise RecipeError(f"this model's tower takes {trained} pixels; leave image_size out")
    if model.interpolation == "when asked" and not recipe.interpolate_pos_encoding:
        raise RecipeError(
            f"this tower was trained on {trained} pixels; for another image_size, set "
            "interpolate_pos_encoding: true"
        )
    patch = tower["patches"].size
    if min(size) < patch or (_predicts_pixels(model) and any(side % patch for side in size)):
        valid = [max(patch, round(side / patch) * patch) for side in size]
        raise RecipeError(f"image_size must be whole patches of {patch} pixels, such as {valid}")
    model.resize_tower(size)


def _set_image_budget(
    recipe: Recipe, source: Source, model: TorchModel, tower: PatchEncoder
) -> None:
    """By default an image leaves half of the context for text."""
    assert model.decoder
    if recipe.image_size:
        raise RecipeError(
            "this model's images keep their own shape; set max_image_tokens, not image_size"
        )
    options = recipe.image or {}
    own_keys: list[str] = [key for key in ("max_pixels", "max_soft_tokens") if key in options]
    if isinstance(options.get("size"), dict) and "longest_edge" in options["size"]:
        own_keys.append("size.longest_edge")
    if recipe.max_image_tokens and own_keys:
        raise RecipeError(
            f"max_image_tokens and image.{own_keys[0]} both limit an image's size; keep only "
            "max_image_tokens"
        )
    processor = make_image_processor(tower.spec, image_settings(source, recipe, tower.spec))
    assert isinstance(processor, PatchProcessor)
    length = recipe.max_seq_len or model.decoder.config.max_positions
    least, limit = processor.min_budget, tower.token_limit or math.inf
    room = max(least, min(USUAL_IMAGE_TOKENS, length, tower.token_limit or length))
    default = recipe.max_image_tokens or max(least, min(processor.own_budget(), room, length // 2))
    if default < least:
        raise RecipeError(f"max_image_tokens must be {least} or more for this model")
    if recipe.max_image_tokens and processor.fit_budget(default) >= length:
        model.notes.append(
            f"An image of max_image_tokens {default} would not fit max_seq_len {length}, and its "
            "prompt would be refused; lower the first, or raise the second"
        )
    if processor.fit_budget(default) > limit:
        raise RecipeError(
            f"an image of more tokens than this model's sliding window is not supported; set "
            f"max_image_tokens to {limit} or less"
        )
    tower.set_budget(processor.fit_budget(default), processor.fit_budget(max(default, room)))


def _predicts_pixels(model: TorchModel) -> bool:
    """Whether the model has a dense prediction (DPT) head, which gives a value for each pixel."""
    return model.vision is not None and model.vision.spec.processor == "dpt"


def check_task_keys(recipe: Recipe, model: TorchModel) -> None:
    errors = []
    search_keys = [key for key in SEARCH_KEYS if getattr(recipe.generation, key, None) is not None]
    if is_chat(model) and search_keys:
        errors.append(f"generation.{search_keys[0]} is for the task summarize; remove it")
    chat_keys = [key for key in CHAT_KEYS if getattr(recipe.generation, key, None) is not None]
    if model.decoder and model.text and chat_keys:
        errors.append(f"generation.{chat_keys[0]} is for the task chat; remove it")
    for key in DENOISING_KEYS:
        if getattr(recipe.generation, key, None) is not None:
            errors.append(f"generation.{key} is for the task text-to-image; remove it")
    if model.decoder and len(recipe.buckets or ()) > 1:
        length = recipe.max_seq_len
        errors.append(f"max_seq_len can be a list only for an encoder; set it to {length}")
    lacks_them = model.decoder or (model.text and not model.text.gives_attentions)
    if recipe.output_attentions and (lacks_them or _predicts_pixels(model)):
        errors.append(
            "output_attentions is for CLIP, SigLIP, DINOv2, BERT, RoBERTa, XLM-R and DistilBERT; "
            "remove it"
        )
    if model.text:
        for name in set(recipe.model_input_names or ()) - set(INPUT_NAMES):
            errors.append(f"model_input_names cannot have '{name}'; {suggest(name, INPUT_NAMES)}")
    if errors:
        raise RecipeError("\n".join(errors))


def keys_for_other_models(recipe: Recipe, model: TorchModel) -> list[str]:
    """The recipe's keys that concern a part which this model lacks."""
    is_pipeline = "unet" in model.roles
    parts: dict[tuple[str, ...], object] = {
        ("image", "vision_tower", "interpolate_pos_encoding"): model.vision,
        ("image_size",): model.vision or is_pipeline,
        ("scheduler", "scheduler_config"): is_pipeline,
        ("batch_size", "prefill_chunk_size"): not is_pipeline,
        **{(role,): role in model.roles for role in COMPONENTS},
        ("max_image_tokens",): isinstance(model.vision, PatchEncoder),
        ("state_snapshots",): model.decoder and not model.text,
        ("max_seq_len",): model.text or model.decoder,
        ("generation",): model.decoder or is_pipeline,
        ("enc_max_seq_len", "dec_max_seq_len"): model.text and model.decoder,
        ("pooling",): model.text and model.embedding,
        ("normalize",): model.embedding,
    }
    unusable = (key for keys, part in parts.items() if not part for key in keys)
    return [key for key in unusable if getattr(recipe, key) not in (None, {})]


def plan_text(recipe: Recipe, model: TorchModel, sentence: SentenceSettings) -> Text | None:
    if model.text is None:
        return None
    config = model.text.config
    key = "enc_max_seq_len" if model.decoder and recipe.enc_max_seq_len else "max_seq_len"
    default = min(sentence.max_seq_len or MAX_STEP_ROWS, config.max_positions)
    length = getattr(recipe, key) or default
    limit = min(config.max_positions, MAX_STEP_ROWS)
    if length > limit:
        raise RecipeError(f"{key} {length} is past the model's {limit} positions; lower it")
    if model.vision and model.text.takes_embeddings and length <= model.vision.spec.tokens_per_tile:
        raise RecipeError(
            f"max_seq_len {length} cannot hold a page of {model.vision.spec.tokens_per_tile} "
            "tokens and its prompt; raise it"
        )
    batch_size = recipe.batch_size or 1
    chunk_size = recipe.prefill_chunk_size or STEP_ROWS[recipe.target]
    rows = min(batch_size * length, chunk_size, MAX_STEP_ROWS)
    return Text(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=config.max_positions,
        token_types=config.token_types,
        max_seq_len=length,
        batch_size=batch_size,
        step_rows=length if model.decoder else max(length, rows),
        padding_id=config.padding_id,
    )


def num_beams(recipe: Recipe, source: Source) -> int:
    asked = recipe.generation.num_beams if recipe.generation else None
    stored = generation_config.honoured(stored_generation_config(source, source.config()))
    return asked or stored.get("num_beams", 1)


def summary_length(recipe: Recipe, model: TorchModel) -> int:
    assert model.decoder
    length, limit = recipe.dec_max_seq_len, model.decoder.config.max_positions
    if length and not 2 <= length <= limit:
        raise RecipeError(f"dec_max_seq_len must be from 2 to the model's {limit}, not {length}")
    return length or limit


def plan_embedding(
    recipe: Recipe, source: Source, model: TorchModel, sentence: SentenceSettings
) -> Embedding | None:
    """The recipe overrides sentence-transformers' files, which override the family's defaults."""
    if model.embedding is None:
        return None
    if model.embedding.pooling == "end" and recipe.pooling:
        raise RecipeError("CLIP takes the row of a text's end token; leave pooling out")
    fields: dict[str, Any] = (
        msgspec.structs.asdict(model.embedding) | {"prompts": {}} | sentence.embedding
    )
    asked = {"pooling": recipe.pooling, "normalize": recipe.normalize}
    fields |= {key: value for key, value in asked.items() if value is not None}
    try:
        embedding = msgspec.convert(fields, Embedding)
    except msgspec.ValidationError as error:
        raise sentence_transformers.damaged(source, error) from None
    width = model.text.config.hidden_size if model.text else 0
    for step in embedding.dense:
        if step.in_features != width:
            cause = f"{step.folder} takes {step.in_features} features, and is given {width}"
            raise sentence_transformers.damaged(source, ValueError(cause))
        width = step.out_features
    return embedding


def plan_classes(source: Source, config: Any, sentence: SentenceSettings) -> Classes | None:
    """A text's scores are those of transformers' pipeline, and a pair's those of CrossEncoder."""
    if not _has_classes(source):
        return None
    task, count = source.family.task, config.num_labels
    if config.id2label.keys() != set(range(count)):
        raise RecipeError(
            f"the id2label of {source.name} must number its labels from 0; correct it"
        )
    if task == "rerank" and count != 1:
        raise RecipeError(
            f"{source.name} gives {count} scores for a text, and a reranker gives one; set the "
            "recipe's task to classify, or to score pairs with it, use sentence-transformers"
        )
    activation = "softmax"
    if task != "tag" and config.problem_type == "regression":
        activation = "identity"
    elif task != "tag" and (config.problem_type == "multi_label_classification" or count == 1):
        activation = "sigmoid"
    labels = [str(config.id2label[number]) for number in range(count)]
    try:
        return msgspec.convert(
            {"labels": labels, "activation": activation} | sentence.classes, Classes
        )
    except msgspec.ValidationError as error:
        raise RecipeError(f"the labels or prompts of {source.name} are damaged: {error}") from None


def _has_classes(source: Source) -> bool:
    return source.architecture.endswith(("ForSequenceClassification", "ForTokenClassification"))


def sentence_settings(recipe: Recipe, source: Source, model: TorchModel) -> SentenceSettings:
    if source.family.task == "rerank":
        return sentence_transformers.read_cross_encoder(source)
    if _has_classes(source):
        return SentenceSettings(max_seq_len=sentence_transformers.tokenizer_limit(source))
    if model.embedding is None:
        return SentenceSettings()
    needs_pooling = bool(model.text) and model.embedding.pooling != "end"
    return sentence_transformers.read(source, needs_pooling, bool(recipe.pooling))
