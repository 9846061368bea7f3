"""The engine loop: schedule a step, execute it, and hand each job its logits."""

import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rbln_cli.artifact.manifest import Decoder
from rbln_cli.artifact.memory import PoolShape, blocks_per_sequence
from rbln_cli.engine import positions
from rbln_cli.engine.block_pool import BlockPool
from rbln_cli.engine.encoder_cache import EncoderCache
from rbln_cli.engine.executor import EMBEDDED, Executor, Step
from rbln_cli.engine.job import Floats, Job, Outputs
from rbln_cli.engine.ngram_proposer import NgramProposer
from rbln_cli.engine.protocols import SchedulerStats
from rbln_cli.engine.scheduler import Chunk, Scheduler, SchedulerConfig, StepPlan
from rbln_cli.engine.sequence import PlaceholderSpan, Sequence
from rbln_cli.prompt.inputs import TiledImage

GRAMMAR_WAIT_SECONDS = 0.05  # how long a step waits for the token masks of all its jobs
TARGET_STEP_SECONDS = 0.3  # prefill chunks are sized to keep other groups waiting about so long
MIN_PREFILL_TOKENS = 32  # below this, loading the weights is most of a step
MAX_EXTRA_SEQS = 8  # sequences that may run beyond a batch, and share its rows
# The share of the time that other requests' steps get while an image is encoded. They run with
# cold CPU caches, so they keep somewhat less than this share of their rate.
STEP_SHARE = 0.45
LONG_ROPE_SALT = b"long"


@dataclass
class _JobState:
    job: Job
    proposer: NgramProposer | None
    embeddings: dict[PlaceholderSpan, Floats] = field(default_factory=dict)
    encoding: Iterator[bool] | None = None  # the work on its images, paused between two tiles
    last_tile_at: float = 0.0
    is_long: bool = False  # it has LongRoPE's long frequencies


