"""A token's rotary positions, for the models in which they are not just its place in the cache.

With two axes they are LongRoPE's: the whole of a sequence lies on the first while it is short, and
on the second once it is long. With three they are Qwen's time, row and column. A text's tokens
count up on all three, while an image's share one time and lie on its grid.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rbln_cli.prompt.inputs import Placeholder, TiledImage


def long_rope_positions(start: int, end: int, is_long: bool) -> NDArray[np.int64]:
    return np.outer(np.arange(start, end), [0, 1] if is_long else [1, 0])


def grid_positions(start: int, end: int, placeholders: Sequence[Placeholder]) -> NDArray[np.int64]:
    """An image moves the count on by its longer side, which is less than its number of tokens."""
    slots = np.arange(start, end)
    positions = np.repeat(slots[:, None], 3, axis=1)
    saved = 0  # by how much the images so far have left the count behind the slots
    for item in placeholders:
        if isinstance(item.content, TiledImage) and (grid := item.content.tiles[0].grid):
            inside = (item.start <= slots) & (slots < item.end)
            row, column = np.divmod(slots[inside] - item.start, grid[1])
            positions[inside] = item.start - saved + np.stack([0 * row, row, column], axis=1)
            shortfall = item.end - item.start - max(grid)
            positions[slots >= item.end] -= shortfall
            saved += shortfall
    return positions
