"""Bytes become text, or are refused."""

import io
import os

import pytest

from rbln_cli import RblnError
from rbln_cli.textfile import as_text, is_valid, read_stream

MARKED = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
UNMARKED = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
JAPANESE = [
    "猫は何ですか",
    "猫は何ですか。",
    "こんにちは\n",
    "一つの猫",
    "\u3000猫である。\n名前はない。",
]


class Trickle(io.RawIOBase):
    """A pipe that delivers a byte at a time."""

    def __init__(self, content):
        self.content = io.BytesIO(content)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.content.readinto(memoryview(buffer)[:1])


def read(content):
    return read_stream(Trickle(content), "it", 1000)


@pytest.mark.parametrize("encoding", MARKED + UNMARKED)
def test_every_promised_form_is_read_however_slowly_it_comes(encoding):
    for text in (
        "",
        "a",
        "a\n",
        "\n\nb",
        "é猫\U0001f600",
        "x0 y0 z0",
        "x0y0",
        "0x0a0b",
        "2020",
        "a: 猫は何ですか\r\nb\rc",
    ):
        assert read(text.encode(encoding)) == text.replace("\r\n", "\n").replace("\r", "\n")


@pytest.mark.parametrize("text", [*JAPANESE, "привет"])
def test_text_with_no_ascii_at_its_start_is_right_or_refused(text):
    for encoding in MARKED:
        assert read(text.encode(encoding)) == text
    for encoding in UNMARKED:
        try:
            assert read(text.encode(encoding)) == text
        except RblnError as error:
            assert "save it as UTF-8" in str(error)


@pytest.mark.parametrize(
    "content",
    [
        "a\ud800b".encode("utf-16", "surrogatepass"),
        "abc".encode("utf-16")[:-1],
        "abc".encode("utf-32") + b"\xff\xff\xff\x7f",
        "café".encode("cp1252"),
    ],
)
def test_bad_bytes_are_never_replaced(content):
    with pytest.raises(RblnError, match="not UTF-8 or UTF-16"):
        read(content)
    assert not is_valid(as_text(io.BytesIO(content)).read())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_a_short_first_line_does_not_wait_for_the_next(encoding):
    reader, writer = os.pipe()
    with open(writer, "wb", 0) as source, open(reader, "rb") as stream:  # noqa: PTH123
        source.write("{}\n".encode(encoding))
        os.set_blocking(reader, False)  # so that a read too many fails the test, and cannot hang it
        assert as_text(stream).readline() == "{}\n"
