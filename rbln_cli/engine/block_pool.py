"""A pool of KV cache blocks, which is also the prefix cache. It handles integers only."""

from collections import OrderedDict


class BlockPool:
    """A full block may be cached under a hash of all tokens up to its end. It is then never written
    again, may be shared, and stays after it is freed until another block needs its place."""

    def __init__(self, num_blocks: int, window: int | None = None) -> None:
        self.num_blocks, self.window = num_blocks, window
        self._ref_counts: dict[int, int] = {}
        self._num_ever_used = 0  # blocks from here on have never been used, and take no memory yet
        self._free_uncached: list[int] = []
        self._free_cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._hash_to_block: dict[bytes, int] = {}
        self._block_to_hash: dict[int, bytes] = {}

    @property
    def num_free_blocks(self) -> int:
        return self.num_blocks - len(self._ref_counts)

    def allocate(self) -> int:
        if self._free_uncached:
            block = self._free_uncached.pop()
        elif self._num_ever_used < self.num_blocks:
            block = self._num_ever_used
            self._num_ever_used += 1
        else:
            block, _ = self._free_cached.popitem(last=False)
            del self._hash_to_block[self._block_to_hash.pop(block)]
        self._ref_counts[block] = 1
        return block

    def lookup(self, block_hash: bytes) -> int | None:
        return self._hash_to_block.get(block_hash)

    def ref_count(self, block: int) -> int:
        return self._ref_counts.get(block, 0)

    def add_ref(self, block: int) -> None:
        self._free_cached.pop(block, None)
        self._ref_counts[block] = self.ref_count(block) + 1

    def cache(self, block: int, block_hash: bytes) -> None:
        duplicate = self._hash_to_block.get(block_hash)
        if duplicate is not None:
            if duplicate not in self._free_cached:
                return
            # A free duplicate could be evicted while the blocks that follow this one are in use.
            del self._free_cached[duplicate], self._block_to_hash[duplicate]
            self._free_uncached.append(duplicate)
        self._hash_to_block[block_hash], self._block_to_hash[block] = block, block_hash

    def forget(self, block_hash: bytes) -> None:
        """Takes a block out of the prefix cache, so that it is reused before any that is in it."""
        if (block := self._hash_to_block.pop(block_hash, None)) is None:
            return
        del self._block_to_hash[block]
        if block in self._free_cached:
            del self._free_cached[block]
            self._free_uncached.append(block)

    def free(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block] == 0:
            del self._ref_counts[block]
            if block in self._block_to_hash:
                self._free_cached[block] = None
            else:
                self._free_uncached.append(block)
