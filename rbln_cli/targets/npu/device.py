"""What everything that calls the vendor's runtimes has in common."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rbln_cli.artifact.lora import Lora
from rbln_cli.errors import RequestError
from rbln_cli.targets.npu import sdk

Tensors = dict[str, torch.Tensor]


class Npu:
    def describe(self) -> dict[str, Any]:
        return {"npu": ", ".join(sorted(set(sdk.devices())))}

    def measure_bandwidth(self) -> None:
        return None


@torch.inference_mode()
def call(runtime: Callable[..., Any], *positional: Any, **named: Any) -> Any:
    try:
        return runtime(*positional, **named)
    except RuntimeError as error:  # a timeout, or a device that has gone
        raise RequestError(f"the NPU failed: {error}; check it with rbln-smi") from None


def adapter_id(options: Any, lora: Lora | None) -> int:
    """0 is the weights as they were compiled, with any merged adapter."""
    adapters = options.lora_config.adapters if lora and options.use_lora else ()
    return next((own.lora_int_id for own in adapters if lora and own.lora_name == lora.name), 0)


def numbered(kind: str, layers: Sequence[torch.Tensor] | None) -> Tensors:
    return {f"{kind}.{index}": layer for index, layer in enumerate(layers or ())}


def shared_length(held: Sequence[int], wanted: Sequence[int]) -> int:
    """How many tokens a cache need not read again."""
    pairs = enumerate(zip(held, wanted, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(held), len(wanted)))


def submodule(model: Any, folder: str) -> Any:
    """The vendor's attributes of these names are sometimes wrappers, and sometimes absent."""
    for name in filter(None, folder.split("/")):
        model = model.rbln_submodules[model.rbln_config.submodules.index(name)]
    return model
