"""Measures how much rounding each matrix would change the model's answers.

For a small error dW in a matrix, the KL divergence at a token is about (g . dW x)^2 / 2, where x is
the matrix's input, and g is the gradient at its output of the log-probability of a token drawn from
the model. So one pass backward over the built-in text gives each matrix's cost, and the directions
of its inputs that matter, for error feedback.

The pass forward keeps only what is live between layers. Each layer runs again on the way back.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rbln_cli.artifact import packing
from rbln_cli.artifact.packing import GROUP
from rbln_cli.artifact.signature import TensorSpec
from rbln_cli.artifact.tensors import Array, to_bfloat16
from rbln_cli.compiler import decoder_rules
from rbln_cli.compiler.budget import Candidate
from rbln_cli.compiler.calibrate import column_squares, input_factors
from rbln_cli.compiler.capture import Node, as_matrix
from rbln_cli.compiler.eager import EagerDecoder, Values, passages
from rbln_cli.compiler.feedback import Feedback, Hessian
from rbln_cli.errors import RecipeError
from rbln_cli.models.text import Decoder
from rbln_cli.units import ceil_div

# Directions kept for each matrix. On SmolLM2 these round as well as the whole Hessian does.
RANK = 128
DAMPING = 0.1  # of the mean input's power, added to each: the text is short, and misses directions
MAX_SAVED_BYTES = 1 << 30  # between layers; a large model takes fewer passages
MAX_RECURRENT_TOKENS = 80  # in a passage: the way back keeps each token's state, of megabytes
HEAD_ROWS = 128  # whose logits are in memory at once


@dataclass(frozen=True)
class Measured:
    cost: float  # the mean KL, if rounding errors were as large as the weights
    factors: Array | None
    hessian: Hessian | None


class _Observation(NamedTuple):
    """One product with a matrix. Both gains have a number for each row of x."""

    x: Tensor
    gain: Tensor  # the square of the gradient at the output
    cost: Tensor  # the same, with each output weighted by the square of its weights


def measure(
    decoder: Decoder,
    inputs: dict[str, TensorSpec],
    tensors: Mapping[str, Array],
    tokenizer: str | None,
    candidates: Sequence[Candidate],
    update: Callable[[float], None],
) -> dict[str, Measured]:
    """By each candidate's name. `update` is given the share of the work that is done."""
    sequences = _passages_that_fit(decoder, tokenizer)
    seen: dict[str, list[_Observation]] = defaultdict(list)
    table_costs: dict[str, float] = defaultdict(float)

    def observe(name: str, x: Tensor, gradient: Tensor, row_squares: Tensor) -> None:
        squares = gradient.square()
        seen[name].append(_Observation(x, squares.sum(1), squares @ row_squares))

    def observe_table(name: str, rows: Tensor, gradient: Tensor) -> None:
        table_costs[name] += float(gradient.square().sum(1) @ rows.square().mean(1))

    eager = EagerDecoder(decoder, inputs, tensors, sequences, observe)
    tokens, measured = sum(map(len, sequences)), {}

    def summarize(is_ready: Callable[[Candidate], bool]) -> None:
        for candidate in candidates:
            if candidate.name not in measured and is_ready(candidate):
                products = [one for part in candidate.parts for one in seen.pop(part.name, [])]
                table_cost = table_costs[candidate.name]
                found = _summarize(candidate, products, table_cost, tensors, tokens)
                measured[candidate.name] = found

    for done in _forward_and_back(eager, observe_table):
        summarize(lambda c: not c.is_table and all(part.name in seen for part in c.parts))
        update(done)
    summarize(lambda _: True)
    return measured


def _passages_that_fit(decoder: Decoder, tokenizer: str | None) -> list[Array]:
    config = decoder.config
    token_bytes = 4 * len(config.layers) * config.layer.hidden_size
    found = passages(tokenizer, decoder)
    while len(found) > 1 and sum(map(len, found)) * token_bytes > MAX_SAVED_BYTES:
        found.pop()
    if not decoder_rules.is_recurrent(config):
        return found
    cut = (np.array_split(ids, ceil_div(len(ids), MAX_RECURRENT_TOKENS)) for ids in found)
    return [piece for pieces in cut for piece in pieces]


def _layers(nodes: Sequence[Node]) -> list[list[Node]]:
    """Cuts the nodes where a layer's weights begin, and little but the residual stream is live."""
    layers: list[list[Node]] = [[]]
    for node in nodes:
        names = " ".join(weight.name for (weight,) in node.weights.values())
        if (number := re.search(r"\.(\d+)\.", names)) and int(number[1]) >= len(layers):
            layers.append([])
        layers[-1].append(node)
    return layers


