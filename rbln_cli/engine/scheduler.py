"""Decides which rows each step computes, and which blocks they use. It handles integers only.

Requests are served in order of arrival. One is admitted when its whole prompt fits the global pool.
If a reply then outgrows the pool, the youngest request gives its blocks up and waits at the head of
the queue; the oldest always goes on, since a pool holds at least one full sequence. Sliding pools
are sized for all that may run, so they never run out.

That order holds within a group, such as the choices of one request to a server. Groups share: each
gets its part of the seats, one with none may take a spare seat beyond the batch, and whoever has
waited longest has the next step's rows. A sequence keeps its blocks while it sits a step out.
"""

from array import array
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

from rbln_cli.engine.blocks import BlockPool
from rbln_cli.engine.sequence import NO_BLOCK, Sequence
from rbln_cli.graph import decoder_graph
from rbln_cli.units import ceil_div

# A sequence is short beside one that has so many times its tokens. What the long one loses by
# giving way is then only the end of its cache.
SHORT_RATIO = 8
LEAST_PROGRESS = 8  # tokens, between two times that a long sequence gives way
MAX_OVERTAKEN = 32  # then nothing more is admitted until a sequence has its blocks


@dataclass(frozen=True)
class Limits:
    block_size: int
    decoder_batch_sizes: list[int]
    prefill_chunk_size: int
    image_prefill_chunk_size: int | None = None
    spare_seats: int = 0  # how many more sequences than a batch may be running


@dataclass(frozen=True)
class Slice:
    sequence: Sequence
    start: int
    end: int


@dataclass(frozen=True)
class StepPlan:
    graph: str
    slices: list[Slice]


