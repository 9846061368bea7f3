"""A checkpoint's tensors under our names, mapped from their files and checked against the model."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from rbln_cli.artifact.manifest import our_name
from rbln_cli.artifact.tensors import BFLOAT16, Array, is_float, open_tensors
from rbln_cli.errors import RecipeError, listing

if TYPE_CHECKING:
    from rbln_cli.checkpoint.source import Source
    from rbln_cli.models.family import TorchModel

_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def float_format(tensor: Array) -> str:
    return {BFLOAT16: "bfloat16", np.dtype(np.float16): "float16"}.get(tensor.dtype, "float32")


class CheckpointTensors:
    def __init__(self, source: Source, prefixes: dict[str, str]) -> None:
        self.name = source.name
        self.tensors: dict[str, Array] = {}
        self._their_names: dict[str, str] = {}
        for file in _shards(source):
            try:
                found = open_tensors(source.path / file)
            except (OSError, ValueError) as error:
                raise RecipeError(
                    f"cannot read {source.path / file}: {error}; download or save it again"
                ) from None
            for theirs, tensor in found.items():
                ours = our_name(theirs, prefixes) or theirs
                for old, new in _OLD_NORM_NAMES.items():
                    ours = ours.replace(old, new)
                if ours in self.tensors:
                    raise RecipeError(
                        f"{self.name} holds one tensor twice, as {self._their_names[ours]} and "
                        f"{theirs}; save it again into an empty folder"
                    )
                self.tensors[ours], self._their_names[ours] = tensor, theirs

    @property
    def dtype(self) -> str:
        return float_format(max(self.tensors.values(), key=lambda tensor: tensor.size))

    def fit(self, model: TorchModel, untied: Callable[[], TorchModel]) -> TorchModel:
        """Checks every tensor. Returns the model, or the one with its own head if it needs that."""
        self._fill_in(model)
        if model.tie and not self._tie_head(*model.tie):
            model = untied()
        self._check(model)
        return model

    def _fill_in(self, model: TorchModel) -> None:
        for name, tensor in model.named_parameters():
            if name in model.copies and name not in self.tensors:
                if not model.copies[name]:
                    self.tensors[name] = np.zeros(tensor.shape, np.float32)
                elif found := [other for other in model.copies[name] if other in self.tensors]:
                    self.tensors[name] = self.tensors[found[0]]

    def _tie_head(self, head_name: str, table_name: str) -> bool:
        """Drops a head that repeats the embedding table. Like transformers, keeps one that differs,
        whatever the config says, and then returns False."""
        if (head := self.tensors.get(head_name)) is not None:
            table = self.tensors.setdefault(table_name, head)
            pieces = (slice(start, start + 4096) for start in range(0, len(head), 4096))
            if head.shape != table.shape or not all(
                np.array_equal(head[p], table[p]) for p in pieces
            ):
                return False
            del self.tensors[head_name]
        return True

    def _check(self, model: TorchModel) -> None:
        needed = {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}
        unused = [name for name in self.tensors if name not in needed]
        unused = [
            self._their_names[name] for name in unused if not re.fullmatch(model.unused, name)
        ]
        missing = [self._spell(name, model) for name in needed if name not in self.tensors]
        faults = [f"lacks {listing(missing)}"] if missing else []
        faults += (
            [f"holds tensors that the model does not use: {listing(unused)}"] if unused else []
        )
        if faults:
            raise RecipeError(
                f"{self.name} {', and '.join(faults)}; check that its config.json and weights "
                "belong together"
            )
        for name, shape in needed.items():
            tensor = self.tensors[name]
            if _squeezed(tensor.shape) != _squeezed(shape) or not is_float(tensor):
                raise RecipeError(
                    f"{self.name} has {self._their_names.get(name, name)} as {tensor.dtype} "
                    f"{list(tensor.shape)}, and its config.json calls for floats of {list(shape)}"
                )
            self.tensors[name] = tensor.reshape(shape)

    def _spell(self, name: str, model: TorchModel) -> str:
        """A missing tensor's name, in the style of this checkpoint's others."""
        if name.endswith(".lm_head.weight"):
            return "lm_head.weight"
        starts = (ours for ours in model.prefixes.values() if name.startswith(ours))
        start = max(starts, key=len, default="")
        for ours, theirs in self._their_names.items():
            rest = ours.removeprefix(start)
            if ours.startswith(start) and theirs.endswith(rest) and "lm_head" not in ours:
                return theirs.removesuffix(rest) + name.removeprefix(start)
        return name


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Some tokens and tables are saved with a batch axis."""
    return _squeezed(shape[1:]) if shape[:1] == (1,) else shape


def _shards(source: Source) -> list[str]:
    files = source.weight_files
    if not files:
        raise RecipeError(
            f"{source.name} has no weights: it needs model.safetensors or pytorch_model.bin, "
            "whole or in shards"
        )
    named = source.json("config.json").get("transformers_weights")
    if named and named not in files:
        raise RecipeError(
            f"{source.name}'s config.json names its weights with transformers_weights, which is "
            "not supported; load it with transformers and save it again into an empty folder"
        )
    index = next((name for name in files if name.endswith(".json")), None)
    if index is None:
        return files
    shards = sorted(set(source.json(index).get("weight_map", {}).values()))
    if absent := [name for name in shards if name not in files]:
        raise RecipeError(f"{source.name} lacks {listing(absent)}, which {index} lists")
    return shards
