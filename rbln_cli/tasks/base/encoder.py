"""What the tasks other than chat share: an encoder takes each of their inputs whole."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.engine.protocols import Encoder
from rbln_cli.engine.sampler import check_finite
from rbln_cli.errors import PromptTooLongError, RequestError, suggest
from rbln_cli.graph import Graph
from rbln_cli.prompt.encoder_inputs import EncoderInputBuilder
from rbln_cli.prompt.images.loading import ImageInput, load_image
from rbln_cli.prompt.inputs import TextInput, Tile
from rbln_cli.tasks.base.model import BatchItem, LoadedModel, RunnerT, result_or_error
from rbln_cli.tasks.base.request import EMPTY_REQUEST, TaskRequest, parse_request

Fields = Mapping[str, Any]
Record = dict[str, Any]  # as `run --json` prints it, but with arrays for lists of numbers
ResultT = TypeVar("ResultT")


class EncoderModel(LoadedModel[RunnerT], Generic[RunnerT, ResultT]):
    def _open(self) -> None:
        self.input_builder = EncoderInputBuilder(self.artifact)

    def run(self, **fields: Any) -> ResultT:
        """Takes the fields of a batch line, and gives its record."""
        (result,) = self.run_batch([fields])
        if isinstance(result, RequestError):
            raise result
        return result

    def run_batch(
        self, requests: Iterable[Fields | RequestError | None], **defaults: Any
    ) -> Iterator[ResultT | RequestError]:
        """Yields each request's record in order, or its error; the rest go on."""

        def parse(item: Fields | RequestError | None) -> BatchItem:
            if item is None or isinstance(item, RequestError):
                return item
            if not isinstance(item, Mapping):
                return RequestError(f"a request is a dict with {', '.join(self.task.fields[:2])}")
            return result_or_error(self.parse, defaults | _without_none(item))

        yield from self.run_requests(map(parse, requests))

    def parse(self, fields: Fields, defaults: TaskRequest = EMPTY_REQUEST) -> TaskRequest:
        """A field that is None counts as left out."""
        fields, task = _without_none(fields), self.task
        known = [*task.fields, *(["files"] if task.takes_files else [])]
        for key in fields:
            if key not in (*known, "pages", "truncate", "adapter"):
                advice = suggest(key, known)
                raise RequestError(f"the task {task.name} has no field '{key}'; {advice}")
        if fields.keys() & {"token_type_ids", "position_ids"} and "prompt_token_ids" not in fields:
            raise RequestError("token_type_ids and position_ids go with prompt_token_ids")
        request = parse_request(fields, defaults)
        for note in filter(None, (file.note for file in request.files)):
            self.progress.note(note)
        as_text = task.file_fields(request.files, request.text, "context" in fields)
        return parse_request(as_text, request) if as_text else request

    def _require(self, is_given: object, what: str) -> None:
        if not is_given:
            raise RequestError(
                f"the task {self.task.name} needs {what}, as in: rbln run {self.task.usage}"
            )


@dataclass(frozen=True)
class Prepared:
    """A request's texts, which are batched with other requests', and what to make of their
    outputs."""

    text_inputs: Sequence[TextInput]
    postprocess: Callable[[list[Outputs]], Record]
    lora: Lora | None


@dataclass(frozen=True)
class Encoded:
    """A model's own outputs for one input, under transformers' names and with no batch axis."""

    outputs: dict[str, Floats]
    hidden_states: list[Floats] = field(default_factory=list)  # with `output_hidden_states`
    attentions: list[Floats] = field(default_factory=list)  # with `output_attentions`

    def __getitem__(self, name: str) -> Floats:
        return self.outputs[name]


