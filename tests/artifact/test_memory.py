import msgspec
import pytest

import rbln_cli
from rbln_cli import RblnError, RecipeError, platform
from rbln_cli.artifact.memory import plan_memory
from tests import tiny

LARGE = {"batch_size": 64, "max_seq_len": 512}


def plan(recipe, **keys):
    return plan_memory(rbln_cli.compile(recipe("gemma3_text", **keys), dry_run=True).manifest)


def test_the_sliding_pool_does_not_grow_with_the_context(recipe):
    short, long = (plan(recipe, max_seq_len=length).pools for length in (128, 512))
    assert long[0].size_bytes == 4 * short[0].size_bytes and long[1] == short[1]


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_the_estimate_covers_states_and_caches_of_several_shapes(family, load):
    model = load(family, batch_size=2, kvcache_block_size=16)
    parts, caches = plan_memory(model.manifest).parts, model.runner.executor.caches
    for part, names in (("kv_cache", ("keys", "values")), ("states", ("states",))):
        reserved = sum(cache[name].nbytes for cache in caches for name in names if name in cache)
        assert parts.get(part, 0) == reserved


def test_capped_logits_count_only_for_the_wanted_rows(tmp_path, load):
    folder = tiny.save("gemma3_text", tmp_path, vocab_size=20_000)
    module = load(folder, prefill_chunk_size=200).manifest.modules["decoder"]
    assert module.activation_bytes < 0.1 * 4 * 200 * 20_000


def test_the_estimate_of_the_cache_is_what_is_reserved(load):
    model = load(
        "gemma3_text", batch_size=3, kvcache_block_size=16, quantization={"kv_caches": "fp8"}
    )
    reserved = sum(
        cache["keys"].nbytes + cache["values"].nbytes for cache in model.runner.executor.caches
    )
    assert plan_memory(model.manifest).parts["kv_cache"] == reserved


def test_a_pool_too_small_for_one_sequence_is_refused_with_both_numbers(recipe):
    with pytest.raises(RecipeError, match=r"kvcache_num_blocks 63 .* max_seq_len 256 needs 64"):
        plan(recipe, kvcache_num_blocks=63)


def test_the_count_is_fitted_to_a_budget(recipe):
    full = plan(recipe, **LARGE)
    budget = full.total_bytes - full.pools[0].size_bytes // 2
    fitted = plan(recipe, memory_budget=budget, **LARGE)
    assert (
        fitted.pools[0].num_blocks == full.pools[0].num_blocks // 2 and fitted.total_bytes <= budget
    )
    with pytest.raises(RecipeError, match=r"needs .* memory_budget 1MB allows 1\.00 MB"):
        plan(recipe, memory_budget="1MB")


def test_the_count_is_fitted_to_the_machine_at_load(artifact, monkeypatch):
    folder = artifact("gemma3_text", **LARGE)
    manifest = rbln_cli.load(folder).manifest
    full = plan_memory(manifest)
    monkeypatch.setattr(platform, "memory_bytes", lambda: full.total_bytes + (4 << 20))
    assert (
        128 <= rbln_cli.load(folder).runner.scheduler.pools[0].num_blocks < full.pools[0].num_blocks
    )
    half = msgspec.structs.replace(manifest.decoder, memory_budget="50%")
    assert plan_memory(msgspec.structs.replace(manifest, decoder=half)).shortfall()
    monkeypatch.setattr(platform, "memory_bytes", lambda: 1 << 20)
    with pytest.raises(RblnError, match="the machine allows"):
        rbln_cli.load(folder)
