"""What each target has on this machine, and what it lacks. Nothing heavy is imported."""

import subprocess
from contextlib import suppress
from importlib import util
from pathlib import Path
from typing import Any

from rbln_cli import platform
from rbln_cli.errors import RblnError
from rbln_cli.targets.npu import sdk
from rbln_cli.units import format_bytes

State = dict[str, Any]


def diagnose() -> dict[str, State]:
    states = {"cpu": _cpu(), "cuda": _cuda(), "npu": _npu()}
    return {name: {"ready": not state["missing"], **state} for name, state in states.items()}


def _cpu() -> State:
    state: State = {
        "processor": platform.processor_name(),
        "threads": platform.default_threads(),
        "memory": format_bytes(platform.memory_bytes()),
        "missing": [],
    }
    try:
        from rbln_cli.targets.cpu import _native, isa

        name, warnings = isa.choose_isa()
        state |= {"supported_isas": _native.supported_isas(), "isa": name, "warnings": warnings}
    except ImportError as error:
        state["missing"].append(f"The kernels do not load ({error}); install rbln-cli again.")
    except RblnError as error:
        state["missing"].append(str(error))
    return state


def _cuda() -> State:
    """Asks the driver's own tool, since importing torch takes seconds."""
    gpus, missing = [], []
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        gpus = subprocess.check_output(command, text=True, timeout=10).splitlines()
    if not gpus:
        missing.append("No GPU is visible. A compile needs none, and --device cpu runs the result.")
    spec = util.find_spec("torch")
    if not (spec and spec.origin and any(Path(spec.origin).parent.glob("lib/*torch_cuda*"))):
        missing.append("This torch is built without CUDA; see https://pytorch.org/get-started.")
    versions = {name: sdk.installed(name) for name in ("torch", "triton")}
    return {"gpus": gpus, **versions, "missing": missing}


def _npu() -> State:
    absent, devices = sdk.missing(), sdk.devices()
    missing = [f"It needs {' and '.join(absent)}. Install with:\n{sdk.INSTALL}"] if absent else []
    if not devices:
        missing.append("No device is visible. To compile without one, name it: --set npu=RBLN-CA22")
    versions = {name: sdk.installed(name) for name in ("optimum_rbln", "rebel_compiler")}
    return versions | {"devices": devices, "missing": missing}
