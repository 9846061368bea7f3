"""The texts and the image that `verify` feeds both sides, and the positions that it compares."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rbln_cli.artifact.manifest import Decoder
from rbln_cli.errors import PromptTooLongError
from rbln_cli.prompt.images.loading import LoadedImage, load_image
from rbln_cli.prompt.inputs import common_prefix_length

QUESTION = "What is in this picture?"
REQUEST = "Name a Tide."
UNTIDY = " Café 潮汐\n"  # for what a template trims and a tokenizer normalizes
ANSWER = " It shows bands of colour, with a few bright shapes scattered across them."
MIN_TOKENS, MAX_TOKENS, MAX_POSITIONS = 320, 4200, 384
MAX_CHARACTERS = 1_000_000  # of a user's text
MAX_LOGITS = 1 << 27  # that each side holds for one window of it
TEXT = """\
The harbour at the mouth of the river was built twice. The first wall, made of timber and \
rubble, lasted eleven winters before a storm carried most of it out to sea. The second was cut \
from granite and took nine years to finish, because the blocks could only be set at low tide. \
Fishing boats still shelter behind it, although the herring that paid for it left these waters \
long ago.

A tide table is a prediction, and it is made by adding waves together. The moon gives the \
largest, which repeats every 12 hours and 25 minutes; the sun gives one about half as tall. When \
the two agree, the water rises highest. Wind and air pressure are left out, so on a rough day the \
sea may stand half a metre above the printed figure.

To make bread, mix 500 grams of flour with 350 grams of water, 10 grams of salt and a little \
yeast. Leave the dough overnight in a cool place. In the morning, fold it gently, let it rise \
once more, and bake it in a very hot oven until the crust is dark and the loaf sounds hollow.

"Did you lock the door?" she asked, halfway to the station. He was sure that he had, and then \
less sure, and by the time the train came he could picture the key still hanging on its hook.

def mean(values):
    return sum(values) / len(values)

Plants take in carbon dioxide through small pores in their leaves, and lose water the same way. \
In dry country, some open their pores only at night and store the gas as an acid until sunrise.
"""


def edges(decoder: Decoder) -> list[int]:
    """The first positions of a second and a third chunk, block and window."""
    sizes = {decoder.prefill_chunk_size, decoder.kvcache_block_size, *filter(None, decoder.windows)}
    positions = {size * count for size in sizes for count in (1, 2)}
    return sorted(edge for edge in positions if edge + 2 <= min(decoder.max_seq_len, MAX_TOKENS))


def text_length(decoder: Decoder) -> int:
    """Long enough to pass every edge."""
    length = max([MIN_TOKENS, *(edge + 2 for edge in edges(decoder))])
    return min(length, decoder.max_seq_len, MAX_TOKENS)


def window_length(decoder: Decoder) -> int:
    return min(decoder.max_seq_len, MAX_TOKENS, MAX_LOGITS // decoder.vocab_size)


def windows(text: str, fits: Callable[[str], bool]) -> Iterator[str]:
    """Halves a text, at a space where there is one near, until each piece fits."""
    if fits(text):
        if text.strip():
            yield text
        return
    if len(text) < 2:
        raise PromptTooLongError("max_seq_len leaves no room for a text; compile with a larger one")
    middle = len(text) // 2
    space = re.compile(r"\s").search(text, middle, middle + middle // 2)
    cut = space.start() if space else middle
    yield from windows(text[:cut], fits)
    yield from windows(text[cut:], fits)


def ids_fault(ours: Sequence[int], theirs: Sequence[int]) -> str | None:
    return None if ours == theirs else "the token ids are not the reference's"


def describe_difference(
    tokenizer: Any, ours: list[int], theirs: list[int], library: str
) -> str | None:
    """Says where two lists of ids first differ. `tokenizer` is transformers', or None."""
    if ours == theirs:
        return None
    at = common_prefix_length(ours, theirs)
    shown = [ids[at : at + 8] for ids in (theirs, ours)]
    if tokenizer and tokenizer.decode(shown[0]) != tokenizer.decode(shown[1]):
        shown = [tokenizer.decode(ids) for ids in shown]
    return f"from token {at + 1}, {library} has {shown[0]!r}, and the artifact {shown[1]!r}"


def compared_positions(decoder: Decoder, length: int) -> list[int]:
    """Logits are large, so a long text is compared only at its edges and at an even spread."""
    spread = np.linspace(0, length - 1, min(length, MAX_POSITIONS)).round().astype(int).tolist()
    return sorted({*spread, *(edge + step for edge in edges(decoder) for step in (-2, -1, 0, 1))})


def test_image() -> LoadedImage:
    """Not square and not symmetric, so that a flip or a wrong crop shows."""
    y, x = np.mgrid[:360, :560]
    pixels = np.stack([x * 255 // 560, y * 255 // 360, (x // 40 + y // 90) % 2 * 160], axis=-1)
    pixels[(x - 140) ** 2 + (y - 110) ** 2 < 70**2] = (250, 220, 40)
    pixels[220:320, 330:520] = (20, 30, 140)
    return load_image(pixels.astype(np.uint8))
