"""The small files that a run needs beside its graphs: tokenizer, template and settings.

Checkpoints keep each of these in one of several places. An artifact keeps each in one, where
transformers can read it too.
"""

import json
from typing import Any

from rbln_cli.artifact import chat_format
from rbln_cli.artifact.manifest import Vision
from rbln_cli.checkpoint.processor_config import stored_image_settings
from rbln_cli.checkpoint.source import TOKENIZER_FILES, Source
from rbln_cli.engine import generation_config
from rbln_cli.errors import RblnError, RecipeError
from rbln_cli.models.family import TorchModel
from rbln_cli.prompt.images import processors
from rbln_cli.prompt.template import ChatTemplate
from rbln_cli.prompt.tokenizer import make_escapable
from rbln_cli.recipe.schema import Recipe


def image_settings(source: Source, recipe: Recipe, vision: Vision) -> dict[str, Any]:
    stored = stored_image_settings(source)
    if grids := source.json("config.json").get("image_grid_pinpoints"):
        stored = {"image_grid_pinpoints": grids} | stored
    try:
        return processors.resolve_options(vision, stored, recipe.image or {})
    except ValueError as error:
        raise RecipeError(f"image: {error}") from None


def collect(source: Source, config: Any, recipe: Recipe, model: TorchModel) -> dict[str, str]:
    """Returns each file's text, by its name in the artifact."""
    vision = model.vision.spec if model.vision else None
    files = {
        "config.json": source.text("config.json"),
        "generation_config.json": _json(stored_generation_config(source, config)),
    }
    if vision:
        files["preprocessor_config.json"] = _json(image_settings(source, recipe, vision))
        processor = source.json("processor_config.json")
        processor.pop("image_processor", None)
        if processor:
            files["processor_config.json"] = _json(processor)
    if not (model.decoder or model.text):
        return files
    if any(source.has(name) for name in TOKENIZER_FILES):
        files |= tokenizer_files(source, vision)
    chat = chat_format.read(source, has_processor=bool(vision))
    templates = {chat_format.TEMPLATE: chat.template, chat_format.TOOL_TEMPLATE: chat.tool_template}
    for name, template in templates.items():
        if not template:
            break
        try:
            ChatTemplate(template, {})
        except ValueError as error:
            raise RecipeError(f"the chat template of {source.name} is broken: {error}") from None
        files[name] = template
    return files


def _json(content: Any) -> str:
    return json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False) + "\n"


def stored_generation_config(source: Source, config: Any) -> dict[str, Any]:
    stored = source.json(generation_config.FILE)
    if not source.has(generation_config.FILE):
        stored = generation_config.from_model_config(source.json("config.json"))
    keys = ["eos_token_id"]
    if config.is_encoder_decoder:
        keys.append("decoder_start_token_id")
    for key in keys:
        candidates = [getattr(part, key, None) for part in (config, config.get_text_config())]
        stored[key] = next((id for id in (stored.get(key), *candidates) if id is not None), None)
    return stored


def tokenizer_files(source: Source, vision: Vision | None = None) -> dict[str, str]:
    """A tokenizer class may rebuild parts of tokenizer.json, so we keep what it built."""
    from tokenizers import AddedToken
    from transformers import AutoTokenizer

    try:
        with source.settings_folder() as folder:
            tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
    except RblnError:
        raise
    except Exception as error:  # transformers raises whatever its parsers do
        raise RecipeError(f"cannot read the tokenizer of {source.name}: {error}") from None
    if backend.get_vocab_size(with_added_tokens=False) < 10:  # optimum-rbln saves such an empty one
        return {}
    backend.no_padding()
    backend.no_truncation()
    named = {k: str(v) for k, v in tokenizer.special_tokens_map.items() if not isinstance(v, list)}
    if vision:
        # Image tokens are marked special, so that a user's text cannot produce them.
        added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        for text in processors.control_tokens(vision, named):
            if text not in added:
                backend.add_special_tokens([AddedToken(text, normalized=False)])
            elif not added[text].special:
                added[text].special = True
                backend.add_special_tokens([added[text]])
    stored = source.json("tokenizer_config.json")
    stored.pop("chat_template", None)
    stored.pop("added_tokens_decoder", None)
    stored["truncation_side"] = tokenizer.truncation_side  # tokenizer.json may have set it
    stored["model_input_names"] = tokenizer.model_input_names  # its class may have
    return {
        "tokenizer.json": make_escapable(backend).to_str(),
        "tokenizer_config.json": _json(stored | named),
    }
