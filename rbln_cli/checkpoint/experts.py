"""Brings the layouts in which checkpoints store experts to that of models/experts.py.

A layer's experts are saved one by one, or stacked with gate and up in one tensor. gpt-oss stacks
them with inputs first and interleaves gate and up, and is published in MXFP4. Nothing is copied:
an expert's matrix is made only when it is packed.
"""

from typing import Any

import numpy as np

from rbln_cli.artifact.tensors import BFLOAT16, Array, to_bfloat16
from rbln_cli.checkpoint.lazy import Stack
from rbln_cli.checkpoint.quantized.numbers import EXPONENT_BIAS, FP4_PAIRS

_SEPARATE = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3"), "down": ("down_proj", "w2")}
_SUFFIXES, _ABSENT = ("_blocks", "_scales", "_bias"), np.empty(0)
# MXFP4: a block is 32 four-bit floats, and a power of two that they share.
_BLOCK_BYTES = 16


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
            biases = np.asarray(biases)  # those of a GGUF file are lazy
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
        numbers = FP4_PAIRS[blocks[number]].reshape(outputs, num_blocks, -1)
        exponents = scales[number].astype(np.int32)[..., None] - EXPONENT_BIAS
        return to_bfloat16(np.ldexp(numbers, exponents).reshape(outputs, -1))

    return Stack((count, outputs, 2 * _BLOCK_BYTES * num_blocks), BFLOAT16, expert)
