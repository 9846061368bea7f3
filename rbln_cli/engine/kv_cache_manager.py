"""Keeps each sequence's block tables, one for each pool. It handles integers only.

Only the pool of the full-attention layers can run out. Those of sliding-window layers are sized
for all the sequences that may run.
"""

from array import array

from rbln_cli.engine.block_pool import BlockPool
from rbln_cli.engine.sequence import NO_BLOCK, Sequence
from rbln_cli.engine.state_cache import StateCache
from rbln_cli.units import ceil_div


class KVCacheManager:
    def __init__(self, pools: list[BlockPool], block_size: int, num_states: int = 0) -> None:
        self.pools, self.block_size = pools, block_size
        self.states = StateCache(num_states, block_size) if num_states else None

    def admit(self, seq: Sequence, reserved_blocks: int) -> bool:
        """Gives a sequence its cached prefix and blocks for the rest of its prompt. Does nothing
        and returns False if that would leave fewer than `reserved_blocks` free."""
        size, num_shared = self.block_size, self._longest_cache_hit(seq)
        num_hits = self.states.longest_hit(seq, num_shared) if self.states else num_shared
        tables = []
        for pool in self.pools:
            first = self._first_visible_block(pool, num_hits * size)
            hits = [pool.lookup(seq.block_hash(i, size)) or 0 for i in range(first, num_hits)]
            tables.append(array("i", [NO_BLOCK] * first + hits))
            needed = ceil_div(len(seq.token_ids), size) - sum(pool.ref_count(b) > 0 for b in hits)
            if pool.window is None and needed + reserved_blocks > pool.num_free_blocks:
                return False
        for pool, table in zip(self.pools, tables, strict=True):
            for block in table:
                if block != NO_BLOCK:
                    pool.add_ref(block)
        seq.block_tables, seq.num_computed_tokens = tables, num_hits * size
        if self.states:
            self.states.admit(seq, num_hits, num_shared)
        if seq.num_cached_tokens is None:
            seq.num_cached_tokens = seq.num_computed_tokens
        self.allocate(seq, seq.num_computed_tokens)
        return True

    def can_replace(self, victim: Sequence, seq: Sequence, reserved_blocks: int) -> bool:
        """Whether `admit` is sure to succeed once the victim's blocks are freed."""
        needed = ceil_div(len(seq.token_ids), self.block_size) + reserved_blocks
        return all(
            needed <= pool.num_free_blocks + sum(pool.ref_count(block) == 1 for block in table)
            for pool, table in zip(self.pools, victim.block_tables, strict=True)
            if pool.window is None
        )

    def capacity(self, seq: Sequence) -> int:
        """How many tokens the sequence could hold if it took every free block."""
        pairs = zip(self.pools, seq.block_tables, strict=True)
        return self.block_size * min(len(table) + pool.num_free_blocks for pool, table in pairs)

    def allocate(self, seq: Sequence, end: int) -> None:
        """Adds blocks up to `end`, and for all known tokens in the full-attention pool."""
        for pool, table in zip(self.pools, seq.block_tables, strict=True):
            length = end if pool.window else max(end, len(seq.token_ids))
            while len(table) * self.block_size < length:
                table.append(pool.allocate())

    def append_token(self, seq: Sequence) -> bool:
        """Adds the blocks that the newest token needs. Stops with False at a pool that has none."""
        for pool, table in zip(self.pools, seq.block_tables, strict=True):
            while len(table) * self.block_size < len(seq.token_ids):
                if not pool.num_free_blocks:
                    return False
                table.append(pool.allocate())
        return True

    def mark_computed(self, seq: Sequence, end: int) -> None:
        """After a step: caches the blocks that it filled, and frees those behind each window."""
        size, start = self.block_size, seq.num_computed_tokens
        seq.num_computed_tokens = end
        if self.states:
            self.states.commit(seq, end)
        for pool, table in zip(self.pools, seq.block_tables, strict=True):
            if seq.is_reusable:
                for index in range(start // size, end // size):
                    pool.cache(table[index], seq.block_hash(index, size))
            first_visible = self._first_visible_block(pool, end)
            for index in range(self._first_visible_block(pool, start), first_visible):
                pool.free(table[index])
                table[index] = NO_BLOCK

    def free(self, seq: Sequence) -> None:
        if self.states:
            self.states.free(seq)
        for pool, table in zip(self.pools, seq.block_tables, strict=True):
            for block in reversed(table):  # so that the end of a prefix is evicted first
                if block != NO_BLOCK:
                    pool.free(block)
        seq.block_tables, seq.num_computed_tokens = [], 0

    def _longest_cache_hit(self, seq: Sequence) -> int:
        """The most blocks after which every pool still has all that the next token attends to."""
        size, max_tokens = self.block_size, len(seq.token_ids) - 1  # the last one gives logits
        if seq.max_cached_tokens is not None:
            max_tokens = min(max_tokens, seq.max_cached_tokens)
        longest, usable_from = 0, dict.fromkeys(self.pools, 0)  # one past each pool's last miss
        for count in range(1, max_tokens // size + 1):
            block_hash, is_hit = seq.block_hash(count - 1, size), True
            for pool in self.pools:
                if pool.lookup(block_hash) is None:
                    if pool.window is None:
                        return longest
                    usable_from[pool] = count
                is_hit &= usable_from[pool] <= self._first_visible_block(pool, count * size)
            if is_hit:
                longest = count
        return longest

    def _first_visible_block(self, pool: BlockPool, position: int) -> int:
        return max(0, position - pool.window + 1) // self.block_size if pool.window else 0
