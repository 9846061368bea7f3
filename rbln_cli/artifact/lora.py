"""A LoRA adapter as the engine applies it. `checkpoint/peft.py` reads one from PEFT's files."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from rbln_cli.artifact.chat_format import ChatFormat
from rbln_cli.artifact.manifest import Module
from rbln_cli.artifact.tensors import Array, to_float32
from rbln_cli.graph import Graph

# PEFT's file names, which an artifact uses too. It always stores the first kind of weights.
CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

# The (outputs, inputs) of each linear, by our name for it. None if no output depends on it.
Shapes = Mapping[str, tuple[int, int] | None]


@dataclass(frozen=True)
class Update:
    """Adds scale * up @ down to a weight."""

    down: Array  # [rank, inputs]
    up: Array  # [outputs, rank]
    scale: float

    @property
    def is_finite(self) -> bool:
        parts = (to_float32(self.down), to_float32(self.up), self.scale)
        return all(np.isfinite(part).all() for part in parts)


@dataclass(frozen=True, eq=False)
class Lora:
    updates: dict[str, Update]  # by our name for the layer
    name: str = ""
    chat: ChatFormat | None = None  # the format it was trained with, if that is not the model's
    notes: list[str] = field(default_factory=list)

    @cached_property
    def digests(self) -> dict[str, bytes]:
        """Cache keys. The decoder's covers the tower's updates too, since images feed it."""
        decoder, vision = hashlib.sha256(), hashlib.sha256()
        for name, update in sorted(self.updates.items()):
            header = f"{name} {update.scale} {update.up.dtype} {update.up.shape}".encode()
            content = header + update.down.tobytes() + update.up.tobytes()
            decoder.update(content)
            if name.startswith("vision."):
                vision.update(content)
        return {"decoder": decoder.digest(), "vision": vision.digest()}

    @property
    def rank(self) -> int:
        return max(len(update.down) for update in self.updates.values())

    @property
    def target_modules(self) -> list[str]:
        return sorted({layer.rpartition(".")[2] for layer in self.updates})

    def changes(self, role: str) -> bool:
        return any(name.startswith(f"{role}.") for name in self.updates)


def linear_shapes(graphs: Iterable[Graph], modules: Iterable[Module]) -> Shapes:
    unread = {name: None for module in modules for name in module.unread}
    return unread | {
        name: (width, graph.values[op.inputs["x"]].width)
        for graph in graphs
        for op in graph.ops
        for name, width in op.parts.items()
    }
