"""Model inputs, tokenized and preprocessed: what an engine or an encoder is given."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbln_cli.artifact.manifest import Patches
from rbln_cli.prompt.images.patches import patch_inputs


@dataclass(frozen=True, eq=False)
class Tile:
    """One input of a vision tower: a whole image, or a crop of one."""

    pixels: NDArray[np.uint8]  # [height, width, 3]
    lookup_table: NDArray[np.float32]  # [3, 256]: what each byte becomes once it is normalised
    patches: Patches | None = None  # for a tower that takes any shape

    @cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256(repr(self.pixels.shape).encode())
        digest.update(np.ascontiguousarray(self.pixels).data)
        return digest.digest()

    @property
    def grid(self) -> tuple[int, int] | None:
        """Its height and width in tokens, for a tower that takes any shape."""
        if self.patches is None:
            return None
        side = self.patches.size * self.patches.merge
        return self.pixels.shape[0] // side, self.pixels.shape[1] // side

    def tower_inputs(self) -> dict[str, NDArray[Any]]:
        if self.patches:
            return patch_inputs(self.values(), self.patches)
        return {"pixel_values": self.values().reshape(-1, 3)}

    def values(self) -> NDArray[np.float32]:
        """[height, width, 3]"""
        return np.stack([self.lookup_table[c].take(self.pixels[..., c]) for c in range(3)], axis=-1)


@dataclass(frozen=True, eq=False)
class TiledImage:
    """Tiles whose features fill one run of a prompt's image tokens."""

    tiles: tuple[Tile, ...]
    order: NDArray[np.int64] | None = None  # each token's feature row; by default, all in order

    @cached_property
    def digest(self) -> bytes:
        order = b"" if self.order is None else self.order.tobytes()
        return hashlib.sha256(b"".join(tile.digest for tile in self.tiles) + order).digest()

    def num_tokens(self, tokens_per_tile: int) -> int:
        if grid := self.tiles[0].grid:
            return grid[0] * grid[1]
        return tokens_per_tile if self.order is None else len(self.order)

    def arrange(self, features: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        rows = features[0] if len(features) == 1 else np.concatenate(features)
        return rows if self.order is None else rows[self.order]


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Positions whose embeddings do not come from the embedding table."""

    start: int
    end: int
    content: TiledImage | NDArray[np.float32]  # tiles to encode, or the embeddings themselves
    bidirectional: bool = False

    @property
    def digest(self) -> bytes:
        if isinstance(self.content, TiledImage):
            return self.content.digest
        return hashlib.sha256(self.content.data).digest()


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str = ""
    placeholders: tuple[Placeholder, ...] = ()
    is_chat: bool = False  # a template made it, so the reply is a new text, not a continuation
    is_open: bool = False  # its last message is unfinished, and the reply goes on with it
    notes: tuple[str, ...] = ()  # for the user, on what the request gave and the prompt leaves out

    @property
    def tiles(self) -> list[Tile]:
        images = (p.content for p in self.placeholders if isinstance(p.content, TiledImage))
        return [tile for image in images for tile in image.tiles]

    @property
    def image_tokens(self) -> int:
        return sum(p.end - p.start for p in self.placeholders if isinstance(p.content, TiledImage))


@dataclass(frozen=True)
class TextInput:
    """The input of a text encoder."""

    token_ids: list[int]
    token_type_ids: list[int] | None = None  # by default, zeros
    position_ids: list[int] | None = None  # by default, `Text.positions`
    wanted: Sequence[int] = ()  # the positions at which a head's outputs are computed
    page: Tile | None = None  # its features replace the first tokens' embeddings


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
