"""Gets an image's bytes from a path or a data: URL, or its pixels from an array."""

import base64
import os
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbln_cli.errors import RequestError
from rbln_cli.textfile import user_path

MAX_FILE_BYTES = 1 << 30
_SLICE_CHARACTERS = 1 << 18
_NOT_BASE64 = re.compile("[^A-Za-z0-9+/=_-]+")  # such as line breaks


def read_bytes(source: str | os.PathLike[str] | bytes) -> tuple[bytes, str]:
    """The file's bytes, and its name for messages."""
    if isinstance(source, bytes):
        return source, "the image"
    if isinstance(source, str) and source.startswith("data:"):
        return _decode_data_url(source), "the data: URL"
    return _read_file(source), str(source)


def _decode_data_url(url: str) -> bytes:
    """Decodes in slices, since decoding holds the GIL, which other requests need. Python's
    decoder for the URL-safe alphabet takes the standard one too."""
    if (start := url.find(";base64,", 0, _SLICE_CHARACTERS)) < 0:
        raise RequestError("an image's data: URL must start like data:image/png;base64,")
    pieces, rest = [], ""
    try:
        for at in range(start + len(";base64,"), len(url), _SLICE_CHARACTERS):
            digits = rest + _NOT_BASE64.sub("", url[at : at + _SLICE_CHARACTERS])
            whole = len(digits) - len(digits) % 4
            pieces.append(base64.urlsafe_b64decode(digits[:whole]))
            rest = digits[whole:]
        return b"".join([*pieces, base64.urlsafe_b64decode(rest) if rest.strip("=") else b""])
    except ValueError as error:
        raise RequestError(f"an image's data: URL is not base64: {error}") from None


def _read_file(name: str | os.PathLike[str]) -> bytes:
    if str(name).startswith(("http://", "https://")):
        raise RequestError(f"{name} is a URL, and images are not fetched; download it first")
    try:
        with user_path(name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # zero for a pipe
            content = file.read(size or MAX_FILE_BYTES + 1) if size <= MAX_FILE_BYTES else None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise RequestError(f"cannot read the image {name}: {cause}") from None
    if content is None or len(content) > MAX_FILE_BYTES:
        raise RequestError(f"{name} is larger than the limit of 1 GB for an image")
    return content


def array_to_pixels(array: NDArray[Any]) -> NDArray[np.uint8]:
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if has_image_shape and array.size and array.dtype.kind in "uif" and array.min() >= 0:
        if array.dtype == np.uint16:
            array = array / 257
        elif array.dtype.kind == "f" and array.max() <= 1:
            array = array * 255
        if array.max() <= 255:
            return array if array.dtype == np.uint8 else np.rint(array).astype(np.uint8)
    raise RequestError(
        f"an array of {array.dtype} {list(array.shape)} is not an image; give [height, width, 3] "
        "with values from 0 to 255, or floats from 0 to 1"
    )


def other_medium(medium: str, what: str) -> str:
    """The error for video or audio."""
    instead = "some of its frames as images" if medium == "video" else "a transcript"
    return f"{medium} is not supported, so {what} cannot be used; give {instead}"


def refuse_other_media(name: str) -> None:
    """For a file that turned out to be neither an image nor text, going by its name."""
    import mimetypes

    medium = (mimetypes.guess_type(name)[0] or "").partition("/")[0]
    if medium in ("video", "audio"):
        raise RequestError(other_medium(medium, name)) from None
