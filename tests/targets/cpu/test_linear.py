import numpy as np
import pytest

from rbln_cli.artifact import packing
from rbln_cli.artifact.lora import Lora, Update
from rbln_cli.artifact.tensors import to_bfloat16, to_float32
from rbln_cli.graph import Op
from rbln_cli.models import ops
from rbln_cli.targets.cpu import _native
from rbln_cli.targets.cpu.adapters import pack_adapter
from rbln_cli.units import round_up
from tests.targets.cpu.kernels import noise, run_op, twin

FORMATS = ["float32", "float16", "bfloat16", "int8"]
# With unit outputs. int8 rounds each side to 1/127 of its group's peak: 0.6% of a typical value.
ERRORS = {"float32": 2e-5, "float16": 2e-5, "bfloat16": 2e-5, "int8": 0.05}
NARROW = ["int4", "int5", "int6"]
SHAPES = [
    (1, 1, 1),
    (1, 64, 32),
    (2, 63, 31),
    (3, 65, 33),
    (5, 200, 17),
    (7, 130, 100),
    (13, 576, 96),
]
SHAPES += [(25, 70, 260), (61, 1100, 48)]


def weight(seed, outputs, depth):
    """Exact in every float format."""
    values = exact(noise(seed, outputs, depth) * depth**-0.5)
    return np.where(np.abs(values) < 1e-4, 0, values)


def exact(values):
    """A processor with a bfloat16 dot product rounds inputs too."""
    return to_float32(to_bfloat16(values))


def packed(parts, format, gated=False):
    columns = packing.part_columns([len(part) for part in parts], gated)
    rows = packing.gather(parts, columns, 0, packing.count_panels(columns) * packing.PANEL)
    return packing.pack(rows, format) if rows.ndim == 2 else rows


def linear(isa, x, parts, format, residual=None, gated=False, **options):
    width = len(parts[0]) if gated else packing.part_columns([*map(len, parts)], False)[-1][-1] + 1
    values = {"x": x} | ({} if residual is None else {"residual": residual})
    options |= {"weight": packed(parts, format, gated), "weight_name": "w", "format": format}
    return run_op(isa, "linear", (len(x), width), values, gated=gated, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_linear_matches_its_twin_on_ragged_sizes(isa, format):
    for rows, depth, outputs in SHAPES:
        x, w, bias = exact(noise(0, rows, depth)), weight(1, outputs, depth), noise(2, outputs)
        residual = noise(3, rows, outputs)
        ours = linear(isa, x, [w], format, residual, bias=packed([bias], format))
        theirs = twin(ops.linear, x, w, bias) + residual
        np.testing.assert_allclose(ours, theirs, atol=ERRORS[format], rtol=0)


@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
def test_a_gated_linear_matches_its_twins(isa, activation):
    x, gate, up = noise(0, 9, 70), weight(1, 41, 70), weight(2, 41, 70)
    ours = linear(isa, x, [gate, up], "float32", gated=True, activation=activation)
    theirs = twin(ops.activate, twin(ops.linear, x, gate), activation) * twin(ops.linear, x, up)
    np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=0)


@pytest.mark.parametrize("format", packing.QUANTIZED)
@pytest.mark.parametrize("spacing", [1, 2, 3, 4, 16])
def test_integer_sums_are_exact_at_the_extremes(isa, format, spacing):
    """Inputs and weights that are all as large as they may be, and agree in sign, would overflow a
    16-bit sum. Having one size, they are rounded by one factor, and the rest must be exact."""
    signs = np.sign(noise(0, 40, 64))
    signs[:2] = [[1], [-1]]
    signs = (signs if format == "int8" else np.sign(signs[:, :1]) * np.abs(signs)) * (
        np.arange(64) % spacing == 0
    )
    x, w = (np.float32(part) @ packing.hadamard() for part in (signs[:7], signs))
    ours, theirs = linear(isa, x, [w], format), x @ w.T
    factor = ours[0, 0] / theirs[0, 0]
    assert abs(factor - 1) < 0.02
    np.testing.assert_allclose(ours, factor * theirs, rtol=1e-6, atol=1e-3)


@pytest.mark.parametrize("format", NARROW)
def test_a_narrow_format_matches_its_twin_on_weights_that_it_can_hold(isa, format):
    low, high = packing.GRIDS[format]
    for rows, depth, outputs in SHAPES:
        codes = np.random.default_rng(0).integers(low, high + 1, (outputs, round_up(depth, 64)))
        codes[:, ::64] = low
        w = (
            (codes.reshape(-1, 64) @ packing.hadamard() / (4 * low))
            .reshape(outputs, -1)
            .astype(np.float32)
        )
        x, factors = noise(0, rows, depth) * depth**-0.5, 1 + noise(1, w.shape[1]) / 4
        ours = linear(isa, x, [w], format, input_factors=factors)
        theirs = twin(ops.linear, x * factors[:depth], w[:, :depth])
        np.testing.assert_allclose(ours, theirs, atol=ERRORS["int8"], rtol=0)
        assert np.array_equal(linear(isa, x[-1:], [w], format, input_factors=factors), ours[-1:])


