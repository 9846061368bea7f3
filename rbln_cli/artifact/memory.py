"""How large the KV cache is, and how much memory an artifact takes once that cache is full."""

from dataclasses import dataclass

from rbln_cli import platform
from rbln_cli.artifact.manifest import Cache, Decoder, Manifest, Text
from rbln_cli.units import ceil_div, format_bytes, parse_budget, round_up

CACHE_TILE = 16  # the cache pads slots, and each value's head, to a multiple of this
ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1}
DEFAULT_BUDGET = "90%"
# Measured by benchmarks/memory.py: the interpreter with its libraries, and a loaded tokenizer.
PROCESS_BYTES = 68 << 20
TOKENIZER_BYTES_PER_TOKEN = 400
SCHEDULER_BYTES = 350 << 20  # a pipeline's, which needs diffusers and torch


@dataclass(frozen=True)
class PoolShape:
    """The blocks of all the layers that have one window. In the pool of states, which comes
    last, a block is the state of every recurrent layer at one point of a sequence."""

    window: int | None
    layers: int
    num_blocks: int
    block_bytes: int
    holds_states: bool = False

    @property
    def size_bytes(self) -> int:
        return self.num_blocks * self.block_bytes


@dataclass(frozen=True)
class MemoryPlan:
    pools: list[PoolShape]
    parts: dict[str, int]  # bytes
    budget_bytes: int
    budget_name: str

    @property
    def total_bytes(self) -> int:
        return sum(self.parts.values())

    def shortfall(self) -> str | None:
        if self.total_bytes <= self.budget_bytes:
            return None
        if not self.pools:
            return (
                f"the model needs {format_bytes(self.total_bytes)}, and {self.budget_name} allows "
                f"{format_bytes(self.budget_bytes)}; lower image_size, max_seq_len or batch_size, "
                "or quantize"
            )
        blocks = "state_snapshots" if self.parts.get("states") else "kvcache_num_blocks"
        return (
            f"the model needs {format_bytes(self.total_bytes)} with a KV cache of "
            f"{format_bytes(self.parts['kv_cache'])}, and {self.budget_name} allows "
            f"{format_bytes(self.budget_bytes)}; lower max_seq_len, batch_size or "
            f"{blocks}, or quantize"
        )


def blocks_per_sequence(decoder: Decoder, window: int | None = None) -> int:
    """The maximum number of blocks that one sequence holds at once."""
    max_blocks = ceil_div(decoder.max_seq_len, decoder.kvcache_block_size)
    if window is None:
        return max_blocks
    chunk = max(decoder.prefill_chunk_size, decoder.image_prefill_chunk_size or 0)
    return min(max_blocks, ceil_div(window + chunk, decoder.kvcache_block_size) + 1)


def _slot_bytes(decoder: Decoder, caches: list[Cache]) -> int:
    """One token's keys and values in these caches."""
    elements = sum(c.heads * (c.head_dim + round_up(c.head_dim, CACHE_TILE)) for c in caches)
    return elements * ELEMENT_BYTES[decoder.cache_format]


def _caches(decoder: Decoder, kind: str, window: int | None = None) -> list[Cache]:
    return [cache for cache in decoder.caches if (cache.kind, cache.window) == (kind, window)]


def pool_of(cache: Cache, pools: list[PoolShape]) -> int:
    """The number of the pool whose blocks a paged cache or a state is divided into."""
    keys = [(pool.holds_states, pool.window) for pool in pools]
    return keys.index((cache.kind == "state", cache.window))


def source_block_size(text: Text) -> int:
    """Cross-attention caches each encoder output in one block."""
    return round_up(text.max_seq_len, CACHE_TILE)


def pool_shapes(decoder: Decoder, spare_bytes: int) -> list[PoolShape]:
    """Sliding pools hold a batch and one sequence more, which keeps old windows for the prefix
    cache. The global pool takes what is left of `spare_bytes`, from one sequence to a batch."""
    pools = []
    for window in sorted({cache.window for cache in decoder.caches if cache.window}):
        caches = _caches(decoder, "paged", window)
        blocks = (decoder.batch_size + 1) * blocks_per_sequence(decoder, window)
        block_bytes = decoder.kvcache_block_size * _slot_bytes(decoder, caches)
        pools.append(PoolShape(window, len(caches), blocks, block_bytes))
    if states := _caches(decoder, "state"):
        # A batch and one sequence more each have a state, and a step writes a batch of new ones.
        blocks = 2 * decoder.batch_size + 1 + decoder.state_snapshots
        block_bytes = sum(4 * state.heads * state.head_dim for state in states)
        layers = len(decoder.windows) - sum(cache.kind == "paged" for cache in decoder.caches)
        pools.append(PoolShape(None, layers, blocks, block_bytes, holds_states=True))
    if caches := _caches(decoder, "paged"):
        block_bytes = decoder.kvcache_block_size * _slot_bytes(decoder, caches)
        fitting = (spare_bytes - sum(pool.size_bytes for pool in pools)) // block_bytes
        min_blocks = blocks_per_sequence(decoder)
        max_blocks = decoder.batch_size * min_blocks
        blocks = decoder.kvcache_num_blocks or max(min_blocks, min(fitting, max_blocks))
        pools.insert(0, PoolShape(None, len(caches), blocks, block_bytes))
    return pools


def plan_memory(
    manifest: Manifest, memory_bytes: int | None = None, place: str = "the machine"
) -> MemoryPlan:
    """`memory_bytes` is what the model may use; by default, the machine's."""
    decoder, text, modules = manifest.decoder, manifest.text, manifest.modules.values()
    vocab_size = max((part.vocab_size for part in (decoder, text) if part), default=0)
    parts = {
        "weights": sum(module.weights_bytes - module.lookup_bytes for module in modules),
        "adapters": sum(adapter.size_bytes for adapter in manifest.adapters.values()),
        "activations": sum(module.activation_bytes for module in modules),
        "process": PROCESS_BYTES + TOKENIZER_BYTES_PER_TOKEN * vocab_size,
        "kv_cache": 0,
    }
    if manifest.diffusion:
        parts["process"] += SCHEDULER_BYTES
    if decoder and text:
        slots = text.batch_size * source_block_size(text)
        parts["kv_cache"] = slots * _slot_bytes(decoder, _caches(decoder, "cross"))
    setting = decoder.memory_budget if decoder else None
    budget = parse_budget(setting or DEFAULT_BUDGET, memory_bytes or platform.memory_bytes())
    pools = pool_shapes(decoder, budget - sum(parts.values())) if decoder else []
    for pool in pools:
        part = "states" if pool.holds_states else "kv_cache"
        parts[part] = parts.get(part, 0) + pool.size_bytes
    return MemoryPlan(pools, parts, budget, f"memory_budget {setting}" if setting else place)
