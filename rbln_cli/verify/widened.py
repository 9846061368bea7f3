"""Saves a quantized checkpoint as a plain one, with widened weights, for transformers to load."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rbln_cli.artifact.tensors import BFLOAT16, Array, Planned, serialize, to_bfloat16
from rbln_cli.checkpoint.lazy import Matrix, Stack
from rbln_cli.checkpoint.quantized.layouts import GPTQ_FILE, MODELOPT_FILE
from rbln_cli.checkpoint.source import Source
from rbln_cli.errors import RblnError

PIECE_ELEMENTS = 1 << 22
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def save_widened(source: Source, folder: Path, dtype: str) -> None:
    """`dtype` is the reference's."""
    stored = BFLOAT16 if dtype == "bfloat16" else np.dtype(np.float32)
    tensors = {
        name: Planned(stored, tensor.shape, partial(_pieces, tensor, stored))
        if isinstance(tensor, Matrix | Stack)
        else Planned.of(tensor)
        for name, tensor in source.stored_tensors().items()
    }
    config = source.json("config.json")
    for part in (config, config.get("text_config") or {}):
        for key in _QUANTIZATION_KEYS:
            part.pop(key, None)
    if source.is_quantized:  # so that the limits allow for rounding to any format
        config["dtype"] = config["torch_dtype"] = "float32"
    left_out = {"config.json", GPTQ_FILE, MODELOPT_FILE, *source.weight_files}
    try:
        with source.settings_folder() as settings:
            for name in {
                *source.names,
                *(path.name for path in settings.glob("*.json")),
            } - left_out:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes((settings / name).read_bytes())
        (folder / "config.json").write_text(json.dumps(config))
        with (folder / "model.safetensors").open("wb") as file:
            file.writelines(serialize(tensors))
    except OSError as error:
        raise RblnError(
            f"cannot save the widened weights in {folder}: {error.strerror}; free some space, or "
            "set TMPDIR to another disk"
        ) from None


def _pieces(tensor: Any, dtype: np.dtype[Any]) -> Iterator[Array]:
    for matrix in tensor if isinstance(tensor, Stack) else [tensor]:
        step = max(1, PIECE_ELEMENTS // matrix.shape[1])
        for first in range(0, len(matrix), step):
            rows = matrix[first : first + step]
            yield to_bfloat16(rows) if dtype == BFLOAT16 else rows