def test_int4_rounds_better_than_to_the_nearest_step(isa):
    x, w = noise(0, 8, 640), weight(1, 64, 640)
    groups = w.reshape(-1, 64)
    steps = np.abs(groups).max(axis=1, keepdims=True) / 7
    nearest = (np.rint(groups / steps) * steps).reshape(w.shape)
    assert (linear(isa, x, [w], "int4") - x @ w.T).std() < 0.9 * (x @ (nearest - w).T).std()


@pytest.mark.parametrize("format", packing.QUANTIZED)
def test_the_kernels_and_numpy_read_the_same_weights(isa, format):
    w = weight(0, 64, 200)
    panels, ids = packing.pack(w, format), np.arange(64, dtype=np.int32)[:, None]
    operands = {"weight": panels, "format": format, "count": 64, "scale": 1.0}
    read = run_op(isa, "embed", w.shape, {"ids": ids}, **operands)
    np.testing.assert_allclose(read, packing.unpack(panels, format, 200), atol=1e-6, rtol=0)
    assert 0.5 < (read - w).std() / w.std() * 2 ** packing.BITS[format] < 2.5


@pytest.mark.parametrize(("remainder", "error"), [("int4", 0.07), ("int2", 0.15)])
def test_a_screened_row_has_the_exact_top_logits_and_an_unscreened_one_has_all(
    isa, remainder, error
):
    """The limits are six times the usual error, since there are 180,000 logits."""
    x, w = noise(0, 9, 100), weight(1, 20011, 100)
    rows, format = np.pad(w, ((0, -len(w) % packing.PANEL), (0, 0))), f"int4+{remainder}"
    head = {"format": "int4", "remainder_format": remainder}
    head["weight"] = packing.pack_integers(rows, format)
    head["remainder"] = packing.pack_integers(rows, format, remainder=True)

    def run(x, threads, screened):
        step, shape = _native.Step([len(x)], (), (), [], screened), (len(x), len(w))
        return run_op(isa, "linear", shape, {"x": x}, threads, step, weight_name="w", **head)

    exact, screened, theirs = run(x, 2, []), run(x, 2, [64] * 9), x @ w.T
    assert np.abs(exact - theirs).max() < error < np.abs(screened - theirs).max() < 0.8
    top = np.argsort(-exact)[:, :64]
    assert np.array_equal(np.argsort(-screened)[:, :64], top)
    assert np.array_equal(*(np.take_along_axis(found, top, 1) for found in (exact, screened)))
    flags = np.array([1, 0, 0, 1, 1, 0, 1, 0, 1], bool)
    assert np.array_equal(
        run(x, 5, (64 * flags).tolist()), np.where(flags[:, None], screened, exact)
    )
    assert np.array_equal(run(x[5:6], 1, [64]), screened[5:6])
    with pytest.raises(ValueError, match="screens other rows"):
        run(x, 1, [64])
    values = {"ids": np.array([[0], [20010]], np.int32), "given": x[:2]}
    read = run_op(isa, "embed", (2, 100), values, count=len(w), scale=10.0, **head)
    np.testing.assert_allclose(read, 10 * w[[0, -1]], atol=error, rtol=0)


@pytest.mark.parametrize("format", FORMATS + NARROW)
@pytest.mark.parametrize(
    ("rows", "depth", "outputs"), [(1, 2100, 70), (1, 64, 900), (150, 130, 40)]
)
def test_any_number_of_threads_gives_the_same_bits(isa, format, rows, depth, outputs):
    """They divide a lone row's depth, its panels, and many rows."""
    x, w, residual = noise(0, rows, depth), weight(1, outputs, depth), noise(2, rows, outputs)
    alone = linear(isa, x, [w], format, residual, threads=1, activation="silu")
    for threads in (2, 3, 7, 64):
        found = linear(isa, x, [w], format, residual, threads=threads, activation="silu")
        assert np.array_equal(found, alone)


def test_screening_widens_for_a_head_whose_high_bits_say_little(isa):
    """Every token has a large part in common, as real ones do. It coarsens their steps, until the
    high bits' error is as large as the differences between the logits."""
    x, w = noise(0, 40, 64), weight(1, 32768, 64) + 10 * weight(2, 1, 64)
    head = {"weight_name": "w", "format": "int4", "weight": packing.pack_integers(w, "int4+int4")}
    head["remainder"] = packing.pack_integers(w, "int4+int4", remainder=True)

    def top(k):
        step = _native.Step([len(x)], (), (), [], [k] * len(x))
        return np.sort(run_op(isa, "linear", (len(x), len(w)), {"x": x}, 2, step, **head))

    exact = top(0)
    for k in (1, 20, 64):
        assert np.array_equal(top(k)[:, -k:], exact[:, -k:])


