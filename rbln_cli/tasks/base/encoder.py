"""What the tasks that read whole inputs have in common: requests, and running them in batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.engine.protocols import Device, Encoder
from rbln_cli.engine.sampler import check_finite
from rbln_cli.errors import RequestError, suggest
from rbln_cli.prompt.encoder_inputs import EncoderInputBuilder
from rbln_cli.prompt.images.loading import ImageInput, load_image
from rbln_cli.prompt.record import TextInput, Tile
from rbln_cli.tasks.base.model import LoadedModel

Fields = Mapping[str, Any]
Record = dict[str, Any]  # as `run --json` prints it, but with arrays for lists of numbers
Item = Fields | RequestError | None  # None: the source has nothing ready
ID_FIELDS = ("prompt_token_ids", "token_type_ids", "position_ids")
Runs = TypeVar("Runs", bound=Device)


class EncoderModel(LoadedModel[Runs]):
    def _open(self) -> None:
        self.input_builder = EncoderInputBuilder(self.artifact)

    def run(self, **fields: Any) -> Any:
        """Takes the fields of a batch line, and gives its record."""
        (result,) = self.run_batch([fields])
        if isinstance(result, RequestError):
            raise result
        return result

    def run_batch(self, requests: Iterable[Item], **defaults: Any) -> Iterator[Any]:
        """Yields each request's record in order, or its error; the rest go on."""
        raise NotImplementedError

    def _checked(self, request: Fields, defaults: Fields) -> dict[str, Any]:
        fields = {k: v for layer in (defaults, request) for k, v in layer.items() if v is not None}
        for key in fields.keys() - {*self.FIELDS, "truncate", "adapter"}:
            raise RequestError(
                f"the task {self.manifest.task} has no field '{key}'; {suggest(key, self.FIELDS)}"
            )
        for key in fields.keys() & {"text", "images"}:
            fields[key] = list(one) if isinstance(one := fields[key], list | tuple) else [one]
        for key in ("prompt", "context"):
            if not isinstance(fields.get(key, ""), str):
                raise RequestError(f"{key} must be text, not {type(fields[key]).__name__}")
        if not all(isinstance(text, str) for text in fields.get("text", ())):
            raise RequestError("text must be text, or a list of texts")
        if not isinstance(fields.setdefault("truncate", False), bool):
            raise RequestError("truncate must be true or false")
        if fields.keys() & set(ID_FIELDS[1:]) and "prompt_token_ids" not in fields:
            raise RequestError("token_type_ids and position_ids go with prompt_token_ids")
        fields["adapter"] = self.adapters.find(fields.get("adapter"))
        return fields

    def _require(self, given: object, what: str) -> None:
        if not given:
            raise RequestError(
                f"the task {self.manifest.task} needs {what}, as in: rbln run {self.USAGE}"
            )


@dataclass(frozen=True)
class Plan:
    """A request's texts, and how its record is made of their outputs."""

    text_inputs: Sequence[TextInput]
    finish: Callable[[list[Outputs]], Record]
    lora: Lora | None = None


@dataclass(frozen=True)
class Encoded:
    """A model's own outputs for one input, under transformers' names and with no batch axis."""

    outputs: dict[str, Floats]
    hidden_states: list[Floats] = field(default_factory=list)  # with `output_hidden_states`
    attentions: list[Floats] = field(default_factory=list)  # with `output_attentions`

    def __getitem__(self, name: str) -> Floats:
        return self.outputs[name]


class EncoderOnlyModel(EncoderModel[Encoder]):
    def _plan(self, fields: Fields) -> Plan:
        raise NotImplementedError

    def _text_input(self, text: str, truncate: bool) -> TextInput:
        return self.input_builder.from_text(text, truncate)

    def for_head(self, text_input: TextInput) -> TextInput:
        return text_input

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
        lora = self._checked({"adapter": adapter}, {})["adapter"]
        if image is not None:
            return _encoded(self.image_outputs(image, lora))
        ids = token_ids if text is None else self._text_input(text, truncate).token_ids
        assert ids is not None
        text_input = self.input_builder.from_ids(ids, token_type_ids, position_ids, truncate)
        keys = self.manifest.text.max_positions if self.manifest.text else None
        return _encoded(self.encode_texts([self.for_head(text_input)], lora)[0], keys)

    def encode_texts(self, text_inputs: Sequence[TextInput], lora: Lora | None) -> list[Outputs]:
        with self._lock:
            return (
                [_finite(found) for found in self.runner.encode_texts(text_inputs, lora)]
                if text_inputs
                else []
            )

    def encode_image(self, tile: Tile, lora: Lora | None) -> Outputs:
        with self._lock:
            return _finite(self.runner.encode_image(tile, lora))

    def image_outputs(self, image: ImageInput, lora: Lora | None) -> Outputs:
        return self.encode_image(self.input_builder.tile(load_image(image)), lora)

    def run_batch(
        self, requests: Iterable[Item], **defaults: Any
    ) -> Iterator[Record | RequestError]:
        """Requests wait until their texts fill a step, or the source has nothing ready."""
        most = self.manifest.text.step_rows if self.manifest.text else 1
        waiting: list[Plan | RequestError] = []
        rows = 0
        for request in requests:
            if request is not None:
                waiting.append(plan := _attempt(self._planned, request, defaults))
                rows += (
                    sum(len(p.token_ids) for p in plan.text_inputs) or most
                    if isinstance(plan, Plan)
                    else 1
                )
            if request is None or rows >= most:
                yield from self._carry_out(waiting)
                waiting, rows = [], 0
        yield from self._carry_out(waiting)

    def _planned(self, request: Fields | RequestError, defaults: Fields) -> Plan:
        if isinstance(request, RequestError):
            raise request
        fields = self._checked(request, defaults)
        return replace(self._plan(fields), lora=fields["adapter"])

    def _carry_out(self, waiting: list[Plan | RequestError]) -> Iterator[Record | RequestError]:
        for _, alike in groupby(
            waiting, lambda plan: plan.lora if isinstance(plan, Plan) else plan
        ):
            plans: list[Any] = list(alike)
            found = plans[0]
            if isinstance(found, Plan):
                found = _attempt(
                    self.encode_texts, [p for plan in plans for p in plan.text_inputs], found.lora
                )
            for plan in plans:
                if isinstance(found, RequestError):  # one text's fault must not fail the others
                    yield from self._carry_out([plan]) if len(plans) > 1 else [found]
                else:
                    own, found = found[: len(plan.text_inputs)], found[len(plan.text_inputs) :]
                    yield _attempt(plan.finish, own)


def _attempt(work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except RequestError as error:
        return error.with_traceback(None)


def _finite(found: Outputs) -> Outputs:
    for rows in found.values():
        check_finite(rows.sum())
    return found


def _encoded(found: Outputs, keys: int | None = None) -> Encoded:
    def listed(kind: str) -> list[Floats]:
        return [rows for name, rows in found.items() if name.startswith(f"{kind}.")]

    def by_head(rows: Floats) -> Floats:
        return rows.reshape(len(rows), -1, keys or len(rows))[..., : len(rows)].transpose(1, 0, 2)

    def shaped(name: str, rows: Floats) -> Floats:
        return rows.ravel() if name.endswith(("_output", "_embeds", "_logits")) else rows

    named = {name: shaped(name, rows) for name, rows in found.items() if "." not in name}
    return Encoded(named, listed("hidden_states"), list(map(by_head, listed("attentions"))))


def unit(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
