"""Schedules jobs on an NPU. Blocks there are few and large, so a job is given all that it could
need before it starts, and is never preempted."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from rbln_cli.artifact.manifest import Decoder
from rbln_cli.engine.job import Job, Outputs
from rbln_cli.engine.protocols import SchedulerStats
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.prompt.inputs import Placeholder, TiledImage, common_prefix_length
from rbln_cli.targets.npu.run import device
from rbln_cli.targets.npu.run.decoder import BatchRow, VendorDecoder
from rbln_cli.units import ceil_div


@dataclass(eq=False)
class _Sequence:
    job: Job
    tokens: list[int]
    row: BatchRow | None = None  # while it runs


def _resume(job: Job) -> _Sequence | None:
    tokens = job.resume()
    job.finished = tokens is None
    return None if tokens is None else _Sequence(job, tokens)


def _prefill_slots(
    length: int, placeholders: Sequence[Placeholder], settings: Decoder, image_chunks: list[int]
) -> tuple[int, int]:
    """The cache slots that a prefill reaches, and how many it skips. Every chunk is padded, a
    bidirectional image starts a chunk of its own, and no chunk crosses a partition."""
    block = settings.kvcache_block_size
    images = [p for p in placeholders if p.bidirectional]
    edges = [edge for p in images for edge in (p.start, p.end)]
    chunks = {p.start: min(n for n in image_chunks if n >= p.end - p.start) for p in images}
    position = skipped = reached = 0
    while position < length:
        chunk = chunks.get(position, settings.prefill_chunk_size)
        room = block - (position + skipped) % block
        if room < chunk and block < settings.max_seq_len:
            skipped += room
        reached = max(reached, position + skipped + chunk)
        position = min([position + chunk, *(edge for edge in edges if edge > position)])
    return reached, skipped


class NpuRunner(device.NpuDevice):
    def __init__(self, decoder: VendorDecoder, settings: Decoder, image_chunks: list[int]) -> None:
        self._decoder, self._settings, self._image_chunks = decoder, settings, image_chunks
        self.batch_size = settings.batch_size
        self._waiting: deque[_Sequence] = deque()
        self._running: list[_Sequence] = []
        self._table_width = settings.max_seq_len // settings.kvcache_block_size
        self._usable_blocks = settings.kvcache_num_blocks or 0
        if self._usable_blocks < self.batch_size * self._table_width:
            self._usable_blocks -= 1  # the padding block
        self._reset()

    def _reset(self) -> None:
        """Starts the caches afresh. A step that was interrupted may have half written them."""
        self._idle_rows = [BatchRow(i) for i in range(self.batch_size)]  # least recently used first
        self._free_blocks = list(range(self._settings.kvcache_num_blocks or 0))
        jobs = dict.fromkeys(sequence.job for sequence in (*self._running, *self._waiting))
        resumed = [_resume(job) for job in jobs if not job.finished]
        self._waiting, self._running = deque(filter(None, resumed)), []
        self._interrupted = False

    def submit(self, job: Job) -> None:
        if sequence := _resume(job):
            self._waiting.append(sequence)

    def cancel(self, job: Job) -> None:
        for sequence in (*self._waiting, *self._running):
            if sequence.job is job:
                self._finish(sequence)

    def step(self) -> None:
        """Prefills the next waiting job if there is room, and otherwise decodes those running."""
        if self._interrupted:
            self._reset()
        self._interrupted = True
        batch = [self._waiting[0]] if self._waiting and self._idle_rows else []
        try:
            prefilled = bool(batch) and self._prefill(batch[0])
            if not prefilled and self._running:
                batch = list(self._running)
                self._decode(batch)
        except RequestError as error:
            for sequence in batch:
                sequence.job.error = error
                self._finish(sequence)
        self._interrupted = False

    def scheduler_stats(self) -> SchedulerStats:
        used = sum(len(sequence.row.blocks) for sequence in self._running if sequence.row)
        return SchedulerStats(len(self._running), len(self._waiting), used, self._usable_blocks)

    def _prefill(self, sequence: _Sequence) -> bool:
        """Returns False if the sequence must wait for blocks."""
        job = sequence.job
        if job.speculate:
            raise RequestError(
                "target npu cannot honour --speculate: it decodes one token a step; drop it"
            )
        # A prefill gives its last position's outputs alone, so from the first watched position
        # on, a prompt is fed token by token.
        tokens = sequence.tokens[: min(job.output_positions, default=len(sequence.tokens)) + 1]
        num_blocks = self._blocks_needed(job, len(tokens))
        if num_blocks + self.scheduler_stats().used_blocks > self._usable_blocks:
            return False
        adapter_id = device.adapter_id(self._decoder.model, job.lora)
        cached = {row: self._cached_length(row, job, tokens, adapter_id) for row in self._idle_rows}
        row = max(cached, key=lambda row: cached[row])
        self._idle_rows.remove(row)
        self._running.append(sequence)
        self._waiting.popleft()
        sequence.row = row
        row.adapter_id, row.tokens = adapter_id, []
        self._allocate(row, num_blocks)
        self._encode_images(row, job, cached[row])
        outputs = self._decoder.prefill(row, tokens, cached[row], self._padding_block([row]))
        row.tokens = tokens
        job.cached_tokens, job.prefill_progress = cached[row], 1.0
        self._deliver(sequence, outputs)
        return True

    def _blocks_needed(self, job: Job, length: int) -> int:
        """Also refuses a prompt that cannot run, and lowers `max_length` to fit the cache."""
        settings, prompt = self._settings, job.prompt
        # A decode step neither looks ahead, nor adds an image's deepstack rows.
        unread = [p for p in prompt.placeholders if p.end > length]
        has_image = any(isinstance(p.content, TiledImage) for p in unread)
        if any(p.bidirectional for p in unread) or (has_image and settings.deepstack_layers):
            raise RequestError("target npu gives outputs only from the last image on; list those")
        if prompt.placeholders and not self._decoder.takes_embeddings:
            raise RequestError("inputs_embeds needs 'use_inputs_embeds: true' in the recipe on npu")
        needed, skipped = _prefill_slots(length, prompt.placeholders, settings, self._image_chunks)
        needed = max(needed, len(prompt.token_ids) + skipped)
        slots = min(settings.max_seq_len, self._usable_blocks * settings.kvcache_block_size)
        if needed > slots:
            raise PromptTooLongError(
                f"the prompt's {len(prompt.token_ids)} tokens need {needed} cache slots once its "
                f"chunks are padded, and there are {slots} (max_seq_len {settings.max_seq_len}, "
                f"kvcache_num_blocks {settings.kvcache_num_blocks}); shorten it"
            )
        job.max_length = min(job.max_length, slots - skipped + 1)
        return ceil_div(max(needed, job.max_length - 1 + skipped), settings.kvcache_block_size)

    def _cached_length(self, row: BatchRow, job: Job, tokens: list[int], adapter_id: int) -> int:
        """How many of the tokens the row already holds, in whole chunks."""
        if not (self._decoder.can_resume and job.use_caches and row.adapter_id == adapter_id):
            return 0
        held = {(p.start, p.end, p.digest) for p in row.placeholders}
        wanted = {(p.start, p.end, p.digest) for p in job.prompt.placeholders}
        differences = [start for start, _, _ in held ^ wanted]
        length = min([common_prefix_length(row.tokens, tokens[:-1]), *differences])
        return length - length % self._settings.prefill_chunk_size

    def _encode_images(self, row: BatchRow, job: Job, start: int) -> None:
        cached = {p.digest: rows for p, rows in row.features.items()} if job.use_caches else {}
        row.placeholders, row.features = job.prompt.placeholders, {}
        for placeholder in job.prompt.placeholders:
            if not isinstance(placeholder.content, TiledImage):
                row.features[placeholder] = placeholder.content
            elif placeholder.digest in cached:
                row.features[placeholder] = cached[placeholder.digest]
            elif placeholder.end > start:
                started = time.perf_counter()
                features = [self._decoder.encode_image(tile) for tile in placeholder.content.tiles]
                row.features[placeholder] = placeholder.content.arrange(features)
                job.vision_seconds += time.perf_counter() - started

    def _allocate(self, row: BatchRow, num_blocks: int) -> None:
        self._free_blocks += row.blocks[num_blocks:]
        del row.blocks[num_blocks:]
        while len(row.blocks) < num_blocks:
            self._evict_if_needed()
            row.blocks.append(self._free_blocks.pop(0))

    def _evict_if_needed(self) -> None:
        """If no block is free, frees those of the least recently used idle row that has any."""
        for row in self._idle_rows:
            if not self._free_blocks:
                self._free_blocks, row.blocks, row.tokens = row.blocks, [], []

    def _padding_block(self, rows: list[BatchRow]) -> int:
        """A free block for the unassigned entries of these rows' tables; padding writes to it."""
        if all(len(row.blocks) >= self._table_width for row in rows):
            return 0
        self._evict_if_needed()
        return self._free_blocks[0]

    def _decode(self, batch: list[_Sequence]) -> None:
        rows = [sequence.row for sequence in batch if sequence.row]
        tokens = [seq.tokens[len(row.tokens)] for seq, row in zip(batch, rows, strict=True)]
        size = min(size for size in self._settings.decoder_batch_sizes if size >= len(rows))
        if self._decoder.is_recurrent:  # its graphs update every row's state
            size = self.batch_size
        padding = [BatchRow(row.index) for row in self._idle_rows[: size - len(rows)]]
        padding_block = self._padding_block(rows + padding)
        results = self._decoder.decode(rows + padding, tokens + [0] * len(padding), padding_block)
        for sequence, row, token, outputs in zip(batch, rows, tokens, results, strict=False):
            row.tokens.append(token)
            self._deliver(sequence, outputs)

    def _deliver(self, sequence: _Sequence, outputs: Outputs) -> None:
        assert sequence.row
        position = len(sequence.row.tokens) - 1
        if position in sequence.job.output_positions:
            sequence.job.record_outputs(position, outputs)
        if position == len(sequence.tokens) - 1:
            token = sequence.job.next_token(outputs["logits"])
            if token is None:
                self._finish(sequence)
            else:
                sequence.tokens.append(token)

    def _finish(self, sequence: _Sequence) -> None:
        sequence.job.finished = True
        if sequence in self._waiting:
            self._waiting.remove(sequence)
        elif sequence in self._running and sequence.row:
            self._running.remove(sequence)
            self._idle_rows.append(sequence.row)
