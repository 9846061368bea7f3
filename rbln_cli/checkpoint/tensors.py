"""A checkpoint's tensors under our names, mapped from their files and checked against the model."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from rbln_cli.artifact.manifest import our_name
from rbln_cli.artifact.tensors import BFLOAT16, Array, is_float
from rbln_cli.checkpoint import experts
from rbln_cli.errors import RecipeError, listing

if TYPE_CHECKING:
    from rbln_cli.checkpoint.source import Source
    from rbln_cli.models.family import TorchModel

_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_OLD_NAMES[".block_sparse_moe."] = ".mlp."


def float_format(tensor: Array) -> str:
    return {BFLOAT16: "bfloat16", np.dtype(np.float16): "float16"}.get(tensor.dtype, "float32")


class CheckpointTensors:
    def __init__(self, source: Source, prefixes: dict[str, str]) -> None:
        self.name = source.name
        self.tensors: dict[str, Array] = {}
        self._stored_names: dict[str, str] = {}  # the checkpoint's name for each of ours
        self._is_quantized = source.is_quantized
        for stored_name, tensor in source.stored_tensors().items():
            name = our_name(stored_name, prefixes) or stored_name
            for old, new in _OLD_NAMES.items():
                name = name.replace(old, new)
            if name in self.tensors:
                raise RecipeError(
                    f"{self.name} holds one tensor twice, as {self._stored_names[name]} and "
                    f"{stored_name}; save it again into an empty folder"
                )
            self.tensors[name] = tensor
            self._stored_names[name] = stored_name

    @property
    def dtype(self) -> str:
        return self.dtype_of("")

    def dtype_of(self, start: str) -> str:
        """The dtype of the largest tensor whose name has this prefix."""
        tensors = (tensor for name, tensor in self.tensors.items() if name.startswith(start))
        return float_format(max(tensors, key=lambda tensor: tensor.size))

    def check_and_untie(self, model: TorchModel) -> None:
        """Checks every tensor against the model, and unties the model's head if it must."""
        parameters = dict(model.named_parameters())
        for name, parameter in parameters.items():
            if name.endswith(".experts.gate"):
                path, has_biases = name.removesuffix(".gate"), f"{name}_bias" in parameters
                experts.restack(self.tensors, path, tuple(parameter.shape), has_biases)
            if name in model.fallbacks and name not in self.tensors:
                if not model.fallbacks[name]:
                    self.tensors[name] = np.zeros(parameter.shape, np.float32)
                elif stored := [other for other in model.fallbacks[name] if other in self.tensors]:
                    self.tensors[name] = self.tensors[stored[0]]
        if model.tie and model.tie[0] in self.tensors:
            head_name, table_name = model.tie
            head = self.tensors[head_name]
            if _equal(head, self.tensors.setdefault(table_name, head)):
                del self.tensors[head_name]
            else:  # transformers too keeps a head that differs, whatever the config says
                model.untie_head()
        self._check(model)

    def _check(self, model: TorchModel) -> None:
        needed = {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}
        extra = [
            name for name in self.tensors if name not in needed and not self._is_zero_bias(name)
        ]
        errors = []
        if missing := [self._likely_name(n, model) for n in needed if n not in self.tensors]:
            errors.append(f"lacks {listing(missing)}")
        if unused := [
            self._stored_names.get(n, n) for n in extra if not re.fullmatch(model.unused, n)
        ]:
            errors.append(f"holds tensors that the model does not use: {listing(unused)}")
        if errors:
            raise RecipeError(
                f"{self.name} {', and '.join(errors)}; check that its config.json and weights "
                "belong together"
            )
        for name, shape in needed.items():
            tensor = self.tensors[name]
            if _squeezed(tensor.shape) != _squeezed(shape) or not is_float(tensor):
                raise RecipeError(
                    f"{self.name} has {self._stored_names.get(name, name)} as {tensor.dtype} "
                    f"{list(tensor.shape)}, and its config.json calls for floats of {list(shape)}"
                )
            self.tensors[name] = tensor.reshape(shape)

    def _is_zero_bias(self, name: str) -> bool:
        """GPTQ gives every linear a bias, of zeros if it had none."""
        is_bias = self._is_quantized and name.endswith(".bias")
        return is_bias and not np.asarray(self.tensors[name]).any()

    def _likely_name(self, name: str, model: TorchModel) -> str:
        """What this checkpoint would call a missing tensor, going by the names of its others."""
        if name.endswith(".lm_head.weight"):
            return "lm_head.weight"
        prefixes = (ours for ours in model.prefixes.values() if name.startswith(ours))
        prefix = max(prefixes, key=len, default="")
        for ours, stored in self._stored_names.items():
            rest = ours.removeprefix(prefix)
            if ours.startswith(prefix) and stored.endswith(rest) and "lm_head" not in ours:
                return stored.removesuffix(rest) + name.removeprefix(prefix)
        return name


def _equal(a: Array, b: Array) -> bool:
    """Compares a few rows at a time, to keep the temporary arrays small."""
    pieces = (slice(start, start + 4096) for start in range(0, len(a), 4096))
    return a.shape == b.shape and all(np.array_equal(a[rows], b[rows]) for rows in pieces)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Some class tokens and position tables are saved with a leading batch axis."""
    return _squeezed(shape[1:]) if shape[:1] == (1,) else shape
