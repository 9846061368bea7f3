"""The loop: plan a step, execute it, and hand each job its logits."""

import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rbln_cli.artifact.manifest import Decoder
from rbln_cli.artifact.memory import PoolShape, blocks_per_sequence
from rbln_cli.engine.blocks import BlockPool
from rbln_cli.engine.drafts import Drafter
from rbln_cli.engine.encoder_cache import EncoderCache
from rbln_cli.engine.executor import EMBEDDED, Executor, Step
from rbln_cli.engine.job import Floats, Job
from rbln_cli.engine.protocols import Occupancy
from rbln_cli.engine.scheduler import Limits, Scheduler, Slice, StepPlan
from rbln_cli.engine.sequence import Sequence, Span
from rbln_cli.prompt.record import TiledImage

PATIENCE_SECONDS = 0.05  # in a step, with all the jobs that are slow to decide on a token
STEP_SECONDS = 0.3  # a group's prompt is read in chunks that keep others waiting about so long
MIN_ROWS = 32  # below this, reading the weights is most of a step
SPARE_SEATS = 8  # sequences that may run beyond a batch, taking turns at its rows


@dataclass
class _Entry:
    job: Job
    drafter: Drafter | None
    rows: dict[Span, Floats] = field(default_factory=dict)
    encoding: Iterator[bool] | None = None  # of its images, between two tiles
    encoded_at: float = 0.0  # when its last tile was


