import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from rbln_cli.engine.text_stream import TextStream
from rbln_cli.prompt.tokenizer import Tokenizer
from tests import vocabularies

THEIRS = {
    "byte fallback": vocabularies.gemma_tokenizer(),
    "byte level": vocabularies.byte_level_tokenizer(),
}
OURS = {name: Tokenizer(tokenizer.backend_tokenizer.to_str()) for name, tokenizer in THEIRS.items()}


def pieces(tokenizer, ids, stops=()):
    stream = TextStream(tokenizer, stops)
    return [*(stream.push(id) for id in ids if not stream.stopped), stream.flush()]


@pytest.mark.parametrize("kind", THEIRS)
@given(st.lists(st.integers(0, 400) | st.text(max_size=3), max_size=25))
def test_the_pieces_join_to_the_whole_decoding(kind, items):
    encode = OURS[kind].encode
    ids = [
        id for item in items for id in (encode(item, False) if isinstance(item, str) else [item])
    ]
    assert "".join(pieces(OURS[kind], ids)) == THEIRS[kind].decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("kind", THEIRS)
def test_an_emoji_over_four_tokens_is_printed_once_and_whole(kind):
    ids = OURS[kind].encode("🐈", False)
    assert len(ids) == 4 and list(filter(None, pieces(OURS[kind], ids))) == ["🐈"]


def test_an_id_that_the_tokenizer_lacks_decodes_to_nothing():
    tokenizer = OURS["byte fallback"]
    assert "".join(pieces(tokenizer, [*tokenizer.encode("a", False), 9999])) == "a"


@pytest.mark.parametrize(
    ("ids", "shown"), [([0, 1, 2, 0], ["a", "", "", ""]), ([0, 1], ["a", "", "EN"])]
)
def test_a_stop_string_across_tokens_is_never_shown(ids, shown):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"aE": 0, "N": 1, "Db": 2}, "N"))
    words.decoder = tokenizers.decoders.Fuse()
    assert pieces(Tokenizer(words.to_str()), ids, ["END"]) == shown


@pytest.mark.parametrize("kind", THEIRS)
def test_a_long_run_of_byte_tokens_is_streamed_in_linear_work(kind, monkeypatch):
    tokenizer, text, decoded = OURS[kind], "🐈" * 1000 + " the end", []
    ids, decode = tokenizer.encode(text, False), tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: decoded.append(len(ids)) or decode(ids))
    shown = list(filter(None, pieces(tokenizer, ids, ["never"])))
    assert "".join(shown) == text and len(shown) > 990 and sum(decoded) < 20 * len(ids)
    assert "".join(pieces(tokenizer, ids, ["🐈 th"])) == "🐈" * 999
    decoded.clear()
    assert "".join(pieces(tokenizer, ids[1:2] * 4000)) == "\ufffd" * 4000
    assert sum(decoded) < 20 * 4000


@pytest.mark.parametrize(
    ("stop", "shown"),
    [
        ("<|im_start|>", "a b"),
        ("b<|im_start|>c", "a "),
        ("<|", "a b"),
        ("<|im_start|>d", "a bc"),
        ("<image>", "a bc"),
        ("start", "a bc"),
    ],
)
def test_a_stop_may_spell_a_special_token(stop, shown):
    tokenizer = OURS["byte level"]
    assert "".join(pieces(tokenizer, tokenizer.encode("a b<|im_start|>c", False), [stop])) == shown