class EncoderOnlyModel(EncoderModel[Encoder, Record]):
    """A task implements `_prepare`, and may override the three methods after it."""

    def _open(self) -> None:
        super()._open()
        self._check_graphs(self.artifact.all_graphs())

    def _check_graphs(self, graphs: Mapping[str, Mapping[str, Graph]]) -> None:
        for role in graphs:
            for name, graph in graphs[role].items():
                if not self.task.outputs.get(role, set()) <= graph.outputs.keys():
                    path = self.manifest.modules[role].path(f"{name}.json")
                    raise self.artifact.damaged(path, "it does not match the manifest")

    def _prepare(self, request: TaskRequest, lora: Lora | None) -> Prepared:
        raise NotImplementedError

    def _note_control_tokens(
        self, texts: Iterable[str], advice: str = "transformers would read it as that token"
    ) -> None:
        tokenizer = self.input_builder.tokenizer
        if tokenizer and any(map(tokenizer.escaper.has_special_token, texts)):
            self._note_once(f"A text spells a control token, which is read as plain text; {advice}")

    def _text_input(self, text: str, truncate: bool) -> TextInput:
        return self.input_builder.from_text(text, truncate)

    def for_head(self, text_input: TextInput) -> TextInput:
        """Marks the rows for which the model's head is computed."""
        return text_input

    def image_outputs(self, image: ImageInput, lora: Lora | None) -> Outputs:
        return self.encode_image(self.input_builder.from_image(load_image(image)), lora)

    def run_requests(self, requests: Iterable[BatchItem]) -> Iterator[Record | RequestError]:
        """Requests wait until their texts fill a step, or the source has nothing ready."""
        max_rows = self.manifest.text.step_rows if self.manifest.text else 1
        waiting: list[Prepared | RequestError] = []
        rows = 0
        for item in requests:
            if item is not None:
                prepared = result_or_error(self._prepare_item, item)
                waiting.append(prepared)
                if isinstance(prepared, RequestError):
                    rows += 1
                else:  # a request with no text has nothing to wait for
                    rows += sum(len(text.token_ids) for text in prepared.text_inputs) or max_rows
            if item is None or rows >= max_rows:
                yield from self._run_waiting(waiting)
                waiting, rows = [], 0
        yield from self._run_waiting(waiting)

    def _prepare_item(self, item: TaskRequest | RequestError) -> Prepared:
        if isinstance(item, RequestError):
            raise item
        lora = self.adapters.find(item.adapter)
        if not item.truncate:
            return self._prepare(item, lora)
        with suppress(PromptTooLongError):  # the record says whether any text had to be cut
            return self._prepare(replace(item, truncate=False), lora)
        cut = self._prepare(item, lora)
        return replace(cut, postprocess=lambda rows: cut.postprocess(rows) | {"truncated": True})

    def _run_waiting(self, waiting: list[Prepared | RequestError]) -> Iterator[Any]:
        """Neighbours with the same adapter run together."""
        for _, group in groupby(waiting, lambda w: w.lora if isinstance(w, Prepared) else w):
            items = list(group)
            batch = [item for item in items if isinstance(item, Prepared)]
            yield from self._run_together(batch, batch[0].lora) if batch else items

    def _run_together(self, batch: list[Prepared], lora: Lora | None) -> Iterator[Any]:
        text_inputs = [text for prepared in batch for text in prepared.text_inputs]
        outputs = result_or_error(self.encode_texts, text_inputs, lora)
        if not isinstance(outputs, RequestError):
            remaining = iter(outputs)
            for prepared in batch:
                own = [next(remaining) for _ in prepared.text_inputs]
                yield result_or_error(prepared.postprocess, own)
        elif len(batch) == 1:
            yield outputs
        else:  # one text's error must not fail the other requests
            for prepared in batch:
                yield from self._run_together([prepared], lora)

    def encode_texts(self, text_inputs: Sequence[TextInput], lora: Lora | None) -> list[Outputs]:
        if not text_inputs:
            return []
        with self._lock:
            return list(map(_checked_finite, self.runner.encode_texts(text_inputs, lora)))

    def encode_image(self, tile: Tile, lora: Lora | None) -> Outputs:
        with self._lock:
            return _checked_finite(self.runner.encode_image(tile, lora))

    def encode(
        self,
        text: str | None = None,
        *,
        image: "ImageInput | None" = None,
        token_ids: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        truncate: bool = False,
        adapter: str | None = None,
    ) -> Encoded:
        """Everything that the model gives for one text, image or list of ids."""
        if sum(given is not None for given in (text, image, token_ids)) != 1:
            raise RequestError("encode takes one of text, image and token_ids")
        lora = self._find_adapter(adapter)
        if image is not None:
            return _as_encoded(self.image_outputs(image, lora))
        if token_ids is None:
            assert text is not None
            token_ids = self._text_input(text, truncate).token_ids
        text_input = self.input_builder.from_ids(token_ids, token_type_ids, position_ids, truncate)
        (outputs,) = self.encode_texts([self.for_head(text_input)], lora)
        return _as_encoded(
            outputs, self.manifest.text.max_positions if self.manifest.text else None
        )

    def _find_adapter(self, name: str | None) -> Lora | None:
        return self.adapters.find(self.parse({"adapter": name}).adapter)


def _without_none(fields: Fields) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _checked_finite(outputs: Outputs) -> Outputs:
    for rows in outputs.values():
        check_finite(rows.sum())
    return outputs


def _as_encoded(outputs: Outputs, max_keys: int | None = None) -> Encoded:
    """Gives the executor's matrices transformers' shapes. A row of attention weights holds
    `max_keys` columns for each head."""
    encoded = Encoded({})
    for name, rows in outputs.items():
        if name.startswith("hidden_states."):
            encoded.hidden_states.append(rows)
        elif name.startswith("attentions."):
            by_head = rows.reshape(len(rows), -1, max_keys or len(rows))[..., : len(rows)]
            encoded.attentions.append(by_head.transpose(1, 0, 2))
        elif "." not in name:
            is_vector = name.endswith(("_output", "_embeds", "_logits"))
            encoded.outputs[name] = rows.ravel() if is_vector else rows
    return encoded


def l2_normalize(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
