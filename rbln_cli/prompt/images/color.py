"""What an image's file says about how its stored numbers are to be shown."""

import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image

_SRGB_GAMMA = 1 / 2.2
_SRGB_POINTS = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_ORIENTATION, _X_RESOLUTION, _Y_RESOLUTION = 274, 282, 283
_MAX_STRETCH = 4


def in_srgb(image: "Image", info: Mapping[Any, Any]) -> "Image":
    """The colours alone, in RGB. As in a viewer, a profile that cannot be used is passed over."""
    mode = {"1": "L", "LA": "L", "L": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.mode == "P" and image.has_transparency_data:
        image = image.convert("RGBA")
    image = image if image.mode == mode else image.convert(mode)
    if profile := info.get("icc_profile"):
        image = _through_profile(image, profile)
    elif "srgb" not in info and 0 < info.get("gamma", 0) <= 1:
        image = _through_png_chunks(image.convert("RGB"), info["gamma"], info.get("chromaticity"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _through_png_chunks(image: "Image", gamma: float, points: Sequence[float] | None) -> "Image":
    """A PNG may give its curve and its primaries in place of a profile."""
    from PIL import Image

    mixing: NDArray[Any] = np.eye(3)
    with suppress(ValueError, ZeroDivisionError):  # points that span no colour space
        mixing = np.linalg.solve(_to_xyz(_SRGB_POINTS), _to_xyz(points or _SRGB_POINTS))
    if abs(gamma / _SRGB_GAMMA - 1) < 0.05 and np.allclose(mixing, np.eye(3), atol=0.01):
        return image
    light, pixels = (np.arange(256) / 255) ** (1 / gamma), np.array(image)
    for rows in np.array_split(pixels, 1 + pixels.size // 2**22):  # views, so each is written back
        rows[:] = np.rint(255 * (light[rows] @ mixing.T).clip(0, 1) ** _SRGB_GAMMA)
    return Image.fromarray(pixels)


def _to_xyz(points: Sequence[float]) -> NDArray[np.float64]:
    """From the x and y of white, red, green and blue. White is taken for the screen's own."""
    white = _SRGB_POINTS[:2]
    pairs = np.reshape([*white, *points[2:]], (4, 2)).tolist()
    white_xyz, *primaries = ([x / y, 1, (1 - x - y) / y] for x, y in pairs)
    columns = np.transpose(primaries)
    return columns * np.linalg.solve(columns, white_xyz)


def _through_profile(image: "Image", profile: bytes) -> "Image":
    from PIL import Image, ImageChops, ImageCms

    with suppress(ImageCms.PyCMSError, OSError, ValueError):
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, image.mode, "RGB")
        if image.mode == "RGB":
            # Most photos carry some maker's sRGB. They keep the very pixels that transformers sees.
            steps = range(0, 256, 17)
            colours = bytes(x for r in steps for g in steps for b in steps for x in (r, g, b))
            sample = Image.frombytes("RGB", (len(colours) // 3, 1), colours)
            if max(ImageChops.difference(sample, transform.apply(sample)).tobytes()) <= 2:
                return image
        return transform.apply(image)
    return image


def pixel_aspect(image: "Image") -> float:
    """A pixel's width over its height, once upright. A fax has half as many lines as columns."""
    if image.format != "TIFF":
        return 1
    tags = image.getexif()
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        aspect = float(tags[_Y_RESOLUTION]) / float(tags[_X_RESOLUTION])
        if 1.1 < max(aspect, 1 / aspect) <= _MAX_STRETCH:
            return 1 / aspect if tags.get(_ORIENTATION, 1) > 4 else aspect
    return 1
