"""A GGUF file's header: its metadata, and where its tensors are.

The gguf package's reader needs the whole file, and makes several arrays for each token of a
vocabulary. This one reads a stream, so a file on the hub is judged before it is downloaded.
"""

import math
import struct
from typing import Any, BinaryIO, NamedTuple

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from rbln_cli import lfs
from rbln_cli.units import round_up

MAX_BYTES = 128 << 20  # the largest vocabularies take about 15 MB
MAX_ITEMS = 1 << 22  # in one array, or of keys or tensors
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # in numpy's order, which is the reverse of the file's
    type: GGMLQuantizationType
    start: int  # in the file

    @property
    def byte_shape(self) -> tuple[int, ...]:
        block, block_bytes = GGML_QUANT_SIZES[self.type]
        return (*self.shape[:-1], self.shape[-1] // block * block_bytes)

    @property
    def end(self) -> int:
        return self.start + math.prod(self.byte_shape)


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


class _Reader:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.position = stream, 0

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > MAX_BYTES:
            raise ValueError(f"its header is past the limit of {MAX_BYTES >> 20} MB")
        if len(content := self._stream.read(count)) < count:
            raise ValueError("it is cut short in its header")
        return content

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code)))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self) -> int:
        if (count := self.number("Q")) > MAX_ITEMS:
            raise ValueError(f"its header lists {count:,} items, past the limit of {MAX_ITEMS:,}")
        return count

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        return self._values(self.number("I"), self.count())

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"its header has a value of the unknown type {kind}")
        return list(self.numbers(_SCALARS[kind], count))


def read_header(stream: BinaryIO) -> Header:
    """Raises ValueError with what is wrong with the file."""
    reader = _Reader(stream)
    if (magic := reader.take(4)) != b"GGUF":
        raise ValueError(
            "it is a Git LFS pointer" if lfs.POINTER.startswith(magic) else "it is not GGUF"
        )
    if (version := reader.number("I")) not in (2, 3):
        raise ValueError(f"it is GGUF version {version}, and little-endian 2 and 3 are supported")
    num_tensors, num_keys = reader.count(), reader.count()
    metadata = {reader.text(): reader.value() for _ in range(num_keys)}
    tensors = dict(_tensor_info(reader) for _ in range(num_tensors))
    alignment = metadata.get("general.alignment", 32)
    if (len(metadata), len(tensors)) != (num_keys, num_tensors):
        raise ValueError("its header has a name twice")
    if type(alignment) is not int or alignment < 1:
        raise ValueError("its general.alignment is not a positive whole number")
    offset = 0
    for name, tensor in tensors.items():  # as llama.cpp demands
        if tensor.start != offset:
            raise ValueError(f"its tensor {name!r:.80} does not start where the one before it ends")
        offset = round_up(tensor.end, alignment)
    data = round_up(reader.position, alignment)
    return Header(metadata, {n: t._replace(start=data + t.start) for n, t in tensors.items()})


def _tensor_info(reader: _Reader) -> tuple[str, TensorInfo]:
    name = reader.text()
    if not 1 <= (axes := reader.number("I")) <= 4:
        raise ValueError(f"its tensor {name!r:.80} has {axes} axes")
    shape, kind, offset = reader.numbers("Q", axes)[::-1], reader.number("I"), reader.number("Q")
    if kind not in GGML_QUANT_SIZES:
        raise ValueError(f"its tensor {name!r:.80} has the type {kind}, which gguf does not know")
    type = GGMLQuantizationType(kind)
    if 0 in shape or shape[-1] % GGML_QUANT_SIZES[type][0]:
        raise ValueError(f"its tensor {name!r:.80} is not whole blocks of {type.name}")
    return name, TensorInfo(shape, type, offset)
