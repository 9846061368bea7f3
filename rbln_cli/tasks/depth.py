"""The task depth: how near each pixel of a photo is, as an array or a colour image."""

import io
import itertools
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.errors import RequestError
from rbln_cli.prompt.images.loading import ImageInput, LoadedImage, is_file, load_image
from rbln_cli.tasks.base.encoder import EncoderOnlyModel, Prepared, Record
from rbln_cli.tasks.base.request import TaskRequest
from rbln_cli.tasks.base.task import CardExample, Display, InputNames, Task, with_pages
from rbln_cli.textfile import user_path

# From the smallest value to the largest, each lighter than the last.
COLOURS = ((0, 0, 8), (70, 15, 110), (170, 45, 100), (240, 115, 35), (252, 250, 170))


class DepthEstimator(EncoderOnlyModel):
    def _open(self) -> None:
        super()._open()
        self._default_paths: set[Path] = set()

    def depth(self, image: ImageInput, *, adapter: str | None = None) -> Floats:
        """[height, width] of the photo. Larger is nearer, or for a metric model farther."""
        return self._estimate(load_image(image), self._find_adapter(adapter))

    def _prepare(self, request: TaskRequest, lora: Lora | None) -> Prepared:
        self._require(len(request.images) == 1, "one image (--input takes many)")
        image = load_image(request.images[0])
        path = self._default_path(image) if request.output is None else user_path(request.output)
        if path.suffix.lower() not in (".png", ".npy"):
            raise RequestError(f"a depth map is written as .png or .npy, and {path} is neither")
        if path.exists() and is_file(image.name) and path.samefile(user_path(image.name)):
            raise RequestError(
                f"{path} is the photo, and would be overwritten; choose another output"
            )

        def postprocess(_: list[Outputs]) -> Record:
            depth = self._estimate(image, lora)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(_as_file(depth, path.suffix.lower()))
            except OSError as error:
                raise RequestError(f"cannot write {path}: {error.strerror}") from None
            return {"output": str(path), "width": depth.shape[1], "height": depth.shape[0]}

        return Prepared([], postprocess, lora)

    def _estimate(self, image: LoadedImage, lora: Lora | None) -> Floats:
        assert self.manifest.vision
        depth = self.image_outputs(image, lora)["predicted_depth"]
        depth = depth.reshape(self.manifest.vision.height, self.manifest.vision.width)
        depth = _resize_rows(depth.T, image.image.width).T
        return _resize_rows(depth, image.image.height)

    def _default_path(self, image: LoadedImage) -> Path:
        """Photos in different folders may share a name, so a name is used only once."""
        paths = (Path(_output_name(image.name, number)) for number in itertools.count(1))
        path = next(path for path in paths if path not in self._default_paths)
        self._default_paths.add(path)
        return path


def _output_name(photo: str, number: int) -> str:
    exists = os.path.exists(os.path.expanduser(photo))  # noqa: PTH110, PTH111
    stem = Path(photo).stem if exists else "picture"
    return f"{stem}-depth-{number}.png" if number > 1 else f"{stem}-depth.png"


def _resize_rows(rows: Floats, count: int) -> Floats:
    """To `count` rows, by torch's bicubic filter, as transformers does it. Pillow's differs."""
    step, half = np.float32(len(rows) / count), np.float32(0.5)
    places = step * (np.arange(count, dtype=np.float32) + half) - half
    resized = np.zeros((count, rows.shape[1]), np.float32)
    for tap in (-1, 0, 1, 2):
        index = np.floor(places) + tap
        x = np.abs(places - index)
        weight = np.where(
            x <= 1, (1.25 * x - 2.25) * x * x + 1, ((-0.75 * x + 3.75) * x - 6) * x + 3
        )
        resized += weight[:, None] * rows[index.clip(0, len(rows) - 1).astype(np.intp)]
    return resized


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


def _split(request: TaskRequest, has_files: bool) -> list[TaskRequest]:
    """A file of several pages gets a numbered map for each."""
    paged = with_pages(request)
    if len(request.images) != 1 or len(paged.images) == 1:
        return [paged]
    output = Path(request.output or f"{Path(str(request.images[0])).stem}-depth.png")
    return [
        replace(
            request, images=(page,), output=str(output.parent / f"{output.stem}-{n}{output.suffix}")
        )
        for n, page in enumerate(paged.images, 1)
    ]


def _display(result: Record, names: InputNames) -> Display:
    note = f"Wrote a depth map {result['width']} wide and {result['height']} high"
    return Display(result["output"], note=note)


TASK = Task(
    name="depth",
    model_class=DepthEstimator,
    method="depth",
    fields=("images", "output"),
    modules=[{"vision"}],
    outputs={"vision": {"predicted_depth"}},
    auto_class="AutoModelForDepthEstimation",
    card=CardExample("depth-estimation", "--image room.jpg -o depth.png"),
    columns=("output", "width", "height"),
    usage="--image photo.jpg -o depth.png",
    stdin_advice="pass --image - for an image",
    split=_split,
    display=_display,
    output_name=_output_name,
)
