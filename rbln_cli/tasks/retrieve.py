"""The task retrieve: pages are scored for a query by how well they match each of its tokens."""

import os
import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.errors import RequestError
from rbln_cli.prompt.images.loading import SUFFIXES, ImageInput, LoadedImage, load_image, load_pages
from rbln_cli.prompt.record import TextInput
from rbln_cli.tasks.base.encoder import EncoderOnlyModel, Fields, Plan, Record, unit
from rbln_cli.textfile import user_path

REMEMBERED_PAGES = 512  # at half a megabyte each, so that a batch reads its pages once


class Retriever(EncoderOnlyModel):
    USAGE = '--text "What was the revenue?" --image pages/'
    METHOD = "retrieve"
    FIELDS = ("text", "images")

    def _open(self) -> None:
        super()._open()
        self._recent: OrderedDict[tuple[bytes, Lora | None], Floats] = OrderedDict()

    def retrieve(
        self,
        queries: str | Sequence[str],
        pages: "ImageInput | Sequence[ImageInput]",
        *,
        truncate: bool = False,
        adapter: str | None = None,
    ) -> Floats:
        """A row for each query, with each page's score. A folder stands for its images."""
        return self.run(text=queries, images=pages, truncate=truncate, adapter=adapter)["scores"]

    def embed(
        self,
        text: str | Sequence[str] = (),
        images: "ImageInput | Sequence[ImageInput]" = (),
        *,
        truncate: bool = False,
        adapter: str | None = None,
    ) -> list[Floats]:
        """For each query and then each page, a vector of length 1 for each of its tokens."""
        fields = self._checked({"text": text, "images": images}, {"adapter": adapter})
        queries = self.encode_texts(
            [self._text_input(t, truncate) for t in fields["text"]], fields["adapter"]
        )
        loaded_pages = (page for image in _expand(fields["images"]) for page in load_pages(image))
        pages = [self._page(loaded, fields["adapter"]) for loaded in loaded_pages]
        return [unit(found["embeddings"]) for found in queries] + [page.copy() for page in pages]

    def _text_input(self, text: str, truncate: bool) -> TextInput:
        return self.input_builder.query(text, truncate)

    def image_outputs(self, image: ImageInput, lora: Lora | None) -> Outputs:
        return self.encode_texts([self.input_builder.page(load_image(image))], lora)[0]

    def _page(self, image: LoadedImage, lora: Lora | None) -> Floats:
        text_input = self.input_builder.page(image)
        assert text_input.page
        with self._lock:
            if (key := (text_input.page.digest, lora)) not in self._recent:
                self._recent[key] = unit(self.encode_texts([text_input], lora)[0]["embeddings"])
                if len(self._recent) > REMEMBERED_PAGES:
                    self._recent.popitem(last=False)
            return self._recent[key]

    def _plan(self, fields: Fields) -> Plan:
        self._require(fields.get("text") and fields.get("images"), "a query and pages")
        images = list(_expand(fields["images"]))

        def finish(found: list[Outputs]) -> Record:
            queries = [unit(outputs["embeddings"]) for outputs in found]
            columns, names = [], list[str]()
            with self.progress.task("Reading the pages", len(images), "files") as update:
                for done, image in enumerate(images, 1):
                    for loaded in load_pages(image):
                        page = self._page(loaded, fields["adapter"])
                        columns.append([(query @ page.T).max(axis=1).sum() for query in queries])
                        is_named = _is_path(image) or isinstance(image, LoadedImage)
                        names.append(loaded.name if is_named else f"loaded {len(names) + 1}")
                    update(done)
            return {"scores": np.array(columns, np.float32).T.copy(), "pages": names}

        return Plan([self._text_input(text, fields["truncate"]) for text in fields["text"]], finish)


def _is_path(image: ImageInput) -> bool:
    return isinstance(image, str | os.PathLike) and not str(image).startswith("data:")


def _expand(images: Sequence[ImageInput]) -> Iterator[ImageInput]:
    """A folder's images come in the order of their names, with page 2 before page 10."""

    def order(path: Path) -> list[str]:
        return [p.zfill(20) if p.isdecimal() else p for p in re.split(r"(\d+)", path.name)]

    for image in images:
        if not (_is_path(image) and os.path.isdir(folder := user_path(str(image)))):  # noqa: PTH112
            yield image
        elif found := [p for p in folder.glob("[!.]*") if p.suffix.lower() in SUFFIXES]:
            yield from sorted(found, key=order)
        else:
            raise RequestError(
                f"{folder} holds no images; save each page as one (for a PDF: pdftoppm -png)"
            )
