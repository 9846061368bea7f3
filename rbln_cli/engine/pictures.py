"""Encodes tiles a little at a time, and remembers the latest."""

import time
from collections import OrderedDict
from collections.abc import Iterator

from rbln_cli.engine.executor import Executor
from rbln_cli.engine.job import Floats, Job
from rbln_cli.engine.sequence import Sequence, Span
from rbln_cli.prompt.record import Tile

# The prefix cache covers a picture that comes again in the same place. This covers one that comes
# after other text, or whose last tokens did not fill a block.
REMEMBERED_TILES = 32


class PictureEncoder:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._recent: OrderedDict[bytes, Floats] = OrderedDict()

    def encode(self, job: Job, sequence: Sequence, rows: dict[Span, Floats]) -> Iterator[None]:
        """Fills in `rows` for the spans that the sequence has yet to read, pausing as it goes."""
        lora = job.lora if job.lora and job.lora.changes("vision") else None
        missing = [
            (span, insert.content)
            for span, insert in zip(sequence.spans, job.prompt.inserts, strict=True)
            if isinstance(insert.content, Tile) and not span.ready and span.end > sequence.computed
        ]
        for number, (span, tile) in enumerate(missing):
            key = span.key + (lora.digests["vision"] if lora else b"")
            features = self._recent.pop(key, None) if job.use_caches else None
            started = time.perf_counter()
            work = self._executor.encode(tile.values(), lora) if features is None else None
            while work and features is None:
                try:
                    job.vision_share = (number + next(work)) / len(missing)
                except StopIteration as done:
                    features = done.value
                job.vision_seconds += time.perf_counter() - started
                if features is None:
                    yield
                started = time.perf_counter()
            assert features is not None
            rows[span] = self._recent[key] = features
            span.ready = True
            if len(self._recent) > REMEMBERED_TILES:
                self._recent.popitem(last=False)
        job.vision_share = 1.0
