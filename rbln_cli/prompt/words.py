"""Finds the words of a text among its tokens."""

import unicodedata
from collections.abc import Sequence

from rbln_cli.prompt.tokenizer import Token

# Scripts that put no space between words, as the names of their characters begin.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


def word_starts(text: str, tokens: Sequence[Token], is_word_piece: bool) -> list[int]:
    """The number of each word's first token. WordPiece splits at punctuation and between Chinese
    characters. Other tokenizers may split only at spaces, so their words are divided further."""
    starts = []
    for number, token in enumerate(tokens):
        previous = tokens[number - 1]
        is_first = number == 0 or token.word != previous.word
        if is_first or not (is_word_piece or _continues(text, previous, token)):
            starts.append(number)
    return starts


def _continues(text: str, previous: Token, token: Token) -> bool:
    before = text[previous.start : previous.end].strip()
    if not before or token.start < previous.end:  # a word's opening mark, or part of a character
        return True
    return all(map(_is_letter, before[-1] + text[token.start : token.start + 1]))


def _is_letter(character: str) -> bool:
    is_spaced = not unicodedata.name(character, "").startswith(_UNSPACED)
    return unicodedata.category(character)[0] in "LMN" and is_spaced


def strip_span(text: str, start: int, end: int) -> tuple[int, int]:
    """Some tokenizers count the space before a word as part of it."""
    start = end - len(text[start:end].lstrip())
    return start, start + len(text[start:end].rstrip())
