"""The recurrent kernels against their twins, with a sequence cut into steps."""

import numpy as np
import pytest

from rbln_cli.models import ops
from rbln_cli.targets.cpu import _native
from rbln_cli.units import round_up
from tests.targets.cpu.kernels import noise, run_op, twin

ROWS = 45


def in_steps(isa, kind, width, values, state_size, cuts, threads=2, **operands):
    """The two states start as NaN, and take turns."""
    states = np.full(2 * state_size, np.nan, np.float32)
    operands |= {"states": states, "state_size": state_size, "num_blocks": 2, "pool": 0}
    parts = []
    for number, (start, end) in enumerate(zip([0, *cuts], [*cuts, ROWS], strict=True)):
        table = np.array([(number - 1) % 2 if number else -1, number % 2], np.int32)
        step = _native.Step([end - start], [0] * (end - start), [[table]], [])
        rows = {name: value[start:end] for name, value in values.items()}
        parts.append(run_op(isa, kind, (end - start, width), rows, threads, step, **operands))
    return np.concatenate(parts)


@pytest.mark.parametrize(("width", "taps"), [(1, 2), (37, 4), (4200, 4), (16, 7)])
def test_causal_convolution(isa, width, taps):
    x, operands = noise(0, ROWS, width), {"weight": noise(1, width, 1, taps), "activation": "silu"}
    arguments = (isa, "causal_convolution", width, {"x": x}, (taps - 1) * width)
    whole = in_steps(*arguments, [], **operands)
    theirs = twin(ops.causal_convolution, x, *operands.values())
    np.testing.assert_allclose(whole, theirs, atol=4e-6, rtol=2e-6)
    assert np.array_equal(whole, in_steps(*arguments, [1, 2, 4, 44], threads=3, **operands))


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_dim", "value_dim"), [(1, 1, 1, 1), (2, 6, 11, 37), (2, 2, 128, 128)]
)
def test_gated_delta(isa, key_heads, heads, key_dim, value_dim):
    width = heads * value_dim
    values = {"x": noise(0, ROWS, 2 * key_heads * key_dim + width)}
    values |= {"a": 12 * noise(1, ROWS, heads), "b": 3 * noise(2, ROWS, heads)}
    operands = {"a_log": noise(3, heads) - 3, "dt_bias": noise(4, heads)}
    operands |= {"key_heads": key_heads, "key_dim": key_dim}
    arguments = (isa, "gated_delta", width, values, heads * key_dim * round_up(value_dim, 32))
    whole = in_steps(*arguments, [], **operands)
    theirs = twin(ops.gated_delta, *values.values(), *operands.values())
    np.testing.assert_allclose(whole, theirs, atol=2e-6, rtol=2e-6)
    assert np.array_equal(whole, in_steps(*arguments, [1, 2, 4, 44], threads=3, **operands))


@pytest.mark.parametrize("table", [[0, 0], [-2, 1], [0, 2], [0, -1], [0]])
def test_a_state_outside_the_pool_is_refused(isa, table):
    step = _native.Step([1], [0], [[np.array(table, np.int32)]], [])
    operands = {"weight": noise(0, 3, 1, 2), "activation": "silu", "states": noise(1, 6)}
    operands |= {"state_size": 3, "num_blocks": 2, "pool": 0}
    with pytest.raises(ValueError, match="a state is out of range"):
        run_op(isa, "causal_convolution", (1, 3), {"x": noise(2, 1, 3)}, 1, step, **operands)
