"""The scheduler and its pools, with no model. A slot of the pretend cache holds the whole history
that it was computed from, so any wrong block shows when a later row reads it."""

import random
from collections import Counter

import pytest

from rbln_cli.engine.block_pool import BlockPool
from rbln_cli.engine.scheduler import MIN_PROGRESS, Scheduler, SchedulerConfig
from rbln_cli.engine.sequence import NO_BLOCK, PlaceholderSpan, Sequence
from rbln_cli.units import ceil_div

MAX_LENGTH = 48


def scheduler_for(
    block=4, sizes=(4,), chunk=8, image_chunk=None, windows=(None,), spare=99, extra_seqs=1
):
    whole = ceil_div(MAX_LENGTH, block)
    rows = max(chunk, image_chunk or 0)
    counts = {w: (max(sizes) + 1) * min(whole, ceil_div(w + rows, block) + 1) for w in windows if w}
    pools = [BlockPool(counts.get(window, whole + spare), window) for window in windows]
    return Scheduler(SchedulerConfig(block, list(sizes), chunk, image_chunk, extra_seqs), pools)


class Simulation:
    def __init__(self, scheduler):
        self.scheduler, self.size = scheduler, scheduler.config.block_size
        self.slots, self.goals = {}, {}

    def add(self, tokens, goal, **fields):
        seq = Sequence(list(tokens), **fields)
        self.goals[seq] = goal
        self.scheduler.add(seq)
        return seq

    def end(self, seq):
        self.scheduler.remove(seq)
        del self.goals[seq]

    def history(self, seq, position):
        images = tuple((s.start, s.digest) for s in seq.spans if s.start <= position)
        return seq.cache_salt, tuple(seq.token_ids[: position + 1]), images

    def slot(self, seq, pool, position):
        block = seq.block_tables[pool][position // self.size]
        assert block != NO_BLOCK
        return pool, block, position % self.size

    def step(self):
        plan = self.scheduler.schedule()
        assert not plan or len(plan.chunks) <= self.scheduler.batch_size
        for chunk in plan.chunks if plan else ():
            self.compute(plan, chunk)
        for chunk in plan.chunks if plan else ():
            self.scheduler.kv_cache.mark_computed(chunk.seq, chunk.end)
            if chunk.seq.num_pending_tokens == 0:
                if len(chunk.seq.token_ids) >= self.goals[chunk.seq]:
                    self.end(chunk.seq)
                else:
                    chunk.seq.token_ids.append(sum(chunk.seq.token_ids) % 2)
        self.audit()
        return plan

    def compute(self, plan, chunk):
        seq, config = chunk.seq, self.scheduler.config
        capacities = {
            "prefill": config.prefill_chunk_size,
            "image_prefill": config.image_prefill_chunk_size,
        }
        rows = sum(other.end - other.start for other in plan.chunks)
        assert 0 < rows <= (capacities.get(plan.graph) or int(plan.graph.rpartition("_")[2]))
        for span in seq.spans:
            if span.start < chunk.end and span.end > chunk.start:
                assert span.is_encoded and (span.end <= chunk.end or not span.bidirectional)
        for index, pool in enumerate(self.scheduler.pools):
            for position in range(chunk.start, chunk.end):
                slot = self.slot(seq, index, position)
                assert pool.ref_count(slot[1]) == 1, "a block that is being written has two users"
                self.slots[slot] = self.history(seq, position)
            for seen in range(max(0, chunk.start - (pool.window or MAX_LENGTH) + 1), chunk.end):
                assert self.slots[self.slot(seq, index, seen)] == self.history(seq, seen)

    def audit(self):
        assert len(self.scheduler.running) <= self.scheduler.batch_size + 1
        for index, pool in enumerate(self.scheduler.pools):
            used = Counter(
                b for s in self.scheduler.running for b in s.block_tables[index] if b != NO_BLOCK
            )
            assert pool.num_free_blocks == pool.num_blocks - len(used)
            assert all(
                pool.ref_count(block) == count and block < pool.num_blocks
                for block, count in used.items()
            )

    def finish(self):
        return [self.step() for _ in range(1000) if self.goals]


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("seed", range(60))
def test_random_streams_leak_no_block_attend_to_the_right_ones_and_end(seed, groups):
    draw = random.Random(seed)
    scheduler = scheduler_for(
        block=draw.choice([1, 3, 4, 16]),
        sizes=draw.choice([[1], [4, 1], [7, 3, 2]]),
        chunk=draw.choice([1, 3, 8, 20]),
        image_chunk=draw.choice([5, 6, 14]),
        windows=draw.choice([[None], [None, 6], [None, 6], [5]]),
        spare=draw.choice([0, 0, 3, 40]),
    )
    sim, stems = Simulation(scheduler), [draw.choices([0, 1], k=40) for _ in range(2)]
    for tick in range(5000):
        if tick < 250 and draw.random() < 0.15:
            tokens = draw.choice(stems)[: draw.randint(1, 38)] + draw.choices(
                [0, 1], k=draw.randint(0, 2)
            )
            starts = [
                start for start in draw.choice([(), (), (0, 5), (9,)]) if start + 5 <= len(tokens)
            ]
            spans = [
                PlaceholderSpan(s, s + 5, draw.choice([b"a", b"b"]), seed % 3 > 0, False)
                for s in starts
            ]
            goal = draw.randint(len(tokens), MAX_LENGTH)
            salt = draw.choice([b"", b"", b"x"])
            sim.add(
                tokens,
                goal,
                cache_salt=salt,
                spans=spans,
                group=draw.randrange(groups),
                max_prefill_tokens=draw.choice([None, None, 2]),
            )
        if sim.goals and tick < 250 and draw.random() < 0.03:
            sim.end(draw.choice(list(sim.goals)))
        for seq in scheduler.running:
            seq.waits_for_grammar = groups > 1 and draw.random() < 0.1
            for span in seq.pending_spans:
                span.is_encoded |= draw.random() < 0.4
        sim.step()
        if tick > 250 and not sim.goals:
            break
    assert not sim.goals and all(
        pool.num_free_blocks == pool.num_blocks for pool in scheduler.pools
    )


def test_a_step_uses_the_smallest_graph_that_fits():
    sim = Simulation(scheduler_for(sizes=[4, 2, 1]))
    for number, goal in enumerate((3, 5, 7)):
        sim.add([number, 9], goal)
    graphs = [plan.graph.removeprefix("decoder_batch_") for plan in sim.finish()]
    assert graphs == ["prefill", "4", "2", "2", "1", "1"]


def test_a_long_prompt_does_not_stall_decoding():
    sim = Simulation(scheduler_for())
    reply = sim.add([5], 20)
    sim.step()
    sim.add([1] * 40, 40)
    for _ in range(5):
        plan = sim.step()
        assert plan.graph == "prefill" and [p.end - p.start for p in plan.chunks] == [1, 7]
    assert len(reply.token_ids) == 7


def test_a_full_pool_preempts_the_youngest_and_it_resumes():
    sim = Simulation(scheduler_for(spare=0))
    old, young = (sim.add([number] * 10, MAX_LENGTH) for number in (2, 3))
    while not sim.scheduler.num_preemptions:
        sim.step()
    assert sim.scheduler.running == [old] and list(sim.scheduler.waiting) == [young]
    sim.finish()
    assert len(old.token_ids) == len(young.token_ids) == MAX_LENGTH


def test_the_least_recently_used_prefix_is_evicted():
    sim = Simulation(scheduler_for(spare=0))

    def reused(token):
        seq = sim.add([token] * 17, 17)
        sim.finish()
        return seq.num_cached_tokens

    assert [reused(token) for token in (2, 3, 2, 4, 5, 2, 3)] == [0, 0, 16, 0, 0, 12, 0]


def test_a_sliding_pool_holds_a_window_whatever_the_context():
    sim = Simulation(scheduler_for(windows=[None, 6], chunk=4))
    sim.add([1] * 30, MAX_LENGTH)
    sliding = sim.scheduler.pools[1]
    while sim.goals:
        sim.step()
        assert sliding.num_blocks - sliding.num_free_blocks <= 2


def steps_to_finish(sim, seq):
    return next(count for count in range(1, 1000) if sim.step() and seq not in sim.goals)


@pytest.mark.parametrize("windows", [[None], [None, 6]])
@pytest.mark.parametrize("batch", [1, 4])
def test_another_group_is_scheduled_among_many_choices(batch, windows):
    sim = Simulation(scheduler_for(sizes=[batch], windows=windows))
    choices = [sim.add([1, 1], MAX_LENGTH, group=1) for _ in range(20)]
    for _ in range(5):
        sim.step()
    assert steps_to_finish(sim, sim.add([2, 2], 4, group=2)) <= 6
    sim.finish()
    assert {len(choice.token_ids) for choice in choices} == {MAX_LENGTH}


def test_sharing_one_row_computes_nothing_twice():
    sim = Simulation(scheduler_for(sizes=[1]))
    first, second = (sim.add([group] * 2, 20, group=group) for group in (1, 2))
    chunks = [chunk for plan in sim.finish() for chunk in plan.chunks]
    assert sum(chunk.end - chunk.start for chunk in chunks) == 40
    assert [chunk.seq for chunk in chunks[:6]] == [first, second] * 3


@pytest.mark.parametrize("batch", [1, 4])
def test_a_short_prompt_does_not_wait_for_another_group_s_long_one(batch):
    sim = Simulation(scheduler_for(sizes=[batch], chunk=2))
    long = sim.add([1] * 40, 40, group=1)
    sim.step()
    assert steps_to_finish(sim, sim.add([2, 2], 2, group=2)) == 1 and long.num_computed_tokens == 2
    for group in range(3, 13):  # nor do short ones starve the long one
        steps_to_finish(sim, sim.add([2, 2], 2, group=group))
    assert long.num_computed_tokens >= 20


def test_a_slow_prompt_is_prefilled_in_smaller_chunks():
    sim = Simulation(scheduler_for())
    sim.add([1] * 8, 8, max_prefill_tokens=3)
    assert [plan.chunks[0].end for plan in sim.finish()] == [3, 6, 8]


def test_groups_still_share_the_prefill_of_a_prefix():
    sim = Simulation(scheduler_for())
    sim.add([1] * 33, 33, group=1)
    second = sim.add([1] * 32 + [2], 33, group=2)
    sim.finish()
    assert second.num_cached_tokens == 32


def test_a_group_that_fills_the_pool_is_preempted_by_short_ones_and_still_ends():
    sim = Simulation(scheduler_for(sizes=[1], spare=0))
    long = sim.add([1] * 42, MAX_LENGTH, group=1)
    sim.step()
    waits = []
    while long in sim.goals:
        waits.append(steps_to_finish(sim, sim.add([2, 2], 3, group=2 + len(waits))))
        assert len(waits) < 50
    assert waits[0] == 2 and max(waits) <= 2 + MIN_PROGRESS


def test_a_reply_with_drafts_lets_another_group_s_prompt_in():
    scheduler = scheduler_for(sizes=[1])
    scheduler.add(reply := Sequence([1, 1], group=1))
    prompt = Sequence([2, 2, 2], group=2)
    for step in range(8):
        if step == 4:
            scheduler.add(prompt)
        for chunk in scheduler.schedule().chunks:
            scheduler.kv_cache.mark_computed(chunk.seq, chunk.end)
            if chunk.seq is reply:
                reply.token_ids += [1] * (chunk.end - len(reply.token_ids) + 1)
                reply.draft_token_ids = [1, 1]
    assert prompt.num_computed_tokens == 3


def test_steady_short_requests_cost_a_long_one_only_the_end_of_its_cache():
    sim = Simulation(scheduler_for(block=2, sizes=[1], spare=0))
    long, rows = sim.add([1] * 42, MAX_LENGTH, group=1), 0
    for group in range(2, 2000):
        if plan := sim.step():
            rows += sum(chunk.end - chunk.start for chunk in plan.chunks if chunk.seq is long)
        if long not in sim.goals:
            break
        if len(sim.goals) < 3 and rows >= 42:
            sim.add([group] * 4, 6, group=group)
    assert long not in sim.goals and rows < 2 * MAX_LENGTH


def test_a_long_request_ends_among_steady_short_ones_in_a_small_pool():
    sim = Simulation(scheduler_for(block=2, spare=2))
    for group in range(2, 400):
        if group == 20:
            long = sim.add([1] * 42, MAX_LENGTH, group=1)
        if len(sim.goals) < 6:
            sim.add([group] * 3, 12, group=group)
        sim.step()
    assert long not in sim.goals
