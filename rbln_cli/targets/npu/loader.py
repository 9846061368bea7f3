"""Loads an artifact into the vendor's runtime, on the devices asked for."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rbln_cli.artifact import lora
from rbln_cli.artifact.manifest import VENDOR_CONFIG
from rbln_cli.artifact.reader import Artifact
from rbln_cli.engine.protocols import Device
from rbln_cli.errors import RblnError, suggest
from rbln_cli.targets import RuntimeOptions
from rbln_cli.targets.npu import config as vendor
from rbln_cli.targets.npu import sdk
from rbln_cli.targets.npu.encoder import NpuEncoder
from rbln_cli.targets.npu.runner import NpuRunner
from rbln_cli.targets.npu.runtime import VendorRuntime
from rbln_cli.targets.npu.seq2seq import NpuSeq2Seq


def open_runner(artifact: Artifact, options: RuntimeOptions) -> Device:
    config, manifest = artifact.json(VENDOR_CONFIG), artifact.manifest
    loadable = vendor.loadable(config).items()
    kinds = {folder: sdk.vendor_class(vendor.architecture(own)) for folder, own in loadable}
    placed = _runtime_options(config, options.over_recipe(manifest.recipe))
    view = TemporaryDirectory(prefix="rbln-")
    _mirror(artifact, Path(view.name))
    try:
        loaded = {
            folder: kind.from_pretrained(
                Path(view.name, folder),
                export=False,
                rbln_config=placed[folder] if folder else placed,
            )
            for folder, kind in kinds.items()
        }
    except (OSError, RuntimeError, ValueError) as error:
        raise RblnError(f"optimum-rbln cannot load {artifact.path}: {str(error).strip()}") from None
    if manifest.decoder is None:
        return NpuEncoder(loaded, manifest, view)
    if manifest.text:
        return NpuSeq2Seq(loaded[""], manifest.text.batch_size, view)
    return NpuRunner(VendorRuntime(loaded[""], manifest, view), manifest.decoder)


def _mirror(artifact: Artifact, view: Path) -> None:
    """The vendor's loader wants each adapter's folder again, though the weights are in the graphs.
    It gets a folder of links to the artifact, whose configs point at empty stand-ins."""
    (view / "adapter").mkdir()
    (view / "adapter" / lora.CONFIG).write_text("{}")
    for name in artifact.manifest.files:
        (view / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".pth"):
            _check_tensors_only(artifact, name)
        if Path(name).name != VENDOR_CONFIG:
            (view / name).symlink_to((artifact.path / name).absolute())
            continue
        config = artifact.json(name)
        for _, module in vendor.modules(config):
            for entry in vendor.adapters(module):
                entry["lora_path"] = str(view / "adapter")
        (view / name).write_text(json.dumps(config))


def _check_tensors_only(artifact: Artifact, name: str) -> None:
    """The vendor unpickles these without restriction."""
    import torch

    try:
        torch.load(artifact.path / name, "cpu", weights_only=True)
    except Exception:  # torch.load raises whatever its parsers do
        raise artifact.damaged(name, "it holds more than tensors, and could run code") from None


def _runtime_options(config: vendor.Config, options: RuntimeOptions) -> dict[str, Any]:
    """Each module takes the first devices of `device` that it needs, unless `device_map` names
    it, or one of its graphs."""
    modules, present = dict(vendor.modules(config)), sdk.devices()
    if not present:
        raise RblnError("no NPU is visible here; check `rbln doctor`, or compile with --target cpu")
    widest = max(map(vendor.num_devices, modules.values()))
    default = [int(id) for id in options.device or range(widest)]
    if len(set(default)) != widest or len(default) != widest:
        raise RblnError(f"this artifact was compiled for {widest} devices, and device is {default}")
    asked = options.device_map or {}
    names = {n for f, m in modules.items() for g in vendor.graph_names(m) for n in _names(f, g)}
    for name in asked.keys() - names:
        raise RblnError(f"device_map names no graph or module '{name}'; {suggest(name, names)}")

    found: dict[str, Any] = {}
    for folder, module in modules.items():
        if not vendor.graph_names(module):
            continue
        width, placed = vendor.num_devices(module), {}
        for graph in vendor.graph_names(module):
            ids = next(
                (list(asked[n]) for n in _names(folder, graph) if n in asked), default[:width]
            )
            _check_devices(
                f"{folder}/{graph}".lstrip("/"), ids, width, present, vendor.npu_name(config)
            )
            placed[graph] = ids if width > 1 else ids[0]
        # A root's device_map would be shared with its submodules', and overwritten by them.
        own: dict[str, Any] = (
            {"device_map": placed} if len(placed) > 1 else {"device": next(iter(placed.values()))}
        )
        own |= {"activate_profiler": options.activate_profiler, "timeout": options.timeout}
        own = {key: value for key, value in own.items() if value is not None}
        found[folder] = own
    return vendor.nest(found)


def _names(folder: str, graph: str) -> list[str]:
    """What `device_map` may call a graph, the most exact first."""
    return [f"{folder}/{graph}", graph, folder, folder.rpartition("/")[2]] if folder else [graph]


def _check_devices(
    graph: str, ids: list[int], width: int, present: list[str], npu: str | None
) -> None:
    if len(set(ids)) != width or len(ids) != width:
        raise RblnError(f"{graph} was compiled for {width} devices, and is given {ids}")
    for id in ids:
        if not 0 <= id < len(present):
            raise RblnError(
                f"{graph} needs device {id}, and the devices here are 0 to {len(present) - 1}; "
                "choose others with --device, or compile with a lower num_devices"
            )
        if npu and present[id][:8] != npu[:8]:  # the last digit is a board's revision
            raise RblnError(
                f"this artifact was compiled for {npu}, and device {id} is {present[id]}; compile "
                f"it again with --set npu={present[id]}"
            )
