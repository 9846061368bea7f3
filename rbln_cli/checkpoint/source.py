"""Finds the files that a compile reads: the checkpoint's and the adapters'."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any

from rbln_cli import errors, lfs
from rbln_cli.artifact import lora
from rbln_cli.artifact.tensors import Array, open_tensors
from rbln_cli.checkpoint import peft
from rbln_cli.checkpoint.files import TextFiles
from rbln_cli.checkpoint.quantized.layouts import (
    GPTQ_FILE,
    MODELOPT_FILE,
    Layout,
    declares_quantization,
    find_layout,
)
from rbln_cli.checkpoint.quantized.widen import widen
from rbln_cli.errors import RecipeError
from rbln_cli.hub import client as hub
from rbln_cli.models import ENCODERS, Family, find_family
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
    *(MODELOPT_FILE, GPTQ_FILE),
}
# The settings of sentence-transformers' steps, and templates under other names.
_OTHER_SETTINGS = (
    r"(\d+_[^/]*|[^/]*(pool|normal|dense)[^/]*)/config\.json|additional_chat_templates/[^/]+"
)
# In the order in which transformers prefers them.
_WEIGHT_FILES = (
    r"model\.safetensors",
    r"model((\.safetensors)?-\d+-of-\d+\.safetensors|\.safetensors\.index\.json)",
    r"pytorch_model\.bin",
    r"pytorch_model(-\d+-of-\d+\.bin|\.bin\.index\.json)",
)
_STEP_WEIGHTS = r"(\d+_[^/]*|[^/]*dense[^/]*)/(model\.safetensors|pytorch_model\.bin)"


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

    def with_folder(self, folder: hub.Folder) -> "Source":
        return Source(self.name, folder, self.task)

    @contextmanager
    def settings_folder(self) -> Iterator[Path]:
        """Where transformers can read its settings and its tokenizer."""
        yield self.path

    @property
    def weight_files(self) -> list[str]:
        return _weight_files((self.listing or self.folder).names)

    def count_weights(self) -> float:
        """Roughly, from the sizes of its files, before they are fetched."""
        assert self.listing
        config = self.json("config.json")
        each: float = 4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2
        if declares_quantization(self):
            each = 0.65
            with suppress(RecipeError):  # an NPU's compiler may know a layout that we do not
                each = 1.1 if self.layout and self.layout.bits == 8 else each
        return self.listing.size_bytes(self.weight_files) / each

    @cached_property
    def layout(self) -> Layout | None:
        """How it is quantized. Asking refuses a layout that only an NPU's compiler may know."""
        return find_layout(self, self.name)

    @cached_property
    def is_quantized(self) -> bool:
        return self.layout is not None

    def stored_tensors(self) -> dict[str, Any]:
        """By the checkpoint's names. One that is quantized is widened as it is read."""
        tensors = self.read_shards(self._checked_weight_files())
        return widen(tensors, self.layout, self.name) if self.layout else tensors

    def read_shards(self, files: list[str], folder: str = "") -> dict[str, Array]:
        """`files` are one model's, in `folder`, with their index if they have one."""
        tensors: dict[str, Array] = {}
        for file in self._indexed(files, folder):
            try:
                shard = open_tensors(self.path / file)
            except (OSError, ValueError) as error:
                raise RecipeError(
                    f"cannot read {self.path / file}: {error}; download or save it again"
                ) from None
            if twice := tensors.keys() & shard.keys():
                raise RecipeError(
                    f"{self.name} holds one tensor twice, as {min(twice)} in two files; save it "
                    "again into an empty folder"
                )
            tensors |= shard
        return tensors

    @property
    def components(self) -> list[str]:
        """A pipeline's models, each saved in a folder that is named after its role."""
        return []

    def _checked_weight_files(self) -> list[str]:
        files = self.weight_files
        if not files and self.folder.cached:
            raise RecipeError(
                f"the weights of {self.name} are not in the download cache, and the hub is out of "
                "reach or switched off; compile once with the network"
            )
        if not files:
            raise RecipeError(
                f"{self.name} has no weights: it needs model.safetensors or pytorch_model.bin, "
                "whole or in shards"
            )
        named = self.json("config.json").get("transformers_weights")
        if named and named not in files:
            raise RecipeError(
                f"{self.name}'s config.json names its weights with transformers_weights, which is "
                "not supported; load it with transformers and save it again into an empty folder"
            )
        return files

    def _indexed(self, files: list[str], folder: str) -> list[str]:
        index = next((name for name in files if name.endswith(".json")), None)
        if index is None:
            return files
        listed = set(self.json(index).get("weight_map", {}).values())
        shards = sorted(f"{folder}/{name}".lstrip("/") for name in listed)
        if absent := [name for name in shards if name not in files]:
            raise RecipeError(f"{self.name} lacks {errors.listing(absent)}, which {index} lists")
        return shards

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
        find = partial(find_family, config.get("model_type"), config.get("architectures"))
        family = find(self.task)
        if self.task:
            return family
        if family.task == "classify" and family.model_type in ENCODERS and _has_one_label(config):
            return find("rerank")
        # Old embedders still declare the class that they were trained from. A BERT keeps the task
        # that it has always had.
        if family.task == "fill-mask" and family.model_type != "bert" and self.is_embedder:
            return find("embed")
        return family

    @property
    def is_embedder(self) -> bool:
        """Whether sentence-transformers saved it, with a step that pools its rows."""
        return self.has("modules.json") and '.Pooling"' in self.text("modules.json")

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


