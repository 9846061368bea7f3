"""A compiled graph as plain data: a list of ops over one arena of memory.

`models/ops.py` defines what each op computes, and `operands.py` lists the names that it may have.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1, le=1 << 24)]
Offset = Annotated[int, Meta(ge=0, le=1 << 46)]
Index = Annotated[int, Meta(ge=0, lt=1 << 31)]
Attribute = bool | int | float | str

# The row counts that change from step to step: the input rows, the rows whose logits are wanted,
# and the encoder's rows that cross-attention has yet to cache.
Extent = Literal["rows", "wanted", "source"]
EXTENTS: tuple[Extent, ...] = ("rows", "wanted", "source")


class Value(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """A matrix of four-byte elements. With an extent, `rows` is its capacity."""

    offset_bytes: Offset
    rows: Count
    width: Count
    stride: Count
    dtype: Literal["float32", "int32"]
    extent: Extent | None

    @property
    def end_bytes(self) -> int:
        return self.offset_bytes + 4 * ((self.rows - 1) * self.stride + self.width)


class Op(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    kind: str
    out: Index  # into the graph's values, as are the inputs
    inputs: dict[str, Index]  # by operand name, as are the next two
    tensors: dict[str, str] = {}  # names in the weights file
    attributes: dict[str, Attribute] = {}
    # For a linear: the checkpoint's layers that it fuses, and their widths. Adapters name them.
    parts: dict[str, Count] = {}


class Graph(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    arena_bytes: Offset
    inputs: dict[str, Index]
    outputs: dict[str, Index]
    values: list[Value]
    ops: list[Op]

    def __post_init__(self) -> None:
        used = [*self.inputs.values(), *self.outputs.values()]
        used += [index for op in self.ops for index in (op.out, *op.inputs.values())]
        if max(used, default=0) >= len(self.values):
            raise ValueError("it refers to a value that it does not have")
        if any(v.end_bytes > self.arena_bytes or v.offset_bytes % 4 for v in self.values):
            raise ValueError("a value lies outside its arena")


def decoder_graph(batch_size: int) -> str:
    return f"decoder_batch_{batch_size}"
