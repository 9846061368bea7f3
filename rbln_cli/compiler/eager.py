"""Runs a decoder's trace op by op in PyTorch, over a built-in text, for calibration.

A matrix stays in the checkpoint and is converted a piece at a time, on the way forward and again on
the way back, so memory does not grow with the model.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib import resources
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from rbln_cli.artifact.signature import TensorSpec
from rbln_cli.artifact.tensors import Array, to_float32
from rbln_cli.compiler.capture import Node, Weight, as_matrix, capture
from rbln_cli.graph.operands import CACHE_KINDS
from rbln_cli.models import ops
from rbln_cli.models.text import Decoder
from rbln_cli.prompt.tokenizer import Tokenizer

PASSAGE_TOKENS = 320
PIECE_ELEMENTS = 1 << 22

Values = dict[Node, Tensor]
# Is given a matrix's name, its inputs, the gradient at its outputs, and its rows' sums of squares.
Observer = Callable[[str, Tensor, Tensor, Tensor], None]


def passages(tokenizer: str | None, decoder: Decoder) -> list[Array]:
    """The built-in text's token ids. Each passage is prefilled as a sequence of its own."""
    config = decoder.config
    texts = resources.files(__package__).joinpath("calibration.txt").read_text("utf-8")
    encoder = Tokenizer(tokenizer) if tokenizer else None
    found = []
    for number, text in enumerate(texts.split("---\n")):
        made_up = range(number * PASSAGE_TOKENS, (number + 1) * PASSAGE_TOKENS)
        ids = encoder.encode(text, add_special_tokens=True) if encoder else made_up
        found.append(np.array(ids[: min(PASSAGE_TOKENS, config.max_positions)]) % config.vocab_size)
    return found


def row_pieces(matrix: Array) -> Iterator[Tensor]:
    step = max(1, PIECE_ELEMENTS // matrix.shape[1])
    for first in range(0, len(matrix), step):
        yield torch.tensor(to_float32(matrix[first : first + step]))


class _StoredMatrix:
    """Stands for a weight in `F.linear`. Indexing a stack of them gives one expert's."""

    def __init__(self, name: str, array: Array, observe: Observer | None) -> None:
        self.name, self.array, self.observe = name, array, observe

    def __getitem__(self, expert: int) -> "_StoredMatrix":
        return _StoredMatrix(self.name, self.array[expert], self.observe)

    @classmethod
    def __torch_function__(cls, function: object, _: object, args: Any, *__: object) -> Tensor:
        assert function is F.linear
        x, matrix, bias = args
        product = _Product.apply(x, matrix)
        return product if bias is None else product + bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, matrix: _StoredMatrix) -> Tensor:
        context.save_for_backward(x)
        context.matrix = matrix
        return torch.cat([x @ piece.T for piece in row_pieces(matrix.array)], dim=1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (x,), matrix = context.saved_tensors, context.matrix
        total, squares, first = torch.zeros_like(x), [], 0
        for piece in row_pieces(matrix.array):
            total.addmm_(gradient[:, first : first + len(piece)], piece)
            squares.append(torch.linalg.vector_norm(piece, dim=1).square())
            first += len(piece)
        matrix.observe(matrix.name, x.detach(), gradient, torch.cat(squares))
        return total, None


class EagerDecoder:
    """The passages' rows lie end to end, and only the ops that have a cache tell them apart."""

    def __init__(
        self,
        decoder: Decoder,
        inputs: dict[str, TensorSpec],
        tensors: Mapping[str, Array],
        sequences: Sequence[Array],
        observe: Observer | None = None,
    ) -> None:
        # MKL sets up its vector math at the first call. If two threads make that call, one of them
        # may get other bits, and the same recipe would give other weights.
        torch.zeros(1).cos()
        trace = capture(decoder, "decoder", inputs)
        head = max(i for i, node in enumerate(trace.nodes) if node.kind == "linear")
        self.body, self.tail = trace.nodes[:head], trace.nodes[head:]  # the tail starts at the head
        self._tensors, self._observe = tensors, observe
        self._buffers = dict(decoder.named_buffers("decoder"))
        self._last_reader = {v.node: node for node in trace.nodes for v in node.inputs.values()}
        self._lengths = [len(ids) for ids in sequences]
        # Only the used rows of a table are loaded, so the ids are renumbered to match.
        self._used, renumbered = np.unique(np.concatenate(sequences), return_inverse=True)
        positions = torch.cat([torch.arange(length) for length in self._lengths])[:, None]
        axes = [1, 0] if decoder.config.long_rope_after else [1, 1, 1]
        feeds = {
            "input_ids": torch.tensor(renumbered)[:, None],
            "inputs_embeds": torch.zeros(len(positions), inputs["inputs_embeds"].width),
            "cache_position": positions,
            "attention_end": positions + 1,
            "query_position": torch.arange(len(positions))[:, None],
            "position_ids": positions * torch.tensor(axes),
        }
        self.inputs: Values = {node: feeds[name] for name, node in trace.inputs.items()}

    def advance(self, node: Node, values: Values) -> None:
        """Adds the node's output to `values`, and drops those that no later node reads."""
        operands: dict[str, Any] = {
            name: values[view.node][:, view.start : view.start + view.width]
            for name, view in node.inputs.items()
        }
        weights = {name: self._load(node, name, weight) for name, (weight,) in node.weights.items()}
        if node.kind == "linear":
            output = F.linear(operands["x"], weights["weight"], weights.get("bias"))
        elif node.kind in CACHE_KINDS:
            output = self._by_passage(node, operands, weights)
        else:
            output = getattr(ops, node.kind)(**operands, **weights, **node.attributes)
        for view in node.inputs.values():
            if self._last_reader[view.node] is node:
                values.pop(view.node, None)
        if node in self._last_reader or node is self.tail[-1]:
            values[node] = output

    def _by_passage(self, node: Node, operands: dict[str, Any], weights: dict[str, Any]) -> Tensor:
        op = partial(getattr(ops, node.kind), **weights, **node.attributes)
        if node.kind == "paged_attention":
            operands.pop("index", None)  # every row is wanted
            op = partial(op, ends=None)
        if node.kind == "gated_delta" and torch.is_grad_enabled():  # it would keep every state
            op = partial(checkpoint, op, use_reentrant=False)
        parts = zip(*(rows.split(self._lengths) for rows in operands.values()), strict=True)
        return torch.cat([op(**dict(zip(operands, part, strict=True))) for part in parts])

    def _load(self, node: Node, operand: str, weight: Weight) -> Any:
        if weight.name in self._buffers:
            return self._buffers[weight.name]
        stored = self._tensors[weight.name]
        if node.kind == "linear" and operand == "weight":
            matrix = as_matrix(stored, weight.axes, node.inputs["x"].width)
            return _StoredMatrix(weight.name, matrix, self._observe)
        if node.kind == "experts" and len(weight.shape) == 3:
            return _StoredMatrix(weight.name, stored, self._observe)
        if node.kind == "experts" and len(weight.shape) == 2:
            stored = np.stack([stored[expert] for expert in range(weight.shape[0])])
        rows = self._used if node.kind in ("embed", "lookup") else ...
        return torch.tensor(to_float32(stored[rows]))
