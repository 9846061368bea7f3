"""Decides which tokens each step computes: continuous batching with chunked prefill, on integers.

Requests are served in order of arrival. One is admitted when its whole prompt fits the KV cache.
If decoding then runs out of blocks, the youngest is preempted and waits at the head of the queue.
The oldest always goes on, since a pool holds at least one full sequence.

That order holds within a group, such as the choices of one request to a server. Groups share the
batch fairly, and one with nothing running may be admitted beyond it. The sequences that have waited
longest then decode first, and the others keep their blocks meanwhile.
"""

from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from rbln_cli.engine.block_pool import BlockPool
from rbln_cli.engine.kv_cache_manager import KVCacheManager
from rbln_cli.engine.sequence import Sequence
from rbln_cli.graph import decoder_graph

# A sequence is short beside one with this many times its tokens. When it preempts that one, it
# evicts only the end of its cached prefix.
SHORT_RATIO = 8
MIN_PROGRESS = 8  # tokens that a long sequence gains between two such preemptions
MAX_TIMES_SKIPPED = 32  # after which nothing is admitted ahead of a sequence that waits for blocks


class SchedulerConfig(NamedTuple):
    block_size: int
    decoder_batch_sizes: list[int]
    prefill_chunk_size: int
    image_prefill_chunk_size: int | None = None
    max_extra_seqs: int = 0  # how many more sequences than a batch may be running
    num_states: int = 0  # for a model with recurrent layers


class Chunk(NamedTuple):
    """The positions of one sequence that a step computes. A decode is a chunk of one token."""

    seq: Sequence
    start: int
    end: int


class StepPlan(NamedTuple):
    graph: str
    chunks: list[Chunk]


