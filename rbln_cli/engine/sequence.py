"""A request as the scheduler sees it."""

import hashlib
from array import array
from dataclasses import dataclass, field

NO_BLOCK = -1  # in a block table, for a block that the sliding window has left behind


@dataclass(eq=False)
class PlaceholderSpan:
    """Positions whose embeddings come from outside the embedding table, such as an image's."""

    start: int
    end: int
    digest: bytes
    bidirectional: bool = False  # its tokens attend to each other, so no chunk may end inside it
    is_encoded: bool = True


@dataclass(eq=False)
class Sequence:
    token_ids: list[int]
    cache_salt: bytes = b""  # whatever else its keys and values depend on: the adapter
    spans: list[PlaceholderSpan] = field(default_factory=list)
    max_cached_tokens: int | None = None  # later positions are computed even on a prefix cache hit
    is_reusable: bool = True  # whether its blocks go into the prefix cache
    group: int = 0  # a group's sequences are served in order, and groups share the engine fairly
    waits_for_grammar: bool = False  # it is not scheduled until its next token mask is ready
    max_prefill_tokens: int | None = None  # lowers the token budget of a step that prefills it

    num_computed_tokens: int = 0  # those whose keys and values are in the cache
    num_cached_tokens: int | None = None  # its prefix cache hit when it was first admitted
    block_tables: list["array[int]"] = field(default_factory=list)  # one for each pool
    draft_token_ids: list[int] = field(default_factory=list)  # for speculative decoding
    last_step: int = 0  # the latest step that it was scheduled in
    times_skipped: int = 0  # how many later sequences were admitted while it waited for blocks
    protected_until: int = -1  # no short sequence preempts it until it is past this position
    _block_hashes: list[bytes] = field(default_factory=list)

    # For a model with recurrent layers: see state_cache.py.
    state: int | None = None  # after its computed tokens; None if there are none
    next_state: int | None = None  # what the step in progress writes
    snapshot_positions: list[int] = field(default_factory=list)  # a chunk ends at each of these
    latest_snapshot: bytes | None = None  # the hash of one that its next will replace

    def change_salt(self, cache_salt: bytes) -> None:
        self.cache_salt, self._block_hashes = cache_salt, []

    @property
    def num_pending_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def pending_spans(self) -> list[PlaceholderSpan]:
        return [span for span in self.spans if span.end > self.num_computed_tokens]

    @property
    def images_are_encoded(self) -> bool:
        return all(span.is_encoded for span in self.pending_spans)

    def block_hash(self, index: int, block_size: int) -> bytes:
        """Covers everything that the keys and values of a full block depend on."""
        hashes = self._block_hashes
        while len(hashes) <= index:
            start = len(hashes) * block_size
            digest = hashlib.sha256(hashes[-1] if hashes else self.cache_salt)
            digest.update(array("q", self.token_ids[start : start + block_size]))
            for span in self.spans:
                if start <= span.start < start + block_size:
                    digest.update(array("q", (span.start, span.end)).tobytes() + span.digest)
            hashes.append(digest.digest())
        return hashes[index]
