"""What each target has on this machine, and what it lacks. Nothing heavy is imported."""

from pathlib import Path
from typing import Any

from rbln_cli import machine
from rbln_cli.errors import RblnError
from rbln_cli.targets.npu import sdk
from rbln_cli.units import format_bytes

State = dict[str, Any]


def diagnose() -> dict[str, State]:
    states = {"cpu": _cpu(), "cuda": _cuda(), "npu": _npu()}
    return {name: {"ready": not state["missing"], **state} for name, state in states.items()}


def _cpu() -> State:
    state: State = {"processor": machine.processor_name(), "threads": machine.default_threads()}
    state |= {"memory": format_bytes(machine.memory_bytes()), "missing": []}
    try:
        from rbln_cli.targets.cpu import _native, executor

        state |= {"supported_isas": _native.supported_isas(), "isa": executor.chosen_isa()}
    except ImportError as fault:
        state["missing"].append(f"The kernels do not load ({fault}); install rbln-cli again.")
    except RblnError as fault:
        state["missing"].append(str(fault))
    return state


def _cuda() -> State:
    cards = Path("/proc/driver/nvidia/gpus").glob("*/information")
    gpus = [card.read_text().partition("\n")[0].removeprefix("Model:").strip() for card in cards]
    missing = ["This release cannot compile for cuda; --target cpu runs the same recipes."]
    return {"gpus": gpus, "torch": sdk.installed("torch"), "missing": missing}


def _npu() -> State:
    absent, devices = sdk.missing(), sdk.devices()
    missing = [f"It needs {' and '.join(absent)}. Install with:\n{sdk.INSTALL}"] if absent else []
    if not devices:
        missing.append("No device is visible. To compile without one, name it: --set npu=RBLN-CA22")
    versions = {
        name.replace("-", "_"): sdk.installed(name) for name in ("optimum-rbln", "rebel-compiler")
    }
    return versions | {"devices": devices, "missing": missing}
