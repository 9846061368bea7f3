"""Encodes whole texts and images on an NPU.

We call the text graphs ourselves, because the vendor's `forward` methods drop some inputs and
misname some outputs.
"""

from collections.abc import Sequence

import torch

from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.manifest import Manifest
from rbln_cli.engine.job import Outputs
from rbln_cli.errors import RequestError
from rbln_cli.prompt.inputs import TextInput, Tile
from rbln_cli.targets.npu.families import USE_CPU
from rbln_cli.targets.npu.run import device, towers
from rbln_cli.targets.npu.run.device import NpuDevice, Tensors, VendorModel, call, numbered


class NpuEncoder(NpuDevice):
    def __init__(self, loaded: dict[str, VendorModel], manifest: Manifest) -> None:
        """`loaded` has the vendor's models by folder: the root, or else each half."""
        self._root: VendorModel = loaded.get("")
        models = {
            role: loaded[m.folder] if m.folder in loaded else device.submodule(self._root, m.folder)
            for role, m in manifest.modules.items()
        }
        self._tower: VendorModel = models.get("vision")
        self._text: VendorModel = models.get("text")
        if self._text is not None:
            self._family = device.family_of(self._text)
        self._limits = manifest.text
        self._output_hidden_states = manifest.recipe.get("output_hidden_states")

    def encode_image(self, tile: Tile, lora: Lora | None) -> Outputs:
        outputs = call(towers.tower_outputs, self._tower, tile)
        return {name: rows.float().numpy() for name, rows in outputs.items()}

    def encode_texts(self, text_inputs: Sequence[TextInput], lora: Lora | None) -> list[Outputs]:
        for text in text_inputs:
            self._check_inputs(text)
        kind = self._family.text_encoder
        encoders = {"masked": self._masked, "unmasked": self._unmasked, "prefill": self._prefill}
        encode = encoders[kind]
        batch_size = 1 if kind == "prefill" else self._text.rbln_config.batch_size
        # Texts of similar length share a batch, so that it can take a short bucket.
        order = sorted(range(len(text_inputs)), key=lambda index: len(text_inputs[index].token_ids))
        outputs = {}
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            tensors = call(encode, [text_inputs[index] for index in batch], lora)
            for row, index in enumerate(batch):
                outputs[index] = _unpadded(tensors, row, text_inputs[index])
        return [outputs[index] for index in range(len(text_inputs))]

    def _check_inputs(self, text: TextInput) -> None:
        compiled = self._text.rbln_config.model_input_names if self._family.max_inputs else ()
        for name, default in self._default_inputs(text).items():
            if getattr(text, name) not in (None, default) and name not in compiled:
                advice = USE_CPU
                if self._family.max_inputs > 2:  # the recipe may list more than ids and a mask
                    advice = "list it in the recipe's model_input_names, and compile again"
                raise RequestError(f"this artifact has no input {name}; {advice}")

    def _default_inputs(self, text: TextInput) -> dict[str, list[int]]:
        """What a graph without these inputs takes them to be."""
        assert self._limits
        ids = text.token_ids
        return {"token_type_ids": [0] * len(ids), "position_ids": self._limits.positions(ids)}

    def _masked(self, texts: list[TextInput], lora: Lora | None) -> Tensors:
        """BERT and BART: a batch is padded to the shortest bucket that holds it, and masked."""
        options = self._text.rbln_config
        names, lengths = options.model_input_names, options.max_seq_len
        buckets = [lengths] if isinstance(lengths, int) else sorted(lengths)
        longest = max(len(text.token_ids) for text in texts)
        bucket = next(length for length in buckets if length >= longest)
        batch = torch.zeros(len(names), options.batch_size, bucket, dtype=torch.int64)
        batch[names.index("attention_mask"), :, 0] = 1  # a spare row must see something
        for row, text in enumerate(texts):
            length = len(text.token_ids)
            inputs = {"input_ids": text.token_ids, "attention_mask": [1] * length}
            for name, default in self._default_inputs(text).items():
                inputs[name] = getattr(text, name) or default
            batch[:, row, :length] = torch.tensor([inputs[name] for name in names])
        result = self._text.model[0](*(column.clone() for column in batch))
        tensors = [result] if torch.is_tensor(result) else result
        outputs = zip(self._family.outputs, tensors, strict=False)
        rows = 1 if self._family.task == "classify" else bucket
        return {name: tensor.reshape(options.batch_size, rows, -1) for name, tensor in outputs}

    def _unmasked(self, texts: list[TextInput], lora: Lora | None) -> Tensors:
        """CLIP's graph takes no mask. Its attention is causal, so a text does not see padding."""
        length = self._text.config.max_position_embeddings
        ids = torch.zeros(self._text.rbln_config.batch_size, length, dtype=torch.int64)
        for row, text in enumerate(texts):
            # The graph pools at the highest id or at the end token, and padding must add neither.
            ids[row] = min(text.token_ids)
            ids[row, : len(text.token_ids)] = torch.tensor(text.token_ids)
        tensors = self._text.model[0](ids)
        states = numbered("hidden_states", tensors[2:] if self._output_hidden_states else None)
        return states | dict(zip(self._family.outputs, tensors, strict=False))

    def _prefill(self, texts: list[TextInput], lora: Lora | None) -> Tensors:
        """A language model with no head prefills one text at a time, in chunks. In a retriever such
        as ColPali, a page's rows may come first, and the root projects each output row."""
        (text,) = texts
        ids = torch.tensor([text.token_ids])
        inputs = {"input_ids": ids}
        if text.page is not None:
            page = towers.image_features(device.submodule(self._root, "vlm"), text.page)[None]
            rest = self._text.get_input_embeddings()(ids[:, page.shape[1] :])
            inputs = {"inputs_embeds": torch.cat([page.to(rest.dtype), rest], dim=1)}
        adapter_ids = device.int32([device.adapter_id(self._text, lora)])
        result = self._text.prefill_decoder(
            **inputs,
            cache_position=torch.arange(len(text.token_ids), dtype=torch.int32)[None],
            batch_idx=0,
            lora_int_ids=adapter_ids if self._text.rbln_config.use_lora else None,
        )
        outputs = numbered("hidden_states", result.hidden_states)
        outputs["last_hidden_state"] = result.logits
        if device.family_of(self._root).projects_rows:
            outputs["embeddings"] = self._root.embedding_proj_layer(result.logits[0].float())[None]
        return outputs


def _unpadded(tensors: Tensors, row: int, text: TextInput) -> Outputs:
    """One text's outputs, from a batch's: [batch, tokens, width], or [batch, width] if pooled."""
    outputs = {}
    for name, tensor in tensors.items():
        positions = list(text.wanted) if name == "logits" else slice(len(text.token_ids))
        rows = tensor[row, positions] if tensor.ndim == 3 else tensor[row, None]
        outputs[name] = rows.float().numpy().copy()
    return outputs