class Engine:
    def __init__(self, executor: Executor, decoder: Decoder, pools: list[PoolShape]) -> None:
        self.executor, self.batch_size = executor, decoder.batch_size
        seats = [p.num_blocks // blocks_per_sequence(decoder, p.window) for p in pools if p.window]
        self._limits = Limits(
            decoder.kvcache_block_size,
            decoder.decoder_batch_sizes,
            decoder.prefill_chunk_size,
            decoder.image_prefill_chunk_size,
            min([SPARE_SEATS, *(count - decoder.batch_size for count in seats)]),
        )
        self._shapes, self._vocab_size = pools, decoder.vocab_size
        self._images, self._max_rows = EncoderCache(executor), MIN_ROWS
        self._entries: dict[Sequence, _Entry] = {}
        self._restart()

    def _restart(self) -> None:
        """Ctrl-C can land between any two lines. If it lands while the books are being kept, they
        are started afresh, and every job recomputes what it had."""
        pools = [BlockPool(shape.num_blocks, shape.window) for shape in self._shapes]
        self.scheduler = Scheduler(self._limits, pools)
        for sequence, entry in list(self._entries.items()):
            tokens = None if entry.job.finished else entry.job.resume()
            if tokens is None:
                entry.job.finished = True
                del self._entries[sequence]
                continue
            sequence.tokens, sequence.draft, entry.encoding = tokens, [], None
            sequence.tables, sequence.computed = [], 0
            self.scheduler.add(sequence)
        self._encoding: tuple[Sequence, Iterator[bool]] | None = None  # in mid-tile
        self._books_open = False

    def _open_books(self) -> None:
        if self._books_open:
            self._restart()
        self._books_open = True

    def submit(self, job: Job) -> None:
        """A job that was cancelled goes on from the tokens that it has."""
        tokens = job.resume()
        job.finished = tokens is None
        if tokens is None:
            return
        salt = job.lora.digests["decoder"] if job.lora else bytes(32)
        sequence = Sequence(
            tokens=tokens,
            salt=salt if job.use_caches else os.urandom(32),
            max_reused=min(job.watched, default=None),
            group=job.group,
            max_rows=self._max_rows if job.group else None,  # group 0 has the engine to itself
        )
        entry = _Entry(job, Drafter(self._vocab_size) if job.speculate else None)
        for insert in job.prompt.placeholders:
            span = Span(insert.start, insert.end, insert.digest, insert.bidirectional)
            sequence.spans.append(span)
            if isinstance(insert.content, TiledImage):
                span.ready = False
            else:
                entry.rows[span] = insert.content
        self._open_books()
        self._entries[sequence] = entry
        self.scheduler.add(sequence)
        self._books_open = False

    def cancel(self, job: Job) -> None:
        self._open_books()
        for sequence in [s for s, entry in self._entries.items() if entry.job is job]:
            self._finish(sequence)
        self._books_open = False

    def step(self) -> None:
        self._open_books()
        held = [sequence for sequence in self._entries if sequence.held]
        for sequence in held:
            sequence.held = not self._entries[sequence].job.wait(0)
        plan = self.scheduler.plan()
        self._books_open = False
        if plan:
            step = self._lay_out(plan)
            started = time.monotonic()
            outputs = self.executor.run(step)
            self._pace(plan, len(step.token_ids), time.monotonic() - started)
            self._books_open = True
            self._deliver(plan, outputs)
            self._books_open = False
        elif held and not self._encoding:
            self._entries[held[0]].job.wait(PATIENCE_SECONDS / len(held))
        self._encode_images()

    def occupancy(self) -> Occupancy:
        scheduler = self.scheduler
        blocks = sum(pool.num_blocks for pool in scheduler.pools)
        free = sum(pool.num_free_blocks for pool in scheduler.pools)
        return Occupancy(len(scheduler.running), len(scheduler.waiting), blocks - free, blocks)

    def describe(self) -> dict[str, Any]:
        return self.executor.describe()

    def measure_bandwidth(self) -> float:
        return self.executor.measure_bandwidth()

    def _pace(self, plan: StepPlan, rows: int, seconds: float) -> None:
        """A chunk takes longer as its context grows. A new sequence starts at the latest pace."""
        if rows >= MIN_ROWS:
            self._max_rows = max(MIN_ROWS, int(rows * STEP_SECONDS / seconds))
            for piece in plan.slices:
                if piece.sequence.max_rows:
                    piece.sequence.max_rows = self._max_rows

    def _lay_out(self, plan: StepPlan) -> Step:
        step = Step(plan.graph)
        for number, piece in enumerate(plan.slices):
            sequence, start, end = piece.sequence, piece.start, piece.end
            entry, shift = self._entries[sequence], len(step.token_ids) - start
            step.token_ids += (
                sequence.tokens[start:end] + sequence.draft[: max(0, end - len(sequence.tokens))]
            )
            step.positions += range(start, end)
            step.ends += range(start + 1, end + 1)
            step.sequences += [number] * (end - start)
            step.block_tables.append(sequence.tables)
            step.loras.append(entry.job.lora)
            for span in sequence.spans:
                if (low := max(start, span.start)) < (high := min(end, span.end)):
                    step.token_ids[shift + low : shift + high] = [EMBEDDED] * (high - low)
                    rows = entry.rows[span][low - span.start : high - span.start]
                    step.embeddings.append((shift + low, rows))
                    if span.bidirectional:
                        step.ends[shift + low : shift + high] = [span.end] * (high - low)
            step.wanted += [shift + position for position in _wanted(piece, entry.job)]
        return step

    def _deliver(self, plan: StepPlan, outputs: dict[str, Floats]) -> None:
        first, places = 0, []
        for piece in plan.slices:
            job = self._entries[piece.sequence].job
            places.append(rows := dict(zip(_wanted(piece, job), itertools.count(first))))
            first += len(rows)
            if (row := rows.get(len(piece.sequence.tokens) - 1)) is not None:
                job.prepare(outputs["logits"][row])  # all of them first, to work side by side
        deadline = time.monotonic() + PATIENCE_SECONDS
        for piece, rows in zip(plan.slices, places, strict=True):
            self._take(piece, rows, outputs, deadline)

    def _take(
        self, piece: Slice, rows: dict[int, int], outputs: dict[str, Floats], deadline: float
    ) -> None:
        """`rows` says where each wanted position's outputs are. A drafted token counts only if it
        is the one that the job then chooses, so drafts never change a reply. A job that has not
        decided by the deadline is held, and has that position computed again once it has."""
        sequence, entry = piece.sequence, self._entries[piece.sequence]
        job, tokens, draft = entry.job, sequence.tokens, iter(sequence.draft)
        job.cached_tokens = sequence.reused or 0
        job.prefill_share = min(1, piece.end / len(tokens))
        computed, done = piece.end, False
        for position, row in rows.items():
            if position in job.watched:
                job.record(position, {name: values[row] for name, values in outputs.items()})
            if position == len(tokens) - 1:
                job.prepare(logits := outputs["logits"][row])
                if not job.wait(max(0, deadline - time.monotonic())):
                    sequence.held, computed = True, position
                    break
                token, computed = job.next_token(logits), position + 1
                done = token is None
                tokens += [] if token is None else [token]
                if done or token != next(draft, None):
                    break
        self.scheduler.advance(sequence, computed)
        if done:
            self._finish(sequence)
        elif sequence.held:
            sequence.draft = []
        elif entry.drafter and sequence.pending == 1 and len(tokens) > len(job.prompt.token_ids):
            sequence.draft = entry.drafter.propose(tokens, job.max_length - len(tokens) - 1)

    def _finish(self, sequence: Sequence) -> None:
        self._entries[sequence].job.finished = True
        del self._entries[sequence]
        self.scheduler.remove(sequence)

    def _encode_images(self) -> None:
        """A tower takes seconds, so it runs in slices between the steps of other requests, and
        groups take turns at it, a tile each."""
        encoding, self._encoding = self._encoding, None
        if encoding is None or encoding[0] not in self._entries:
            oldest = {s.group: s for s in reversed(self.scheduler.running) if not s.ready}
            if not oldest:
                return
            sequence = min(oldest.values(), key=lambda s: self._entries[s].encoded_at)
            entry = self._entries[sequence]
            work, entry.encoding = entry.encoding, None
            encoding = sequence, work or self._images.encode(entry.job, sequence, entry.rows)
        entry, is_in_tile = self._entries[encoding[0]], next(encoding[1], None)
        if is_in_tile:
            self._encoding = encoding
        elif is_in_tile is not None:
            entry.encoding, entry.encoded_at = encoding[1], time.monotonic()


def _wanted(piece: Slice, job: Job) -> list[int]:
    last = len(piece.sequence.tokens) - 1
    if not job.watched:
        return list(range(last, piece.end))
    return [p for p in range(piece.start, piece.end) if p >= last or p in job.watched]
