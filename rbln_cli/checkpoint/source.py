"""Finds the files that a compile reads: the checkpoint's and the adapters'."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from rbln_cli import lfs
from rbln_cli.artifact import lora
from rbln_cli.checkpoint import peft
from rbln_cli.checkpoint.files import TextFiles
from rbln_cli.errors import RecipeError
from rbln_cli.hub import client as hub
from rbln_cli.models import Family, find_family
from rbln_cli.progress import SILENT, Progress
from rbln_cli.recipe.schema import Recipe

# Without a tokenizer.json, transformers converts whichever of these is present.
_OTHER_VOCABULARIES = ("spiece.model", "sentencepiece.bpe.model", "tekken.json", "tiktoken.model")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
TOKENIZER_FILES = (*_VOCABULARIES, *_OTHER_VOCABULARIES)
# sentence-transformers takes the first of these that is present.
SENTENCE_CONFIGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_SETTINGS_FILES = {
    *("config.json", "generation_config.json", "custom_generate/generate.py", lora.CONFIG),
    *("merges.txt", *TOKENIZER_FILES, *peft.PROMPT_FILES),
    *("modules.json", "config_sentence_transformers.json", *SENTENCE_CONFIGS),
}
# The settings of sentence-transformers' steps, and templates under other names.
_OTHER_SETTINGS = (
    r"(\d+_[^/]*|[^/]*(pool|normal)[^/]*)/config\.json|additional_chat_templates/[^/]+"
)
# In the order in which transformers prefers them.
_WEIGHT_FILES = (
    r"model\.safetensors",
    r"model((\.safetensors)?-\d+-of-\d+\.safetensors|\.safetensors\.index\.json)",
    r"pytorch_model\.bin",
    r"pytorch_model(-\d+-of-\d+\.bin|\.bin\.index\.json)",
)


class Source(TextFiles):
    """A checkpoint whose files are in a local folder."""

    def __init__(
        self,
        name: str,
        folder: hub.Folder,
        task: str | None = None,
        listing: hub.Listing | None = None,
    ) -> None:
        """`task` defaults to that of the declared class. `listing` is needed to fetch weights."""
        super().__init__(folder.path, folder.names)
        self.name = name
        self.folder = folder
        self.task = task
        self.listing = listing

    @property
    def weight_files(self) -> list[str]:
        return _weight_files(self.folder.names)

    def weights_bytes(self) -> int:
        """Before they are fetched."""
        assert self.listing
        return self.listing.size_bytes(_weight_files(self.listing.names))

    @cached_property
    def family(self) -> Family:
        if not self.has("config.json"):
            if self.has("modules.json") and not self.has(lora.CONFIG):
                raise RecipeError(
                    f"{self.name} has no config.json at its top; load it with "
                    "sentence-transformers and save it again, which moves the model there"
                )
            raise RecipeError(
                f"{self.name} has no config.json; 'model' takes a transformers checkpoint, as "
                "save_pretrained writes it (an adapter goes under 'adapters')"
            )
        config = self.json("config.json")
        return find_family(config.get("model_type"), config.get("architectures"), self.task)

    def check_family(self) -> None:
        """Refuses a config.json that is missing, or whose model is not supported."""
        _ = self.family

    @property
    def architecture(self) -> str:
        return self.family.architecture

    def config(self) -> Any:
        """transformers' reading of config.json, with its defaults filled in."""
        from transformers import CONFIG_MAPPING

        self.check_family()
        raw = self.json("config.json")
        if raw["model_type"] == "mistral" and "layer_types" in raw:
            raw["model_type"] = "ministral"  # AutoConfig does the same
        try:
            return CONFIG_MAPPING[raw["model_type"]].from_dict(raw)
        except Exception as error:  # its validators raise many kinds
            raise RecipeError(f"transformers refuses {self.path}/config.json: {error}") from None


def _weight_files(names: list[str]) -> list[str]:
    matches = ([name for name in names if re.fullmatch(kind, name)] for kind in _WEIGHT_FILES)
    return next(filter(None, matches), [])


def _location(recipe: Recipe, name: str, **fields: Any) -> hub.Location:
    return hub.Location(
        name,
        cache_dir=recipe.cache_dir,
        force_download=bool(recipe.force_download),
        local_files_only=bool(recipe.local_files_only),
        **fields,
    )


def find_source(recipe: Recipe, progress: Progress = SILENT) -> Source:
    """Lists the checkpoint's files, and fetches its settings and tokenizer but not its weights."""
    location = _location(recipe, recipe.model, revision=recipe.revision, subfolder=recipe.subfolder)
    listing = hub.list_files(location, progress)
    unneeded = _OTHER_VOCABULARIES if "tokenizer.json" in listing.names else ()
    names = [name for name in listing.names if _is_settings(name) and name not in unneeded]
    return Source(recipe.model, _download(listing, names, progress), recipe.task, listing)


def fetch_weights(source: Source, progress: Progress = SILENT) -> Source:
    """The same checkpoint, at the same commit, with its weight files too."""
    assert source.listing
    weights = _weight_files(source.listing.names)
    if isinstance(source.listing, hub.Repository):
        source.listing.announce(weights, progress)
    names = source.folder.names + weights
    return Source(source.name, _download(source.listing, names, progress), source.task)


def _is_settings(name: str) -> bool:
    return name in _SETTINGS_FILES or bool(re.fullmatch(_OTHER_SETTINGS, name, re.IGNORECASE))


def _download(listing: hub.Listing, names: list[str], progress: Progress) -> hub.Folder:
    folder = listing.download(names, progress)
    unread = "tokenizer.model" if "tokenizer.json" in names else None
    lfs.refuse_pointers((folder.path / name for name in names if name != unread), RecipeError)
    return folder


def find_adapters(recipe: Recipe, progress: Progress = SILENT) -> dict[str, Path]:
    return {
        name: peft.fetch_adapter(_location(recipe, adapter.path), progress)
        for name, adapter in recipe.adapters.items()
    }
