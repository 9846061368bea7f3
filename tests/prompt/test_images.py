import base64
import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin, TiffImagePlugin

from rbln_cli import RequestError
from rbln_cli.prompt.images.loading import ImageLoader, count_pages, load_image, load_pages
from tests import tiny

IMAGE = tiny.image()
PIXELS = np.asarray(IMAGE)


def saved(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def loaded_pixels(given):
    return np.asarray(load_image(given).image)


def test_exif_orientation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(
        loaded_pixels(saved(IMAGE.transpose(Image.Transpose.ROTATE_90), exif=exif)), PIXELS
    )


def test_transparency_lies_on_white():
    assert loaded_pixels(saved(Image.new("RGBA", (1, 1), (0, 0, 255, 51)))).tolist() == [
        [[204, 204, 255]]
    ]
    for clear in (saved(Image.new("LA", (1, 1))), saved(Image.new("P", (1, 1)), transparency=0)):
        assert loaded_pixels(clear).tolist() == [[[255] * 3]]


def test_other_modes_look_as_in_a_viewer():
    grey = PIXELS[..., 0]
    for image in (Image.fromarray(grey), Image.fromarray(grey.astype(np.uint16) * 257)):
        assert np.array_equal(loaded_pixels(saved(image)), np.dstack([grey] * 3))
    assert np.array_equal(loaded_pixels(saved(IMAGE.convert("CMYK"), "TIFF")), PIXELS)
    first = IMAGE.quantize(16)
    animated = saved(first, "GIF", save_all=True, append_images=[tiny.image(1)])
    assert np.array_equal(loaded_pixels(animated), first.convert("RGB"))


def test_an_image_in_memory_keeps_the_name_that_json_output_has():
    assert load_image(IMAGE).name == "picture"
    with pytest.raises(RequestError, match="the image has no pixels"):
        load_image(Image.new("RGB", (0, 0)))


def test_a_text_only_model_imports_nothing_for_images(artifact):
    code = f"""import sys, rbln_cli
rbln_cli.load({str(artifact("llama"))!r}).generate("Hi", max_new_tokens=1)
print(*sys.modules)"""
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"PIL", "rbln_cli.prompt.images.processors"}.intersection(modules)


def test_files_are_read_by_content(tmp_path):
    (tmp_path / "a é.jpg").write_bytes(saved(IMAGE, "WEBP", lossless=True))
    assert np.array_equal(loaded_pixels(tmp_path / "a é.jpg"), PIXELS)
    assert (
        np.abs(
            loaded_pixels(saved(Image.new("RGB", (16, 16), (200, 50, 9)), "AVIF")) - [200, 50, 9]
        ).max()
        < 6
    )


