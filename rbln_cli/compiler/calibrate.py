"""Finds which of a linear's inputs run large, so that int4 can spend its precision on them.

The decoder reads a short text, op by op through the PyTorch twins, with one weight in memory at a
time. Only each input's size is kept, which differs little from one text to another.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from rbln_cli.artifact.packing import GROUP
from rbln_cli.artifact.signature import TensorSpec
from rbln_cli.artifact.tensors import Array, to_bfloat16, to_float32
from rbln_cli.compiler.capture import Node, capture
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


@torch.inference_mode()
def input_power(
    decoder: Decoder,
    inputs: dict[str, TensorSpec],
    tensors: Mapping[str, Array],
    tokenizer: str | None,
) -> dict[str, Array]:
    """The mean square of each input of each linear but the head, by its weight's name."""
    config, trace = decoder.config, capture(decoder, "decoder", inputs)
    ids = Tokenizer(tokenizer).encode(TEXT, add_special_tokens=True) if tokenizer else range(TOKENS)
    ids = ids[: min(TOKENS, config.max_positions)]
    used, places = np.unique(np.array(ids) % config.vocab_size, return_inverse=True)
    rows = torch.arange(len(places))[:, None]
    given = (
        torch.tensor(places)[:, None],
        torch.zeros(len(rows), config.hidden_size),
        rows,
        rows + 1,
        rows,
    )
    values: dict[Node, torch.Tensor] = dict(zip(trace.inputs.values(), given, strict=True))
    readers = Counter(view.node for node in trace.nodes for view in node.inputs.values())
    buffers, power = dict(decoder.named_buffers("decoder")), {}
    head = [node for node in trace.nodes if node.kind == "linear"][-1]
    for node in trace.nodes[: trace.nodes.index(head)]:
        arguments: dict[str, object] = dict(node.attributes)
        arguments |= {name: values[view.node] for name, view in node.inputs.items()}
        for operand, (weight,) in node.weights.items():
            found = buffers.get(weight.name)
            if found is None:
                stored = tensors[weight.name]
                found = torch.tensor(to_float32(stored[used] if node.kind == "embed" else stored))
            arguments[operand] = found
        if node.kind == "linear":  # the first token's row is huge, and like no other
            power[node.weights["weight"][0].name] = (
                values[node.inputs["x"].node][1:].square().mean(0).numpy()
            )
        values[node] = getattr(ops, node.kind)(**arguments)
        for view in node.inputs.values():
            readers[view.node] -= 1
            if not readers[view.node]:
                del values[view.node]
    return power


def input_factors(power: Array, matrices: Sequence[Array]) -> Array:
    """What to multiply each input by, and divide its weights by, padded to whole groups.

    Rounding spreads one error evenly over a group's weights. Its effect on the output is least
    when each input and its weights have been made the same size.
    """
    squares = sum(np.square(to_float32(matrix)).sum(axis=0) for matrix in matrices)
    ratios = (squares + 1e-3 * np.mean(squares) + 1e-20) / (power + 0.05 * np.median(power) + 1e-20)
    factors = to_float32(to_bfloat16((ratios / np.median(ratios)) ** 0.25))
    return np.pad(factors, (0, -len(factors) % GROUP), constant_values=1)