def _forward_and_back(
    eager: EagerDecoder, observe_table: Callable[[str, Tensor, Tensor], None]
) -> Iterator[float]:
    """Yields the share that is done after each layer. The way back takes twice as long."""
    layers, values, saved = _layers(eager.body), dict(eager.inputs), []
    for number, layer in enumerate(layers):
        saved.append(dict(values))
        with torch.no_grad():
            for node in layer:
                eager.advance(node, values)
        yield (number + 1) / len(layers) / 3
    gradients = _head_gradients(eager, values)
    for number, layer in reversed(list(enumerate(layers))):
        leaves = {
            n: v.detach().requires_grad_(v.is_floating_point()) for n, v in saved.pop().items()
        }
        values = dict(leaves)
        with torch.enable_grad():
            for node in layer:
                eager.advance(node, values)
                if node.kind == "embed":
                    rows, name = values[node].requires_grad_(), node.weights["weight"][0].name
                    rows.register_hook(partial(observe_table, name, rows.detach()))
            ends = [node for node in gradients if values[node].requires_grad]
            torch.autograd.backward([values[n] for n in ends], [gradients[n] for n in ends])
        gradients = {node: leaf.grad for node, leaf in leaves.items() if leaf.grad is not None}
        yield 1 - 2 * number / len(layers) / 3


def _head_gradients(eager: EagerDecoder, values: Values) -> Values:
    hidden = eager.tail[0].inputs["x"].node
    generator, gradients = torch.Generator().manual_seed(0), []
    for rows in values[hidden].split(HEAD_ROWS):
        leaf = rows.detach().requires_grad_()
        own = {hidden: leaf}
        with torch.enable_grad():
            for node in eager.tail:
                eager.advance(node, own)
        logits = own[eager.tail[-1]]
        probabilities = logits.detach().softmax(1)
        if not probabilities.isfinite().all():
            raise RecipeError(
                "the model's outputs are not finite, so quantization.bits cannot be calibrated; "
                "check the checkpoint for a NaN or an infinity"
            )
        uniform = torch.rand(len(rows), 1, generator=generator)
        drawn = torch.searchsorted(probabilities.cumsum(1), uniform).clamp(max=logits.shape[1] - 1)
        probabilities[torch.arange(len(rows)), drawn[:, 0]] -= 1
        logits.backward(probabilities)
        gradients.append(torch.as_tensor(leaf.grad))
    return {hidden: torch.cat(gradients)}


def _summarize(
    candidate: Candidate,
    products: list[_Observation],
    table_cost: float,
    tensors: Mapping[str, Array],
    tokens: int,
) -> Measured:
    """`table_cost` is that of reading the matrix's rows as embeddings."""
    if not products:
        return Measured(table_cost / (2 * tokens), None, None)
    depth = candidate.depth
    x, gain, cost = (torch.cat(column) for column in zip(*products, strict=True))
    squares = column_squares(
        tensors[p.name] if candidate.count > 1 else as_matrix(tensors[p.name], p.axes, depth)
        for p in candidate.parts
    )
    costly_power = (cost @ x.square()).numpy()
    # Tokens count by the root of their gain. In full, a few would count for everything, and with
    # no weighting each passage's first would, whose inputs are huge.
    x *= (gain / gain.mean().clamp(min=1e-30)).pow(0.25)[:, None]
    factors, total = None, float(squares.sum())
    if candidate.takes_factors:
        factors = input_factors(x.square().mean(0).numpy(), squares)
        x *= torch.tensor(factors[:depth])
        squares, costly_power = squares / factors[:depth] ** 2, costly_power * factors[:depth] ** 2
    # The rotation spreads a group's error evenly over its inputs.
    starts = np.arange(0, depth, GROUP)
    shares = np.add.reduceat(squares, starts) / (GROUP * max(total, 1e-30))
    plain_cost = float(shares @ np.add.reduceat(costly_power, starts))
    hessian, left = None, 1.0
    if candidate.shares_inputs and plain_cost > 0:
        # An embedding feels an error in every direction alike, as damping has it.
        hessian = _hessian(x, DAMPING + table_cost / plain_cost)
        left = Feedback(hessian).error_left
    return Measured((plain_cost + table_cost) * left / (2 * tokens), factors, hessian)


def _hessian(x: Tensor, damping: float) -> Hessian:
    """The leading directions of the rotated inputs, by randomized subspace iteration."""
    x = torch.nn.functional.pad(x, (0, -x.shape[1] % GROUP))
    x = (x.view(-1, GROUP) @ torch.tensor(packing.hadamard())).view(len(x), -1)
    x /= torch.linalg.vector_norm(x).clamp(min=1e-30) / x.shape[1] ** 0.5  # a mean power of 1
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(x.shape[1], min(RANK, *x.shape), generator=generator)
    for _ in range(3):
        basis = torch.linalg.qr(x @ directions).Q
        directions = x.T @ basis
    rest = (x.square().sum(0) - directions.square().sum(1)).clamp(min=0)
    return Hessian((rest + damping).numpy(), to_bfloat16(directions.numpy()))
