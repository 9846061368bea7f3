"""The scheduler and its pools, with no model. A slot of the pretend cache holds the whole history
that it was computed from, so any wrong block shows when a later row reads it."""

import random
from collections import Counter

import pytest

from rbln_cli.engine.blocks import BlockPool
from rbln_cli.engine.scheduler import LEAST_PROGRESS, Limits, Scheduler
from rbln_cli.engine.sequence import NO_BLOCK, Sequence, Span
from rbln_cli.units import ceil_div

MAX_LENGTH = 48


def scheduler_for(
    block=4, sizes=(4,), chunk=8, image_chunk=None, windows=(None,), spare=99, seats=1
):
    whole = ceil_div(MAX_LENGTH, block)
    rows = max(chunk, image_chunk or 0)
    counts = {w: (max(sizes) + 1) * min(whole, ceil_div(w + rows, block) + 1) for w in windows if w}
    pools = [BlockPool(counts.get(window, whole + spare), window) for window in windows]
    return Scheduler(Limits(block, list(sizes), chunk, image_chunk, seats), pools)


class World:
    def __init__(self, scheduler):
        self.scheduler, self.size = scheduler, scheduler.limits.block_size
        self.slots, self.goals = {}, {}

    def add(self, tokens, goal, **fields):
        sequence = Sequence(list(tokens), **fields)
        self.goals[sequence] = goal
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence):
        self.scheduler.remove(sequence)
        del self.goals[sequence]

    def history(self, sequence, position):
        images = tuple((s.start, s.key) for s in sequence.spans if s.start <= position)
        return sequence.salt, tuple(sequence.tokens[: position + 1]), images

    def slot(self, sequence, pool, position):
        block = sequence.tables[pool][position // self.size]
        assert block != NO_BLOCK
        return pool, block, position % self.size

    def step(self):
        plan = self.scheduler.plan()
        assert not plan or len(plan.slices) <= self.scheduler.batch_size
        for piece in plan.slices if plan else ():
            self.compute(plan, piece)
        for piece in plan.slices if plan else ():
            self.scheduler.advance(piece.sequence, piece.end)
            if piece.sequence.pending == 0:
                if len(piece.sequence.tokens) >= self.goals[piece.sequence]:
                    self.end(piece.sequence)
                else:
                    piece.sequence.tokens.append(sum(piece.sequence.tokens) % 2)
        self.audit()
        return plan

    def compute(self, plan, piece):
        sequence, limits = piece.sequence, self.scheduler.limits
        capacities = {
            "prefill": limits.prefill_chunk_size,
            "image_prefill": limits.image_prefill_chunk_size,
        }
        rows = sum(other.end - other.start for other in plan.slices)
        assert 0 < rows <= (capacities.get(plan.graph) or int(plan.graph.rpartition("_")[2]))
        for span in sequence.spans:
            if span.start < piece.end and span.end > piece.start:
                assert span.ready and (span.end <= piece.end or not span.bidirectional)
        for index, pool in enumerate(self.scheduler.pools):
            for position in range(piece.start, piece.end):
                slot = self.slot(sequence, index, position)
                assert pool.users(slot[1]) == 1, "a block that is being written has two users"
                self.slots[slot] = self.history(sequence, position)
            for seen in range(max(0, piece.start - (pool.window or MAX_LENGTH) + 1), piece.end):
                assert self.slots[self.slot(sequence, index, seen)] == self.history(sequence, seen)

    def audit(self):
        assert len(self.scheduler.running) <= self.scheduler.batch_size + 1
        for index, pool in enumerate(self.scheduler.pools):
            held = Counter(
                b for s in self.scheduler.running for b in s.tables[index] if b != NO_BLOCK
            )
            assert pool.num_free_blocks == pool.num_blocks - len(held)
            assert all(
                pool.users(block) == count and block < pool.num_blocks
                for block, count in held.items()
            )

    def finish(self):
        return [self.step() for _ in range(1000) if self.goals]


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("seed", range(60))
def test_random_streams_leak_nothing_read_right_and_end(seed, groups):
    draw = random.Random(seed)
    scheduler = scheduler_for(
        block=draw.choice([1, 3, 4, 16]),
        sizes=draw.choice([[1], [4, 1], [7, 3, 2]]),
        chunk=draw.choice([1, 3, 8, 20]),
        image_chunk=draw.choice([5, 6, 14]),
        windows=draw.choice([[None], [None, 6], [None, 6], [5]]),
        spare=draw.choice([0, 0, 3, 40]),
    )
    world, stems = World(scheduler), [draw.choices([0, 1], k=40) for _ in range(2)]
    for tick in range(5000):
        if tick < 250 and draw.random() < 0.15:
            tokens = draw.choice(stems)[: draw.randint(1, 38)] + draw.choices(
                [0, 1], k=draw.randint(0, 2)
            )
            starts = [
                start for start in draw.choice([(), (), (0, 5), (9,)]) if start + 5 <= len(tokens)
            ]
            spans = [Span(s, s + 5, draw.choice([b"a", b"b"]), seed % 3 > 0, False) for s in starts]
            goal = draw.randint(len(tokens), MAX_LENGTH)
            salt = draw.choice([b"", b"", b"x"])
            world.add(
                tokens,
                goal,
                salt=salt,
                spans=spans,
                group=draw.randrange(groups),
                max_rows=draw.choice([None, None, 2]),
            )
        if world.goals and tick < 250 and draw.random() < 0.03:
            world.end(draw.choice(list(world.goals)))
        for sequence in scheduler.running:
            sequence.held = groups > 1 and draw.random() < 0.1
            for span in sequence.spans_ahead:
                span.ready |= draw.random() < 0.4
        world.step()
        if tick > 250 and not world.goals:
            break
    assert not world.goals and all(
        pool.num_free_blocks == pool.num_blocks for pool in scheduler.pools
    )


def test_a_step_uses_the_smallest_graph_that_fits():
    world = World(scheduler_for(sizes=[4, 2, 1]))
    for number, goal in enumerate((3, 5, 7)):
        world.add([number, 9], goal)
    graphs = [plan.graph.removeprefix("decoder_batch_") for plan in world.finish()]
    assert graphs == ["prefill", "4", "2", "2", "1", "1"]


def test_a_long_prompt_does_not_stall_a_reply():
    world = World(scheduler_for())
    reply = world.add([5], 20)
    world.step()
    world.add([1] * 40, 40)
    for _ in range(5):
        plan = world.step()
        assert plan.graph == "prefill" and [p.end - p.start for p in plan.slices] == [1, 7]
    assert len(reply.tokens) == 7


def test_a_full_pool_preempts_the_youngest_and_it_resumes():
    world = World(scheduler_for(spare=0))
    old, young = (world.add([number] * 10, MAX_LENGTH) for number in (2, 3))
    while not world.scheduler.preemptions:
        world.step()
    assert world.scheduler.running == [old] and list(world.scheduler.waiting) == [young]
    world.finish()
    assert len(old.tokens) == len(young.tokens) == MAX_LENGTH


def test_the_least_recently_used_prefix_is_evicted():
    world = World(scheduler_for(spare=0))

    def reused(token):
        sequence = world.add([token] * 17, 17)
        world.finish()
        return sequence.reused

    assert [reused(token) for token in (2, 3, 2, 4, 5, 2, 3)] == [0, 0, 16, 0, 0, 12, 0]


def test_a_sliding_pool_holds_a_window_whatever_the_context():
    world = World(scheduler_for(windows=[None, 6], chunk=4))
    world.add([1] * 30, MAX_LENGTH)
    sliding = world.scheduler.pools[1]
    while world.goals:
        world.step()
        assert sliding.num_blocks - sliding.num_free_blocks <= 2


def steps_to_finish(world, sequence):
    return next(count for count in range(1, 1000) if world.step() and sequence not in world.goals)


@pytest.mark.parametrize("windows", [[None], [None, 6]])
@pytest.mark.parametrize("batch", [1, 4])
def test_another_group_gets_its_turn_among_many_choices(batch, windows):
    world = World(scheduler_for(sizes=[batch], windows=windows))
    choices = [world.add([1, 1], MAX_LENGTH, group=1) for _ in range(20)]
    for _ in range(5):
        world.step()
    assert steps_to_finish(world, world.add([2, 2], 4, group=2)) <= 6
    world.finish()
    assert {len(choice.tokens) for choice in choices} == {MAX_LENGTH}


def test_taking_turns_at_one_row_computes_nothing_twice():
    world = World(scheduler_for(sizes=[1]))
    first, second = (world.add([group] * 2, 20, group=group) for group in (1, 2))
    slices = [piece for plan in world.finish() for piece in plan.slices]
    assert sum(piece.end - piece.start for piece in slices) == 40
    assert [piece.sequence for piece in slices[:6]] == [first, second] * 3


@pytest.mark.parametrize("batch", [1, 4])
def test_a_short_prompt_does_not_wait_for_another_group_s_long_one(batch):
    world = World(scheduler_for(sizes=[batch], chunk=2))
    long = world.add([1] * 40, 40, group=1)
    world.step()
    assert steps_to_finish(world, world.add([2, 2], 2, group=2)) == 1 and long.computed == 2
    for group in range(3, 13):  # nor do short ones keep the long one from its turns
        steps_to_finish(world, world.add([2, 2], 2, group=group))
    assert long.computed >= 20


def test_a_slow_prompt_is_read_in_smaller_chunks():
    world = World(scheduler_for())
    world.add([1] * 8, 8, max_rows=3)
    assert [plan.slices[0].end for plan in world.finish()] == [3, 6, 8]


def test_groups_still_share_the_prefill_of_a_prefix():
    world = World(scheduler_for())
    world.add([1] * 33, 33, group=1)
    second = world.add([1] * 32 + [2], 33, group=2)
    world.finish()
    assert second.reused == 32


def test_a_group_that_fills_the_pool_gives_way_to_short_ones_and_still_ends():
    world = World(scheduler_for(sizes=[1], spare=0))
    long = world.add([1] * 42, MAX_LENGTH, group=1)
    world.step()
    waits = []
    while long in world.goals:
        waits.append(steps_to_finish(world, world.add([2, 2], 3, group=2 + len(waits))))
        assert len(waits) < 50
    assert waits[0] == 2 and max(waits) <= 2 + LEAST_PROGRESS


def test_a_reply_with_drafts_lets_another_group_s_prompt_in():
    scheduler = scheduler_for(sizes=[1])
    scheduler.add(reply := Sequence([1, 1], group=1))
    prompt = Sequence([2, 2, 2], group=2)
    for step in range(8):
        if step == 4:
            scheduler.add(prompt)
        for piece in scheduler.plan().slices:
            scheduler.advance(piece.sequence, piece.end)
            if piece.sequence is reply:
                reply.tokens += [1] * (piece.end - len(reply.tokens) + 1)
                reply.draft = [1, 1]
    assert prompt.computed == 3


def test_steady_short_requests_cost_a_long_one_only_the_end_of_its_cache():
    world = World(scheduler_for(block=2, sizes=[1], spare=0))
    long, rows = world.add([1] * 42, MAX_LENGTH, group=1), 0
    for group in range(2, 2000):
        if plan := world.step():
            rows += sum(piece.end - piece.start for piece in plan.slices if piece.sequence is long)
        if long not in world.goals:
            break
        if len(world.goals) < 3 and rows >= 42:
            world.add([group] * 4, 6, group=group)
    assert long not in world.goals and rows < 2 * MAX_LENGTH


def test_a_long_request_ends_among_steady_short_ones_in_a_small_pool():
    world = World(scheduler_for(block=2, spare=2))
    for group in range(2, 400):
        if group == 20:
            long = world.add([1] * 42, MAX_LENGTH, group=1)
        if len(world.goals) < 6:
            world.add([group] * 3, 12, group=group)
        world.step()
    assert long not in world.goals
