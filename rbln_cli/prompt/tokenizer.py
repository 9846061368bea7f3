"""The tokenizer, with a way to keep users' text from being read as control tokens."""

import re
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import tokenizers

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
LONG_CHARACTERS = 20_000
_PRIVATE_USE = range(0xF0000, 0xFFFFE)
# A byte-level vocabulary spells a visible byte as itself, and the others in order from U+0100.
_HIDDEN_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], 256))


class Tokenizer:
    def __init__(self, definition: str) -> None:
        """Raises ValueError if `definition` is not a tokenizer.json."""
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except KeyboardInterrupt:
            raise
        except BaseException as fault:  # the library raises Exception itself, or panics
            raise ValueError(fault) from None
        self._added = added = self._tokenizer.get_added_tokens_decoder()
        self.special = {id: token.content for id, token in added.items() if token.special}
        self._lock = threading.Lock()  # encoding plain text flips a switch on the tokenizer

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Control tokens that the text spells are taken as such."""
        with self._lock:
            return self._encode(text, add_special_tokens).ids

    def _encode(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        if len(text) < LONG_CHARACTERS:
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        # Only a batch lets go of the GIL, which other requests and Ctrl-C need.
        return self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]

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
        if id in self._added:
            return piece.encode()
        if self._is_byte_level:
            return piece.translate(_HIDDEN_BYTES).encode("latin-1", "replace")
        return piece.replace("\u2581", " ").encode()

    @cached_property
    def _is_byte_level(self) -> bool:
        decoder = self._tokenizer.decoder
        return decoder is not None and decoder.decode(["a\u0120b"]) == "a b"

    @property
    def size(self) -> int:
        return max([self._tokenizer.get_vocab_size(), *(id + 1 for id in self._added)])

    def encode_guarded(self, text: str, guard: "Guard", add_special_tokens: bool) -> list[int]:
        """Like `encode`, but what `guard` has escaped stays plain text."""
        if not guard.is_used_in(text):
            return self.encode(text, add_special_tokens)
        with self._lock:
            encoding = self._encode(text, add_special_tokens=False)
            ids: list[int] = []
            span: list[int] = []  # the ids since the last control token, which ended at `start`
            start = 0
            for id, (begin, end) in [
                *zip(encoding.ids, encoding.offsets, strict=True),
                (None, (len(text),) * 2),
            ]:
                if id is None or self.special.get(id, "\0") in text[begin:end]:
                    escaped = guard.is_used_in(text[start:begin])
                    ids += self._plain(guard.restore(text[start:begin])) if escaped else span
                    ids += [] if id is None else [id]
                    span, start = [], end
                else:
                    span.append(id)
        before, after = self.frame if add_special_tokens else ([], [])
        return before + ids + after

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that go before and after a text."""
        with self._lock:
            framed = self._tokenizer.encode("x")
        inner = [i for i, added in enumerate(framed.special_tokens_mask) if not added]
        return framed.ids[: inner[0]], framed.ids[inner[-1] + 1 :]

    def encode_plain(self, text: str) -> list[int]:
        """Nothing is added, and nothing is taken for a control token."""
        with self._lock:
            return self._plain(text)

    def encode_pair(self, first: str, second: str) -> tokenizers.Encoding:
        """Two plain texts in the model's frame, with each token's type and place."""
        with self._lock:
            self._tokenizer.encode_special_tokens = True
            try:
                return self._tokenizer.encode(first, second)
            finally:
                self._tokenizer.encode_special_tokens = False

    def _plain(self, text: str) -> list[int]:
        self._tokenizer.encode_special_tokens = True
        try:
            ids = []
            for id in self._encode(text, add_special_tokens=False).ids:
                spelling = self.special.get(id, "")
                if len(spelling) > 1 and spelling in text:  # the vocabulary has it as a word too
                    ids += [
                        i
                        for c in spelling
                        for i in self._tokenizer.encode(c, None, False, False).ids
                    ]
                else:
                    ids.append(id)
            return ids
        finally:
            self._tokenizer.encode_special_tokens = False

    @cached_property
    def _spellings(self) -> tuple[set[str], re.Pattern[str]]:
        spellings = {text for text in self.special.values() if text.strip()}
        starts = "".join({re.escape(text[0]) for text in spellings})
        return spellings, re.compile(f"[{starts}]" if starts else "(?!)")

    def guard(self, texts: Iterable[str]) -> "Guard":
        return Guard(*self._spellings, taken=set().union(*texts).__contains__)


class Guard:
    """Hides control tokens that users' text spells, by swapping the first character of each for a
    private-use one. A template then trims and joins the text as it would have."""

    def __init__(
        self, spellings: set[str], starts: re.Pattern[str], taken: Callable[[str], bool]
    ) -> None:
        self._spellings, self._starts = spellings, starts
        self._lengths = sorted({len(text) for text in spellings})
        self._free = (chr(code) for code in _PRIVATE_USE if not taken(chr(code)))
        self._swaps: dict[str, str] = {}

    def escape(self, text: str, following: str = "") -> str:
        """`following` is user text that the template may put right behind this."""
        joined = (text + following, text.rstrip() + following.lstrip()) if following else (text,)

        def swap(match: re.Match[str]) -> str:
            at = match.start()
            if not any(t[at : at + n] in self._spellings for t in joined for n in self._lengths):
                return match[0]
            if match[0] not in self._swaps:
                self._swaps[match[0]] = next(self._free)
            return self._swaps[match[0]]

        return self._starts.sub(swap, text)

    def is_used_in(self, text: str) -> bool:
        return any(swapped in text for swapped in self._swaps.values())

    def restore(self, text: str) -> str:
        for original, swapped in self._swaps.items():
            text = text.replace(swapped, original)
        return text
