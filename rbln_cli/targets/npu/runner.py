"""Runs jobs side by side on an NPU. Blocks there are few and large, so a job is given all that it
could need before it starts, and is never preempted."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from rbln_cli.artifact.manifest import Decoder
from rbln_cli.engine.job import Job, Outputs
from rbln_cli.engine.protocols import Occupancy
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.prompt.record import Placeholder, TiledImage
from rbln_cli.targets.npu.device import Npu, shared_length
from rbln_cli.targets.npu.runtime import Row, VendorRuntime
from rbln_cli.units import ceil_div


@dataclass(eq=False)
class _Task:
    job: Job
    tokens: list[int]
    row: Row | None = None


def _resumed(job: Job) -> _Task | None:
    tokens = job.resume()
    job.finished = tokens is None
    return None if tokens is None else _Task(job, tokens)


def prefill_slots(
    length: int, placeholders: Sequence[Placeholder], decoder: Decoder
) -> tuple[int, int]:
    """The cache slots that a prefill reaches, and how many it skips. Every chunk is padded; a
    two-way image starts one of its own; and none crosses a partition."""
    chunk, block = decoder.prefill_chunk_size, decoder.kvcache_block_size
    cuts = sorted(edge for i in placeholders if i.bidirectional for edge in (i.start, i.end))
    position = skipped = reach = 0
    while position < length:
        room = block - (position + skipped) % block
        skipped += room if room < chunk and block < decoder.max_seq_len else 0
        reach = position + skipped + chunk
        position = min([position + chunk, *(cut for cut in cuts if cut > position)])
    return reach, skipped


class NpuRunner(Npu):
    def __init__(self, runtime: VendorRuntime, decoder: Decoder) -> None:
        self.runtime, self._decoder, self.batch_size = runtime, decoder, decoder.batch_size
        self._waiting: deque[_Task] = deque()
        self._running: list[_Task] = []
        count = decoder.kvcache_num_blocks or 0
        full = count >= decoder.batch_size * (decoder.max_seq_len // decoder.kvcache_block_size)
        self._usable = count if full else count - 1  # one takes the writes of padding
        self._forget()

    def _forget(self) -> None:
        """Starts the caches afresh. A step that was interrupted may have half written them."""
        self._idle = [Row(index) for index in range(self.batch_size)]  # least recently used first
        self._free = list(range(self._decoder.kvcache_num_blocks or 0))
        jobs = dict.fromkeys(task.job for task in (*self._running, *self._waiting))
        tasks = [_resumed(job) for job in jobs if not job.finished]
        self._waiting, self._running = deque(filter(None, tasks)), []
        self._interrupted = False

    def submit(self, job: Job) -> None:
        if task := _resumed(job):
            self._waiting.append(task)

    def cancel(self, job: Job) -> None:
        for task in [task for task in (*self._waiting, *self._running) if task.job is job]:
            self._finish(task)

    def step(self) -> None:
        if self._interrupted:
            self._forget()
        self._interrupted = True
        tasks = [self._waiting[0]] if self._waiting and self._idle else []
        try:
            if not (tasks and self._start(tasks[0])) and (tasks := list(self._running)):
                self._decode(tasks)
        except RequestError as error:
            for task in tasks:
                task.job.error = error
                self._finish(task)
        self._interrupted = False

    def occupancy(self) -> Occupancy:
        used = sum(len(task.row.blocks) for task in self._running if task.row)
        return Occupancy(len(self._running), len(self._waiting), used, self._usable)

    def _start(self, task: _Task) -> bool:
        """Prefills a task, or returns False if it must wait for blocks."""
        if task.job.speculate:
            raise RequestError(
                "target npu cannot honour --speculate: it decodes one token a step; drop it"
            )
        job, length = task.job, self._prefill_length(task)
        blocks = self._blocks_needed(job, length)
        if blocks + self.occupancy().used_blocks > self._usable:
            return False
        adapter_id = self.runtime.adapter_id(job.lora)
        start, row = max(
            ((self._shared(row, task, adapter_id, length), row) for row in self._idle),
            key=lambda pair: pair[0],
        )
        self._idle.remove(row)
        self._running.append(task)
        self._waiting.popleft()
        task.row, row.adapter_id, row.tokens = row, adapter_id, []
        self._free += row.blocks[blocks:]
        del row.blocks[blocks:]
        while len(row.blocks) < blocks:
            self._free.remove(block := self._spare_block())
            row.blocks.append(block)
        self._encode(row, job, start)
        outputs = self.runtime.prefill(row, task.tokens[:length], start, self._filler([row]))
        row.tokens = task.tokens[:length]
        job.cached_tokens, job.prefill_share = start, 1.0
        self._deliver(task, outputs)
        return True

    def _prefill_length(self, task: _Task) -> int:
        """A prefill gives its last position's outputs alone, so from the first watched position
        on, a prompt is fed token by token."""
        length = min(len(task.tokens), min(task.job.watched, default=len(task.tokens)) + 1)
        if any(
            insert.bidirectional and insert.end > length for insert in task.job.prompt.placeholders
        ):
            raise RequestError("target npu gives outputs only from the last image on; list those")
        return length

    def _blocks_needed(self, job: Job, length: int) -> int:
        decoder, placeholders = self._decoder, job.prompt.placeholders
        if placeholders and not self.runtime.takes_embeddings:
            raise RequestError("inputs_embeds needs 'use_inputs_embeds: true' in the recipe on npu")
        reach, skipped = prefill_slots(length, placeholders, decoder)
        reach = max(reach, len(job.prompt.token_ids) + skipped)
        slots = min(decoder.max_seq_len, self._usable * decoder.kvcache_block_size)
        if reach > slots:
            raise PromptTooLongError(
                f"the prompt's {len(job.prompt.token_ids)} tokens need {reach} cache slots once "
                f"its chunks are padded, and there are {slots} (max_seq_len "
                f"{decoder.max_seq_len}, kvcache_num_blocks {decoder.kvcache_num_blocks}); "
                "shorten it"
            )
        job.max_length = min(job.max_length, slots - skipped + 1)
        return ceil_div(max(reach, job.max_length - 1 + skipped), decoder.kvcache_block_size)

    def _shared(self, row: Row, task: _Task, adapter_id: int, length: int) -> int:
        """How many whole chunks' tokens the row already holds for this task."""
        if not (self.runtime.can_resume and task.job.use_caches and row.adapter_id == adapter_id):
            return 0
        same = shared_length(row.tokens, task.tokens[: length - 1])
        held, given = (
            {(i.start, i.end, i.digest) for i in s}
            for s in (row.placeholders, task.job.prompt.placeholders)
        )
        same = min([same, *(start for start, _, _ in held ^ given)])
        return same - same % self._decoder.prefill_chunk_size

    def _encode(self, row: Row, job: Job, start: int) -> None:
        known = {i.digest: rows for i, rows in row.features.items()} if job.use_caches else {}
        row.placeholders, row.features = job.prompt.placeholders, {}
        for insert in job.prompt.placeholders:
            if not isinstance(insert.content, TiledImage):
                row.features[insert] = insert.content
            elif insert.digest in known:
                row.features[insert] = known[insert.digest]
            elif insert.end > start:
                started = time.perf_counter()
                row.features[insert] = insert.content.arrange(
                    [self.runtime.encode(t) for t in insert.content.tiles]
                )
                job.vision_seconds += time.perf_counter() - started

    def _spare_block(self) -> int:
        """One that no job holds, taken from the stalest idle row if none is free."""
        for row in self._idle:
            if not self._free:
                self._free, row.blocks, row.tokens = row.blocks, [], []
        return self._free[0]

    def _filler(self, rows: list[Row]) -> int:
        """What the unassigned entries of these rows' tables point at."""
        width = self._decoder.max_seq_len // self._decoder.kvcache_block_size
        return self._spare_block() if any(len(row.blocks) < width for row in rows) else 0

    def _decode(self, tasks: list[_Task]) -> None:
        rows = [task.row for task in tasks if task.row]
        tokens = [task.tokens[len(row.tokens)] for task, row in zip(tasks, rows, strict=True)]
        size = min(size for size in self._decoder.decoder_batch_sizes if size >= len(rows))
        padding = [Row(row.index) for row in self._idle[: size - len(rows)]]
        spare = self._filler(rows + padding)
        found = self.runtime.decode(rows + padding, tokens + [0] * len(padding), spare)
        for task, row, token, outputs in zip(tasks, rows, tokens, found, strict=False):
            row.tokens.append(token)
            self._deliver(task, outputs)

    def _deliver(self, task: _Task, outputs: Outputs) -> None:
        assert task.row
        job, position = task.job, len(task.row.tokens) - 1
        if position in job.watched:
            job.record(position, outputs)
        if position == len(task.tokens) - 1:
            token = job.next_token(outputs["logits"])
            if token is None:
                self._finish(task)
            else:
                task.tokens.append(token)

    def _finish(self, task: _Task) -> None:
        task.job.finished = True
        if task in self._waiting:
            self._waiting.remove(task)
        elif task in self._running and task.row:
            self._running.remove(task)
            self._idle.append(task.row)
