import numpy as np
import pytest
import torch

from rbln_cli.artifact.memory import ELEMENT_BYTES
from rbln_cli.models import ops
from rbln_cli.targets.cpu import _native
from rbln_cli.units import ceil_div, round_up
from tests.targets.cpu.kernels import noise, run_op, twin

CACHES = {"float32": torch.float32, "float16": torch.float16, "fp8": torch.float8_e4m3fn}


def heads(rows, count, kv_heads, head_dim):
    return [noise(seed, rows, n * head_dim) for seed, n in enumerate((count, kv_heads, kv_heads))]


def paged(isa, qkv, head_dim, cuts, block=16, window=None, format="float32", ends=None, threads=2):
    """Feeds one sequence in the steps that `cuts` divide, through shuffled blocks full of NaN."""
    q, k, v = qkv
    positions = np.arange(len(q), dtype=np.int32)[:, None]
    ends = positions + 1 if ends is None else ends
    blocks = ceil_div(len(q), block) + 2
    table = np.random.default_rng(0).permutation(blocks).astype(np.int32)
    column = round_up(blocks * block, 16) * k.shape[1] // head_dim * ELEMENT_BYTES[format]
    operands = {"head_dim": head_dim, "scale": 0.3, "window": window, "pool": 0}
    operands |= {"block_size": block, "num_blocks": blocks, "cache_format": format}
    operands["keys"] = np.full(column * head_dim, 255, np.uint8)
    operands["values"] = np.full(column * round_up(head_dim, 16), 255, np.uint8)
    found = []
    for rows in np.split(np.arange(len(q)), cuts):
        values = {
            "q": q[rows],
            "k": k[rows],
            "v": v[rows],
            "positions": positions[rows],
            "ends": ends[rows],
        }
        step = _native.Step([len(rows)], [0] * len(rows), [[table]], [])
        found.append(
            run_op(isa, "paged_attention", q[rows].shape, values, threads, step, **operands)
        )
    k, v = (torch.tensor(t).to(CACHES[format]).float().numpy() for t in (k, v))
    return np.concatenate(found), twin(
        ops.paged_attention, q, k, v, positions, ends, head_dim, 0.3, window
    )


@pytest.mark.parametrize("format", CACHES)
@pytest.mark.parametrize(
    ("rows", "count", "kv_heads", "head_dim", "block", "window"),
    [
        (1, 1, 1, 2, 1, None),
        (37, 4, 2, 10, 5, 8),
        (290, 9, 3, 64, 16, None),
        (300, 2, 1, 256, 32, 33),
        (260, 2, 1, 512, 7, None),
    ],
)
def test_paged_attention_matches_its_twin(
    isa, format, rows, count, kv_heads, head_dim, block, window
):
    cuts = [cut for cut in (3, 20, 21, 255, 256, 257, 289) if cut < rows]
    ours, theirs = paged(
        isa, heads(rows, count, kv_heads, head_dim), head_dim, cuts, block, window, format
    )
    np.testing.assert_allclose(ours, theirs, atol=5e-5, rtol=0)


@pytest.mark.parametrize("window", [None, 6])
def test_bidirectional_rows_match_their_twin(isa, window):
    ends = np.arange(1, 281, dtype=np.int32)[:, None]
    ends[4:20], ends[250:270] = 20, 270
    ours, theirs = paged(isa, heads(280, 4, 2, 16), 16, [2, 30, 250, 270], window=window, ends=ends)
    np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=0)


@pytest.mark.parametrize("format", CACHES)
@pytest.mark.parametrize("window", [None, 270])
def test_bits_do_not_depend_on_steps_blocks_or_threads(isa, window, format):
    qkv = heads(560, 3, 1, 24)
    whole = paged(isa, qkv, 24, [], 16, window, format, threads=1)[0]
    for cuts, block, threads in (([7, 300, *range(505, 560)], 7, 3), (range(50, 560, 50), 64, 2)):
        assert np.array_equal(
            paged(isa, qkv, 24, list(cuts), block, window, format, None, threads)[0], whole
        )


