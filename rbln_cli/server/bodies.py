"""Parses a JSON body. One that would hold the GIL for long is refused before it is parsed."""

from collections.abc import Iterator
from typing import Any

import msgspec

from rbln_cli.server import limits
from rbln_cli.server.limits import ApiError

SLICE_BYTES = 256 << 10  # between chances for another thread to take the GIL
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG = b"0" * 19  # a number with this many digits may not fit in 64 bits


def parse(body: bytes) -> dict[str, Any]:
    if len(body) > limits.MAX_JSON_NODES:
        _check_cost(body)
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body must be a JSON object, in UTF-8: {error}") from None


def _check_cost(body: bytes) -> None:
    values = nodes = digits = 0
    for piece in _outside_strings(body):
        values += piece.count(b",")
        nodes += sum(map(piece.count, b"{[:"))
        digits += len(_LONG) * piece.translate(_DIGITS_TO_ZERO, b".").count(_LONG)
        for count, limit, what in (
            (values, limits.MAX_JSON_VALUES, "values"),
            (nodes, limits.MAX_JSON_NODES, "objects, lists and keys"),
            (digits, limits.MAX_LONG_DIGITS, "digits in long numbers"),
        ):
            if count > limit:
                advice = "split it into several requests"
                raise ApiError(f"the body is past the limit of {limit:,} {what}; {advice}")


def _outside_strings(body: bytes) -> Iterator[bytes]:
    """The body, slice by slice, without its JSON strings."""
    is_inside, escape = False, b""
    for start in range(0, len(body), SLICE_BYTES):
        piece = escape + body[start : start + SLICE_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        yield b"".join(parts[int(is_inside) :: 2])
        is_inside ^= len(parts) % 2 == 0
