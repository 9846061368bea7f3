"""Brings the layouts in which checkpoints store experts to that of models/experts.py.

A layer's experts are saved one by one, or stacked with gate and up in one tensor. gpt-oss stacks
them with inputs first and interleaves gate and up, and is published in MXFP4. Nothing is copied:
an expert's matrix is made only when it is packed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rbln_cli.artifact.tensors import BFLOAT16, Array, to_bfloat16

_SEPARATE = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3"), "down": ("down_proj", "w2")}
_SUFFIXES, _ABSENT = ("_blocks", "_scales", "_bias"), np.empty(0)
# MXFP4: a block is 32 four-bit floats, low nibble first, and a power of two that they share.
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_FP4 = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], axis=1)  # by byte
_BLOCK_BYTES, _EXPONENT_BIAS = 16, 127


@dataclass(frozen=True)
class Stack:
    """Stands in for an array of [experts, ...], of which one expert is read at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    expert: Callable[[int], Array]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, expert: int) -> Array:
        return self.expert(expert)

    def __iter__(self) -> Iterator[Array]:
        return map(self.expert, range(self.shape[0]))

    def reshape(self, shape: tuple[int, ...]) -> Self:
        assert shape == self.shape
        return self


def is_mxfp4(config: Any) -> bool:
    settings = getattr(config, "quantization_config", None) or {}
    return config.model_type == "gpt_oss" and settings.get("quant_method") == "mxfp4"


def restack(tensors: dict[str, Any], path: str, shape: tuple[int, ...], is_gpt_oss: bool) -> None:
    """Replaces the stored tensors of the experts at `path`, whose gate should have this `shape`.
    Any that fit no layout are left as they are, for the check of all the tensors to report."""
    count, inner, hidden = shape
    for part, names in _SEPARATE.items():
        for name in names:
            _stack(tensors, f"{path}.{part}", [f"{path}.{e}.{name}.weight" for e in range(count)])
    halves = [slice(0, inner), slice(inner, None)]
    if is_gpt_oss:
        halves = [slice(0, None, 2), slice(1, None, 2)]
    fused = {
        "gate_up_proj": (
            (count, 2 * inner, hidden),
            dict(zip(("gate", "up"), halves, strict=True)),
        ),
        "down_proj": ((count, hidden, inner), {"down": slice(None)}),
    }
    for name, (expected, parts) in fused.items():
        stored = f"{path}.{name}"
        blocks, scales, biases = (tensors.get(stored + suffix, _ABSENT) for suffix in _SUFFIXES)
        if is_gpt_oss and _fits_mxfp4(blocks, scales, expected):
            del tensors[f"{stored}_blocks"], tensors[f"{stored}_scales"]
            for part, rows in parts.items():
                tensors[f"{path}.{part}"] = _from_mxfp4(blocks[:, rows], scales[:, rows])
        elif stored in tensors and tensors[stored].ndim == 3:
            matrices = tensors.pop(stored)
            if is_gpt_oss or matrices.shape != expected:  # Qwen3-VL-MoE too puts inputs first
                matrices = matrices.transpose(0, 2, 1)
            tensors |= {f"{path}.{part}": matrices[:, rows] for part, rows in parts.items()}
        if is_gpt_oss and biases.ndim == 2:
            del tensors[f"{stored}_bias"]
            tensors |= {f"{path}.{part}_bias": biases[:, rows] for part, rows in parts.items()}


def _stack(tensors: dict[str, Any], name: str, members: list[str]) -> None:
    if all(member in tensors for member in members):
        matrices = [tensors[member] for member in members]
        if len({(matrix.shape, matrix.dtype) for matrix in matrices}) == 1:
            for member in members:
                del tensors[member]
            shape = (len(matrices), *matrices[0].shape)
            tensors[name] = Stack(shape, matrices[0].dtype, matrices.__getitem__)


def _fits_mxfp4(blocks: Array, scales: Array, shape: tuple[int, ...]) -> bool:
    if not blocks.dtype == scales.dtype == np.uint8:
        return False
    in_blocks = (*shape[:2], shape[2] / (2 * _BLOCK_BYTES))
    return scales.shape == in_blocks and blocks.shape == (*in_blocks, _BLOCK_BYTES)


def _from_mxfp4(blocks: Array, scales: Array) -> Stack:
    """bfloat16 holds every such number exactly."""
    count, outputs, num_blocks = scales.shape

    @np.errstate(over="ignore")
    def expert(number: int) -> Array:
        numbers = _FP4_PAIRS[blocks[number]].reshape(outputs, num_blocks, -1)
        exponents = scales[number].astype(np.int32)[..., None] - _EXPONENT_BIAS
        return to_bfloat16(np.ldexp(numbers, exponents).reshape(outputs, -1))

    return Stack((count, outputs, 2 * _BLOCK_BYTES * num_blocks), BFLOAT16, expert)
