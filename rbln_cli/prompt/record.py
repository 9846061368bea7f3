"""A prompt, ready for an engine."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Tile:
    """One input of a vision tower: a whole picture, or a crop of one."""

    pixels: NDArray[np.uint8]  # [height, width, 3]
    levels: NDArray[np.float32]  # [3, 256]: what each byte becomes once it is normalised

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(self.pixels).data).digest()

    def values(self) -> NDArray[np.float32]:
        """[height, width, 3]"""
        return np.stack([self.levels[c].take(self.pixels[..., c]) for c in range(3)], axis=-1)


@dataclass(frozen=True, eq=False)
class Insert:
    """Positions whose rows do not come from the embedding table."""

    start: int
    end: int
    content: Tile | NDArray[np.float32]  # a tile to encode, or the rows themselves
    two_way: bool = False

    @property
    def digest(self) -> bytes:
        if isinstance(self.content, Tile):
            return self.content.digest
        return hashlib.sha256(self.content.data).digest()


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str = ""
    inserts: tuple[Insert, ...] = ()

    @property
    def tiles(self) -> list[Tile]:
        return [insert.content for insert in self.inserts if isinstance(insert.content, Tile)]

    @property
    def image_tokens(self) -> int:
        return sum(i.end - i.start for i in self.inserts if isinstance(i.content, Tile))
