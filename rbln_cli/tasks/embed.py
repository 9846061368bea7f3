"""The task embed: one vector for each text or image."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np

from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.manifest import MANIFEST, Embedding
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.errors import RequestError, suggest
from rbln_cli.graph import Graph
from rbln_cli.prompt.images.loading import ImageInput, each_page
from rbln_cli.prompt.inputs import TextInput
from rbln_cli.tasks.base.dense import DenseSteps
from rbln_cli.tasks.base.encoder import EncoderOnlyModel, Prepared, Record, l2_normalize
from rbln_cli.tasks.base.request import TaskRequest, parse_request
from rbln_cli.tasks.base.task import CardExample, Display, InputNames, Task, shorten

POOLED = ("text_embeds", "image_embeds", "pooler_output")  # where a model pools for itself
SHOWN_NUMBERS = 4  # of each vector, in a table
_POOLINGS = {
    "mean": lambda rows: rows.mean(axis=0),
    "mean_sqrt_len": lambda rows: rows.sum(axis=0) / np.float32(len(rows) ** 0.5),
    "max": lambda rows: rows.max(axis=0),
    "cls": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}


class TooManyDimensionsError(RequestError):
    pass


class Embedder(EncoderOnlyModel):
    def _open(self) -> None:
        self._embedding = self.manifest.embedding or Embedding()
        super()._open()
        if self._embedding.dense:
            _ = self._dense

    @cached_property
    def _dense(self) -> DenseSteps:
        return DenseSteps(self.artifact, self._embedding.dense)

    def _check_graphs(self, graphs: Mapping[str, Mapping[str, Graph]]) -> None:
        """All vectors have one width, and a text graph that pools is given its row."""
        super()._check_graphs(graphs)
        cause = "its graphs do not give the embeddings that it describes"
        widths, at_end = set(), self._embedding.pooling == "end"
        for role in graphs:
            for graph in graphs[role].values():
                name = next((name for name in POOLED if name in graph.outputs), "last_hidden_state")
                if name not in graph.outputs or (role == "text" and at_end != (name in POOLED)):
                    raise self.artifact.damaged(MANIFEST, cause)
                widths.add(graph.values[graph.outputs[name]].width)
        if len(widths) > 1:
            raise self.artifact.damaged(MANIFEST, cause)

    def embed(
        self,
        text: str | Sequence[str] = (),
        images: "ImageInput | Sequence[ImageInput]" = (),
        *,
        truncate: bool = False,
        adapter: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Floats:
        """A row for each text, and then for each image."""
        fields = {"text": text, "images": images, "truncate": truncate, "adapter": adapter}
        request = self.parse(fields)
        options = {"prompt_name": prompt_name, "dimensions": dimensions}
        request = parse_request(options, request)
        lora = self.adapters.find(request.adapter)
        prepared = Embedder._prepare(self, request, lora)  # a Classifier embeds too
        return prepared.postprocess(self.encode_texts(prepared.text_inputs, lora))["embeddings"]

    def tokenize(
        self, text: str, truncate: bool = False, prompt_name: str | None = None
    ) -> list[int]:
        """The ids that a text is embedded as."""
        return list(self._text_input(text, truncate, self._prefix(prompt_name)).token_ids)

    def embed_ids(
        self,
        inputs: Sequence[Sequence[int]],
        adapter: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Floats:
        """A row for each list of ids, which is taken as it is, with the prompt already in it."""
        lora = self._find_adapter(adapter)
        text_inputs = [self.for_head(self.input_builder.from_ids(ids)) for ids in inputs]
        outputs = self.encode_texts(text_inputs, lora)
        return self._finish(self._vectors(outputs, (), lora, self._prefix(prompt_name)), dimensions)

    def prepare_defaults(self, defaults: TaskRequest) -> TaskRequest:
        self._prefix(defaults.prompt_name)
        if defaults.dimensions:
            self.width(defaults.dimensions)
        return super().prepare_defaults(defaults)

    def width(self, dimensions: int | None = None) -> int:
        """Of the vectors that such a request gets. It is found from a small input of our own."""
        text = self.manifest.text
        try:
            if text is None:
                return self.embed(
                    images=np.zeros((32, 32, 3), np.uint8), dimensions=dimensions
                ).shape[1]
            ids = self.tokenize("a", truncate=True) if self.input_builder.tokenizer else [0]
            return self.embed_ids([ids], dimensions=dimensions).shape[1]
        except TooManyDimensionsError:
            raise
        except RequestError:  # then every request fails too
            return text.hidden_size if text else 1

    def _prefix(self, prompt_name: str | None) -> str:
        """As in sentence-transformers, every model has prompts for queries and for documents."""
        if prompt_name is None:
            return self._embedding.prefix
        if self._embedding.prompts is None:
            raise RequestError("this artifact has not kept its prompts; compile it with --force")
        prompts = {"query": "", "document": ""} | self._embedding.prompts
        if prompt_name not in prompts:
            name = prompt_name[:100]
            raise RequestError(f"this model has no prompt '{name}'; {suggest(name, prompts)}")
        if not any(prompts.values()):
            self._note_once(
                "This checkpoint has no prompts, so naming one adds nothing; if its model card "
                "gives a prefix, start each text with it"
            )
        return prompts[prompt_name]

    def _prepare(self, request: TaskRequest, lora: Lora | None) -> Prepared:
        prefix = self._prefix(request.prompt_name)
        text_inputs = [self._text_input(text, request.truncate, prefix) for text in request.text]
        if (ids := request.prompt_token_ids) is not None:
            if request.prompt_name is not None:
                raise RequestError("prompt_token_ids are taken as they are; drop prompt_name")
            types, positions = request.token_type_ids, request.position_ids
            text_inputs.append(self.input_builder.from_ids(ids, types, positions, request.truncate))
        self._require(text_inputs or request.images, "a text or an image")

        def postprocess(outputs: list[Outputs]) -> Record:
            vectors = self._vectors(outputs, request.images, lora, prefix)
            return {"embeddings": self._finish(vectors, request.dimensions)}

        return Prepared(list(map(self.for_head, text_inputs)), postprocess, lora)

    def _text_input(self, text: str, truncate: bool, prefix: str | None = None) -> TextInput:
        text_input = self.input_builder.from_text(text, truncate, prefix)
        advice = (
            "to have it read as that token, as sentence-transformers does, give prompt_token_ids"
        )
        self._note_control_tokens([text], advice)
        return text_input

    def for_head(self, text_input: TextInput) -> TextInput:
        """CLIP pools at its end token; with none named, at the highest id."""
        if self._embedding.pooling != "end":
            return text_input
        ids, end = text_input.token_ids, self._embedding.end_token_id
        end = max(ids) if end is None else end
        return replace(text_input, wanted=[ids.index(end) if end in ids else 0])

    def _vectors(
        self,
        text_outputs: list[Outputs],
        images: Sequence[ImageInput],
        lora: Lora | None,
        prefix: str = "",
    ) -> Floats:
        skips_prompt = prefix and not self._embedding.include_prompt
        skipped = self.input_builder.prompt_length(prefix) if skips_prompt else 0
        pages = (page for image in images for page in each_page(image))
        image_outputs = (self.image_outputs(page, lora) for page in pages)
        return np.stack([self._pool(each, skipped) for each in chain(text_outputs, image_outputs)])

    def _pool(self, outputs: Outputs, skipped_rows: int) -> Floats:
        for name in POOLED:
            if name in outputs:
                return outputs[name][0]
        rows = outputs["last_hidden_state"]
        first = min(skipped_rows, len(rows) - 1)
        if self._embedding.pooling == "weighted_mean":  # by position
            weights = np.arange(first + 1, len(rows) + 1, dtype=np.float32)
            return weights @ rows[first:] / weights.sum()
        return _POOLINGS[self._embedding.pooling](rows[first:])

    def _finish(self, vectors: Floats, dimensions: int | None) -> Floats:
        """A checkpoint's Normalize step comes before the cut to `dimensions`, and a recipe's
        `normalize` after it."""
        if self._embedding.dense:
            vectors = self._dense(vectors)
        if dimensions and dimensions > (width := vectors.shape[1]):
            raise TooManyDimensionsError(
                f"this model's vectors have {width} dimensions; ask for no more"
            )
        if self._embedding.normalize:
            vectors = l2_normalize(vectors)
        if not (dimensions := dimensions or self._embedding.dimensions):
            return vectors
        vectors = vectors[:, :dimensions]
        return l2_normalize(vectors) if self.manifest.recipe.get("normalize") else vectors


def _display(result: Record, names: InputNames) -> Display:
    vectors = result["embeddings"]
    lengths = np.linalg.norm(vectors, axis=1)
    cosines = vectors @ vectors[0] / np.maximum(lengths * lengths[0], 1e-20)
    rows = [
        (
            shorten(name),
            " ".join(f"{number:+.4f}" for number in vector[:SHOWN_NUMBERS]) + " ...",
            len(vector),
            f"{cosine:.3f}" if len(vectors) > 1 else "",
        )
        for name, vector, cosine in zip(names.texts + names.images, vectors, cosines, strict=True)
    ]
    header = ("Input", "Embedding", "Size", "Cosine to the first")
    note = "--json prints every number, and -o FILE.npy saves them"
    return Display(header=header, rows=rows, numeric_columns=2, note=note)


TASK = Task(
    name="embed",
    model_class=Embedder,
    method="embed",
    fields=(
        "text",
        "images",
        "prompt_token_ids",
        "token_type_ids",
        "position_ids",
        "prompt_name",
        "dimensions",
    ),
    modules=[{"text"}, {"vision"}, {"text", "vision"}],
    auto_class="AutoModel",
    card=CardExample("feature-extraction", '--text "A cat on a mat"'),
    vision_card=CardExample("image-feature-extraction", "--image cat.jpg"),
    columns=("embeddings",),
    usage='--text "A cat." [--text ...] [--image cat.jpg ...]',
    display=_display,
    array_key="embeddings",
)
