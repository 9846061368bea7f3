"""Settles the text encoder, embedding and beam settings, which every target shares."""

from typing import Any

import msgspec

from rbln_cli.artifact.manifest import Classes, Embedding, Text
from rbln_cli.checkpoint import sentence_transformers
from rbln_cli.checkpoint.assets import stored_generation_config
from rbln_cli.checkpoint.sentence_transformers import SentenceSettings
from rbln_cli.checkpoint.source import Source
from rbln_cli.engine import generation_config
from rbln_cli.errors import RecipeError
from rbln_cli.models.family import TorchModel
from rbln_cli.recipe.schema import Recipe

# Tokens in an encoder's step. On a CPU, more would push its activations out of the caches.
STEP_ROWS = {"cpu": 512, "cuda": 8192, "npu": 2048}
MAX_ENCODER_ROWS = 1 << 17


def plan_text(recipe: Recipe, model: TorchModel, sentence: SentenceSettings) -> Text | None:
    if model.text is None:
        return None
    config = model.text.config
    key = "enc_max_seq_len" if model.decoder and recipe.enc_max_seq_len else "max_seq_len"
    limit = min(config.max_positions, MAX_ENCODER_ROWS)
    length = getattr(recipe, key) or min(sentence.max_seq_len or limit, limit)
    if length > limit:
        raise RecipeError(f"{key} {length} is past the model's {limit} positions; lower it")
    if model.vision and model.text.takes_embeddings and length <= model.vision.spec.tokens_per_tile:
        raise RecipeError(
            f"max_seq_len {length} cannot hold a page of {model.vision.spec.tokens_per_tile} "
            "tokens and its prompt; raise it"
        )
    batch_size = recipe.batch_size or 1
    chunk_size = recipe.prefill_chunk_size or STEP_ROWS[recipe.target]
    rows = min(batch_size * length, chunk_size, MAX_ENCODER_ROWS)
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
