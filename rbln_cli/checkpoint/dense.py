"""Gathers the tensors of an embedder's Dense steps, each of which has its own file."""

from collections.abc import Iterator, Sequence

from rbln_cli.artifact.manifest import Dense
from rbln_cli.artifact.tensors import Planned, is_float, serialize, to_float32
from rbln_cli.checkpoint.files import read_tensors
from rbln_cli.checkpoint.source import Source
from rbln_cli.errors import RecipeError

_FILES = ("model.safetensors", "pytorch_model.bin")


def dense_file(source: Source, steps: Sequence[Dense]) -> Iterator[bytes | memoryview]:
    """The content of the artifact's `DENSE`."""
    tensors = {}
    for step in steps:
        file = next(filter(source.has, (f"{step.folder}/{name}" for name in _FILES)), None)
        if file is None:
            raise RecipeError(f"{source.name} lacks {step.folder}/{_FILES[0]}; download it again")
        stored = read_tensors(source.path / file)
        shapes = {name: tensor.shape for name, tensor in stored.items()}
        if shapes != step.shapes() or not all(map(is_float, stored.values())):
            raise RecipeError(
                f"{source.path / file} has {shapes}, and the config.json beside it calls for "
                f"floats of {step.shapes()}; save the model again"
            )
        for name, tensor in stored.items():
            tensors[f"{step.folder}.{name}"] = Planned.of(to_float32(tensor))
    return serialize(tensors)
