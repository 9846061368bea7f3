"""A checkpoint's tensors with LoRA adapters added in, each as it is read."""

from collections.abc import Iterator, Mapping, Sequence

from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.tensors import Array, to_float32


class FusedTensors(Mapping[str, Array]):
    def __init__(self, tensors: Mapping[str, Array], loras: Sequence[Lora]) -> None:
        self._tensors, self._loras = tensors, loras

    def __getitem__(self, name: str) -> Array:
        tensor = self._tensors[name]
        for lora in self._loras:
            if update := lora.updates.get(name.removesuffix(".weight")):
                product = (update.scale * to_float32(update.up)) @ to_float32(update.down)
                tensor = to_float32(tensor) + product.reshape(tensor.shape)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
