"""The Triton kernels against plain torch: on a GPU, or else in Triton's interpreter."""

import numpy as np
import pytest
import torch

from rbln_cli.artifact import packing
from rbln_cli.graph import Op
from rbln_cli.models import ops
from rbln_cli.targets.cuda.operands import Attention, AttentionMetadata, Linear, Norm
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
    ours = result(lambda out: triton_backend.rotary(x, residual[:, :size], out), 3, 40)
    np.testing.assert_allclose(ours, ops.rotary(x, residual[:, :size]).cpu(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("rows", "window", "softcap"), [(1, None, None), (1, 70, 2.0), (25, 9, None)]
)
def test_paged_attention_reads_only_unmasked_slots(triton_backend, rows, window, softcap):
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
    op = Attention(12, 0.3, softcap, torch.float32)
    theirs = ops.paged_attention(
        q, k, v, positions[:, None], positions[:, None] + 1, 12, 0.3, window, softcap
    )
    for backend in (triton_backend, TorchBackend()):
        ours = result(
            lambda out, b=backend: b.attention(q[-rows:], keys, values, op, metadata, out), rows, 36
        )
        np.testing.assert_allclose(ours, theirs[-rows:].cpu(), atol=2e-5, rtol=0)
