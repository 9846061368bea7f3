"""What a picture's file says about how its stored numbers are to be shown."""

import io
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.Image import Image

_SRGB_GAMMA = 1 / 2.2
_ORIENTATION, _X_RESOLUTION, _Y_RESOLUTION = 274, 282, 283
_MOST_STRETCH = 4


def in_srgb(image: "Image", info: Mapping[Any, Any]) -> "Image":
    """The colours alone, in RGB. As in a viewer, a profile that cannot be used is passed over."""
    mode = {"1": "L", "LA": "L", "L": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.mode == "P" and image.has_transparency_data:
        image = image.convert("RGBA")
    image = image if image.mode == mode else image.convert(mode)
    gamma = _SRGB_GAMMA if "srgb" in info else info.get("gamma", _SRGB_GAMMA)  # a PNG's own curve
    if profile := info.get("icc_profile"):
        image = _through_profile(image, profile)
    elif 0 < gamma <= 1 and abs(gamma / _SRGB_GAMMA - 1) > 0.05:
        levels = [round(255 * (level / 255) ** (_SRGB_GAMMA / gamma)) for level in range(256)]
        image = image.point(levels * len(mode))
    return image if image.mode == "RGB" else image.convert("RGB")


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
        if 1.1 < max(aspect, 1 / aspect) <= _MOST_STRETCH:
            return 1 / aspect if tags.get(_ORIENTATION, 1) > 4 else aspect
    return 1
