"""An embedder's Dense steps. They run on the host, since they take one vector for each text."""

from collections.abc import Sequence

import numpy as np

from rbln_cli.artifact.manifest import DENSE, Dense
from rbln_cli.artifact.reader import Artifact
from rbln_cli.engine.job import Floats
from rbln_cli.tasks.base.activations import ACTIVATIONS


class DenseSteps:
    def __init__(self, artifact: Artifact, steps: Sequence[Dense]) -> None:
        stored = artifact.tensors(DENSE)
        self._steps: list[tuple[Dense, dict[str, Floats]]] = []
        width = artifact.manifest.text.hidden_size if artifact.manifest.text else None
        for step in steps:
            names = (name for name in step.shapes() if f"{step.folder}.{name}" in stored)
            tensors = {name: stored[f"{step.folder}.{name}"] for name in names}
            shapes = {name: t.shape for name, t in tensors.items() if t.dtype == np.float32}
            if shapes != step.shapes() or step.in_features != width:
                raise artifact.damaged(DENSE, "it does not match the manifest")
            self._steps.append((step, tensors))
            width = step.out_features

    def __call__(self, vectors: Floats) -> Floats:
        for step, tensors in self._steps:
            result = _linear(vectors, tensors["linear.weight"]) + tensors.get("linear.bias", 0)
            result = ACTIVATIONS[step.activation](result)
            if "residual.weight" in tensors:
                vectors = _linear(vectors, tensors["residual.weight"])
            vectors = result + vectors if step.residual else result
        return vectors


def _linear(vectors: Floats, weight: Floats) -> Floats:
    """A matrix product would round by the batch's size, and wake BLAS's threads. So would a later
    sum along rows that are not contiguous."""
    return np.ascontiguousarray(np.vecdot(weight[:, None], np.ascontiguousarray(vectors)).T)
