import itertools

import numpy as np
import pytest

from rbln_cli.models import ops
from rbln_cli.targets.cpu import _native
from tests.targets.cpu.kernels import noise, run_op, twin


def check(isa, kind, values, *arguments, **operands):
    """`arguments` name the twin's, in its order."""
    theirs = twin(getattr(ops, kind), *((values | operands)[name] for name in arguments))
    ours = run_op(isa, kind, theirs.shape, values, **operands)
    np.testing.assert_allclose(ours, theirs, atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize(("width", "size"), [(1, 1), (17, 17), (40, 10), (1152, 1152)])
def test_norms(isa, width, size):
    x, weight = {"x": noise(0, 33, width) * 50 + 5}, noise(1, size)
    check(isa, "rms_norm", x, "x", "weight", "eps", "offset", weight=weight, eps=1e-6, offset=1.0)
    if width == size:
        check(
            isa,
            "layer_norm",
            x,
            "x",
            "weight",
            "bias",
            "eps",
            weight=weight,
            bias=noise(2, size),
            eps=1e-6,
        )


@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
@pytest.mark.parametrize("scale", [1.0, 30.0])
def test_activations(isa, activation, scale):
    sizes = np.concatenate([np.linspace(0, 12, 700), np.geomspace(1e-20, 1e6, 101)])
    x = np.stack([sizes, -sizes]).astype(np.float32)
    check(isa, "activate", {"x": x}, "x", "activation", "scale", activation=activation, scale=scale)


@pytest.mark.parametrize("head_dim", [2, 10, 64])
def test_rotary(isa, head_dim):
    frequencies = np.ldexp(np.float32(1), -np.arange(head_dim // 2))
    positions = {"positions": np.array([[0], [1], [777], [131071]], np.int32)}
    check(isa, "rotary_angles", positions, "positions", "frequencies", frequencies=frequencies)
    check(
        isa,
        "rotary",
        {"x": noise(0, 4, 3 * head_dim), "angles": noise(1, 4, head_dim)},
        "x",
        "angles",
    )


def test_ops_that_move_numbers(isa):
    x, index = noise(0, 49, 5), np.array([[48], [0], [0]], np.int32)
    for kind in ("add", "multiply"):
        for rows in (49, 1):
            check(isa, kind, {"x": x, "y": noise(1, rows, 5)}, "x", "y")
    check(isa, "select_rows", {"x": x, "index": index}, "x", "index")
    sequences = np.arange(49, dtype=np.int32)[:, None] // 20
    check(
        isa,
        "mean_rows",
        {"x": x, "sequences": sequences, "index": index},
        "x",
        "sequences",
        "index",
    )
    check(isa, "slice_rows", {"x": x}, "x", "start", "count", start=3, count=46)
    check(isa, "constant", {}, "table", table=x)
    for axis in (0, 1):
        check(isa, "concat", {"x": x, "y": noise(1, 49, 5)}, "x", "y", "axis", axis=axis)
    values = {"x": x, "index": np.arange(49, dtype=np.int32)[:, None] % 7}
    check(isa, "add_positions", values, "x", "table", "index", "offset", table=x[:9], offset=2)
    with pytest.raises(ValueError, match="past its table"):
        run_op(isa, "add_positions", x.shape, values, table=x[:9], offset=3)


@pytest.mark.parametrize("kind", ["space_to_depth", "average_pool", "depth_to_space"])
def test_ops_on_cells(isa, kind):
    check(isa, kind, {"x": noise(0, 7 * 10, 18)}, "x", "factor", "columns", factor=3, columns=10)


@pytest.mark.parametrize(("rows", "width", "groups"), [(1, 4, 2), (65, 18, 3), (700, 320, 32)])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_group_norm_keeps_its_precision_far_from_zero(isa, rows, width, groups, activation):
    x = noise(0, rows, width) + noise(1, width) + 100
    operands = {"weight": noise(2, width), "bias": noise(3, width), "groups": groups, "eps": 1e-5}
    operands["activation"] = activation
    ours, alone = (run_op(isa, "group_norm", x.shape, {"x": x}, n, **operands) for n in (7, 1))
    np.testing.assert_allclose(ours, twin(ops.group_norm, x, *operands.values()), atol=1e-4, rtol=0)
    assert np.array_equal(ours, alone)


@pytest.mark.parametrize(
    ("mode", "align_corners"),
    [("nearest", False), *itertools.product(["bilinear", "bicubic"], [False, True])],
)
def test_resize(isa, mode, align_corners):
    for height, width in ((1, 1), (3, 11), (5, 4), (12, 9)):
        options = {"columns": 4, "height": height, "width": width, "mode": mode}
        options["align_corners"] = align_corners
        check(isa, "resize", {"x": noise(0, 5 * 4, 3)}, "x", *options, **options)


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        ((4096, 1, 4, 4, -1), "outside the arena"),
        ((8, 1, 4, 4, -1), "overlaps"),
        ((64, 1, 5, 5, -1), "shape"),
    ],
)
def test_a_bad_operand_is_refused(x, cause):
    program = _native.Program(np.zeros(4096, np.uint8))
    with pytest.raises(ValueError, match=cause):
        program.add(
            "activate", {"x": _native.Value(*x), "out": _native.Value(0, 1, 4, 4, -1), "scale": 1}
        )
