"""The experts and the table lookup against their twins, in each format."""

import numpy as np
import pytest

from rbln_cli.artifact import packing
from rbln_cli.models import ops
from tests.targets.cpu.kernels import noise, run_op, twin

COUNT, HIDDEN, INNER = 7, 70, 21


def packed(stacks, format):
    columns = packing.part_columns([stack.shape[1] for stack in stacks], gated=len(stacks) > 1)
    width = packing.count_panels(columns) * packing.PANEL
    experts = [packing.gather(parts, columns, 0, width) for parts in zip(*stacks, strict=True)]
    return np.stack([packing.pack(rows, format) for rows in experts])


@pytest.mark.parametrize(
    ("format", "down_format", "max_error"),
    [
        ("float32", "float32", 1e-6),
        ("int8", "int8", 0.025),
        ("int4", "int8", 0.2),
        ("int5", "int6", 0.1),
    ],
)
@pytest.mark.parametrize(
    ("top_k", "normalize", "limit"), [(1, False, None), (3, True, 0.5), (COUNT, True, None)]
)
def test_experts(isa, format, down_format, max_error, top_k, normalize, limit):
    values = {"x": noise(0, 33, HIDDEN), "logits": noise(1, 33, COUNT)}
    gate, up = (noise(seed, COUNT, INNER, HIDDEN) / 8 for seed in (2, 3))
    down = noise(4, COUNT, HIDDEN, INNER)
    routing = {"top_k": top_k, "normalize": normalize, "activation": "silu", "limit": limit}
    operands = routing | {
        "gate_up": packed([gate, up], format),
        "down": packed([down], down_format),
    }
    operands |= {"format": format, "down_format": down_format, "intermediate_size": INNER}
    ours = run_op(isa, "experts", (33, HIDDEN), values, **operands)
    theirs = twin(ops.experts, *values.values(), gate, up, down, *routing.values())
    assert (ours - theirs).std() < max_error * theirs.std()
    last = {name: value[-1:] for name, value in values.items()}
    assert np.array_equal(run_op(isa, "experts", (1, HIDDEN), last, 1, **operands), ours[-1:])
    assert np.array_equal(run_op(isa, "experts", (33, HIDDEN), values, 64, **operands), ours)


@pytest.mark.parametrize(
    ("format", "max_error"),
    [("float32", 0), ("float16", 2**-11), ("bfloat16", 2**-8), ("int8", 1 / 253)],
)
def test_lookup(isa, format, max_error):
    table = noise(0, 9, 150) * np.float32([[1e-4], *[[1]] * 8])  # float16's subnormals too
    ids = np.array([[8], [-1], [0], [3]], np.int32)
    tensors = map(np.ascontiguousarray, packing.pack_table(table, format))
    operands = dict(zip(("table", "scales"), tensors, strict=False))
    operands |= {"format": format, "scale": 4.0, "default_id": 5}
    ours = run_op(isa, "lookup", (4, 150), {"ids": ids}, **operands)
    theirs = twin(ops.lookup, ids, table, 4.0, 5)
    assert (np.abs(ours - theirs).max(axis=1) <= max_error * np.abs(theirs).max(axis=1)).all()
    with pytest.raises(ValueError, match="past the table"):
        run_op(isa, "lookup", (4, 150), {"ids": ids + 1}, **operands)