class Scheduler:
    def __init__(self, config: SchedulerConfig, pools: list[BlockPool]) -> None:
        self.config, self.pools = config, pools
        self.kv_cache = KVCacheManager(pools, config.block_size, config.num_states)
        self.batch_size = max(config.decoder_batch_sizes)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.num_preemptions = self._num_steps = 0
        self._skipped_decodes = False  # in the last step
        self._skipped_oldest_prefill = False  # in the last step that prefilled

    def add(self, seq: Sequence) -> None:
        self.waiting.append(seq)

    def remove(self, seq: Sequence) -> None:
        if seq in self.running:
            self.running.remove(seq)
            self.kv_cache.free(seq)
        else:
            self.waiting.remove(seq)

    def schedule(self) -> StepPlan | None:
        """None if there is nothing to do, or nothing until an image or a token mask is ready."""
        if self.kv_cache.states:
            for seq in self.running:  # a step that was interrupted never completed
                self.kv_cache.states.roll_back(seq)
        self._admit_for_fairness()
        decodes = []
        for seq in list(self.running):
            can_decode = seq.num_pending_tokens == 1 and not seq.waits_for_grammar
            if can_decode and seq.images_are_encoded and self._allocate_or_preempt(seq):
                decodes.append(Chunk(seq, seq.num_computed_tokens, len(seq.token_ids)))
        if len(decodes) > self.batch_size:
            decodes = sorted(decodes, key=lambda chunk: chunk.seq.last_step)[: self.batch_size]
        plan = self._schedule_prefill(decodes)
        if plan is None and decodes:
            plan = self._schedule_decode(decodes)
        if plan:
            self._skipped_decodes = bool(decodes) and plan.chunks[0].seq is not decodes[0].seq
            self._num_steps += 1
            for seq, _, end in plan.chunks:
                self.kv_cache.allocate(seq, end)
                if self.kv_cache.states:
                    self.kv_cache.states.begin_step(seq)
                seq.last_step = self._num_steps
        return plan

    def complete(self, chunk: Chunk, num_valid: int) -> None:
        """After a step, of which the positions before `num_valid` count. A recurrent state cannot
        be cut back, so it keeps all of a chunk or none, and the rest is computed again."""
        if self.kv_cache.states and num_valid < chunk.end:
            self.kv_cache.states.roll_back(chunk.seq)
        else:
            self.kv_cache.mark_computed(chunk.seq, num_valid)

    def restart(self, seq: Sequence) -> None:
        """For a running sequence whose keys and values have all become stale."""
        self.remove(seq)
        self.waiting.appendleft(seq)

    def _schedule_decode(self, decodes: list[Chunk]) -> StepPlan:
        """Draft tokens run in the prefill graph. They take only rows and blocks that are free."""
        budget, chunks = self.config.prefill_chunk_size - len(decodes), []
        for seq, start, end in decodes:
            if seq.draft_token_ids and budget > 0:
                count = min(len(seq.draft_token_ids), budget, self.kv_cache.capacity(seq) - end)
                budget -= count
                end += count
                self.kv_cache.allocate(seq, end)
            chunks.append(Chunk(seq, start, end))
        if chunks != decodes:
            return StepPlan("prefill", chunks)
        batch_size = min(size for size in self.config.decoder_batch_sizes if size >= len(decodes))
        return StepPlan(decoder_graph(batch_size), decodes)

    def _schedule_prefill(self, decodes: list[Chunk]) -> StepPlan | None:
        """Prompts fill the token budget that decodes leave. If too little is left, steps alternate
        between the two."""
        plan, budget = None, 0
        for seq in self._prefill_candidates():
            start = seq.num_computed_tokens
            if plan is None:
                graph, budget, min_tokens = "prefill", self.config.prefill_chunk_size, 1
                image = next((span for span in seq.pending_spans if span.start <= start), None)
                if image and image.bidirectional:
                    graph, min_tokens = "image_prefill", image.end - start
                    budget = self.config.image_prefill_chunk_size or 0
                decodes_fit = len(decodes) + min_tokens <= budget and len(decodes) < self.batch_size
                if decodes and not decodes_fit and self._skipped_decodes:
                    return None
                plan = StepPlan(graph, list(decodes) if decodes_fit else [])
                budget -= len(plan.chunks)
                self._skipped_oldest_prefill = seq is not next(iter(self._prefilling()), seq)
            elif self._skipped_oldest_prefill and seq.num_pending_tokens > budget:
                break  # a long prompt would only delay the first token of the short one before it
            end = _chunk_end(seq, plan, budget)
            if end > start:
                plan.chunks.append(Chunk(seq, start, end))
                budget -= end - start
            if budget == 0 or end < len(seq.token_ids) or len(plan.chunks) == self.batch_size:
                break
        return plan

    def _prefilling(self) -> list[Sequence]:
        ready = (s for s in self.running if s.images_are_encoded and not s.waits_for_grammar)
        return [seq for seq in ready if seq.num_pending_tokens > 1]

    def _prefill_candidates(self) -> Iterator[Sequence]:
        """Among several groups the prompt nearest its end goes first, but the oldest is never
        skipped twice in a row. A waiting one is admitted only once the step has room for it, so
        that it finds in the prefix cache what those before it have computed."""
        prefilling = self._prefilling()
        if not self._skipped_oldest_prefill and len({seq.group for seq in prefilling}) > 1:
            prefilling.sort(key=lambda seq: seq.num_pending_tokens)
        yield from prefilling
        while self.waiting and len(self.running) < self.batch_size:
            num_running = Counter(seq.group for seq in self.running)
            seq = min(self.waiting, key=lambda seq: num_running[seq.group])
            if not self._admit(seq):
                return
            if seq.images_are_encoded:
                yield seq

    def _admit_for_fairness(self) -> None:
        """Admits one sequence of a group that has less than its share of the batch, without waiting
        for another group's prefill or decode to end."""
        if not (self.waiting and self.running):
            return
        num_running = Counter(seq.group for seq in self.running)
        largest_group, max_running = num_running.most_common(1)[0]
        if max_running == 1 and len(self.running) >= self.batch_size + self.config.max_extra_seqs:
            return
        heads: dict[int, Sequence] = {}  # the first in the queue, of each group below its share
        for seq in self.waiting:
            if num_running[seq.group] < max(1, max_running - 1):
                heads.setdefault(seq.group, seq)
        skipped: list[Sequence] = []  # for lack of blocks; only a short one is admitted past them
        for seq in heads.values():
            if self._prefix_is_being_computed(seq) or (skipped and not _is_short(seq, skipped[0])):
                continue
            victim = None
            if len(self.running) >= self.batch_size and max_running > num_running[seq.group] + 1:
                victim = next(s for s in reversed(self.running) if s.group == largest_group)
            if self._admit(seq, victim) or self._admit_in_place_of_longest(seq):
                for other in skipped:
                    other.times_skipped += 1
                return
            if seq.times_skipped >= MAX_TIMES_SKIPPED:
                return
            skipped.append(seq)

    def _prefix_is_being_computed(self, seq: Sequence) -> bool:
        """If so, the sequence loses nothing by waiting to find those blocks in the prefix cache."""
        size = self.config.block_size
        for other in [other for other in self.running if other.images_are_encoded]:
            index = other.num_computed_tokens // size
            is_full = (index + 1) * size < min(len(other.token_ids), len(seq.token_ids))
            if is_full and other.block_hash(index, size) == seq.block_hash(index, size):
                return True
        return False

    def _admit_in_place_of_longest(self, seq: Sequence) -> bool:
        """The longest is preempted again only after it has made progress, so that it does end."""
        longest = max(self.running, key=lambda other: len(other.token_ids))
        reached = longest.num_computed_tokens
        may_preempt = longest.group != seq.group and reached > longest.protected_until
        if not (may_preempt and _is_short(seq, longest) and self._admit(seq, longest)):
            return False
        longest.protected_until = reached + MIN_PROGRESS
        return True

    def _admit(self, seq: Sequence, victim: Sequence | None = None) -> bool:
        """A block is left free for each running sequence, or the new one would be preempted at
        once. The victim is preempted only if that is sure to make room."""
        if victim:
            if not self.kv_cache.can_replace(victim, seq, reserved_blocks=len(self.running) - 1):
                return False
            self._preempt(victim)
        if not self.kv_cache.admit(seq, reserved_blocks=len(self.running)):
            return False
        self.waiting.remove(seq)
        self.running.append(seq)
        seq.times_skipped = 0
        return True

    def _allocate_or_preempt(self, seq: Sequence) -> bool:
        """Preempts the youngest until its newest token has a block. False if it was preempted."""
        while seq.block_tables and not self.kv_cache.append_token(seq):
            self._preempt(self.running[-1])
        return bool(seq.block_tables)

    def _preempt(self, seq: Sequence) -> None:
        seq.times_skipped = MAX_TIMES_SKIPPED  # or later requests would evict its cached prefix
        self.restart(seq)
        self.num_preemptions += 1


def _is_short(seq: Sequence, beside: Sequence) -> bool:
    return len(seq.token_ids) * SHORT_RATIO <= len(beside.token_ids)


def _chunk_end(seq: Sequence, plan: StepPlan, budget: int) -> int:
    """A bidirectional image is prefilled whole, and only in the graph for images."""
    if seq.max_prefill_tokens and plan.graph == "prefill":
        used = sum(end - start for other, start, end in plan.chunks if other.num_pending_tokens > 1)
        budget = min(budget, seq.max_prefill_tokens - used)
    end = min(len(seq.token_ids), seq.num_computed_tokens + budget)
    end = min([end, *(stop for stop in seq.snapshot_positions if stop > seq.num_computed_tokens)])
    for span in seq.pending_spans:
        if span.bidirectional and span.start < end and (span.end > end or plan.graph == "prefill"):
            end = max(span.start, seq.num_computed_tokens)
    return end
