"""Keeps the states of recurrent layers, and their prefix cache. It handles integers only.

A state stands for a whole prefix, and cannot be cut back to a shorter one. So a step reads one
state and writes another, which lets the step be taken back. A state that ends on a block's edge can
stay behind as a snapshot, under that block's hash. A sequence leaves one:

- near the end of its prompt, where the next turn of a chat will part from it;
- where its prompt parted from the keys and values in the cache, as after a shared system prompt;
- at the last edge that it reached, for a preemption or a chat that keeps the reply as it was;
- in a server, three quarters of the way through a long prompt, since a preemption by a short
  request evicts the keys and values after that, and the later snapshots are no use without them.

Snapshots live in the states that nothing is using, and the least recently used is replaced first.
"""

from array import array

from rbln_cli.engine.block_pool import BlockPool
from rbln_cli.engine.sequence import NO_BLOCK, Sequence

# A template may open a reply with tokens, such as an empty thought, that it drops from the history.
PROMPT_TAIL = 8
LONG_PROMPT = 256  # a shorter one is quick to compute again


class StateCache:
    def __init__(self, num_states: int, block_size: int) -> None:
        self.pool, self._block_size = BlockPool(num_states), block_size

    def longest_hit(self, seq: Sequence, num_blocks: int) -> int:
        """The most blocks, up to `num_blocks`, after which there is a snapshot."""
        counts = range(num_blocks, 0, -1)
        return next((count for count in counts if self._snapshot(seq, count) is not None), 0)

    def admit(self, seq: Sequence, num_hits: int, num_shared: int) -> None:
        """Starts from the snapshot after `num_hits` blocks. `num_shared` have keys and values."""
        size = self._block_size
        seq.state = self._snapshot(seq, num_hits) if num_hits else None
        if seq.state is not None:
            self.pool.add_ref(seq.state)
        length = len(seq.token_ids)
        counts = {num_shared, (length - PROMPT_TAIL) // size}  # of blocks
        if seq.group and length >= LONG_PROMPT and seq.num_cached_tokens is None:
            counts.add(length * 3 // 4 // size)
        seq.snapshot_positions = sorted(count * size for count in counts if count > num_hits)
        seq.latest_snapshot = None

    def begin_step(self, seq: Sequence) -> None:
        assert seq.next_state is None
        seq.next_state = self.pool.allocate()

    def table(self, seq: Sequence) -> "array[int]":
        """For an executor: the state that this step reads, and the one that it writes."""
        assert seq.next_state is not None
        return array("i", [NO_BLOCK if seq.state is None else seq.state, seq.next_state])

    def commit(self, seq: Sequence, end: int) -> None:
        """The state that the step wrote, which stands for `end` tokens, becomes the sequence's."""
        assert seq.next_state is not None
        if seq.state is not None:
            self.pool.free(seq.state)
        seq.state, seq.next_state = seq.next_state, None
        if end % self._block_size:
            return
        block_hash = seq.block_hash(end // self._block_size - 1, self._block_size)
        if end not in seq.snapshot_positions and self.pool.lookup(block_hash) is not None:
            return  # another sequence's, which is not this one's to replace later
        self.pool.cache(seq.state, block_hash)
        if seq.latest_snapshot:
            self.pool.forget(seq.latest_snapshot)
        seq.latest_snapshot = None if end in seq.snapshot_positions else block_hash

    def roll_back(self, seq: Sequence) -> None:
        if seq.next_state is not None:
            self.pool.free(seq.next_state)
        seq.next_state = None

    def free(self, seq: Sequence) -> None:
        self.roll_back(seq)
        if seq.state is not None:
            self.pool.free(seq.state)
        seq.state = None

    def _snapshot(self, seq: Sequence, num_blocks: int) -> int | None:
        return self.pool.lookup(seq.block_hash(num_blocks - 1, self._block_size))
