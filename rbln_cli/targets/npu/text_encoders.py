"""The ways in which the vendor's graphs read whole texts: padded to a fixed shape, or in chunks.

We call the graphs ourselves. The vendor's `forward` methods drop some inputs, and misname some
outputs.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.manifest import Manifest
from rbln_cli.prompt.record import TextInput
from rbln_cli.targets.npu import towers
from rbln_cli.targets.npu.device import Tensors, adapter_id, numbered, submodule

# The first outputs of each class's graph. BERT's pooler is left out, as on every target.
_OUTPUTS = {
    "BertModel": ("last_hidden_state",),
    "BertForMaskedLM": ("logits",),
    "BertForQuestionAnswering": ("start_logits", "end_logits"),
    "BartModel": ("last_hidden_state",),
    "CLIPTextModel": ("last_hidden_state", "pooler_output"),
    "CLIPTextModelWithProjection": ("text_embeds", "last_hidden_state"),
}


def defaults(text_input: TextInput) -> dict[str, list[int]]:
    """What a graph without these inputs takes them to be."""
    length = len(text_input.token_ids)
    return {"token_type_ids": [0] * length, "position_ids": list(range(length))}


class Reader(ABC):
    batch_size = 1
    inputs: Sequence[str] = ("input_ids",)
    chooses_inputs = False  # whether a recipe can add to them

    @abstractmethod
    def encode_texts(self, text_inputs: Sequence[TextInput], lora: Lora | None) -> list[Tensors]:
        """Takes at most `batch_size`."""


class Padded(Reader):
    """BERT and BART. A batch is padded to the shortest bucket that holds it, and masked."""

    def __init__(self, model: Any) -> None:
        options, name = model.rbln_config, type(model).__name__.removeprefix("RBLN")
        self._graph, self._outputs = model.model[0], _OUTPUTS[name]
        self.batch_size, self.inputs = options.batch_size, options.model_input_names
        self.chooses_inputs, lengths = name.startswith("Bert"), options.max_seq_len
        self._buckets = [lengths] if isinstance(lengths, int) else sorted(lengths)

    def encode_texts(self, text_inputs: Sequence[TextInput], lora: Lora | None) -> list[Tensors]:
        longest = max(len(text_input.token_ids) for text_input in text_inputs)
        bucket = next(length for length in self._buckets if length >= longest)
        batch = torch.zeros(len(self.inputs), self.batch_size, bucket, dtype=torch.int64)
        batch[self.inputs.index("attention_mask"), :, 0] = 1  # a spare row must see something
        for row, text_input in enumerate(text_inputs):
            length = len(text_input.token_ids)
            given = {
                name: getattr(text_input, name) or own for name, own in defaults(text_input).items()
            }
            given |= {"input_ids": text_input.token_ids, "attention_mask": [1] * length}
            batch[:, row, :length] = torch.tensor([given[name] for name in self.inputs])
        found = self._graph(*(column.clone() for column in batch))
        named = dict(zip(self._outputs, [found] if torch.is_tensor(found) else found, strict=False))
        return [
            {
                name: rows[row, list(text_input.wanted)]
                if name == "logits"
                else rows[row].reshape(bucket, -1)[: len(text_input.token_ids)]
                for name, rows in named.items()
            }
            for row, text_input in enumerate(text_inputs)
        ]


class Clip(Reader):
    """It takes no mask: being causal, a text does not see its padding."""

    def __init__(self, model: Any, hidden_states: bool) -> None:
        self._graph, self.batch_size = model.model[0], model.rbln_config.batch_size
        self._outputs = _OUTPUTS[type(model).__name__.removeprefix("RBLN")]
        self._length, self._hidden_states = model.config.max_position_embeddings, hidden_states

    def encode_texts(self, text_inputs: Sequence[TextInput], lora: Lora | None) -> list[Tensors]:
        ids = torch.zeros(self.batch_size, self._length, dtype=torch.int64)
        for row, text_input in enumerate(text_inputs):
            # The graph pools at the highest id or at the end token, and padding must add neither.
            ids[row] = min(text_input.token_ids)
            ids[row, : len(text_input.token_ids)] = torch.tensor(text_input.token_ids)
        found = self._graph(ids)
        named = numbered("hidden_states", found[2:] if self._hidden_states else None)
        named |= dict(zip(self._outputs, found, strict=False))
        return [
            {
                name: own[row, : len(text_input.token_ids)] if own.ndim == 3 else own[row, None]
                for name, own in named.items()
            }
            for row, text_input in enumerate(text_inputs)
        ]


class Prefilled(Reader):
    """A language model with no head, which reads one text at a time."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def encode_texts(self, text_inputs: Sequence[TextInput], lora: Lora | None) -> list[Tensors]:
        (text_input,), options = text_inputs, self._model.rbln_config
        adapter = torch.tensor([adapter_id(options, lora)], dtype=torch.int32)
        found = self._model.prefill_decoder(
            **self._inputs(text_input),
            cache_position=torch.arange(len(text_input.token_ids), dtype=torch.int32)[None],
            batch_idx=0,
            lora_int_ids=adapter if options.use_lora else None,
        )
        named = numbered("hidden_states", found.hidden_states) | {"last_hidden_state": found.logits}
        return [{name: rows[0] for name, rows in named.items()}]

    def _inputs(self, text_input: TextInput) -> Tensors:
        return {"input_ids": torch.tensor([text_input.token_ids])}


class ColPali(Prefilled):
    def __init__(self, model: Any, whole: Any) -> None:
        super().__init__(model)
        self._vlm, self._projection = submodule(whole, "vlm"), whole.embedding_proj_layer

    def encode_texts(self, text_inputs: Sequence[TextInput], lora: Lora | None) -> list[Tensors]:
        (found,) = super().encode_texts(text_inputs, lora)
        return [found | {"embeddings": self._projection(found["last_hidden_state"].float())}]

    def _inputs(self, text_input: TextInput) -> Tensors:
        if text_input.page is None:
            return super()._inputs(text_input)
        page = torch.from_numpy(towers.image_features(self._vlm, text_input.page))
        text = self._model.get_input_embeddings()(torch.tensor(text_input.token_ids[len(page) :]))
        return {"inputs_embeds": torch.cat([page.to(text.dtype), text])[None]}


def reader_for(text: Any, whole: Any, manifest: Manifest) -> Reader:
    """`text` is the vendor's text model, and `whole` the one at the artifact's root."""
    if manifest.architecture.startswith("CLIP"):
        return Clip(text, bool(manifest.recipe.get("output_hidden_states")))
    if manifest.architecture.startswith("ColPali"):
        return ColPali(text, whole)
    return Padded(text) if manifest.architecture in _OUTPUTS else Prefilled(text)