def test_the_hadamard_rotation_keeps_an_outlier_from_coarsening_its_group(isa):
    x, w = noise(0, 8, 256), weight(1, 64, 256)
    x[:, 5], w[:, 5] = 100, 0
    plain_step = 100 / 127  # the step that the group's other inputs would have with no rotation
    assert (linear(isa, x, [w], "int8") - x @ w.T).std() < plain_step / 12**0.5 / 2 * 0.75


@pytest.mark.parametrize("format", FORMATS + NARROW)
def test_a_row_has_the_same_bits_in_any_batch(isa, format):
    x, w = noise(0, 29, 200), weight(1, 75, 200)
    whole = linear(isa, x, [w], format, threads=1, activation="silu")
    for count in (*range(1, 14), 28):
        part = linear(isa, x[-count:], [w], format, threads=1 + count % 3, activation="silu")
        assert np.array_equal(part, whole[-count:])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_each_row_takes_its_own_adapter(isa, format, gated):
    x, parts = exact(noise(0, 15, 100)), {"a": weight(1, 41, 100), "b": weight(2, 41, 100)}
    loras = [
        Lora({n: Update(weight(r, r, 100), weight(r + 1, 41, r), 0.5) for n, r in ranks.items()})
        for ranks in ({"a": 4}, {"a": 17, "b": 3}, {"b": 40})
    ]
    op = Op(
        "linear", 0, {}, {"weight": "w"}, {"format": format, "gated": gated}, {"a": 41, "b": 41}
    )
    adapters = [*(pack_adapter(lora, [(op, None)]) for lora in loras), None]
    choices = [0, 0, 3, 1, 2, 2, 2, 2, 2, 2, 2, 3, 3, 1, 0]

    def run(rows):
        step = _native.Step([len(rows)], (), (), [[adapters[choices[row]] for row in rows]])
        return linear(isa, x[rows], list(parts.values()), format, gated=gated, step=step)

    together = run(list(range(15)))
    for row, choice in enumerate(choices):
        updates = loras[choice].updates if choice < 3 else {}
        deltas = {name: u.scale * u.up @ u.down for name, u in updates.items()}
        a, b = (x[row] @ (w + deltas.get(name, 0)).T for name, w in parts.items())
        theirs = a * b if gated else np.concatenate([a, np.zeros(7), b])
        np.testing.assert_allclose(together[row], theirs, atol=3 * ERRORS[format], rtol=0)
        assert np.array_equal(run([row])[0], together[row])


@pytest.mark.parametrize("format", FORMATS)
def test_embed_reads_rows_back(isa, format):
    table, given = weight(0, 70, 100), noise(1, 5, 100)
    ids = np.array([[0], [69], [-1], [32], [31]], np.int32)
    operands = {"weight": packed([table], format), "format": format, "count": 70, "scale": 10.0}
    ours = run_op(isa, "embed", (5, 100), {"ids": ids, "given": given}, **operands)
    np.testing.assert_allclose(ours, twin(ops.embed, ids, given, table, 10.0), atol=ERRORS[format])
    with pytest.raises(ValueError, match="past the embedding table"):
        run_op(isa, "embed", (5, 100), {"ids": ids + 1, "given": given}, **operands)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("height", "width", "channels"), [(37, 41, 9), (75, 61, 64), (1, 1, 128), (3, 1, 64)]
)
def test_a_convolution_matches_its_twin(isa, stride, format, height, width, channels):
    x, rows, bias = (
        exact(noise(0, height * width, channels)),
        weight(1, 35, 9 * channels),
        noise(2, 35),
    )
    w = rows.reshape(35, 3, 3, channels).transpose(0, 3, 1, 2)
    theirs = twin(ops.convolution, x, w, bias, width, stride)
    values = {"x": x, "residual": noise(3, *theirs.shape)}
    operands = {"weight": packed([rows], format), "bias": packed([bias], "float32")}
    operands |= {"format": format, "columns": width, "stride": stride}
    ours, alone = (run_op(isa, "convolution", theirs.shape, values, n, **operands) for n in (16, 1))
    assert np.array_equal(ours, alone)
    if format != "int8":
        np.testing.assert_allclose(ours, theirs + values["residual"], atol=ERRORS[format], rtol=0)

    # It has the bits of a linear over each output's nine inputs, and so that op's rounding.
    padded = np.pad(x.reshape(height, width, channels), ((1, 1), (1, 1), (0, 0)))
    taps = [padded[y : y + height : stride, x : x + width : stride] for y, x in np.ndindex(3, 3)]
    values["x"] = np.concatenate(taps, axis=2).reshape(len(ours), -1)
    assert np.array_equal(
        ours, run_op(isa, "linear", ours.shape, values, weight_name="w", **operands)
    )
