"""Encodes tiles a little at a time, and remembers the latest."""

import time
from collections import OrderedDict
from collections.abc import Generator, Iterator

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.executor import Executor, encode_image
from rbln_cli.engine.job import Floats, Job
from rbln_cli.engine.sequence import Sequence, Span
from rbln_cli.prompt.record import Tile, TiledImage

# The prefix cache covers an image that comes again in the same place. This covers one that comes
# after other text, or whose last tokens did not fill a block.
REMEMBERED_TILES = 32


class EncoderCache:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._recent: OrderedDict[bytes, Floats] = OrderedDict()

    def encode(self, job: Job, sequence: Sequence, rows: dict[Span, Floats]) -> Iterator[bool]:
        """Fills in `rows` for the spans that the sequence has yet to read, pausing as it goes. A
        pause yields whether the tower is in the middle of a tile, and so cannot start another."""
        lora = job.lora if job.lora and job.lora.changes("vision") else None
        missing = {
            span: insert.content
            for span, insert in zip(sequence.spans, job.prompt.placeholders, strict=True)
            if isinstance(insert.content, TiledImage)
            and not span.ready
            and span.end > sequence.computed
        }
        done, total = 0, sum(len(tiled_image.tiles) for tiled_image in missing.values())
        for span, tiled_image in missing.items():
            features = []
            for tile in tiled_image.tiles:
                if done:
                    yield False
                features.append(
                    (yield from self._features(job, tile, lora, done / total, 1 / total))
                )
                done += 1
            rows[span], span.ready = tiled_image.arrange(features), True
        job.vision_share = 1.0

    def _features(
        self, job: Job, tile: Tile, lora: Lora | None, before: float, share: float
    ) -> Generator[bool, None, Floats]:
        key = tile.digest + (lora.digests["vision"] if lora else b"")
        features = self._recent.pop(key, None) if job.use_caches else None
        started = time.perf_counter()
        work = None if features is not None else encode_image(self._executor, tile, lora)
        while work and features is None:
            try:
                job.vision_share = before + share * next(work)
            except StopIteration as done:
                features = done.value["image_features"]
            job.vision_seconds += time.perf_counter() - started
            if features is None:
                yield True
            started = time.perf_counter()
        assert features is not None
        self._recent[key] = features
        if len(self._recent) > REMEMBERED_TILES:
            self._recent.popitem(last=False)
        return features
