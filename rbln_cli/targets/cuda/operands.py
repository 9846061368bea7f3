"""What the heavy ops work on, and what a way of computing them must provide."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from rbln_cli.artifact.packing import GROUP


@dataclass(frozen=True)
class Matrix:
    """A weight, a row for each output. A gate's row and its up's are neighbours.

    Quantized rows stay bytes, a group of inputs at a time, to be multiplied by turned inputs. With
    four bits, a group's first half is in the low nibbles and its second in the high.
    """

    values: Tensor  # [outputs, inputs padded to whole groups], or half as wide
    scales: Tensor | None = None  # [outputs, groups]
    zero: int = 0  # the code of a weight of 0
    turn: Tensor | None = None  # [GROUP, GROUP]
    input_factors: Tensor | None = None

    @property
    def compute_dtype(self) -> torch.dtype:
        return (self.values if self.scales is None else self.scales).dtype

    @property
    def planes(self) -> int:
        """How many weights share an element."""
        return 1 if self.scales is None else self.scales.shape[1] * GROUP // self.values.shape[1]


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: Tensor | None
    activation: str | None
    gated: bool


@dataclass(frozen=True)
class Sight:
    """Which keys each row sees, and where they lie. It is all on the device."""

    begins: Tensor  # [rows]
    ends: Tensor
    tiles: Tensor  # [tiles, 3]: the first row, the count and the sequence of rows read together
    tile_rows: int  # the largest count
    reach: int  # no end is past this
    tables: Tensor | None = None  # [sequences, blocks]; without them, a key's position is its row
    block_size: int = 1


@dataclass(frozen=True)
class Heads:
    head_dim: int
    scale: float
    softcap: float | None
    dtype: torch.dtype  # of the products


class Backend(Protocol):
    """Each function writes to `out`, and none waits for the device. Rows are float32."""

    name: str

    def linear(
        self, x: Tensor, op: Linear, update: Tensor | None, residual: Tensor | None, out: Tensor
    ) -> None:
        """`update` is the adapters', and is added before the activation."""

    def norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        offset: float,
        residual: Tensor | None,
        out: Tensor,
    ) -> None:
        """With a bias it is a layer norm."""

    def rotary(self, x: Tensor, angles: Tensor, out: Tensor) -> None: ...

    def store(self, k: Tensor, v: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None: ...

    def attend(
        self, q: Tensor, keys: Tensor, values: Tensor, sight: Sight, heads: Heads, out: Tensor
    ) -> None: ...

    def max_tile_rows(self, sharing: int, head_dim: int) -> int:
        """`sharing` is the query heads for each KV head."""
