"""Finds which inputs of each linear are large, so that int4 can spend its precision on them.

The decoder prefills a short text, op by op in PyTorch, with one weight in memory at a time. Only
the size of each input is kept, which differs little from one text to another.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from rbln_cli.artifact.packing import GROUP
from rbln_cli.artifact.signature import TensorSpec
from rbln_cli.artifact.tensors import Array, to_bfloat16, to_float32
from rbln_cli.compiler.capture import capture
from rbln_cli.models import ops
from rbln_cli.models.text import Decoder
from rbln_cli.prompt.tokenizer import Tokenizer

TOKENS = 320
TEXT = """\
Question: Why does a metal spoon feel colder than a wooden one in the same drawer?
Answer: Both are at room temperature. Metal carries heat away from your hand much faster, and your \
skin reports the loss, not the temperature.

The council met on 14 March and voted 9 to 4 to repair the old bridge, at a cost of $2.3 million. \
"We have waited long enough," the mayor said. Work should begin in the autumn.

1. Back up the database.
2. Run `git pull`, then restart the service.

for (int i = 0; i < n; i++) { total += price[i] * count[i]; }
{"name": "lamp", "in_stock": true, "sizes": [20, 35]}

If 3x + 7 = 22, then x = 5. The photo shows two children flying a red kite on a wet beach.
Je voudrais un billet pour demain matin. Das Wetter wird besser. ¿Dónde está la estación? \
오늘 회의는 세 시에 시작합니다. 这本书很有意思。

She had never seen the house in daylight, and it seemed smaller now, and kinder. Could you \
summarize this in one sentence, please? Of course! Here is a shorter version.
"""


class _EachExpert:
    """Loads an expert's tensor only when `ops.experts` asks for it."""

    def __init__(self, stack: Array) -> None:
        self._stack = stack

    def __getitem__(self, expert: int) -> torch.Tensor:
        return torch.tensor(to_float32(self._stack[expert]))


@torch.inference_mode()
def input_power(
    decoder: Decoder,
    inputs: dict[str, TensorSpec],
    tensors: Mapping[str, Array],
    tokenizer: str | None,
) -> dict[str, Array]:
    """For each linear but the head, by its weight's name, the mean square of each input."""
    # MKL sets up its vector math at the first call. If two threads make that call, one of them may
    # get other bits, and the same recipe would give other weights.
    torch.zeros(1).cos()
    config = decoder.config
    trace = capture(decoder, "decoder", inputs)
    ids = Tokenizer(tokenizer).encode(TEXT, add_special_tokens=True) if tokenizer else range(TOKENS)
    ids = ids[: min(TOKENS, config.max_positions)]
    # Only the used rows of a table are loaded, so the ids are renumbered to match.
    used, renumbered = np.unique(np.array(ids) % config.vocab_size, return_inverse=True)
    positions = torch.arange(len(ids))[:, None]
    feeds = {
        "input_ids": torch.tensor(renumbered)[:, None],
        "inputs_embeds": torch.zeros(len(ids), inputs["inputs_embeds"].width),
        "cache_position": positions,
        "attention_end": positions + 1,
        "query_position": positions,
        "position_ids": positions * torch.tensor([1, 0] if config.long_rope_after else [1, 1, 1]),
    }
    values = {node: feeds[name] for name, node in trace.inputs.items()}
    readers = Counter(view.node for node in trace.nodes for view in node.inputs.values())
    buffers = dict(decoder.named_buffers("decoder"))
    head = [node for node in trace.nodes if node.kind == "linear"][-1]
    power = {}
    for node in trace.nodes[: trace.nodes.index(head)]:
        operands: dict[str, Any] = {"ends": None} if node.kind == "paged_attention" else {}
        for name, view in node.inputs.items():
            operands[name] = values[view.node][:, view.start : view.start + view.width]
        for name, (weight,) in node.weights.items():
            if weight.name in buffers:
                operands[name] = buffers[weight.name]
            elif node.kind == "experts" and len(weight.shape) > 1:
                operands[name] = _EachExpert(tensors[weight.name])
            else:
                stored = tensors[weight.name][used if node.kind in ("embed", "lookup") else ...]
                operands[name] = torch.tensor(to_float32(stored))
        if node.kind in ("linear", "experts"):  # the first token's row is a huge outlier, left out
            (weight,) = node.weights["weight" if node.kind == "linear" else "gate"]
            power[weight.name] = operands["x"][1:].square().mean(0).numpy()
        values[node] = getattr(ops, node.kind)(**operands, **node.attributes)
        for view in node.inputs.values():
            readers[view.node] -= 1
            if not readers[view.node]:
                del values[view.node]
    return power


def input_factors(power: Array, tensors: Iterable[Array]) -> Array:
    """What to multiply each input by, and divide its weights by, padded to whole groups.

    Rounding spreads one error evenly over a group's weights. Its effect on the output is least
    when each input and its weights have been made the same size. A tensor is a matrix, or a stack
    of them with one for each expert.
    """
    matrices = (m for tensor in tensors for m in (tensor if len(tensor.shape) > 2 else [tensor]))
    squares = sum(np.square(to_float32(matrix)).sum(axis=0) for matrix in matrices)
    ratios = (squares + 1e-3 * np.mean(squares) + 1e-20) / (power + 0.05 * np.median(power) + 1e-20)
    factors = to_float32(to_bfloat16((ratios / np.median(ratios)) ** 0.25))
    return np.pad(factors, (0, -len(factors) % GROUP), constant_values=1)
