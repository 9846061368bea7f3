"""The KV caches and recurrent states on a device."""

from typing import NamedTuple

import torch
from torch import Tensor

from rbln_cli.artifact.manifest import Cache, Manifest
from rbln_cli.artifact.memory import PoolShape, pool_of, source_block_size

CROSS_POOL = -1  # stands for a block pool in cross-attention's caches, which have none
_DTYPES = {"fp8": torch.float8_e4m3fn}


class KvCache(NamedTuple):
    pool: int
    keys: Tensor  # [slots, kv_heads * head_dim]
    values: Tensor


class Caches(NamedTuple):
    """The manifest's caches, by their numbers there."""

    kv: dict[int, KvCache]
    states: dict[int, Tensor]  # [slots, heads, head_dim]


def allocate_caches(manifest: Manifest, pools: list[PoolShape], device: torch.device) -> Caches:
    """Padding rows write to a spare block, or a spare state, after each pool."""
    decoder, text = manifest.decoder, manifest.text
    caches = Caches({}, {})
    if decoder is None:
        return caches
    dtype = _DTYPES.get(decoder.cache_format) or getattr(torch, decoder.cache_format)

    def kv_cache(cache: Cache, pool: int, slots: int) -> KvCache:
        keys = torch.empty(slots, cache.heads * cache.head_dim, dtype=dtype, device=device)
        return KvCache(pool, keys, torch.empty_like(keys))

    for number, cache in enumerate(decoder.caches):
        if cache.kind == "cross":
            assert text
            slots = text.batch_size * source_block_size(text)
            caches.kv[number] = kv_cache(cache, CROSS_POOL, slots)
            continue
        pool = pool_of(cache, pools)
        blocks = pools[pool].num_blocks + 1
        if cache.kind == "paged":
            caches.kv[number] = kv_cache(cache, pool, blocks * decoder.kvcache_block_size)
        else:
            caches.states[number] = torch.empty(blocks, cache.heads, cache.head_dim, device=device)
    return caches
