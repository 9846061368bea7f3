"""The Triton kernels against plain torch: on a GPU, or else in Triton's interpreter."""

import numpy as np
import pytest
import torch

from rbln_cli.artifact import packing
from rbln_cli.graph import Op
from rbln_cli.models import ops
from rbln_cli.targets.cuda.operands import (
    Attention,
    AttentionMetadata,
    GatedDelta,
    Linear,
    Norm,
    Segments,
)
from rbln_cli.targets.cuda.torch_backend import TorchBackend, dequantize, rotate
from rbln_cli.targets.cuda.weights import Weights

pytest.importorskip("triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.cuda if DEVICE.type == "cuda" else pytest.mark.slow


@pytest.fixture
def triton_backend():
    from rbln_cli.targets.cuda.triton_backend import TritonBackend

    backend = TritonBackend()
    backend.gemm_dtype = torch.float16  # the interpreter has no bfloat16 product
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
def test_linear(triton_backend, format, gated, rows):
    weight = np.random.default_rng(0).standard_normal((64, 600), np.float32) / 25
    op = Op("linear", 0, {}, {"weight": "w"}, {"format": format, "gated": gated})
    matrix = Weights({"w": packing.pack(weight, format)}, DEVICE).matrix(op, 42, 600)
    x, bias, update = noise(1, rows, 600), noise(2, 1, 42)[0], noise(3, rows, 42).contiguous()
    residual = noise(4, rows, 21 if gated else 42)
    dense = dequantize(matrix, slice(None), torch.float32)
    rotated = rotate(x, matrix)
    y = rotated @ dense[:, : rotated.shape[1]].T + bias + update
    theirs = ops.activate(y[:, ::2], "silu") * y[:, 1::2] if gated else ops.activate(y, "silu")
    theirs += residual
    linear = Linear(matrix, bias, "silu", gated)
    ours = result(
        lambda out: triton_backend.linear(x, linear, update, residual, out), *residual.shape
    )
    rounded = rows > 2 and format != "float32"  # to float16, on both sides of each product
    np.testing.assert_allclose(ours, theirs.cpu(), atol=0.01 if rounded else 2e-5, rtol=0)


@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
def test_activations(triton_backend, activation):
    x = noise(0, 1, 64) * torch.logspace(-3, 1, 64, device=DEVICE)
    op = Op("linear", 0, {}, {"weight": "w"}, {"format": "float32"})
    matrix = Weights({"w": packing.pack(np.eye(64, dtype=np.float32), "float32")}, DEVICE).matrix(
        op, 64, 64
    )
    ours = result(
        lambda out: triton_backend.linear(
            x, Linear(matrix, None, activation, False), None, None, out
        ),
        1,
        64,
    )
    np.testing.assert_allclose(ours, ops.activate(x, activation).cpu(), atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize(("size", "layer_norm"), [(10, False), (40, False), (40, True)])
def test_norm_and_rotary(triton_backend, size, layer_norm):
    x, residual, (weight, bias) = noise(0, 3, 40), noise(1, 3, 40), noise(2, 2, size)
    norm = Norm(weight, bias, 1e-5, 0.0) if layer_norm else Norm(weight, None, 1e-5, 1.0)
    ours, theirs = (
        result(lambda out, b=b: b.norm(x, norm, residual, out), 3, 40)
        for b in (triton_backend, TorchBackend())
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0)
    ours = result(lambda out: triton_backend.rotary(x, residual[:, :size], size, 0, out), 3, 40)
    np.testing.assert_allclose(ours, ops.rotary(x, residual[:, :size]).cpu(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("start", [0, 5, 14])
def test_rotary_over_part_of_a_head(triton_backend, start):
    x, angles = noise(0, 3, 40), noise(1, 3, 6)
    ours = result(lambda out: triton_backend.rotary(x, angles, 20, start, out), 3, 40)
    np.testing.assert_allclose(ours, ops.rotary(x, angles, 20, start).cpu(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("format", ["float32", "int8", "int4"])
def test_each_row_takes_its_own_expert(triton_backend, format):
    weight = np.random.default_rng(0).standard_normal((3 * 32, 70), np.float32) / 8
    bias = noise(1, 1, 3 * 32)[0].contiguous()
    arrays = {"w": packing.pack(weight, format), "b": bias.cpu().numpy()}
    op = Op("experts", 0, {}, {"down": "w", "down_bias": "b"}, {"down_format": format})
    stack = Weights(arrays, DEVICE).stack(op, "down", 3, 21, 70)
    x, experts = noise(2, 4, 70), torch.tensor([2, 0, 2, 1], device=DEVICE)
    dense = torch.from_numpy(packing.unpack(arrays["w"], format, 70)).to(DEVICE)
    theirs = (x @ dense.T + bias).view(4, 3, 32)[range(4), experts].cpu()
    ours = result(lambda out: triton_backend.stacked_linear(x, stack, experts, out), 4, 32)
    np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=0)


def test_gated_delta_goes_on_from_a_state_and_leaves_it_as_it_was(triton_backend):
    x, a, b, (a_log, dt_bias) = (
        noise(0, 9, 40 + 152),
        noise(1, 9, 4),
        noise(2, 9, 4),
        noise(3, 2, 4),
    )
    theirs = ops.gated_delta(x, a, b, a_log - 3, dt_bias, 2, 10).cpu()
    decay = (-(a_log - 3).exp() * torch.nn.functional.softplus(a + dt_bias)).exp()

    def check(backend, op, rows, table):
        segments = Segments(torch.tensor(table, device=DEVICE).int(), max(n for _, n, *_ in table))
        operands = x[rows], decay[rows], b[rows].sigmoid(), op, segments
        ours = result(lambda out: backend.gated_delta(*operands, out), len(rows), 152)
        np.testing.assert_allclose(ours, theirs[rows], atol=1e-5, rtol=0)

    for backend in (triton_backend, TorchBackend()):
        op = GatedDelta(2, torch.full((4, 4, 10, 64), torch.nan, device=DEVICE))
        check(backend, op, [0, 1, 2, 3, 4], [(0, 5, -1, 2)])
        check(backend, op, [0, 5, 6, 7], [(0, 1, -1, 0), (1, 3, 2, 1)])
        check(backend, op, [5, 8], [(0, 1, 2, 0), (1, 1, 1, 3)])


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize(
    ("rows", "window", "softcap"), [(1, None, None), (1, 70, 2.0), (25, 9, None)]
)
def test_paged_attention_reads_only_unmasked_slots(
    triton_backend, rows, window, softcap, has_sinks
):
    q, k, v = noise(0, 150, 3 * 12), noise(1, 150, 12), noise(2, 150, 12)
    positions = torch.arange(150, device=DEVICE, dtype=torch.int32)
    table = torch.tensor(np.random.default_rng(0).permutation(40), device=DEVICE).int()
    begins = (positions - (window or 999) + 1).clamp(min=0)[-rows:]
    kept = positions[begins[0] :]
    keys, values = torch.full((2, 200, 12), torch.nan, device=DEVICE)
    triton_backend.store_kv(k[kept], v[kept], table[kept // 5] * 5 + kept % 5, keys, values)
    size = min(rows, triton_backend.max_tile_rows(3, 12))
    tiles = torch.tensor(
        [(row, min(size, rows - row), 0) for row in range(0, rows, size)], device=DEVICE
    ).int()
    metadata = AttentionMetadata(begins, positions[-rows:] + 1, tiles, size, 150, table[None], 5)
    sinks = noise(3, 1, 3)[0] + 3 if has_sinks else None
    op = Attention(12, 0.3, softcap, torch.float32, sinks)
    theirs = ops.paged_attention(
        q, k, v, positions[:, None], positions[:, None] + 1, 12, 0.3, window, softcap, sinks=sinks
    )
    for backend in (triton_backend, TorchBackend()):
        ours = result(
            lambda out, b=backend: b.attention(q[-rows:], keys, values, op, metadata, out), rows, 36
        )
        np.testing.assert_allclose(ours, theirs[-rows:].cpu(), atol=2e-5, rtol=0)
