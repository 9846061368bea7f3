"""Reports every setting in a checkpoint that could change an answer and that we do not honour.

A setting that is known to change answers is refused. One that may change them becomes a caveat,
which the artifact prints at every load. An unknown key becomes a note at the compile.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from rbln_cli.artifact import chat_format, lora
from rbln_cli.checkpoint import model_config, processor_config, sentence_transformers
from rbln_cli.checkpoint.assets import stored_generation_config
from rbln_cli.checkpoint.model_config import unsupported
from rbln_cli.checkpoint.source import TOKENIZER_FILES, Source
from rbln_cli.engine import generation_config
from rbln_cli.errors import RecipeError, listing
from rbln_cli.models import has_unsupported_head
from rbln_cli.models.family import TorchModel
from rbln_cli.recipe.schema import Recipe

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def is_chat(model: TorchModel) -> bool:
    """Whether the model continues a prompt, unlike an encoder or an encoder-decoder."""
    return bool(model.decoder and not model.text)


def check_supported(
    recipe: Recipe, source: Source, config: PreTrainedConfig, model: TorchModel
) -> None:
    model_config.check(source.name, source.json("config.json"), source.family.causal)
    if model.vision:
        processor_config.check_images(source, model.vision.spec)
    if is_chat(model) and chat_format.read(source, has_processor=bool(model.vision)).template:
        processor_config.check_chat_tokenizer(source)
    _check_adapter_beside(recipe, source)
    if model.decoder:
        stored = stored_generation_config(source, config)
        _check_generation(recipe, source, stored, has_beams=not is_chat(model))


def findings(
    recipe: Recipe,
    source: Source,
    config: PreTrainedConfig,
    model: TorchModel,
    unknown_sentence_keys: dict[str, list[str]],
) -> tuple[list[str], list[str]]:
    """Returns the caveats and the notes."""
    stored = source.json("config.json")
    caveats = [*model_config.caveats(stored), *_cache_caveats(source, model)]
    unknown = {"config.json": list(model_config.unknown_keys(stored))}
    unknown |= processor_config.unknown_keys(source, model.vision.spec if model.vision else None)
    unknown |= unknown_sentence_keys
    if model.decoder:
        generation = stored_generation_config(source, config)
        caveats += generation_config.caveats(generation, has_beams=not is_chat(model))
        unknown[generation_config.FILE] = list(generation.keys() - generation_config.KNOWN)
    caveats += processor_config.caveats(source, generates_text=bool(model.decoder))
    declared = stored.get("architectures")
    is_classifier = declared and declared[0].endswith("Classification")
    drops_labels = is_classifier and source.family.task == "embed"
    if drops_labels or has_unsupported_head(stored.get("model_type"), declared):
        caveats.append(
            f"The checkpoint is a {stored['architectures'][0]}, and its head is left out: this "
            "artifact does not give what it was trained to give"
        )
    return caveats, [*model.notes, *_file_notes(recipe, source, model), *unknown_key_notes(unknown)]


def unknown_key_notes(by_file: Mapping[str, list[str]]) -> list[str]:
    return [
        f"{file} has {listing(keys, 10)}, which rbln does not know and ignores; `rbln verify` "
        "shows whether the answers still match"
        for file, keys in by_file.items()
        if keys
    ]


def _check_generation(
    recipe: Recipe, source: Source, stored: Mapping[str, object], has_beams: bool
) -> None:
    file = generation_config.FILE if source.has(generation_config.FILE) else "config.json"
    for key in generation_config.in_use(stored, generation_config.unsupported(has_beams)):
        raise unsupported(source.name, file, key)
    is_greedy = recipe.generation and recipe.generation.temperature == 0
    if stored.get("do_sample") and not is_greedy:
        for key in generation_config.in_use(stored, generation_config.UNSUPPORTED_IN_SAMPLING):
            raise RecipeError(
                f"{source.name} samples with {key}, which is not supported; set the recipe's "
                f"generation.temperature to 0, or compile a copy whose {file} lacks it"
            )


def _check_adapter_beside(recipe: Recipe, source: Source) -> None:
    """transformers applies an adapter that lies in a model's own folder."""
    is_local = source.folder.commit is None
    place = str(source.path) if is_local or recipe.subfolder else source.name
    is_listed = any(adapter.path == place for adapter in recipe.adapters.values())
    if source.has(lora.CONFIG) and not is_listed:
        raise RecipeError(
            f"{source.name} holds an adapter ({lora.CONFIG}) beside its weights, which "
            f"transformers would apply; add 'adapters: {{tuned: {place}}}' to the recipe. Then run "
            "with --adapter tuned, or without it if the weights already have it merged in"
        )


def _cache_caveats(source: Source, model: TorchModel) -> Iterator[str]:
    """Another client may have downloaded only the files that it needed."""
    wanted = [generation_config.FILE, chat_format.TEMPLATE] if model.decoder else []
    if model.embedding:
        wanted.append(sentence_transformers.MODULES)
    if source.has(sentence_transformers.MODULES):
        wanted += [sentence_transformers.GENERAL, "sentence_bert_config.json"]
    if model.decoder or model.text:
        wanted.append(chat_format.TOKENS)
        if not any(map(source.has, TOKENIZER_FILES)):
            wanted.append("tokenizer.json")
    if model.vision:
        wanted += [processor_config.IMAGE_FILE, processor_config.PROCESSOR_FILE]
    if model.vision and model.decoder:
        wanted.append("chat_template.json")
    if absent := list(filter(source.folder.may_be_uncached, wanted)):
        yield (
            f"It was compiled offline from a download cache that lacks {listing(absent, 10)}; if "
            f"{source.name} has any of them, answers may be wrong, so compile it again "
            "online, with --force"
        )


def _file_notes(recipe: Recipe, source: Source, model: TorchModel) -> Iterator[str]:
    if source.has(sentence_transformers.MODULES) and not (
        model.embedding or recipe.task or source.family.task == "rerank"
    ):
        advice = "to embed with it, set the recipe's task to embed"
        try:
            sentence_transformers.read(source, needs_pooling=True, recipe_has_pooling=False)
        except RecipeError:
            advice = "the steps in them are not supported, so use that library for what they give"
        yield (
            f"{source.name} has sentence-transformers' files, and its task here is "
            f"{source.family.task}; {advice}"
        )
    if source.has("custom_generate/generate.py"):
        yield f"{source.name} has a custom_generate/generate.py, which is never run"
    if model.vision and not processor_config.stored_image_settings(source):
        yield f"{source.name} has no {processor_config.IMAGE_FILE}; its family's defaults are used"
    has_templates = source.json(chat_format.TOKENS).get("chat_template") or any(
        name.startswith("additional_chat_templates/") for name in source.names
    )
    if model.decoder and has_templates and not chat_format.read(source, False).template:
        yield f"None of {source.name}'s chat templates is called 'default', so none is used"
