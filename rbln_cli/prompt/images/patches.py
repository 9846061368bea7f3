"""The inputs of a tower that takes an image of any shape.

A row is a patch, with its pixels line by line. The patches of one token are consecutive, and so are
the tokens of one window. `query_position` has each token's first patch, in reading order.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbln_cli.artifact.manifest import Patches
from rbln_cli.units import ceil_div


def patch_inputs(values: NDArray[np.float32], layout: Patches) -> dict[str, NDArray[Any]]:
    """`values` is [height, width, 3], and is whole tokens high and wide."""
    size, merge = layout.size, layout.merge
    height, width = values.shape[0] // size, values.shape[1] // size  # in patches
    row, column = np.divmod(np.arange(height * width // merge**2), width // merge)  # of each token
    side = layout.window or max(height, width)
    windows = row // side * ceil_div(width // merge, side) + column // side
    order = np.argsort(windows, kind="stable")
    down, across = np.divmod(np.arange(merge**2), merge)
    y = (merge * row[order, None] + down).ravel()
    x = (merge * column[order, None] + across).ravel()
    patches = values.reshape(height, size, width, size, 3)[y, :, x]
    inputs = {
        "pixel_values": patches.reshape(len(y), -1),
        "position_ids": np.stack([y, x], axis=1).astype(np.int32),
        "query_position": (merge**2 * np.argsort(order))[:, None].astype(np.int32),
    }
    if layout.window:
        inputs["window_ids"] = np.repeat(windows[order], merge**2)[:, None].astype(np.int32)
    if table := layout.table_side:
        (rows, row_weights), (columns, weights) = _taps(y, height, table), _taps(x, width, table)
        inputs["table_index"] = (rows[:, :, None] * table + columns[:, None]).reshape(-1, 4)
        inputs["table_weights"] = (row_weights[:, :, None] * weights[:, None]).reshape(-1, 4)
    return inputs


def _taps(index: NDArray[Any], length: int, side: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Linear interpolation with aligned corners: each index's two neighbours, and their weights."""
    place = index.astype(np.float32) * (side - 1) / max(1, length - 1)
    below = np.floor(place)
    neighbours = np.minimum(np.stack([below, below + 1], axis=1), side - 1).astype(np.int32)
    return neighbours, np.stack([1 - (place - below), place - below], axis=1)
