"""Speculative decoding by prompt lookup: drafts what followed the last n-gram before."""

NGRAM = 3
# From the length of a match to the tokens worth drafting. With the token that is fed anyway, each
# fills whole tiles of four rows; a wrong draft costs about a tenth of a step for each row.
DRAFT_LENGTHS = ((16, 11), (6, 7), (NGRAM, 3))


class NgramProposer:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._ends: dict[tuple[int, ...], list[int]] = {}  # where each n-gram ended, the latest few
        self._num_indexed = NGRAM
        self._min_match = NGRAM  # the shortest match that is trusted; it grows while drafts miss
        self._last_draft: tuple[int, list[int]] = (0, [])  # its position and its tokens

    def propose(self, tokens: list[int], max_tokens: int) -> list[int]:
        """`tokens` only ever grows from one call to the next."""
        position, draft = self._last_draft
        if draft:
            was_accepted = tokens[position : position + 2] == draft[:2]
            self._min_match = NGRAM if was_accepted else min(self._min_match + 1, 8)
        for end in range(self._num_indexed, len(tokens)):
            ends = self._ends.setdefault(tuple(tokens[end - NGRAM : end]), [])
            ends[:] = [*ends[-3:], end]
        self._num_indexed = max(self._num_indexed, len(tokens))
        ends = self._ends.get(tuple(tokens[-NGRAM:]), [])
        length, end = max(((_match_length(tokens, end), end) for end in ends), default=(0, 0))
        draft = []
        if length >= self._min_match:
            count = next(count for min_length, count in DRAFT_LENGTHS if length >= min_length)
            for index in range(min(count, max_tokens)):
                token = tokens[end + index % (len(tokens) - end)]  # a match near the end is a loop
                if token >= self._vocab_size:
                    break
                draft.append(token)
        self._last_draft = len(tokens), draft
        return draft


def _match_length(tokens: list[int], end: int) -> int:
    longest = min(end, DRAFT_LENGTHS[0][0])
    return next((n for n in range(longest) if tokens[end - 1 - n] != tokens[-1 - n]), longest)
