"""The arguments of the heavy ops, which the torch and Triton backends share."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rbln_cli.artifact.packing import GROUP


@dataclass(frozen=True)
class Matrix:
    """A weight on the device, with a row for each output. Gate and up rows are interleaved.

    A quantized matrix stays bytes, with a scale for each group of inputs. It was quantized after a
    Hadamard rotation, so its inputs must be rotated too. With four bits, the first half of a group
    is in the low nibbles and the second half in the high ones.
    """

    values: Tensor  # [outputs, inputs padded to whole groups], or half as wide for int4
    scales: Tensor | None = None  # [outputs, groups]
    zero_point: int = 0
    hadamard: Tensor | None = None  # [GROUP, GROUP]
    input_factors: Tensor | None = None  # multiply the inputs before the rotation

    @property
    def compute_dtype(self) -> torch.dtype:
        return (self.values if self.scales is None else self.scales).dtype

    @property
    def pack_factor(self) -> int:
        """The number of weights in one element of `values`."""
        return 1 if self.scales is None else self.scales.shape[1] * GROUP // self.values.shape[1]

    def rows(self, index: slice | Tensor) -> "Matrix":
        scales = None if self.scales is None else self.scales[index]
        return replace(self, values=self.values[index], scales=scales)


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: Tensor | None
    activation: str | None
    gated: bool


@dataclass(frozen=True)
class LinearStack:
    """One linear for each expert, end to end. Each is padded from `outputs` to `stride` rows."""

    matrix: Matrix
    bias: Tensor | None  # [experts * stride]
    outputs: int
    stride: int

    def linear(self, expert: int) -> Linear:
        rows = slice(expert * self.stride, (expert + 1) * self.stride)
        bias = None if self.bias is None else self.bias[rows]
        return Linear(self.matrix.rows(rows), bias, None, False)


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None  # a layer norm has one, and an RMS norm has none
    eps: float
    offset: float  # added to the weight


@dataclass(frozen=True)
class Attention:
    head_dim: int
    scale: float
    softcap: float | None
    dtype: torch.dtype  # of the products
    sinks: Tensor | None = None  # [heads]
    bias: Tensor | None = None  # as `ops.relative_bias` takes it, where a key's position is its row


@dataclass(frozen=True)
class AttentionMetadata:
    """The keys that each row of a step attends to, and where they are. Tensors are on the device.

    A tile is consecutive rows that are computed together. They share a block table.
    """

    begins: Tensor  # [rows]: the first key position
    ends: Tensor  # [rows]: one past the last
    tiles: Tensor  # [tiles, 3]: the first row, the number of rows, and the sequence
    tile_rows: int  # the rows in the largest tile
    max_seq_len: int  # no end is past this
    block_tables: Tensor | None = None  # [sequences, blocks]; if None, a key's position is its row
    block_size: int = 1


@dataclass(frozen=True)
class Segments:
    """Each sequence's rows in a step, and the slots of its recurrent states."""

    # [sequences, 4]: the first row, the number of rows, the slot to read (negative for zeros), and
    # the slot to write
    table: Tensor
    max_rows: int  # of one sequence


@dataclass(frozen=True)
class GatedDelta:
    key_heads: int
    states: Tensor  # [slots, heads, key_dim, at least a value head's width]
