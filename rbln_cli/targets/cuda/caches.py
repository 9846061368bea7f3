"""The KV caches on a device."""

from typing import NamedTuple

import torch
from torch import Tensor

from rbln_cli.artifact.manifest import Manifest
from rbln_cli.artifact.memory import PoolShape, source_block_size

CROSS_POOL = -1  # stands for a block pool in cross-attention's caches, which have none
_DTYPES = {"fp8": torch.float8_e4m3fn}


class KvCache(NamedTuple):
    pool: int
    keys: Tensor  # [slots, kv_heads * head_dim]
    values: Tensor


def allocate_caches(
    manifest: Manifest, pools: list[PoolShape], device: torch.device
) -> dict[str, list[KvCache]]:
    """Each layer's cache, by kind of op. Padding rows write to a spare block after each pool."""
    decoder, text = manifest.decoder, manifest.text
    if decoder is None:
        return {}
    dtype = _DTYPES.get(decoder.cache_format) or getattr(torch, decoder.cache_format)

    def cache(pool: int, slots: int) -> KvCache:
        keys = torch.empty(slots, decoder.kv_heads * decoder.head_dim, dtype=dtype, device=device)
        return KvCache(pool, keys, torch.empty_like(keys))

    pool_windows = [pool.window for pool in pools]
    layer_pools = [pool_windows.index(window) for window in decoder.windows]
    block_size = decoder.kvcache_block_size
    paged = [cache(pool, (pools[pool].num_blocks + 1) * block_size) for pool in layer_pools]
    cross = []
    if text:
        cross = [cache(CROSS_POOL, text.batch_size * source_block_size(text)) for _ in paged]
    return {"paged_attention": paged, "cross_attention": cross}
