"""Applies what an image file says of its colours, bit depth and pixel shape."""

import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_SRGB_GAMMA = 1 / 2.2
_SRGB_POINTS = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_ORIENTATION, _X_RESOLUTION, _Y_RESOLUTION = 274, 282, 283
_MAX_STRETCH = 4


def to_srgb(image: Image.Image, info: Mapping[Any, Any]) -> Image.Image:
    """Converts to sRGB, without alpha. As in a viewer, a profile that is unusable is ignored."""
    mode = {"1": "L", "LA": "L", "L": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.mode == "P" and image.has_transparency_data:
        image = image.convert("RGBA")
    image = image if image.mode == mode else image.convert(mode)
    if profile := info.get("icc_profile"):
        image = _apply_profile(image, profile)
    elif "srgb" not in info and 0 < info.get("gamma", 0) <= 1:
        image = _apply_gamma(image.convert("RGB"), info["gamma"], info.get("chromaticity"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _apply_gamma(image: Image.Image, gamma: float, points: Sequence[float] | None) -> Image.Image:
    """A PNG may give its gamma and its chromaticity points in place of an ICC profile."""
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
    """From the x and y of white, red, green and blue. The white point is taken to be sRGB's."""
    pairs = np.reshape([*_SRGB_POINTS[:2], *points[2:]], (4, 2)).tolist()
    white_xyz, *primaries = ([x / y, 1, (1 - x - y) / y] for x, y in pairs)
    columns = np.transpose(primaries)
    return columns * np.linalg.solve(columns, white_xyz)


def _apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    from PIL import ImageChops, ImageCms

    with suppress(ImageCms.PyCMSError, OSError, ValueError):
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, image.mode, "RGB")
        if image.mode == "RGB":
            # Most photos carry some maker's sRGB. They keep the same pixels as in transformers.
            steps = range(0, 256, 17)
            colours = bytes(x for r in steps for g in steps for b in steps for x in (r, g, b))
            sample = Image.frombytes("RGB", (len(colours) // 3, 1), colours)
            if max(ImageChops.difference(sample, transform.apply(sample)).tobytes()) <= 2:
                return image
        return transform.apply(image)
    return image


def to_8_bit(image: Image.Image) -> Image.Image:
    """Pillow would clip deep greyscale at 255, which turns it white."""
    deep = np.nan_to_num(np.asarray(image))
    white = next((top for top in (1, 255, 65535) if deep.max() <= top), deep.max())
    white = 65535 if image.mode.startswith("I;16") else white
    grey = np.rint(deep.clip(0) * (255 / white)).astype(np.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[deep == clear] = 255
    return Image.fromarray(grey)


def pixel_aspect(image: Image.Image) -> float:
    """A pixel's width over its height, once upright. A fax has half as many lines as columns."""
    if image.format != "TIFF":
        return 1
    tags = image.getexif()
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        aspect = float(tags[_Y_RESOLUTION]) / float(tags[_X_RESOLUTION])
        if 1.1 < max(aspect, 1 / aspect) <= _MAX_STRETCH:
            return 1 / aspect if tags.get(_ORIENTATION, 1) > 4 else aspect
    return 1
