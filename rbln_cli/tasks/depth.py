"""The task depth: how near each pixel of a photo is, as an array or a colour image."""

import io
import itertools
import os
from pathlib import Path

import numpy as np

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.errors import RequestError
from rbln_cli.prompt.images.loading import ImageInput, LoadedImage, load_image
from rbln_cli.tasks.base.encoder import EncoderOnlyModel, Fields, Plan, Record
from rbln_cli.textfile import user_path

# From the smallest value to the largest, each lighter than the last.
COLOURS = ((0, 0, 8), (70, 15, 110), (170, 45, 100), (240, 115, 35), (252, 250, 170))


class DepthEstimator(EncoderOnlyModel):
    USAGE = "--image photo.jpg -o depth.png"
    METHOD = "depth"
    FIELDS = ("images", "output")

    def _open(self) -> None:
        super()._open()
        self._named: set[Path] = set()

    def depth(self, image: ImageInput, *, adapter: str | None = None) -> Floats:
        """[height, width] of the photo. Larger is nearer, or for a metric model farther."""
        return self._estimate(load_image(image), self._checked({"adapter": adapter}, {})["adapter"])

    def _estimate(self, image: LoadedImage, lora: Lora | None) -> Floats:
        assert self.manifest.vision
        found = self.image_outputs(image, lora)["predicted_depth"]
        grid = found.reshape(self.manifest.vision.height, self.manifest.vision.width)
        return _stretch(_stretch(grid.T, image.image.width).T, image.image.height)

    def _plan(self, fields: Fields) -> Plan:
        self._require(len(fields.get("images", ())) == 1, "one image (--input takes many)")
        image, given = load_image(fields["images"][0]), fields.get("output")
        path = self._free_name(image) if given is None else user_path(str(given))
        if path.suffix.lower() not in (".png", ".npy"):
            raise RequestError(f"a depth map is written as .png or .npy, and {path} is neither")
        if path.exists() and Path(image.name).exists() and path.samefile(image.name):
            raise RequestError(
                f"{path} is the photo, and would be overwritten; choose another output"
            )

        def finish(_: list[Outputs]) -> Record:
            depth = self._estimate(image, fields["adapter"])
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(_as_file(depth, path.suffix.lower()))
            except OSError as error:
                raise RequestError(f"cannot write {path}: {error.strerror}") from None
            return {"output": str(path), "width": depth.shape[1], "height": depth.shape[0]}

        return Plan([], finish)

    def _free_name(self, image: LoadedImage) -> Path:
        """Photos in different folders may share a name."""
        names = (Path(depth_name(image.name, n)) for n in itertools.count(1))
        self._named.add(path := next(name for name in names if name not in self._named))
        return path


def depth_name(photo: str, number: int) -> str:
    stem = Path(photo).stem if os.path.exists(photo) else "picture"  # noqa: PTH110
    return f"{stem}-depth{f'-{number}' * (number > 1)}.png"


def _stretch(rows: Floats, count: int) -> Floats:
    """To `count` rows, by torch's bicubic filter, as transformers does it. Pillow's differs."""
    step, half = np.float32(len(rows) / count), np.float32(0.5)
    places = step * (np.arange(count, dtype=np.float32) + half) - half
    found = np.zeros((count, rows.shape[1]), np.float32)
    for tap in (-1, 0, 1, 2):
        index = np.floor(places) + tap
        x = np.abs(places - index)
        weight = np.where(
            x <= 1, (1.25 * x - 2.25) * x * x + 1, ((-0.75 * x + 3.75) * x - 6) * x + 3
        )
        found += weight[:, None] * rows[index.clip(0, len(rows) - 1).astype(np.intp)]
    return found


def _as_file(depth: Floats, suffix: str) -> bytes:
    from PIL import Image

    buffer = io.BytesIO()
    if suffix == ".npy":
        np.save(buffer, depth)
        return buffer.getvalue()
    stops = np.linspace(0, 255, len(COLOURS))
    palette = np.stack([np.interp(range(256), stops, own) for own in zip(*COLOURS, strict=True)], 1)
    levels = (depth - depth.min()) * (255 / max(float(np.ptp(depth)), 1e-20))
    Image.fromarray(palette.astype(np.uint8)[levels.astype(np.uint8)]).save(buffer, "PNG")
    return buffer.getvalue()
