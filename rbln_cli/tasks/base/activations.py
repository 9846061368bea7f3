"""The activations that a task applies after its graphs, under the manifest's names."""

import math
from collections.abc import Callable

import numpy as np

from rbln_cli.artifact.manifest import Activation
from rbln_cli.engine.job import Floats

_erf = np.vectorize(math.erf, [np.float32])


def softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def sigmoid(x: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS: dict[Activation, Callable[[Floats], Floats]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + _erf(x / 2**0.5)) / 2,
    "silu": lambda x: x * sigmoid(x),
    "softmax": softmax,
}
