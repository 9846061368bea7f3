import io
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from rbln_cli import RequestError
from rbln_cli.prompt.picture import read_picture
from tests import tiny

PICTURE = tiny.picture()
PIXELS = np.asarray(PICTURE)


def saved(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def seen(given):
    return np.asarray(read_picture(given).image)


def test_exif_orientation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(
        seen(saved(PICTURE.transpose(Image.Transpose.ROTATE_90), exif=exif)), PIXELS
    )


def test_transparency_lies_on_white():
    assert seen(saved(Image.new("RGBA", (1, 1), (0, 0, 255, 51)))).tolist() == [[[204, 204, 255]]]
    for clear in (saved(Image.new("LA", (1, 1))), saved(Image.new("P", (1, 1)), transparency=0)):
        assert seen(clear).tolist() == [[[255] * 3]]


def test_other_modes_look_as_in_a_viewer():
    grey = PIXELS[..., 0]
    for image in (Image.fromarray(grey), Image.fromarray(grey.astype(np.uint16) * 257)):
        assert np.array_equal(seen(saved(image)), np.dstack([grey] * 3))
    assert np.array_equal(seen(saved(PICTURE.convert("CMYK"), "TIFF")), PIXELS)
    first = PICTURE.quantize(16)
    animated = saved(first, "GIF", save_all=True, append_images=[tiny.picture(1)])
    assert np.array_equal(seen(animated), first.convert("RGB"))


def test_files_are_read_by_content(tmp_path):
    (tmp_path / "a é.jpg").write_bytes(saved(PICTURE, "WEBP", lossless=True))
    assert np.array_equal(seen(tmp_path / "a é.jpg"), PIXELS)
    assert (
        np.abs(seen(saved(Image.new("RGB", (16, 16), (200, 50, 9)), "AVIF")) - [200, 50, 9]).max()
        < 6
    )


def test_arrays_of_any_usual_kind_are_the_same_picture():
    for array in (PIXELS, PIXELS / 255, PIXELS.astype(np.int64), PIXELS.transpose(2, 0, 1)):
        assert np.array_equal(seen(array), PIXELS)


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 13100, 13100, 8, 2, 0, 0, 0)
    return (
        saved(PICTURE)[:12] + header + struct.pack(">I", zlib.crc32(header)) + saved(PICTURE)[33:]
    )


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("absent.png", "absent.png: No such file"),
        (b"", "empty"),
        (b"%!PS-Adobe-3.0", "not a picture"),
        (saved(PICTURE)[:-200], "cut short"),
        (saved(PICTURE, "JPEG")[:-200], "cut short"),
        (huge_png(), "limit of 170,000,000 pixels"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "extra 'heif'"),
        (PIXELS - 0.5, "from 0 to 255"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_picture_is_refused(given, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(RequestError, match=cause):
        read_picture(given)
