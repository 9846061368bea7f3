"""Runs the vision tower a little at a time, and caches the features of the latest tiles."""

import time
from collections import OrderedDict
from collections.abc import Generator, Iterator

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.executor import Executor, encode_image
from rbln_cli.engine.job import Floats, Job
from rbln_cli.engine.sequence import PlaceholderSpan, Sequence
from rbln_cli.prompt.inputs import Tile, TiledImage

# The prefix cache covers an image that comes again in the same place. This cache covers one that
# comes after other text, or whose last tokens did not fill a block.
MAX_CACHED_TILES, MAX_CACHED_BYTES = 32, 128 << 20


class EncoderCache:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._features: OrderedDict[bytes, Floats] = OrderedDict()

    def encode(self, job: Job, seq: Sequence, out: dict[PlaceholderSpan, Floats]) -> Iterator[bool]:
        """Adds to `out` the embeddings of the images that the sequence has yet to prefill. Each
        pause yields whether the tower is in the middle of a tile, and so cannot start another."""
        lora = job.lora if job.lora and job.lora.changes("vision") else None
        missing = {
            span: placeholder.content
            for span, placeholder in zip(seq.spans, job.prompt.placeholders, strict=True)
            if isinstance(placeholder.content, TiledImage)
            and not span.is_encoded
            and span.end > seq.num_computed_tokens
        }
        num_done, num_tiles = 0, sum(len(image.tiles) for image in missing.values())
        for span, image in missing.items():
            tile_features = []
            for tile in image.tiles:
                if num_done:
                    yield False
                key = tile.digest + (lora.digests["vision"] if lora else b"")
                features = self._features.pop(key, None) if job.use_caches else None
                if features is None:
                    features = yield from self._run_tower(job, tile, lora, num_done, num_tiles)
                self._features[key] = features
                self._trim()
                tile_features.append(features)
                num_done += 1
            out[span], span.is_encoded = image.arrange(tile_features), True
        job.vision_progress = 1.0

    def _trim(self) -> None:
        features = self._features
        while len(features) > 1 and (
            len(features) > MAX_CACHED_TILES
            or sum(rows.nbytes for rows in features.values()) > MAX_CACHED_BYTES
        ):
            features.popitem(last=False)

    def _run_tower(
        self, job: Job, tile: Tile, lora: Lora | None, num_done: int, num_tiles: int
    ) -> Generator[bool, None, Floats]:
        started = time.perf_counter()
        work = encode_image(self._executor, tile, lora)
        while True:
            try:
                job.vision_progress = (num_done + next(work)) / num_tiles
            except StopIteration as stop:
                return stop.value["image_features"]
            finally:
                job.vision_seconds += time.perf_counter() - started
            yield True
            started = time.perf_counter()