class Scheduler:
    def __init__(self, limits: Limits, pools: list[BlockPool]) -> None:
        self.limits, self.pools = limits, pools
        self.batch_size = max(limits.decoder_batch_sizes)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = self._steps = 0
        self._oldest_sat_out = False  # of the prompts, in the last step that read any
        self._replies_sat_out = False

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence not in self.running:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        for pool, table in zip(self.pools, sequence.tables, strict=True):
            for block in reversed(table):  # a prefix is useful without its tail, so it goes last
                if block != NO_BLOCK:
                    pool.release(block)
        sequence.tables, sequence.computed = [], 0

    def plan(self) -> StepPlan | None:
        """None if there is nothing to do, or nothing until an image or a token is ready."""
        self._share_seats()
        replies = [
            Slice(sequence, sequence.computed, sequence.computed + 1)
            for sequence in list(self.running)
            if sequence.tables
            and sequence.pending == 1
            and sequence.ready
            and not sequence.held
            and self._make_room(sequence)
        ]
        if len(replies) > self.batch_size:
            replies = sorted(replies, key=lambda reply: reply.sequence.last_step)[: self.batch_size]
        plan = self._plan_prefill(replies)
        if plan is None and replies:
            plan = self._plan_decode(replies)
        if plan:
            self._replies_sat_out = bool(replies) and (
                plan.slices[0].sequence is not replies[0].sequence
            )
            self._steps += 1
            for piece in plan.slices:
                self._extend(piece.sequence, piece.end)
                piece.sequence.last_step = self._steps
        return plan

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Records that a step has computed the positions before `computed`."""
        size = self.limits.block_size
        before, sequence.computed = sequence.computed, computed
        for pool, table in zip(self.pools, sequence.tables, strict=True):
            for index in range(before // size, computed // size):
                pool.publish(table[index], sequence.block_key(index, size))
            for index in range(
                self._first_needed(pool, before), self._first_needed(pool, computed)
            ):
                pool.release(table[index])
                table[index] = NO_BLOCK

    def _plan_decode(self, replies: list[Slice]) -> StepPlan:
        """Drafts take spare rows of the prefill graph and spare blocks, and displace nothing."""
        room, slices = self.limits.prefill_chunk_size - len(replies), []
        for reply in replies:
            extra = max(0, min(room, len(reply.sequence.draft)))
            for pool, table in zip(self.pools, reply.sequence.tables, strict=True):
                extra = min(
                    extra, (len(table) + pool.num_free_blocks) * self.limits.block_size - reply.end
                )
            self._extend(reply.sequence, reply.end + extra)
            slices.append(Slice(reply.sequence, reply.start, reply.end + extra))
            room -= extra
        if slices != replies:
            return StepPlan("prefill", slices)
        return StepPlan(
            decoder_graph(min(n for n in self.limits.decoder_batch_sizes if n >= len(replies))),
            replies,
        )

    def _plan_prefill(self, replies: list[Slice]) -> StepPlan | None:
        """Prompts fill the rows that replies leave. Where too few are left, the two take turns."""
        plan, room = None, 0
        for sequence in self._readers():
            if plan is None:
                image = next(
                    (s for s in sequence.spans_ahead if s.start <= sequence.computed), None
                )
                graph, room, least = "prefill", self.limits.prefill_chunk_size, 1
                if image and image.bidirectional:
                    graph, least = "image_prefill", image.end - sequence.computed
                    room = self.limits.image_prefill_chunk_size or 0
                fits = room - len(replies) >= least and len(replies) < self.batch_size
                if not fits and self._replies_sat_out and replies:
                    return None
                plan = StepPlan(graph, list(replies) if fits else [])
                oldest = next((s for s in self.running if s.pending > 1 and s.ready), sequence)
                self._oldest_sat_out = sequence is not oldest
                room -= len(plan.slices)
            elif self._oldest_sat_out and sequence.pending > room:
                break  # it would only delay the first token of the short one
            rows = room
            if sequence.max_rows and plan.graph == "prefill":
                taken = sum(s.end - s.start for s in plan.slices if s.sequence.pending > 1)
                rows = min(room, sequence.max_rows - taken)
            end = min(len(sequence.tokens), sequence.computed + rows)
            for span in sequence.spans_ahead:
                if (
                    span.bidirectional
                    and span.start < end
                    and (span.end > end or plan.graph == "prefill")
                ):
                    end = max(span.start, sequence.computed)
            if end > sequence.computed:
                plan.slices.append(Slice(sequence, sequence.computed, end))
                room -= end - sequence.computed
            if room == 0 or end < len(sequence.tokens) or len(plan.slices) == self.batch_size:
                break
        return plan

    def _readers(self) -> Iterator[Sequence]:
        """Sequences with a prompt to read. Each is admitted only when the step asks for another,
        so that it can find in the cache what those before it have read. Where there are several
        groups, the prompt nearest its end goes first, but the oldest never sits out twice."""
        readers = [s for s in self.running if s.pending > 1 and s.ready]
        if not self._oldest_sat_out and len({s.group for s in readers}) > 1:
            readers.sort(key=lambda sequence: sequence.pending)
        yield from readers
        while self.waiting and len(self.running) < self.batch_size:
            seats = Counter(sequence.group for sequence in self.running)
            sequence = min(self.waiting, key=lambda s: seats[s.group])
            if not self._seat(sequence):
                return
            if sequence.ready:
                yield sequence

    def _share_seats(self) -> None:
        """Admits one sequence of a group that has less than its share, without waiting for another
        group's prompt or reply to end."""
        if not (self.waiting and self.running):
            return
        seats = Counter(sequence.group for sequence in self.running)
        richest, most = seats.most_common(1)[0]
        has_seat = len(self.running) < self.batch_size + self.limits.spare_seats
        firsts = {s.group: s for s in reversed(self.waiting) if seats[s.group] < max(1, most - 1)}
        if not firsts or not (has_seat or most > 1):
            return
        blocked: list[Sequence] = []  # for want of blocks; only a short one overtakes them
        for sequence in [s for s in self.waiting if firsts.get(s.group) is s]:
            if self._would_repeat_a_reader(sequence):
                continue
            if blocked and len(sequence.tokens) * SHORT_RATIO > len(blocked[0].tokens):
                continue
            victim = None
            if len(self.running) >= self.batch_size and most > seats[sequence.group] + 1:
                victim = next(s for s in reversed(self.running) if s.group == richest)
            if self._seat_in_place_of(victim, sequence) or self._displace_a_long_one(sequence):
                for passed in blocked:
                    passed.overtaken += 1
                return
            if sequence.overtaken >= MAX_OVERTAKEN:
                return
            blocked.append(sequence)

    def _would_repeat_a_reader(self, sequence: Sequence) -> bool:
        """If so, it loses nothing by waiting to find those blocks in the cache."""
        size = self.limits.block_size
        for reader in [s for s in self.running if s.ready]:
            index = reader.computed // size
            is_full = (index + 1) * size < min(len(reader.tokens), len(sequence.tokens))
            if is_full and reader.block_key(index, size) == sequence.block_key(index, size):
                return True
        return False

    def _seat_in_place_of(self, victim: Sequence | None, sequence: Sequence) -> bool:
        """The victim is preempted only if that is sure to make room."""
        if victim:
            needed = ceil_div(len(sequence.tokens), self.limits.block_size) + len(self.running) - 1
            for pool, table in zip(self.pools, victim.tables, strict=True):
                if pool.window is None:
                    freed = sum(pool.users(block) == 1 for block in table)
                    if needed > pool.num_free_blocks + freed:
                        return False
            self._preempt(victim)
        return self._seat(sequence)

    def _displace_a_long_one(self, sequence: Sequence) -> bool:
        """A sequence gives way again only once it has come further than it was, so it ends."""
        longest = max(self.running, key=lambda s: len(s.tokens))
        reached = longest.computed
        if (
            longest.group == sequence.group
            or len(sequence.tokens) * SHORT_RATIO > len(longest.tokens)
            or reached <= longest.protected_until
            or not self._seat_in_place_of(longest, sequence)
        ):
            return False
        longest.protected_until = reached + LEAST_PROGRESS
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """Nothing then overtakes it, which would push all that it has computed out of the cache."""
        sequence.overtaken = MAX_OVERTAKEN
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _seat(self, sequence: Sequence) -> bool:
        if not self._admit(sequence):
            return False
        self.waiting.remove(sequence)
        self.running.append(sequence)
        sequence.overtaken = 0
        return True

    def _admit(self, sequence: Sequence) -> bool:
        size = self.limits.block_size
        found = self._longest_cached(sequence)
        tables = []
        for pool in self.pools:
            first = self._first_needed(pool, found * size)
            blocks = [pool.find(sequence.block_key(i, size)) or 0 for i in range(first, found)]
            tables.append(array("i", [NO_BLOCK] * first + blocks))
            needed = ceil_div(len(sequence.tokens), size) - sum(pool.users(b) > 0 for b in blocks)
            # A block to spare for each running reply, or this one would be preempted at once.
            if pool.window is None and needed + len(self.running) > pool.num_free_blocks:
                return False
        for pool, table in zip(self.pools, tables, strict=True):
            for block in table:
                if block != NO_BLOCK:
                    pool.share(block)
        sequence.tables, sequence.computed = tables, found * size
        if sequence.reused is None:
            sequence.reused = sequence.computed
        self._extend(sequence, sequence.computed)
        return True

    def _longest_cached(self, sequence: Sequence) -> int:
        """The most blocks that can be skipped: every pool still has what the next row would see."""
        size, last = self.limits.block_size, len(sequence.tokens) - 1  # its logits are needed
        most = last if sequence.max_reused is None else min(last, sequence.max_reused)
        best, gaps = 0, [0] * len(self.pools)  # one past the last block that each pool lacks
        for count in range(1, most // size + 1):
            key = sequence.block_key(count - 1, size)
            usable = True
            for index, pool in enumerate(self.pools):
                if pool.find(key) is None:
                    if pool.window is None:
                        return best
                    gaps[index] = count
                usable &= gaps[index] <= self._first_needed(pool, count * size)
            best = count if usable else best
        return best

    def _first_needed(self, pool: BlockPool, position: int) -> int:
        """The first block that a row at this position sees."""
        return max(0, position - pool.window + 1) // self.limits.block_size if pool.window else 0

    def _make_room(self, sequence: Sequence) -> bool:
        """Takes the block that the next token needs. False if this sequence had to give way."""
        for pool, table in zip(self.pools, sequence.tables, strict=True):
            while len(table) * self.limits.block_size < len(sequence.tokens):
                if pool.num_free_blocks:
                    table.append(pool.allocate())
                    continue
                self._preempt(youngest := self.running[-1])
                if youngest is sequence:
                    return False
        return True

    def _extend(self, sequence: Sequence, end: int) -> None:
        """Sliding pools get blocks up to `end`; the global pool, for all the tokens so far too."""
        for pool, table in zip(self.pools, sequence.tables, strict=True):
            while len(table) * self.limits.block_size < (
                end if pool.window else max(end, len(sequence.tokens))
            ):
                table.append(pool.allocate())
