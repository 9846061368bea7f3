"""The task retrieve: pages are scored for a query by how well they match each of its tokens."""

import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.errors import RequestError, listing
from rbln_cli.progress import Progress
from rbln_cli.prompt.folders import images_in, pages_in
from rbln_cli.prompt.images.loading import (
    ImageInput,
    LoadedImage,
    is_path,
    load_image,
    load_pages,
    split_pages,
)
from rbln_cli.prompt.inputs import TextInput
from rbln_cli.prompt.pages import Pages
from rbln_cli.tasks.base.encoder import EncoderOnlyModel, Prepared, Record, l2_normalize
from rbln_cli.tasks.base.request import TaskRequest
from rbln_cli.tasks.base.task import CardExample, Display, InputNames, Task, ranking_rows
from rbln_cli.textfile import user_path

MAX_CACHED_PAGES = 512  # at half a megabyte each, so that a batch encodes its pages once


class Retriever(EncoderOnlyModel):
    def _open(self) -> None:
        super()._open()
        self._page_cache: OrderedDict[tuple[bytes, Lora | None], Floats] = OrderedDict()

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
        request = self.parse({"text": text, "images": images, "adapter": adapter})
        lora = self.adapters.find(request.adapter)
        queries = self.encode_texts([self._text_input(t, truncate) for t in request.text], lora)
        vectors = [l2_normalize(query["embeddings"]) for query in queries]
        for image in _expand(request.images, self.progress):
            vectors += [self._page_vectors(page, lora).copy() for page in load_pages(image)]
        return vectors

    def _prepare(self, request: TaskRequest, lora: Lora | None) -> Prepared:
        self._require(request.text and request.images, "a query and pages")
        text_inputs = [self._text_input(text, request.truncate) for text in request.text]
        images = list(_expand(request.images, self.progress))

        def postprocess(outputs: list[Outputs]) -> Record:
            queries = [l2_normalize(query["embeddings"]) for query in outputs]
            columns, names = [], list[str]()
            with self.progress.task("Encoding the pages", len(images), "pages") as update:
                for done, image in enumerate(images, 1):
                    is_named = is_path(image) or isinstance(image, LoadedImage)
                    for page in load_pages(image):
                        vectors = self._page_vectors(page, lora)
                        columns.append([(query @ vectors.T).max(axis=1).sum() for query in queries])
                        names.append(page.name if is_named else f"picture {len(names) + 1}")
                    update(done)
            return {"scores": np.array(columns, np.float32).T.copy(), "pages": names}

        return Prepared(text_inputs, postprocess, lora)

    def _text_input(self, text: str, truncate: bool) -> TextInput:
        return self.input_builder.from_query(text, truncate)

    def image_outputs(self, image: ImageInput, lora: Lora | None) -> Outputs:
        return self.encode_texts([self.input_builder.from_page(load_image(image))], lora)[0]

    def _page_vectors(self, page: LoadedImage, lora: Lora | None) -> Floats:
        text_input = self.input_builder.from_page(page)
        assert text_input.page
        key = (text_input.page.digest, lora)
        with self._lock:
            if key not in self._page_cache:
                (outputs,) = self.encode_texts([text_input], lora)
                self._page_cache[key] = l2_normalize(outputs["embeddings"])
                if len(self._page_cache) > MAX_CACHED_PAGES:
                    self._page_cache.popitem(last=False)
            return self._page_cache[key]


def _expand(images: Sequence[ImageInput], progress: Progress) -> Iterator[ImageInput]:
    """A folder stands for its images, and a PDF for its pages."""
    for image in images:
        if not (is_path(image) and os.path.isdir(folder := user_path(str(image)))):  # noqa: PTH112
            yield from split_pages(image)
            continue
        if not (found := pages_in(folder)):
            raise RequestError(f"{folder} holds no images or PDFs; name a folder that does")
        if others := {path.name for path in images_in(folder)} - {path.name for path in found}:
            progress.note(f"{folder} has images, so {listing(others)} is left out; name it too")
        for path in found:
            yield from split_pages(
                replace(image, source=path) if isinstance(image, Pages) else path
            )


def _display(result: Record, names: InputNames) -> Display:
    rows = ranking_rows(names.texts, result["pages"], result["scores"], ".3f")
    return Display(header=("Query", "Rank", "Page", "Score"), rows=rows)


TASK = Task(
    name="retrieve",
    model_class=Retriever,
    method="retrieve",
    fields=("text", "images"),
    modules=[{"text", "vision"}],
    outputs={"text": {"embeddings"}},
    auto_class="AutoModelForPreTraining",
    card=CardExample("visual-document-retrieval", '--text "total revenue" --image pages/'),
    columns=("pages", "scores"),
    usage='--text "What was the revenue?" --image pages/',
    split=lambda request, has_files: [request],  # it finds and names the pages itself
    display=_display,
    array_key="scores",
)
