"""LoRA adapters that differ from row to row.

The adapters in use are stacked along the rank, so a linear takes two small products for all of
them. Between the two, each row is masked to the ranks of its own adapter.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rbln_cli.artifact import packing
from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.tensors import to_float32
from rbln_cli.graph import Op

MAX_KEPT_ADAPTERS = 8  # unless one step needs more
NO_ADAPTER = -1


class StackedLora(NamedTuple):
    """All the adapters' weights for one linear."""

    down: Tensor  # [ranks, inputs]
    up: Tensor  # [outputs, ranks], times each adapter's scale
    adapter_ids: Tensor  # [ranks]

    def apply(self, x: Tensor, row_adapter_ids: Tensor) -> Tensor:
        return torch.where(row_adapter_ids == self.adapter_ids, x @ self.down.T, 0) @ self.up.T


class AdapterSet:
    """The adapters on the device. A set never changes, because CUDA graphs point into it."""

    def __init__(self, loras: list[Lora], device: torch.device) -> None:
        self._loras = loras
        self._device = device
        self._stacked: dict[tuple[str, ...], StackedLora | None] = {}

    def including(self, needed: list[Lora]) -> "AdapterSet":
        """This set if it has all that are needed, or else a new one."""
        if all(lora in self._loras for lora in needed):
            return self
        loras = list(dict.fromkeys([*needed, *self._loras]))
        return AdapterSet(loras[: max(len(needed), MAX_KEPT_ADAPTERS)], self._device)

    def id_of(self, lora: Lora | None) -> int:
        return self._loras.index(lora) if lora else NO_ADAPTER

    def stacked(self, op: Op, outputs: int) -> StackedLora | None:
        """None if no adapter updates this linear."""
        key = tuple(op.parts)
        if key not in self._stacked:
            self._stacked[key] = self._stack(op, outputs)
        return self._stacked[key]

    def _stack(self, op: Op, outputs: int) -> StackedLora | None:
        downs, ups, adapter_ids = [], [], []
        starts = packing.part_starts(list(op.parts.values()))
        for adapter_id, lora in enumerate(self._loras):
            for part, name in enumerate(op.parts):
                if update := lora.updates.get(name):
                    rank = len(update.down)
                    up = np.zeros((outputs, rank), np.float32)
                    part_rows = up[part::2] if op.attributes.get("gated") else up[starts[part] :]
                    part_rows[: len(update.up)] = to_float32(update.up) * update.scale
                    downs.append(to_float32(update.down))
                    ups.append(up)
                    adapter_ids += [adapter_id] * rank
        if not adapter_ids:
            return None
        arrays = (np.concatenate(downs), np.concatenate(ups, 1), np.array(adapter_ids, np.int32))
        return StackedLora(*(torch.from_numpy(array).to(self._device) for array in arrays))
