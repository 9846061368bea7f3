"""How large the KV cache is, and how much memory an artifact takes once that cache is full."""

from dataclasses import dataclass

from rbln_cli import machine
from rbln_cli.artifact.manifest import Decoder, Manifest
from rbln_cli.units import ceil_div, format_bytes, parse_budget, round_up

CACHE_TILE = 16  # the cache pads slots, and each value's head, to a multiple of this
ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1}
DEFAULT_BUDGET = "90%"
# Measured by benchmarks/memory.py: the interpreter with its libraries, and a loaded tokenizer.
PROCESS_BYTES = 68 << 20
TOKENIZER_BYTES_PER_TOKEN = 400


@dataclass(frozen=True)
class PoolShape:
    """The blocks of all the layers that have one window."""

    window: int | None
    layers: int
    num_blocks: int
    block_bytes: int

    @property
    def size_bytes(self) -> int:
        return self.num_blocks * self.block_bytes


@dataclass(frozen=True)
class MemoryPlan:
    pools: list[PoolShape]
    parts: dict[str, int]  # bytes
    budget_bytes: int

    @property
    def total_bytes(self) -> int:
        return sum(self.parts.values())

    def shortfall(self, decoder: Decoder) -> str | None:
        if self.total_bytes <= self.budget_bytes:
            return None
        limit = f"memory_budget {decoder.memory_budget}" if decoder.memory_budget else "the machine"
        return (
            f"the model needs {format_bytes(self.total_bytes)} with a KV cache of "
            f"{format_bytes(self.parts['kv_cache'])}, and {limit} allows "
            f"{format_bytes(self.budget_bytes)}; lower max_seq_len, batch_size or "
            "kvcache_num_blocks, or quantize"
        )


def blocks_per_sequence(decoder: Decoder, window: int | None = None) -> int:
    """The most blocks that one sequence holds at once."""
    whole = ceil_div(decoder.max_seq_len, decoder.kvcache_block_size)
    if window is None:
        return whole
    chunk = max(decoder.prefill_chunk_size, decoder.image_prefill_chunk_size or 0)
    return min(whole, ceil_div(window + chunk, decoder.kvcache_block_size) + 1)


def pool_shapes(decoder: Decoder, spare_bytes: int) -> list[PoolShape]:
    """Sliding pools hold a batch and one sequence more, which keeps old windows for the prefix
    cache. The global pool takes what is left of `spare_bytes`, from one sequence to a batch."""
    head = decoder.head_dim + round_up(decoder.head_dim, CACHE_TILE)
    layer_bytes = decoder.kvcache_block_size * decoder.kv_heads * head
    layer_bytes *= ELEMENT_BYTES[decoder.cache_format]
    pools = []
    for window in sorted({window for window in decoder.windows if window}):
        layers = decoder.windows.count(window)
        blocks = (decoder.batch_size + 1) * blocks_per_sequence(decoder, window)
        pools.append(PoolShape(window, layers, blocks, layers * layer_bytes))
    if layers := decoder.windows.count(None):
        fitting = (spare_bytes - sum(pool.size_bytes for pool in pools)) // (layers * layer_bytes)
        one = blocks_per_sequence(decoder)
        blocks = decoder.kvcache_num_blocks or max(one, min(fitting, decoder.batch_size * one))
        pools.insert(0, PoolShape(None, layers, blocks, layers * layer_bytes))
    return pools


def plan_memory(manifest: Manifest) -> MemoryPlan:
    decoder, modules = manifest.decoder, manifest.modules.values()
    parts = {
        "weights": sum(module.weights_bytes for module in modules),
        "adapters": sum(adapter.size_bytes for adapter in manifest.adapters.values()),
        "activations": sum(module.activation_bytes for module in modules),
        "process": PROCESS_BYTES + TOKENIZER_BYTES_PER_TOKEN * decoder.vocab_size,
    }
    budget = parse_budget(decoder.memory_budget or DEFAULT_BUDGET, machine.memory_bytes())
    pools = pool_shapes(decoder, budget - sum(parts.values()))
    parts["kv_cache"] = sum(pool.size_bytes for pool in pools)
    return MemoryPlan(pools, parts, budget)