@pytest.mark.parametrize(
    ("rows", "count", "head_dim"), [(1, 1, 4), (36, 2, 12), (257, 3, 72), (600, 2, 64)]
)
def test_unmasked_attention_matches_its_twin(isa, rows, count, head_dim):
    q, k, v = heads(rows, count, count, head_dim)
    ours = run_op(isa, "attention", q.shape, {"q": q, "k": k, "v": v}, head_dim=head_dim, scale=0.3)
    np.testing.assert_allclose(ours, twin(ops.attention, q, k, v, head_dim, 0.3), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "mask", [(False, None, None), (True, None, 1.5), (True, 9, None), (False, 9, 3.0)]
)
def test_packed_sequences_match_their_twin_and_their_solo_runs(isa, mask):
    lengths, options = (
        (1, 17, 270, 16, 3),
        dict(zip(("causal", "window", "softcap"), mask, strict=True)),
    )
    q, k, v = heads(sum(lengths), 4, 2, 12)
    numbers = np.repeat(np.arange(5, dtype=np.int32), lengths)[:, None]

    def run(rows):
        values = {"q": q[rows], "k": k[rows], "v": v[rows], "sequences": numbers[rows]}
        return run_op(isa, "attention", q[rows].shape, values, head_dim=12, scale=0.3, **options)

    ours = run(slice(None))
    np.testing.assert_allclose(
        ours, twin(ops.attention, q, k, v, 12, 0.3, numbers, *mask), atol=2e-5, rtol=0
    )
    assert np.array_equal(run(slice(18, 288)), ours[18:288])


@pytest.mark.parametrize(
    ("window", "ahead", "quantized"), [(None, None, False), (5, 4, False), (None, None, True)]
)
def test_a_relative_bias_and_a_centred_window_match_their_twin(isa, window, ahead, quantized):
    lengths, bias = (1, 17, 270, 3), noise(5, 21, 4)
    q, k, v = heads(sum(lengths), 4, 4, 12)
    numbers = np.repeat(np.arange(4, dtype=np.int32), lengths)[:, None]
    values = {"q": q, "k": k, "v": v, "sequences": numbers, "bias": bias}
    options = {"window": window, "ahead": ahead, "quantized": quantized}
    ours = run_op(isa, "attention", q.shape, values, head_dim=12, scale=0.3, **options)
    theirs = twin(ops.attention, q, k, v, 12, 0.3, numbers, False, window, None, ahead, bias)
    np.testing.assert_allclose(ours, theirs, atol=0.015 if quantized else 2e-5, rtol=0)


def test_a_few_queries_over_other_keys_and_their_weights(isa):
    q, k, v = heads(300, 2, 2, 12)
    values, options = {"q": q[:5], "k": k}, {"head_dim": 12, "scale": 0.3}
    ours = run_op(isa, "attention", (5, 24), values | {"v": v}, **options)
    np.testing.assert_allclose(ours, twin(ops.attention, q[:5], k, v, 12, 0.3), atol=2e-5, rtol=0)
    ours = run_op(isa, "attention_weights", (5, 620), values, keys=310, **options)
    np.testing.assert_allclose(
        ours, twin(ops.attention_weights, q[:5], k, 12, 0.3, 310), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("window", [None, 300])
def test_many_threads_divide_queries_and_spans_and_give_the_same_bits(isa, window):
    qkv, cuts = heads(600, 4, 1, 16), [200, 520, 521, 524, 599]
    alone, _ = paged(isa, qkv, 16, cuts, window=window, threads=1)
    for threads in (5, 64):
        assert np.array_equal(paged(isa, qkv, 16, cuts, window=window, threads=threads)[0], alone)


def test_scores_far_apart_do_not_overflow(isa):
    q, k, v = heads(300, 2, 1, 16)
    ours, theirs = paged(isa, [q * 30, k * 10, v], 16, [299])
    np.testing.assert_allclose(ours, theirs, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("rows", "count", "head_dim"), [(1, 1, 3), (37, 2, 12), (257, 3, 72), (600, 2, 64)]
)
@pytest.mark.parametrize("sharpness", [0, 1, 5])
def test_int16_attention_is_close_to_its_twin(isa, rows, count, head_dim, sharpness):
    """Weights keep 11 bits, and a sharp query's many small ones are rounded away."""
    q, k, v = heads(rows, count, count, head_dim)
    q, v[:, 0] = q * sharpness, 3  # flat weights over a constant make the largest sum
    operands = {"head_dim": head_dim, "scale": head_dim**-0.5, "quantized": True}
    ours = run_op(isa, "attention", q.shape, {"q": q, "k": k, "v": v}, **operands)
    theirs = twin(ops.attention, q, k, v, head_dim, head_dim**-0.5)
    np.testing.assert_allclose(ours, theirs, atol=0.015, rtol=0)
    assert np.array_equal(
        run_op(isa, "attention", q.shape, {"q": q, "k": k, "v": v}, threads=1, **operands), ours
    )
