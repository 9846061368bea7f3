"""The Triton kernels against plain torch: on a GPU, or else in Triton's interpreter."""

import numpy as np
import pytest
import torch

from rbln_cli.artifact import packing
from rbln_cli.graph import Op
from rbln_cli.models import ops
from rbln_cli.targets.cuda.operands import Heads, Linear, Sight
from rbln_cli.targets.cuda.plain import Plain, turned, widen
from rbln_cli.targets.cuda.weights import Weights

pytest.importorskip("triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.cuda if DEVICE.type == "cuda" else pytest.mark.slow


@pytest.fixture
def fused():
    from rbln_cli.targets.cuda.fused import Fused

    backend = Fused()
    backend.product_dtype = torch.float16  # the interpreter has no bfloat16 product
    return backend


def noise(seed, rows, width):
    """With a stride wider than its rows, as in an arena."""
    values = np.random.default_rng(seed).standard_normal((rows, width + 3), np.float32)
    return torch.from_numpy(values).to(DEVICE)[:, :width]


def result(work, rows, width):
    out = torch.full((rows + 1, width + 3), torch.nan, device=DEVICE)
    work(out[:rows, :width])
    assert out[rows].isnan().all() and out[:, width:].isnan().all(), "it wrote out of bounds"
    return out[:rows, :width].cpu()


@pytest.mark.parametrize("rows", [1, 2, 19])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("format", ["float32", "int8", "int4"])
def test_linear(fused, format, gated, rows):
    weight = np.random.default_rng(0).standard_normal((64, 600), np.float32) / 25
    op = Op("linear", 0, {}, {"weight": "w"}, {"format": format, "gated": gated})
    matrix = Weights({"w": packing.pack(weight, format)}, DEVICE).matrix(op, 42, 600)
    x, bias, update = noise(1, rows, 600), noise(2, 1, 42)[0], noise(3, rows, 42).contiguous()
    residual = noise(4, rows, 21 if gated else 42)
    y = (
        turned(x, matrix)
        @ widen(matrix, slice(None), torch.float32)[:, : 600 if format == "float32" else None].T
        + bias
        + update
    )
    theirs = (
        ops.activate(y[:, ::2], "silu") * y[:, 1::2] if gated else ops.activate(y, "silu")
    ) + residual
    linear = Linear(matrix, bias, "silu", gated)
    ours = result(lambda out: fused.linear(x, linear, update, residual, out), *residual.shape)
    rounded = rows > 2 and format != "float32"  # to float16, on both sides of each product
    np.testing.assert_allclose(ours, theirs.cpu(), atol=0.01 if rounded else 2e-5, rtol=0)


@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
def test_activations(fused, activation):
    x = noise(0, 1, 64) * torch.logspace(-3, 1, 64, device=DEVICE)
    op = Op("linear", 0, {}, {"weight": "w"}, {"format": "float32"})
    matrix = Weights({"w": packing.pack(np.eye(64, dtype=np.float32), "float32")}, DEVICE).matrix(
        op, 64, 64
    )
    ours = result(
        lambda out: fused.linear(x, Linear(matrix, None, activation, False), None, None, out), 1, 64
    )
    np.testing.assert_allclose(ours, ops.activate(x, activation).cpu(), atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize(("size", "centred"), [(10, False), (40, False), (40, True)])
def test_norm_and_rotary(fused, size, centred):
    x, residual, (weight, bias) = noise(0, 3, 40), noise(1, 3, 40), noise(2, 2, size)
    arguments = (x, weight, bias if centred else None, 1e-5, 0.0 if centred else 1.0, residual)
    ours, theirs = (
        result(lambda out, b=b: b.norm(*arguments, out), 3, 40) for b in (fused, Plain())
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0)
    ours = result(lambda out: fused.rotary(x, residual[:, :size], out), 3, 40)
    np.testing.assert_allclose(ours, ops.rotary(x, residual[:, :size]).cpu(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("rows", "window", "softcap"), [(1, None, None), (1, 70, 2.0), (25, 9, None)]
)
def test_paged_attention_reads_only_what_it_sees(fused, rows, window, softcap):
    q, k, v = noise(0, 150, 3 * 12), noise(1, 150, 12), noise(2, 150, 12)
    positions = torch.arange(150, device=DEVICE, dtype=torch.int32)
    table = torch.tensor(np.random.default_rng(0).permutation(40), device=DEVICE).int()
    begins = (positions - (window or 999) + 1).clamp(min=0)[-rows:]
    kept = positions[begins[0] :]
    keys, values = torch.full((2, 200, 12), torch.nan, device=DEVICE)
    fused.store(k[kept], v[kept], table[kept // 5] * 5 + kept % 5, keys, values)
    size = min(rows, fused.max_tile_rows(3, 12))
    tiles = torch.tensor(
        [(row, min(size, rows - row), 0) for row in range(0, rows, size)], device=DEVICE
    ).int()
    sight = Sight(begins, positions[-rows:] + 1, tiles, size, 150, table[None], 5)
    heads = Heads(12, 0.3, softcap, torch.float32)
    theirs = ops.paged_attention(
        q, k, v, positions[:, None], positions[:, None] + 1, 12, 0.3, window, softcap
    )
    for backend in (fused, Plain()):
        ours = result(
            lambda out, b=backend: b.attend(q[-rows:], keys, values, sight, heads, out), rows, 36
        )
        np.testing.assert_allclose(ours, theirs[-rows:].cpu(), atol=2e-5, rtol=0)
