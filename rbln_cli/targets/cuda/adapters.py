"""Per-row adapters. Those in use are stacked by rank, so that a linear takes two small products
for all of them, and a row keeps only its own adapter's ranks in between."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rbln_cli.artifact import packing
from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.tensors import to_float32
from rbln_cli.graph import Op

KEPT_ADAPTERS = 8  # unless one step needs more
NO_ADAPTER = -1


class Stack(NamedTuple):
    down: Tensor  # [ranks, inputs]
    up: Tensor  # [outputs, ranks], scaled
    owners: Tensor  # [ranks]: each one's adapter

    def update(self, x: Tensor, numbers: Tensor) -> Tensor:
        """`numbers` is [rows, 1]: each row's adapter."""
        return torch.where(numbers == self.owners, x @ self.down.T, 0) @ self.up.T


class Bank:
    def __init__(self, loras: Iterable[Lora], device: torch.device) -> None:
        self.loras, self._device = list(loras), device
        self._stacks: dict[tuple[str, ...], Stack | None] = {}

    def holding(self, needed: Collection[Lora]) -> "Bank":
        """This bank if it has them all, or else a new one."""
        if all(lora in self.loras for lora in needed):
            return self
        loras = list(dict.fromkeys([*needed, *self.loras]))
        return Bank(loras[: max(len(needed), KEPT_ADAPTERS)], self._device)

    def number(self, lora: Lora | None) -> int:
        return self.loras.index(lora) if lora else NO_ADAPTER

    def stack(self, op: Op, outputs: int) -> Stack | None:
        if (key := tuple(op.parts)) not in self._stacks:
            self._stacks[key] = self._stacked(op, outputs)
        return self._stacks[key]

    def _stacked(self, op: Op, outputs: int) -> Stack | None:
        downs, ups, owners = [], [], []
        starts = packing.part_starts(list(op.parts.values()))
        for number, lora in enumerate(self.loras):
            for index, name in enumerate(op.parts):
                if update := lora.updates.get(name):
                    up = np.zeros((outputs, len(update.down)), np.float32)
                    own = up[index::2] if op.attributes.get("gated") else up[starts[index] :]
                    own[: len(update.up)] = to_float32(update.up) * update.scale
                    downs.append(to_float32(update.down))
                    ups.append(up)
                    owners += [number] * len(update.down)
        if not owners:
            return None
        arrays = (np.concatenate(downs), np.concatenate(ups, 1), np.array(owners, np.int32))
        return Stack(*(torch.from_numpy(array).to(self._device) for array in arrays))
