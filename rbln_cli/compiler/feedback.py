"""Error-feedback rounding: each weight's rounding error is made up for by those not yet rounded.

This is GPTQ, for a Hessian that is a diagonal plus a few directions, D + U U^T. All that a row's
earlier errors e mean for its later weights is then the short vector e U, so time and memory grow
with the depth of a matrix and not with its square.
"""

from typing import NamedTuple

import numpy as np

from rbln_cli.artifact import packing
from rbln_cli.artifact.packing import GROUP
from rbln_cli.artifact.tensors import Array, to_float32


class Hessian(NamedTuple):
    """Of the error in a matrix's outputs, over its inputs as they are after the rotation."""

    diagonal: Array  # [depth]
    directions: Array  # [depth, rank], in bfloat16


class _Group(NamedTuple):
    directions: Array  # [GROUP, rank]
    pull: Array  # [GROUP, rank]: from the earlier errors to the shift that best offsets them
    spread: Array  # [GROUP, GROUP]: row i has the shares of the errors before i that i takes on


class Feedback:
    def __init__(self, hessian: Hessian) -> None:
        diagonal = hessian.diagonal.astype(np.float64)
        directions = to_float32(hessian.directions).astype(np.float64)
        # What an error along the directions costs, once all later groups have offset it.
        cost = np.eye(directions.shape[1])
        self._groups: list[_Group] = []
        left = 0.0
        for start in reversed(range(0, len(diagonal), GROUP)):
            own = directions[start : start + GROUP]
            weighted = own @ cost
            inverse = np.linalg.inv(np.diag(diagonal[start : start + GROUP]) + weighted @ own.T)
            pull = inverse @ weighted
            cost -= weighted.T @ pull
            factor = np.linalg.cholesky(inverse)
            left += float(np.sum(factor.diagonal() ** -2))
            arrays = (own, pull, factor / factor.diagonal())
            self._groups.insert(0, _Group(*(array.astype(np.float32) for array in arrays)))
        # The share of plain rounding's error that remains.
        self.error_left = left / float(diagonal.sum() + np.square(directions).sum())

    @np.errstate(all="ignore")
    def round(self, rotated: Array, grid: packing.Grid) -> tuple[Array, Array]:
        """From [rows, depth] to bfloat16 scales [rows, groups] and codes [rows, depth]."""
        rows = len(rotated)
        scales, codes = [], np.empty(rotated.shape, np.uint8)
        drift = np.zeros((self._groups[0].pull.shape[1], rows), np.float32)  # (e U)^T
        errors, rounded = np.empty((2, GROUP, rows), np.float32)
        for number, group in enumerate(self._groups):
            columns = slice(number * GROUP, (number + 1) * GROUP)
            weights = rotated[:, columns].T
            targets = weights - group.pull @ drift
            scales.append(packing.round_to_grid(np.ascontiguousarray(targets.T), grid)[0])
            steps = to_float32(scales[-1])
            targets /= np.where(steps == 0, 1, steps)
            for i in range(GROUP):
                target = targets[i] - group.spread[i, :i] @ errors[:i]
                np.minimum(np.maximum(np.rint(target), grid.low), grid.high, out=rounded[i])
                np.subtract(target, rounded[i], out=errors[i])
            drift += group.directions.T @ (rounded * steps - weights)
            codes[:, columns] = (rounded - grid.low).T
        return np.stack(scales, axis=1), codes
