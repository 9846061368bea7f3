"""Finds the files that a compile reads: the checkpoint's and the adapters'."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rbln_cli import lfs
from rbln_cli.artifact import lora
from rbln_cli.errors import RecipeError
from rbln_cli.hub import client as hub
from rbln_cli.models import Family, find_family
from rbln_cli.progress import SILENT, Progress
from rbln_cli.recipe.schema import Recipe
from rbln_cli.textfile import read_json, read_text

MAX_FILE_CHARACTERS = 1 << 28
# Without a tokenizer.json, transformers converts whichever of these there is.
_OTHER_VOCABULARIES = ("spiece.model", "sentencepiece.bpe.model", "tekken.json", "tiktoken.model")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
TOKENIZER_FILES = (*_VOCABULARIES, *_OTHER_VOCABULARIES)
# sentence-transformers takes the first of these that there is.
SENTENCE_CONFIGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    *TOKENIZER_FILES,
    "modules.json",
    *SENTENCE_CONFIGS,
    "config_sentence_transformers.json",
    lora.CONFIG,
    "custom_generate/generate.py",
)
# The settings of sentence-transformers' steps, and templates under other names.
_OTHER_SETTINGS = (
    r"(\d+_[^/]*|[^/]*(pool|normal)[^/]*)/config\.json|additional_chat_templates/[^/]+"
)
# In the order in which transformers prefers them.
_WEIGHT_FILES = (
    r"model\.safetensors",
    r"model(-\d+-of-\d+\.safetensors|\.safetensors\.index\.json)",
    r"pytorch_model\.bin",
    r"pytorch_model(-\d+-of-\d+\.bin|\.bin\.index\.json)",
)


@dataclass
class Source:
    """A checkpoint in a local folder."""

    name: str
    folder: hub.Folder
    task: str | None = None  # by default, that of the class it declares

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def weight_files(self) -> list[str]:
        return _weight_files(self.folder.names)

    def has(self, name: str) -> bool:
        return name in self.folder.names

    def text(self, name: str) -> str:
        return read_text(self.path / name, MAX_FILE_CHARACTERS, RecipeError)

    def json(self, name: str) -> dict[str, Any]:
        """An absent file is an empty one."""
        return (
            read_json(self.path / name, MAX_FILE_CHARACTERS, RecipeError) if self.has(name) else {}
        )

    @cached_property
    def family(self) -> Family:
        if not self.has("config.json") and self.has("modules.json") and not self.has(lora.CONFIG):
            raise RecipeError(
                f"{self.name} has no config.json at its top; load it with sentence-transformers "
                "and save it again, which moves the model there"
            )
        if not self.has("config.json"):
            raise RecipeError(
                f"{self.name} has no config.json; 'model' takes a transformers checkpoint, as "
                "save_pretrained writes it (an adapter goes under 'adapters')"
            )
        config = self.json("config.json")
        return find_family(config.get("model_type"), config.get("architectures"), self.task)

    @property
    def architecture(self) -> str:
        return self.family.architecture

    def config(self) -> Any:
        """transformers' reading of config.json, with its defaults filled in."""
        from transformers import CONFIG_MAPPING

        assert self.architecture
        raw = self.json("config.json")
        if raw["model_type"] == "mistral" and "layer_types" in raw:
            raw["model_type"] = "ministral"  # as AutoConfig has it
        try:
            return CONFIG_MAPPING[raw["model_type"]].from_dict(raw)
        except Exception as error:  # its validators raise many kinds
            raise RecipeError(f"transformers refuses {self.path}/config.json: {error}") from None


def _weight_files(names: list[str]) -> list[str]:
    matches = ([name for name in names if re.fullmatch(kind, name)] for kind in _WEIGHT_FILES)
    return next(filter(None, matches), [])


def _location(recipe: Recipe, name: str, **own: Any) -> hub.Location:
    return hub.Location(
        name,
        cache_dir=recipe.cache_dir,
        force_download=bool(recipe.force_download),
        local_files_only=bool(recipe.local_files_only),
        **own,
    )


def find_source(recipe: Recipe, weights: bool, progress: Progress = SILENT) -> Source:
    def choose(names: list[str]) -> list[str]:
        spare = _OTHER_VOCABULARIES if "tokenizer.json" in names else ()
        settings = [
            name
            for name in names
            if (name in _SETTINGS_FILES and name not in spare)
            or re.fullmatch(_OTHER_SETTINGS, name, re.IGNORECASE)
        ]
        return settings + _weight_files(names) if weights else settings

    location = _location(recipe, recipe.model, revision=recipe.revision, subfolder=recipe.subfolder)
    folder = hub.fetch(location, choose, progress)
    # Beside a tokenizer.json, a tokenizer.model is not read.
    unread = ["tokenizer.model"] if "tokenizer.json" in folder.names else []
    lfs.refuse_pointers((folder.path / n for n in folder.names if n not in unread), RecipeError)
    return Source(recipe.model, folder, recipe.task)


def find_adapters(recipe: Recipe, progress: Progress = SILENT) -> dict[str, Path]:
    return {
        name: lora.fetch_adapter(_location(recipe, adapter.path), progress)
        for name, adapter in recipe.adapters.items()
    }
