"""Finds which inputs of each linear are large, so that int4 can spend its precision on them.

The decoder prefills one short passage. Only the size of each input is kept, which differs little
from one text to another. A budget of bits needs more than that, and sensitivity.py measures it.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from rbln_cli.artifact.packing import GROUP
from rbln_cli.artifact.signature import TensorSpec
from rbln_cli.artifact.tensors import Array, to_bfloat16, to_float32
from rbln_cli.compiler.eager import EagerDecoder, passages, row_pieces
from rbln_cli.models.text import Decoder


@torch.no_grad()
def input_power(
    decoder: Decoder,
    inputs: dict[str, TensorSpec],
    tensors: Mapping[str, Array],
    tokenizer: str | None,
) -> dict[str, Array]:
    """For each linear but the head, by its weight's name, the mean square of each input."""
    eager = EagerDecoder(decoder, inputs, tensors, passages(tokenizer, decoder)[:1])
    values, power = dict(eager.inputs), {}
    for node in eager.body:
        if node.kind in ("linear", "experts"):
            (weight,) = node.weights["weight" if node.kind == "linear" else "gate"]
            view = node.inputs["x"]
            x = values[view.node][:, view.start : view.start + view.width]
            power[weight.name] = x[1:].square().mean(0).numpy()  # the first row is a huge outlier
        eager.advance(node, values)
    return power


def column_squares(tensors: Iterable[Array]) -> Array:
    """The sum of the squares of each input's weights. A tensor is a matrix, or a stack of them
    with one for each expert."""
    matrices = (m for tensor in tensors for m in (tensor if len(tensor.shape) > 2 else [tensor]))
    pieces = (piece for matrix in matrices for piece in row_pieces(matrix))
    return np.asarray(sum(piece.square().sum(0) for piece in pieces))


def input_factors(power: Array, squares: Array) -> Array:
    """What to multiply each input by, and divide its weights by, padded to whole groups.

    Rounding spreads one error evenly over a group's weights. Its effect on the output is least
    when each input and its weights have been made the same size.
    """
    ratios = (squares + 1e-3 * np.mean(squares) + 1e-20) / (power + 0.05 * np.median(power) + 1e-20)
    factors = to_float32(to_bfloat16((ratios / np.median(ratios)) ** 0.25))
    return np.pad(factors, (0, -len(factors) % GROUP), constant_values=1)