def _has_one_label(config: dict[str, Any]) -> bool:
    labels = config.get("id2label")
    return (len(labels) if isinstance(labels, dict) else config.get("num_labels")) == 1


def _step_weights(names: list[str]) -> list[str]:
    """Those of sentence-transformers' steps, of one kind for each."""
    found = (name for name in sorted(names) if re.fullmatch(_STEP_WEIGHTS, name, re.IGNORECASE))
    return [next(files) for _, files in groupby(found, lambda name: name.partition("/")[0])]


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
    return open_source(
        _location(recipe, recipe.model, revision=recipe.revision, subfolder=recipe.subfolder),
        recipe.gguf_file,
        recipe.task,
        progress,
        recipe.variant,
    )


def open_source(
    location: hub.Location,
    gguf_file: str | None,
    task: str | None,
    progress: Progress,
    variant: str | None = None,
) -> Source:
    name, path = location.name, Path(location.name)
    if path.is_absolute() and is_gguf(name) and not path.is_dir():
        if not path.exists():
            raise hub.UnreachableError(f"{path} does not exist")
        location, gguf_file = hub.Location(str(path.parent)), path.name
    listing = hub.list_files(location, progress)
    if "model_index.json" in listing.names and not gguf_file:
        from rbln_cli.checkpoint.pipeline.source import PipelineSource, is_settings

        folder = _download(listing, list(filter(is_settings, listing.names)), progress)
        return PipelineSource(name, folder, task, listing, variant)
    if variant:
        raise RecipeError(f"variant is for a diffusers pipeline, and {name} is not one; remove it")
    if gguf_file := gguf_file or _only_gguf(name, listing.names):
        from rbln_cli.checkpoint.gguf.source import GgufSource

        return GgufSource(name, listing, gguf_file, task)
    unneeded = _OTHER_VOCABULARIES if "tokenizer.json" in listing.names else ()
    names = [name for name in listing.names if _is_settings(name) and name not in unneeded]
    return Source(name, _download(listing, names, progress), task, listing)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _only_gguf(model: str, names: list[str]) -> str | None:
    """The file to take, where there are no weights but GGUF's. A vision tower has its own."""
    files = [n for n in names if is_gguf(n) and not re.search(r"mmproj|-(?!00001)\d{5}-of-", n)]
    if _weight_files(names) or not files:
        return None
    if len(files) > 1:
        example = next((file for file in files if "q8_0" in file.lower()), files[0])
        raise RecipeError(
            f"{model} has several GGUF files: {errors.listing(files, 30)}; name one, as in "
            f"{model}/{example} for a command, or 'gguf_file: {example}' in a recipe"
        )
    return files[0]


def fetch_weights(source: Source, progress: Progress = SILENT) -> Source:
    """The same checkpoint, at the same commit, with its weight files too."""
    assert source.listing
    weights = source.weight_files
    if isinstance(source.listing, hub.Repository):
        source.listing.announce(weights, progress)
    steps = _step_weights(source.listing.names) if source.has("modules.json") else []
    names = source.folder.names + weights + steps
    return source.with_folder(_download(source.listing, names, progress))


def _is_settings(name: str) -> bool:
    return name in _SETTINGS_FILES or bool(re.fullmatch(_OTHER_SETTINGS, name, re.IGNORECASE))


def _download(listing: hub.Listing, names: list[str], progress: Progress) -> hub.Folder:
    folder = listing.download(names, progress)
    unread = "tokenizer.model" if "tokenizer.json" in names else None
    lfs.refuse_pointers((folder.path / name for name in names if name != unread), RecipeError)
    return folder


def find_adapters(recipe: Recipe, task: str, progress: Progress = SILENT) -> dict[str, Path]:
    """Each one's PEFT folder or, for a pipeline, its file."""
    found = {}
    for name, adapter in recipe.adapters.items():
        location = _location(recipe, adapter.path)
        if task == "text-to-image":
            from rbln_cli.checkpoint.pipeline.lora import fetch_lora

            found[name] = fetch_lora(location, adapter.weight_name, progress)
        elif adapter.weight_name:
            raise RecipeError(f"adapters.{name}.weight_name is for a pipeline's LoRA; remove it")
        else:
            found[name] = peft.fetch_adapter(location, progress)
    return found