def test_arrays_of_any_usual_kind_are_the_same_image():
    for array in (PIXELS, PIXELS / 255, PIXELS.astype(np.int64), PIXELS.transpose(2, 0, 1)):
        assert np.array_equal(loaded_pixels(array), PIXELS)


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 13100, 13100, 8, 2, 0, 0, 0)
    return saved(IMAGE)[:12] + header + struct.pack(">I", zlib.crc32(header)) + saved(IMAGE)[33:]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("absent.png", "absent.png: No such file"),
        (b"", "empty"),
        (b"%!PS-Adobe-3.0", "not an image"),
        (saved(IMAGE)[:-200], "cut short"),
        (saved(IMAGE, "JPEG")[:-200], "cut short"),
        (huge_png(), "limit of 170,000,000 pixels"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "extra 'heif'"),
        (PIXELS - 0.5, "from 0 to 255"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_an_image_is_refused(given, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(RequestError, match=cause):
        load_image(given)


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# Its red primary is sRGB's blue, and the other way round.
SWAPPED = SRGB.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_a_colour_profile_is_applied_once(format):
    image = load_image(saved(IMAGE, format, icc_profile=SWAPPED, lossless=True))
    assert np.abs(np.asarray(image.image) - PIXELS[..., ::-1].astype(int)).max() <= 1
    assert np.array_equal(loaded_pixels(image.image), image.image)


def test_a_profile_comes_before_the_white_background_and_works_on_a_palette():
    clear = saved(Image.new("RGBA", (1, 1), (255, 0, 0, 51)), icc_profile=SWAPPED)
    assert loaded_pixels(clear).tolist() == [[[204, 204, 255]]]
    palette = saved(Image.new("RGB", (1, 1), "red").quantize(), icc_profile=SWAPPED)
    assert loaded_pixels(palette).tolist() == [[[0, 0, 255]]]


@pytest.mark.parametrize("profile", [SRGB, b"not a profile"])
def test_srgb_or_a_broken_profile_leaves_the_pixels_alone(profile):
    assert np.array_equal(loaded_pixels(saved(IMAGE, icc_profile=profile)), PIXELS)


@pytest.mark.parametrize(("gamma", "shown"), [(100_000, 136), (45_455, 64)])
def test_a_png_s_gamma_is_applied(gamma, shown):
    (chunks := PngImagePlugin.PngInfo()).add(b"gAMA", struct.pack(">I", gamma))
    assert loaded_pixels(saved(Image.new("L", (1, 1), 64), pnginfo=chunks)).tolist() == [
        [[shown] * 3]
    ]


def test_a_fax_s_tall_pixels_are_stretched():
    assert loaded_pixels(saved(Image.new("1", (100, 49)), "TIFF", dpi=(204, 98))).shape == (
        102,
        100,
        3,
    )


def test_a_tiff_gives_its_pages_and_not_their_previews():
    second = tiny.image(1, 11, 50)
    with TiffImagePlugin.AppendingTiffWriter(buffer := io.BytesIO()) as file:
        for image, kind in ((IMAGE, 2), (IMAGE.resize((4, 4)), 1), (second, 2)):
            image.save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    pages = load_pages(buffer.getvalue())
    assert [page.image.tobytes() for page in pages] == [IMAGE.tobytes(), second.tobytes()]
    assert count_pages(buffer.getvalue()) == 2 and np.array_equal(
        loaded_pixels(pages[1].to_bytes()), second
    )
    with pytest.raises(RequestError, match=r"limit of 1$"):
        ImageLoader(max_images=1).read(buffer.getvalue())
    with pytest.raises(RequestError, match="1,500 pixels in a request"):
        ImageLoader(max_pixels=1500).read(buffer.getvalue())
    with pytest.raises(RequestError, match="limit of 128 pages"):
        load_pages(saved(second, "TIFF", save_all=True, append_images=[second] * 128))


def test_a_png_s_primaries_are_applied():
    (chunks := PngImagePlugin.PngInfo()).add(b"gAMA", struct.pack(">I", 45_455))
    swapped = (31_270, 32_900, 15_000, 6_000, 30_000, 60_000, 64_000, 33_000)
    chunks.add(b"cHRM", struct.pack(">8I", *swapped))
    assert (
        np.abs(loaded_pixels(saved(IMAGE, pnginfo=chunks)) - PIXELS[..., ::-1].astype(int)).max()
        <= 1
    )


def test_each_page_has_its_own_profile_and_its_own_white():
    import tifffile

    with tifffile.TiffWriter(buffer := io.BytesIO()) as file:
        file.write(PIXELS, iccprofile=SWAPPED)
        file.write(PIXELS)
        file.write(np.full((4, 5), 257 * 40, np.uint16), photometric="miniswhite")
    first, second, third = (np.asarray(page.image) for page in load_pages(buffer.getvalue()))
    assert np.array_equal(second, PIXELS) and not np.array_equal(first, PIXELS)
    assert (third == 215).all()


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes, base64.urlsafe_b64encode])
def test_a_long_data_url_is_decoded_whole_with_or_without_line_breaks(encode):
    large = tiny.image(0, 400, 401)
    assert np.array_equal(
        loaded_pixels(f"data:image/png;base64,{encode(saved(large)).decode()}"), large
    )
    with pytest.raises(RequestError, match="not base64"):
        load_image("data:image/png;base64,AAAAA")
