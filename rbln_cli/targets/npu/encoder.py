"""Runs the tasks that read whole texts and images on an NPU."""

from collections.abc import Sequence
from typing import Any

from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.manifest import Manifest
from rbln_cli.engine.job import Outputs
from rbln_cli.errors import RequestError
from rbln_cli.prompt.record import TextInput, Tile
from rbln_cli.targets.npu import text_encoders, towers
from rbln_cli.targets.npu.device import Npu, call, submodule


class NpuEncoder(Npu):
    def __init__(self, loaded: dict[str, Any], manifest: Manifest, files: object) -> None:
        """`loaded` has the vendor's models by folder. `files` is kept alive for their sake."""
        self._files = files
        modules = {role: _find(loaded, module.folder) for role, module in manifest.modules.items()}
        self._tower = modules.get("vision")
        if text := modules.get("text"):
            self._reader = text_encoders.reader_for(text, loaded.get(""), manifest)

    def encode_image(self, tile: Tile, lora: Lora | None) -> Outputs:
        return call(towers.encode_image, self._tower, tile)

    def encode_texts(self, text_inputs: Sequence[TextInput], lora: Lora | None) -> list[Outputs]:
        for text_input in text_inputs:
            self._check(text_input)
        size, found = self._reader.batch_size, dict[int, Outputs]()
        # Texts of like length share a batch, so that it can take a short bucket.
        order = sorted(range(len(text_inputs)), key=lambda index: len(text_inputs[index].token_ids))
        for batch in (order[start : start + size] for start in range(0, len(order), size)):
            results = call(self._reader.encode_texts, [text_inputs[index] for index in batch], lora)
            for index, tensors in zip(batch, results, strict=True):
                found[index] = {name: rows.float().numpy().copy() for name, rows in tensors.items()}
        return [found[index] for index in range(len(text_inputs))]

    def _check(self, text_input: TextInput) -> None:
        for name, default in text_encoders.defaults(text_input).items():
            if getattr(text_input, name) not in (None, default) and name not in self._reader.inputs:
                way_out = "use --target cpu"
                if self._reader.chooses_inputs:
                    way_out = "list it in the recipe's model_input_names, and compile again"
                raise RequestError(f"this artifact has no input {name}; {way_out}")


def _find(loaded: dict[str, Any], folder: str) -> Any:
    return loaded[folder] if folder in loaded else submodule(loaded[""], folder)
