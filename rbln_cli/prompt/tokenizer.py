"""The tokenizer. It never changes once it is built, so no thread waits for another to use it."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import tokenizers
from tokenizers import normalizers

from rbln_cli.prompt.escaping import MARK, Escaper, unescape

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
LONG_CHARACTERS = 20_000
_TAIL_CHARACTERS = 4096
_CUT_TOKENS = 1000  # cutting a text short changes fewer than these of its last tokens
# A byte-level vocabulary spells a visible byte as itself, and the others in order from U+0100.
_HIDDEN_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], 256))
_VISIBLE_BYTES = {byte: code for code, byte in _HIDDEN_BYTES.items()}


class Token(NamedTuple):
    id: int
    word: int | None  # the number of the word that it is part of
    start: int  # in characters
    end: int


class PairFrame(NamedTuple):
    """How a model takes two texts at once."""

    special: list[tuple[list[int], list[int]]]  # ids and types: before, between and after the texts
    types: tuple[int, int]  # of each text's tokens

    @property
    def size(self) -> int:
        return sum(len(ids) for ids, _ in self.special)

    def around(self, first: list[int], second: list[int]) -> tuple[list[int], list[int]]:
        """The ids of the whole, and their types."""
        before, between, after = self.special
        one, two = (first, [self.types[0]] * len(first)), (second, [self.types[1]] * len(second))
        ids, types = zip(before, one, between, two, after, strict=True)
        return [*chain(*ids)], [*chain(*types)]


class Tokenizer:
    def __init__(self, definition: str) -> None:
        """Raises ValueError if `definition` is not a tokenizer.json."""
        try:
            self._tokenizer = _build(definition)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # the library raises Exception itself, or panics
            raise ValueError(error) from None
        self._added = self._tokenizer.get_added_tokens_decoder()
        self.special = {id: token.content for id, token in self._added.items() if token.special}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Control tokens that the text spells are taken as such, unless `escaper` escaped them."""
        return self._split_escaped(self._encode(text, add_special_tokens), text)

    def encode_plain(self, text: str) -> list[int]:
        """Nothing is added, and nothing is taken for a control token."""
        return self.encode(self.escaper.escape(text), add_special_tokens=False)

    def encode_pieces(self, pieces: Iterable[str]) -> Iterator[int]:
        """The plain encoding of a text that comes in pieces. A piece's last tokens depend on what
        follows, so they are held back, and its end is encoded again with the next piece."""
        tail, num_given, held = "", 0, list[int]()
        for piece in pieces:
            ids = self.encode_plain(tail + piece)
            tail = (tail + piece)[-_TAIL_CHARACTERS:]
            num_in_tail = len(self.encode_plain(tail))
            end = max(num_given, len(ids) - num_in_tail // 2)
            yield from ids[num_given:end]
            held, num_given = ids[end:], num_in_tail - (len(ids) - end)
        yield from held

    def encode_spans(self, text: str) -> list[Token]:
        """The plain encoding, with each token's place in the text."""
        escaped = self.escaper.escape(text)
        encoding = self._encode(escaped, add_special_tokens=False)
        marks = [found.end() for found in re.finditer(MARK, escaped)]
        tokens = []
        for id, word, span in zip(encoding.ids, encoding.word_ids, encoding.offsets, strict=True):
            start, end = (max(0, at - len(MARK) * bisect_right(marks, at)) for at in span)
            tokens += [Token(part, word, start, end) for part in self._spelt(id, escaped, *span)]
        return tokens

    @cached_property
    def pair_frame(self) -> PairFrame:
        pair = self._tokenizer.encode("x", "x")
        first, second = ([r for r, s in enumerate(pair.sequence_ids) if s == n] for n in (0, 1))
        cuts = (slice(first[0]), slice(first[-1] + 1, second[0]), slice(second[-1] + 1, None))
        special = [(pair.ids[rows], pair.type_ids[rows]) for rows in cuts]
        return PairFrame(special, (pair.type_ids[first[0]], pair.type_ids[second[0]]))

    @property
    def is_word_piece(self) -> bool:
        return isinstance(self._tokenizer.model, tokenizers.models.WordPiece)

    def _encode(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        if len(text) < LONG_CHARACTERS:
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        # Only a batch lets go of the GIL, which other requests and Ctrl-C need.
        return self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def _split_escaped(self, encoding: tokenizers.Encoding, text: str) -> list[int]:
        if MARK not in text:
            return encoding.ids
        ids = []
        for index, id in enumerate(encoding.ids):
            span = encoding.token_to_chars(index) if id in self.special else None
            ids += self._spelt(id, text, *span) if span else [id]
        return ids

    def _spelt(self, id: int, text: str, start: int, end: int) -> list[int]:
        """An escaped text still becomes a control token if the vocabulary has that as a word too.
        It is then spelt letter by letter."""
        spelling = self.special.get(id, "")
        if len(spelling) == 1:  # its mark comes after it
            end += len(MARK)
        if spelling and MARK in text[start:end] and spelling in unescape(text[start:end]):
            return [letter for c in spelling for letter in self._encode_character(c)]
        return [id]

    def _encode_character(self, character: str) -> list[int]:
        if self._is_byte_level:
            character = character.encode().decode("latin-1").translate(_VISIBLE_BYTES)
        return [token.id for token in self._tokenizer.model.tokenize(character)]

    def head(self, text: str, max_tokens: int) -> str:
        """A prefix of a very long text that already has more than `max_tokens`, or else all of it.
        Encoding millions of characters would take seconds."""
        length = max(LONG_CHARACTERS, 8 * max_tokens)
        while length < len(text):
            if len(self._encode(text[:length], False)) > max_tokens + _CUT_TOKENS:
                return text[:length]
            length *= 4
        return text

    def decode(self, ids: Sequence[int], skip_special: bool = True) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special)

    def piece(self, id: int) -> str | None:
        """A token's spelling in the vocabulary; None for an id that the tokenizer lacks."""
        return self._tokenizer.id_to_token(id)

    def id_of(self, piece: str | None) -> int | None:
        return self._tokenizer.token_to_id(piece) if piece else None

    def token_bytes(self, id: int) -> bytes:
        """What a token adds to a text. It may be part of a character."""
        piece = self.piece(id) or ""
        if byte := BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if not self._is_byte_level:
            return (piece if id in self.special else piece.replace("\u2581", " ")).encode()
        if id in self._added:
            return piece.encode()
        return piece.translate(_HIDDEN_BYTES).encode("latin-1", "replace")

    @cached_property
    def _is_byte_level(self) -> bool:
        decoder = self._tokenizer.decoder
        return decoder is not None and decoder.decode(["a\u0120b"]) == "a b"

    @property
    def size(self) -> int:
        return max([self._tokenizer.get_vocab_size(), *(id + 1 for id in self._added)])

    @cached_property
    def prefix_suffix_ids(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a text, such as [CLS] and [SEP]."""
        framed = self._tokenizer.encode("x")
        inner = [i for i, added in enumerate(framed.special_tokens_mask) if not added]
        return framed.ids[: inner[0]], framed.ids[inner[-1] + 1 :]

    @cached_property
    def plain_tags(self) -> list[str]:
        """Added tokens such as Qwen's <tool_call>, which are not special and can be escaped."""
        plain = (t.content for t in self._added.values() if not (t.special or t.normalized))
        return [text for text in plain if text[0] in "<[" and text[-1] in ">]"]

    @cached_property
    def escaper(self) -> Escaper:
        return Escaper(self.special.values())


def make_escapable(tokenizer: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Escaping works only on special tokens that are matched before normalizing, so this makes
    them so. Unless the normalizer changes the ends of a text, the same ones are matched. A compile
    stores the result, so that a load has nothing to do here."""
    normalizer, added = tokenizer.normalizer, tokenizer.get_added_tokens_decoder().values()
    keeps_ends = normalizer is None or normalizer.normalize_str(" a ") == " a "
    if not (keeps_ends and any(token.special and token.normalized for token in added)):
        return tokenizer
    stored = json.loads(tokenizer.to_str())
    for token in stored["added_tokens"]:
        token["normalized"] &= not token["special"]
    return tokenizers.Tokenizer.from_str(json.dumps(stored))


def _build(definition: str) -> tokenizers.Tokenizer:
    tokenizer = make_escapable(tokenizers.Tokenizer.from_str(definition))
    stored, unmark = tokenizer.normalizer, normalizers.Replace(MARK, "")
    tokenizer.normalizer = unmark if stored is None else normalizers.Sequence([unmark, stored])
    return tokenizer
