"""Chooses the torch device, and the way to compute on it."""

import os
import shutil
from collections.abc import Sequence
from importlib import util

import torch

from rbln_cli import platform
from rbln_cli.errors import RblnError
from rbln_cli.targets.cuda.operands import Backend
from rbln_cli.targets.cuda.plain import Plain


def find_device(asked: str | Sequence[int] | None) -> torch.device:
    ids = [asked] if isinstance(asked, int) else asked
    if not isinstance(ids, str | None):
        if len(ids) != 1:
            raise RblnError(f"target cuda runs on one device, and device is {list(ids)}; name one")
        ids = f"cuda:{ids[0]}"
    try:
        device = torch.device(ids or "cuda")
        if device.type != "cuda":
            torch.zeros(1, device=device).item()
            return device
    except (AssertionError, ImportError, RuntimeError):
        raise RblnError(
            f"torch has no device '{ids}' here; name one such as cuda:0 or cpu"
        ) from None
    if not (count := torch.cuda.device_count()):
        cause = (
            "no GPU is visible here"
            if torch.version.cuda
            else f"torch {torch.__version__} is built without CUDA"
        )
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
    torch.cuda.empty_cache()  # what a closed model left with torch's allocator
    return torch.cuda.mem_get_info(device)[0]


def backend_for(device: torch.device, fp8_cache: bool) -> Backend:
    """Triton builds its launchers with a C compiler, and needs Ampere for bfloat16, Ada for fp8."""
    if device.type != "cuda" or os.environ.get("RBLN_CUDA_KERNELS") == "torch":
        return Plain()
    has_tools = util.find_spec("triton") and any(
        map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))
    )
    if not has_tools or torch.cuda.get_device_capability(device) < (
        (8, 9) if fp8_cache else (8, 0)
    ):
        return Plain()
    from rbln_cli.targets.cuda.fused import Fused

    return Fused()