class Engine:
    """Ctrl-C can land between any two lines. So `_is_updating` is set while the scheduler changes,
    and an update that finds it still set resets the scheduler: every job is then recomputed."""

    def __init__(self, executor: Executor, decoder: Decoder, pools: list[PoolShape]) -> None:
        self.executor, self.batch_size = executor, decoder.batch_size
        fitting = [
            p.num_blocks // blocks_per_sequence(decoder, p.window) for p in pools if p.window
        ]
        num_states = sum(pool.num_blocks for pool in pools if pool.holds_states)
        if num_states:  # each running sequence has a state, and a step writes a batch more
            fitting.append(num_states - decoder.state_snapshots - decoder.batch_size)
        self._config = SchedulerConfig(
            decoder.kvcache_block_size,
            decoder.decoder_batch_sizes,
            decoder.prefill_chunk_size,
            decoder.image_prefill_chunk_size,
            min([MAX_EXTRA_SEQS, *(count - decoder.batch_size for count in fitting)]),
            num_states,
        )
        self._pool_shapes = [pool for pool in pools if not pool.holds_states]
        self._decoder = decoder
        self._encoder_cache = EncoderCache(executor)
        self._max_prefill_tokens = MIN_PREFILL_TOKENS
        self._tower_waits_until = 0.0  # by `time.monotonic`
        self._states: dict[Sequence, _JobState] = {}
        self._reset()

    def _reset(self) -> None:
        pools = [BlockPool(shape.num_blocks, shape.window) for shape in self._pool_shapes]
        self.scheduler = Scheduler(self._config, pools)
        for seq, state in list(self._states.items()):
            token_ids = None if state.job.finished else state.job.resume()
            if token_ids is None:
                state.job.finished = True
                del self._states[seq]
                continue
            seq.token_ids, seq.draft_token_ids = token_ids, []
            seq.block_tables, seq.num_computed_tokens = [], 0
            seq.state = seq.next_state = state.encoding = None
            self._choose_rope(seq, state)
            self.scheduler.add(seq)
        self._mid_tile: tuple[Sequence, Iterator[bool]] | None = None  # the vision tower's work
        self._is_updating = False

    def _begin_update(self) -> None:
        if self._is_updating:
            self._reset()
        self._is_updating = True

    def submit(self, job: Job) -> None:
        """A job that was cancelled goes on from the tokens that it has."""
        token_ids = job.resume()
        job.finished = token_ids is None
        if token_ids is None:
            return
        salt = job.lora.digests["decoder"] if job.lora else bytes(32)
        seq = Sequence(token_ids, salt if job.use_caches else os.urandom(32), group=job.group)
        seq.is_reusable = job.is_reusable
        seq.max_cached_tokens = min(job.output_positions, default=None)
        if job.group:  # only a server groups its jobs, so that clients share each step
            seq.max_prefill_tokens = self._max_prefill_tokens
        state = _JobState(job, NgramProposer(self._decoder.vocab_size) if job.speculate else None)
        for item in job.prompt.placeholders:
            span = PlaceholderSpan(item.start, item.end, item.digest, item.bidirectional)
            seq.spans.append(span)
            if isinstance(item.content, TiledImage):
                span.is_encoded = False
            else:
                state.embeddings[span] = item.content
        self._choose_rope(seq, state)
        self._begin_update()
        self._states[seq] = state
        self.scheduler.add(seq)
        self._is_updating = False

    def _choose_rope(self, seq: Sequence, state: _JobState) -> bool:
        """With LongRoPE, a sequence that passes the trained length has every position rotated
        anew, as in transformers. True if it has just done so, and its cached keys are stale."""
        limit = self._decoder.long_rope_after
        if state.is_long or limit is None or len(seq.token_ids) <= limit:
            return False
        seq.change_salt(seq.cache_salt + LONG_ROPE_SALT)
        state.is_long = True
        return True

    def cancel(self, job: Job) -> None:
        self._begin_update()
        for seq in [seq for seq, state in self._states.items() if state.job is job]:
            self._finish(seq)
        self._is_updating = False

    def step(self) -> None:
        self._begin_update()
        blocked = [seq for seq in self._states if seq.waits_for_grammar]
        for seq in blocked:
            seq.waits_for_grammar = not self._states[seq].job.wait_for_token(0)
        plan = self.scheduler.schedule()
        self._is_updating = False
        is_awaited = plan and any(self._states[c.seq].job.is_interactive for c in plan.chunks)
        if plan:
            step = self._prepare_inputs(plan)
            started = time.monotonic()
            outputs = self.executor.run(step)
            self._tune_chunk_size(plan, len(step.token_ids), time.monotonic() - started)
            self._is_updating = True
            self._process_outputs(plan, outputs)
            self._is_updating = False
        elif blocked and not self._mid_tile:
            self._states[blocked[0]].job.wait_for_token(GRAMMAR_WAIT_SECONDS / len(blocked))
        started = time.monotonic()
        if not is_awaited or started >= self._tower_waits_until:
            self._encode_images()
            ended = time.monotonic()
            self._tower_waits_until = ended + (ended - started) * STEP_SHARE / (1 - STEP_SHARE)

    def scheduler_stats(self) -> SchedulerStats:
        scheduler = self.scheduler
        total = sum(pool.num_blocks for pool in scheduler.pools)
        free = sum(pool.num_free_blocks for pool in scheduler.pools)
        return SchedulerStats(len(scheduler.running), len(scheduler.waiting), total - free, total)

    def describe(self) -> dict[str, Any]:
        return self.executor.describe()

    def measure_bandwidth(self) -> float:
        return self.executor.measure_bandwidth()

    def _tune_chunk_size(self, plan: StepPlan, num_tokens: int, seconds: float) -> None:
        """A chunk takes longer as its context grows. A new sequence starts at the latest size."""
        if num_tokens >= MIN_PREFILL_TOKENS:
            size = max(MIN_PREFILL_TOKENS, int(num_tokens * TARGET_STEP_SECONDS / seconds))
            self._max_prefill_tokens = size
            for chunk in plan.chunks:
                if chunk.seq.max_prefill_tokens:
                    chunk.seq.max_prefill_tokens = size

    def _prepare_inputs(self, plan: StepPlan) -> Step:
        step = Step(plan.graph)
        for index, chunk in enumerate(plan.chunks):
            seq, start, end = chunk
            state = self._states[seq]
            offset = len(step.token_ids) - start  # from a position to its row of the step
            step.token_ids += seq.token_ids[start:end]
            step.token_ids += seq.draft_token_ids[: max(0, end - len(seq.token_ids))]
            step.positions += range(start, end)
            step.attention_ends += range(start + 1, end + 1)
            step.sequences += [index] * (end - start)
            if self._decoder.long_rope_after:
                step.position_ids.append(positions.long_rope_positions(start, end, state.is_long))
            elif self._decoder.position_axes > 1:
                images = state.job.prompt.placeholders
                step.position_ids.append(positions.grid_positions(start, end, images))
            states = self.scheduler.kv_cache.states
            step.block_tables.append(seq.block_tables + ([states.table(seq)] if states else []))
            step.loras.append(state.job.lora)
            for span in seq.spans:
                low, high = max(start, span.start), min(end, span.end)
                if low < high:
                    rows = slice(offset + low, offset + high)
                    step.token_ids[rows] = [EMBEDDED] * (high - low)
                    embeddings = state.embeddings[span][low - span.start : high - span.start]
                    step.embeddings.append((rows.start, embeddings))
                    if span.bidirectional:
                        step.attention_ends[rows] = [span.end] * (high - low)
            wanted = _output_positions(chunk, state.job)
            step.wanted += [offset + position for position in wanted]
            step.top_k += [state.job.top_k] * len(wanted)
        return step

    def _process_outputs(self, plan: StepPlan, outputs: Outputs) -> None:
        """Every job starts on its token before any is waited for, so grammars work in parallel."""
        next_row, row_maps = itertools.count(), []
        for chunk in plan.chunks:
            job, last = self._states[chunk.seq].job, len(chunk.seq.token_ids) - 1
            rows = {position: next(next_row) for position in _output_positions(chunk, job)}
            row_maps.append(rows)
            if last in rows:
                job.start_token(outputs["logits"][rows[last]])
        deadline = time.monotonic() + GRAMMAR_WAIT_SECONDS
        for chunk, rows in zip(plan.chunks, row_maps, strict=True):
            self._sample(chunk, rows, outputs, deadline)

    def _sample(self, chunk: Chunk, rows: dict[int, int], outputs: Outputs, until: float) -> None:
        """`rows` maps positions to rows of the outputs. A draft token is accepted only if the job
        chooses it too, so speculation never changes a reply. A job whose grammar is not ready
        by `until` is set aside, and its last position is computed again later."""
        seq, _, num_computed = chunk
        state, token_ids, drafts = self._states[seq], seq.token_ids, iter(seq.draft_token_ids)
        job, is_done = state.job, False
        job.cached_tokens = seq.num_cached_tokens or 0
        job.prefill_progress = min(1, chunk.end / len(token_ids))
        for position, row in rows.items():
            if position in job.output_positions:
                job.record_outputs(
                    position, {name: values[row] for name, values in outputs.items()}
                )
            if position == len(token_ids) - 1:
                logits = outputs["logits"][row]
                job.start_token(logits)
                if not job.wait_for_token(max(0, until - time.monotonic())):
                    seq.waits_for_grammar, num_computed = True, position
                    break
                token, num_computed = job.next_token(logits), position + 1
                if token is None:
                    is_done = True
                    break
                token_ids.append(token)
                if token != next(drafts, None):
                    break
        self.scheduler.complete(chunk, num_computed)
        seq.draft_token_ids = []
        is_decoding = seq.num_pending_tokens == 1 and len(token_ids) > len(job.prompt.token_ids)
        if is_done:
            self._finish(seq)
        elif self._choose_rope(seq, state):
            self.scheduler.restart(seq)
        elif state.proposer and is_decoding and not seq.waits_for_grammar:
            max_drafts = job.max_length - len(token_ids) - 1
            if self._decoder.long_rope_after and not state.is_long:
                max_drafts = min(max_drafts, self._decoder.long_rope_after - len(token_ids))
            seq.draft_token_ids = state.proposer.propose(token_ids, max_drafts)

    def _finish(self, seq: Sequence) -> None:
        self._states[seq].job.finished = True
        del self._states[seq]
        self.scheduler.remove(seq)

    def _encode_images(self) -> None:
        """A vision tower takes seconds, so it runs in slices between steps, and groups alternate
        at it, a tile each. Work is detached while it runs, so that Ctrl-C discards it."""
        mid_tile, self._mid_tile = self._mid_tile, None
        if mid_tile and mid_tile[0] in self._states:
            seq, work = mid_tile
        else:
            running = reversed(self.scheduler.running)
            oldest = {seq.group: seq for seq in running if not seq.images_are_encoded}
            if not oldest:
                return
            seq = min(oldest.values(), key=lambda seq: self._states[seq].last_tile_at)
            state = self._states[seq]
            paused, state.encoding = state.encoding, None
            work = paused or self._encoder_cache.encode(state.job, seq, state.embeddings)
        is_mid_tile = next(work, None)  # False between tiles, and None once all are encoded
        if is_mid_tile:
            self._mid_tile = seq, work
        elif is_mid_tile is not None:
            self._states[seq].encoding, self._states[seq].last_tile_at = work, time.monotonic()


def _output_positions(chunk: Chunk, job: Job) -> list[int]:
    last = len(chunk.seq.token_ids) - 1
    if not job.output_positions:
        return list(range(last, chunk.end))
    return [p for p in range(chunk.start, chunk.end) if p >= last or p in job.output_positions]
