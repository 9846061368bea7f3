"""The arguments of the heavy ops, which the torch and Triton backends share."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: Tensor | None
    activation: str | None
    gated: bool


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
