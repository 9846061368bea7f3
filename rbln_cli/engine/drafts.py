"""Guesses how a reply goes on, from where its last tokens have appeared before."""

NGRAM = 3
# From the length of a match to the tokens worth drafting. With the token that is fed anyway, each
# fills whole tiles of four rows; a wrong guess costs about a tenth of a step for each row.
DRAFT_LENGTHS = ((16, 11), (6, 7), (NGRAM, 3))


class Drafter:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._ends: dict[tuple[int, ...], list[int]] = {}  # where each n-gram ended, the latest few
        self._indexed = NGRAM
        self._least = NGRAM  # the shortest match that is trusted; it grows while drafts miss
        self._last: tuple[int, list[int]] = (0, [])

    def propose(self, tokens: list[int], most: int) -> list[int]:
        """`tokens` only ever grows from one call to the next."""
        at, drafted = self._last
        if drafted:
            self._least = NGRAM if tokens[at : at + 2] == drafted[:2] else min(self._least + 1, 8)
        for end in range(self._indexed, len(tokens)):
            ends = self._ends.setdefault(tuple(tokens[end - NGRAM : end]), [])
            ends[:] = [*ends[-3:], end]
        self._indexed = max(self._indexed, len(tokens))
        places = self._ends.get(tuple(tokens[-NGRAM:]), ())
        matched, end = max(((_matched(tokens, end), end) for end in places), default=(0, 0))
        matched = matched if matched >= self._least else 0
        count = min(most, next((count for least, count in DRAFT_LENGTHS if matched >= least), 0))
        # A match near the end is a loop, which goes round again.
        draft = [tokens[end + i % (len(tokens) - end)] for i in range(count)]
        draft = draft[: next((i for i, id in enumerate(draft) if id >= self._vocab_size), count)]
        self._last = len(tokens), draft
        return draft


def _matched(tokens: list[int], end: int) -> int:
    longest = min(end, DRAFT_LENGTHS[0][0])
    return next((n for n in range(longest) if tokens[end - 1 - n] != tokens[-1 - n]), longest)
