"""What everything that calls the vendor's runtimes has in common."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from rbln_cli.artifact.lora import Lora
from rbln_cli.errors import RequestError
from rbln_cli.targets.npu import sdk
from rbln_cli.targets.npu.families import NpuFamily, npu_family

Tensors = dict[str, torch.Tensor]
VendorModel = Any  # a loaded model of optimum-rbln, which need not be installed
int16 = partial(torch.tensor, dtype=torch.int16)
int32 = partial(torch.tensor, dtype=torch.int32)


class NpuDevice:
    files: object  # the folder that the vendor loaded, kept for as long as it may be read

    def describe(self) -> dict[str, Any]:
        return {"npu": ", ".join(sorted(set(sdk.devices())))}

    def measure_bandwidth(self) -> None:
        return None


@torch.inference_mode()
def call(runtime: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return runtime(*args, **kwargs)
    except RuntimeError as error:  # a timeout, or a device that has gone
        raise RequestError(f"the NPU failed: {error}; check it with rbln-smi") from None


def family_of(model: VendorModel) -> NpuFamily:
    return npu_family(type(model).__name__.removeprefix("RBLN"))


def submodule(model: VendorModel, folder: str) -> VendorModel:
    """The vendor's attributes of these names are sometimes wrappers, and sometimes absent."""
    for name in filter(None, folder.split("/")):
        model = model.rbln_submodules[model.rbln_config.submodules.index(name)]
    return model


def adapter_id(model: VendorModel, lora: Lora | None) -> int:
    """0 is the weights as they were compiled, with any merged adapter."""
    if not (lora and model.rbln_config.use_lora):
        return 0
    entries = model.rbln_config.lora_config.adapters
    return next((entry.lora_int_id for entry in entries if entry.lora_name == lora.name), 0)


def numbered(name: str, layers: Sequence[torch.Tensor] | None) -> Tensors:
    return {f"{name}.{index}": layer for index, layer in enumerate(layers or ())}
