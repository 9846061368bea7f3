"""Chooses the torch device, and the backend that computes on it."""

import os
import shutil
from collections.abc import Sequence
from importlib import util

import torch

from rbln_cli import platform
from rbln_cli.errors import RblnError
from rbln_cli.targets.cuda.torch_backend import TorchBackend


def find_device(option: str | Sequence[int] | None) -> torch.device:
    name = [option] if isinstance(option, int) else option
    if not isinstance(name, str | None):
        if len(name) != 1:
            raise RblnError(f"target cuda runs on one device, and device is {list(name)}; name one")
        name = f"cuda:{name[0]}"
    try:
        device = torch.device(name or "cuda")
        if device.type != "cuda":
            torch.zeros(1, device=device).item()  # fails if the device cannot compute
            return device
    except (AssertionError, ImportError, RuntimeError):
        raise RblnError(
            f"torch has no device '{name}' here; name one such as cuda:0 or cpu"
        ) from None
    if not (count := torch.cuda.device_count()):
        cause = "no GPU is visible here"
        if not torch.version.cuda:
            cause = f"torch {torch.__version__} is built without CUDA"
        raise RblnError(
            f"this artifact is for target cuda, and {cause}; see `rbln doctor`, compile with "
            "--target cpu, or try it slowly with --device cpu"
        )
    if (device.index or 0) >= count:
        raise RblnError(f"there is no {device}; the GPUs here are 0 to {count - 1}")
    return torch.device("cuda", device.index or 0)


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return platform.memory_bytes()
    torch.cuda.empty_cache()  # releases what a closed model left in torch's allocator
    return torch.cuda.mem_get_info(device)[0]


def choose_backend(device: torch.device, fp8_cache: bool) -> TorchBackend:
    """Triton builds its launchers with a C compiler, and needs Ampere for bfloat16, Ada for fp8."""
    if device.type != "cuda" or os.environ.get("RBLN_CUDA_KERNELS") == "torch":
        return TorchBackend()
    has_compiler = shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")
    new_enough = torch.cuda.get_device_capability(device) >= ((8, 9) if fp8_cache else (8, 0))
    if not (util.find_spec("triton") and has_compiler and new_enough):
        return TorchBackend()
    from rbln_cli.targets.cuda.triton_backend import TritonBackend

    return TritonBackend()
