"""A checkpoint in a local folder: its settings, its family and its tensors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from rbln_cli import errors
from rbln_cli.artifact import lora
from rbln_cli.artifact.tensors import Array
from rbln_cli.checkpoint.files import TextFiles, read_tensors
from rbln_cli.checkpoint.quantized.layouts import Layout, declares_quantization, find_layout
from rbln_cli.checkpoint.quantized.widen import widen
from rbln_cli.errors import RecipeError
from rbln_cli.hub import client as hub
from rbln_cli.models import ENCODERS, Family, find_family

# Without a tokenizer.json, transformers converts whichever of these is present.
OTHER_VOCABULARIES = ("spiece.model", "sentencepiece.bpe.model", "tekken.json", "tiktoken.model")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
TOKENIZER_FILES = (*_VOCABULARIES, *OTHER_VOCABULARIES)
# sentence-transformers takes the first of these that is present.
SENTENCE_CONFIGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
# In the order in which transformers prefers them.
_WEIGHT_FILES = (
    r"model\.safetensors",
    r"model((\.safetensors)?-\d+-of-\d+\.safetensors|\.safetensors\.index\.json)",
    r"pytorch_model\.bin",
    r"pytorch_model(-\d+-of-\d+\.bin|\.bin\.index\.json)",
)
_FOUR_BIT_BYTES, _EIGHT_BIT_BYTES = 0.65, 1.1  # of a quantized weight, with its scales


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
        return preferred_weight_files((self.listing or self.folder).names)

    def count_weights(self) -> float:
        """Roughly, from the sizes of its files, before they are fetched."""
        assert self.listing
        config = self.json("config.json")
        dtype = config.get("dtype") or config.get("torch_dtype")
        bytes_per_weight: float = 4 if dtype == "float32" else 2
        if declares_quantization(self):
            bytes_per_weight = _FOUR_BIT_BYTES
            with suppress(RecipeError):  # an NPU's compiler may know a layout that we do not
                if self.layout and self.layout.bits == 8:
                    bytes_per_weight = _EIGHT_BIT_BYTES
        return self.listing.size_bytes(self.weight_files) / bytes_per_weight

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
            shard = read_tensors(self.path / file)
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


def preferred_weight_files(names: list[str]) -> list[str]:
    matches = ([name for name in names if re.fullmatch(kind, name)] for kind in _WEIGHT_FILES)
    return next(filter(None, matches), [])


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")
