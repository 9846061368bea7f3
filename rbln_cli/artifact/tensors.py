"""safetensors files, viewed in place and written as a stream.

The safetensors package copies what it reads into numpy, knows no bfloat16 there, and writes only
what is already in memory. Here a bfloat16 tensor is an array of uint16.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rbln_cli import lfs
from rbln_cli.graph import Offset
from rbln_cli.platform import Buffer, map_file

Array = NDArray[Any]

ALIGNMENT = 64  # a cache line, and the widest vector
BFLOAT16 = np.dtype(np.uint16)
FLOAT8 = np.dtype([("e4m3", np.uint8)])  # only a checkpoint holds these
_METADATA = "__metadata__"
_DTYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": BFLOAT16,
    "F8_E4M3": FLOAT8,
    "I64": np.dtype(np.int64),
    "I32": np.dtype(np.int32),
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
    "BOOL": np.dtype(np.bool_),
}


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[Offset]
    data_offsets: tuple[Offset, Offset]


def _header(buffer: Buffer) -> tuple[dict[str, msgspec.Raw], int]:
    start = 8 + int.from_bytes(buffer[:8], "little")
    if start > min(len(buffer), 100_000_000):
        if buffer[: len(lfs.POINTER)] == lfs.POINTER:
            raise ValueError("it is a Git LFS pointer")
        raise ValueError("it is cut short or not safetensors")
    header = msgspec.json.decode(buffer[8:start], type=dict[str, msgspec.Raw])
    return header, start


def read_metadata(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        header, _ = _header(map_file(file.fileno()))
    return msgspec.json.decode(header.get(_METADATA, b"null"), type=dict[str, str] | None) or {}


def tensor_names(path: Path) -> list[str]:
    with path.open("rb") as file:
        return [name for name in _header(map_file(file.fileno()))[0] if name != _METADATA]


def view_tensors(buffer: Buffer) -> dict[str, Array]:
    """Read-only views of a file's tensors. Raises ValueError if it is damaged."""
    header, start = _header(buffer)
    header.pop(_METADATA, None)
    tensors = {}
    for name, raw in header.items():
        entry = msgspec.json.decode(raw, type=_Entry)
        if entry.dtype not in _DTYPES:
            raise ValueError(f"{name} is {entry.dtype}, which is not supported")
        dtype, count = _DTYPES[entry.dtype], math.prod(entry.shape)
        begin, end = entry.data_offsets
        if end - begin != count * dtype.itemsize or start + end > len(buffer):
            raise ValueError(f"it is cut short or damaged at {name}")
        tensors[name] = np.frombuffer(buffer, dtype, count, start + begin).reshape(entry.shape)
    return tensors


def open_tensors(path: Path) -> dict[str, Array]:
    """A safetensors file, or a PyTorch one that holds nothing but tensors."""
    if path.suffix == ".safetensors":
        with path.open("rb") as file:
            return view_tensors(map_file(file.fileno()))
    import zipfile

    import torch

    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {
            name: (t.view(torch.uint16) if t.dtype == torch.bfloat16 else t).detach().numpy()
            for name, t in state.items()
        }
    except Exception as error:  # torch.load raises whatever its parsers do
        raise ValueError("it is damaged, or holds more than tensors") from error


def is_float(tensor: Array) -> bool:
    return tensor.dtype == BFLOAT16 or tensor.dtype.kind == "f"


def to_float32(tensor: Array) -> NDArray[np.float32]:
    if tensor.dtype == BFLOAT16:
        return np.left_shift(tensor, 16, dtype=np.uint32).view(np.float32)
    return np.asarray(tensor, np.float32)


def to_bfloat16(tensor: Array) -> NDArray[np.uint16]:
    """Rounds to nearest, ties to even."""
    if tensor.dtype == BFLOAT16:
        return tensor
    bits = to_float32(tensor).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


@dataclass(frozen=True)
class Planned:
    """A tensor whose bytes are made only when it is written."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[Array]]

    @classmethod
    def of(cls, tensor: Array) -> "Planned":
        return cls(tensor.dtype, tensor.shape, lambda: [tensor])

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def serialize(tensors: dict[str, Planned]) -> Iterator[bytes | memoryview]:
    # The format allows no gaps, so tensors that would misalign the next one go last.
    order = sorted(tensors, key=lambda name: tensors[name].size_bytes % ALIGNMENT != 0)
    names = {dtype: name for name, dtype in _DTYPES.items()}
    header, offset = {}, 0
    for name in order:
        tensor = tensors[name]
        span = (offset, offset + tensor.size_bytes)
        offset += tensor.size_bytes
        header[name] = {"dtype": names[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    yield len(text).to_bytes(8, "little") + text
    for name in order:
        written = 0
        for piece in tensors[name].pieces():
            written += piece.nbytes
            yield np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
        assert written == tensors[name].size_bytes, name
