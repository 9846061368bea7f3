"""A table too large for the device. It stays mapped on the host, which reads each step's rows."""

import numpy as np
import torch

from rbln_cli.artifact.packing import GROUP
from rbln_cli.artifact.reader import Artifact
from rbln_cli.artifact.tensors import to_float32
from rbln_cli.graph import Graph, Op, Value
from rbln_cli.targets.cuda.weights import Weights


def check_lookups(artifact: Artifact, graphs: dict[str, dict[str, Graph]]) -> None:
    """The host knows only a decoder's token ids, and each of those must have a row."""
    decoder = artifact.manifest.decoder
    for role, by_name in graphs.items():
        module = artifact.manifest.modules[role]
        for name, graph in by_name.items():
            for op in (op for op in graph.ops if op.kind == "lookup"):
                shape = artifact.weights(module)[op.tensors["table"]].shape
                if not (
                    decoder
                    and role == "decoder"
                    and op.inputs["ids"] == graph.inputs["input_ids"]
                    and shape[1:] == (graph.values[op.out].width,)
                    and shape[0] >= max(decoder.vocab_size, int(op.attributes["default_id"]) + 1)
                ):
                    cause = "a lookup's table does not fit the token ids"
                    raise artifact.damaged(module.path(f"{name}.json"), cause)


class HostTable:
    """`rows` is on the device and never moves, so that a CUDA graph can read it."""

    def __init__(self, op: Op, output: Value, weights: Weights) -> None:
        self._table = weights.arrays[op.tensors["table"]]
        self._scales = weights.arrays.get(op.tensors.get("scales", ""))
        self._scale = float(op.attributes["scale"])
        self._default_id = int(op.attributes["default_id"])
        pinned = weights.device.type == "cuda"
        self._on_host = torch.zeros(output.rows, output.width, pin_memory=pinned)
        self.rows = torch.zeros_like(self._on_host, device=weights.device)

    def fetch(self, token_ids: list[int]) -> None:
        """Queues the copy of these tokens' rows, without waiting for the device."""
        ids = [self._default_id if token < 0 else token for token in token_ids]
        found = to_float32(self._table[ids])
        if self._scales is not None:
            found *= self._scales[ids].repeat(GROUP, axis=1)[:, : found.shape[1]]
        staged = self._on_host[: len(ids)]
        np.multiply(found, self._scale, out=staged.numpy())
        self.rows[: len(ids)].copy_(staged, non_blocking=True)
