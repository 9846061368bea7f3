"""Keeps users' text from being encoded as special tokens, also called control tokens.

A mark goes into each control token that the text spells. A template then trims and joins the text
as it would have, and the tokenizer, which looks for control tokens before it normalizes, takes the
mark out as its first step of normalizing. So the text is encoded in its place, as any other is.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any

# Private-use characters. They are drawn anew in each process, so that no text can hold the mark.
MARK = "".join(chr(0xF0000 + secrets.randbelow(0xFFFE)) for _ in range(4))


class Escaper:
    def __init__(self, spellings: Iterable[str]) -> None:
        self._spellings = sorted({text for text in spellings if text.strip()})
        self._prefixes = {text[:end] for text in self._spellings for end in range(1, len(text))}
        self._longest = max(map(len, self._spellings), default=0)
        firsts = "".join({re.escape(text[0]) for text in self._spellings})
        self._first_character = re.compile(f"[{firsts}]" if firsts else "(?!)")

    def with_spellings(self, spellings: Iterable[str]) -> "Escaper":
        return Escaper([*self._spellings, *spellings])

    def has_special_token(self, text: str) -> bool:
        return bool(self._first_character.search(text)) and any(s in text for s in self._spellings)

    def escape(self, text: str) -> str:
        if not self._first_character.search(text):
            return text
        for spelling in self._spellings:
            marked = spelling[0] + MARK + spelling[1:]
            text = text.replace(spelling, marked)
            while len(spelling) > 1 and spelling in text:  # it overlaps itself
                text = text.replace(spelling, marked)
        end = len(text.rstrip())
        for start in range(end - 1, max(-1, end - self._longest), -1):
            if text[start:end] in self._prefixes:  # whatever comes next could complete it
                text = text[: start + 1] + MARK + text[start + 1 :]
                end += len(MARK)
        return text

    def escape_all(self, value: Any) -> Any:
        """Escapes every string within a JSON value."""
        if isinstance(value, dict):
            return {self.escape_all(key): self.escape_all(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_all(item) for item in value]
        return self.escape(value) if isinstance(value, str) else value


def unescape(text: str) -> str:
    return text.replace(MARK, "")
