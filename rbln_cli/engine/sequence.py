"""A request as the scheduler sees it."""

import hashlib
from array import array
from dataclasses import dataclass, field

NO_BLOCK = -1  # in a block table, where the window has passed


@dataclass(eq=False)
class Span:
    """Positions whose rows come from outside the embedding table, such as an image's."""

    start: int
    end: int
    key: bytes
    bidirectional: bool = False  # its rows see each other, so what is left of it goes in one step
    ready: bool = True


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    salt: bytes = b""  # whatever else its keys and values depend on: the adapter
    spans: list[Span] = field(default_factory=list)
    max_reused: int | None = None  # positions from here on must be computed, not found
    group: int = 0  # sequences that share one are served in order, and groups take turns
    held: bool = False  # its next token is being decided, so it sits steps out
    max_rows: int | None = None  # of prompts in a step that reads its own, if not a whole chunk

    computed: int = 0  # positions whose keys and values are in the cache
    reused: int | None = None  # how many of them it found there when it first ran
    tables: list["array[int]"] = field(default_factory=list)  # one for each pool
    draft: list[int] = field(default_factory=list)  # guesses at the tokens after `tokens`
    last_step: int = 0  # the last that had rows of it
    overtaken: int = 0  # by how many others while it waited for blocks
    protected_until: int = -1  # it gives its blocks to a short one only past this position
    _keys: list[bytes] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def spans_ahead(self) -> list[Span]:
        return [span for span in self.spans if span.end > self.computed]

    @property
    def ready(self) -> bool:
        return all(span.ready for span in self.spans_ahead)

    def block_key(self, index: int, block_size: int) -> bytes:
        """Stands for all that the keys and values of a full block depend on."""
        while len(self._keys) <= index:
            start = len(self._keys) * block_size
            digest = hashlib.sha256(self._keys[-1] if self._keys else self.salt)
            digest.update(array("q", self.tokens[start : start + block_size]))
            for span in self.spans:
                if start <= span.start < start + block_size:
                    digest.update(array("q", (span.start, span.end)).tobytes() + span.key)
            self._keys.append(digest.digest())
        return self._keys[index]
