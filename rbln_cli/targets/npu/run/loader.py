"""Loads an artifact into the vendor's runtime, on the devices asked for."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from rbln_cli.artifact import lora
from rbln_cli.artifact.manifest import VENDOR_CONFIG, Manifest
from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import RblnError, suggest
from rbln_cli.recipe import RUNTIME_KEYS
from rbln_cli.targets import RuntimeOptions
from rbln_cli.targets.npu import config as vendor
from rbln_cli.targets.npu import sdk
from rbln_cli.targets.npu.run.decoder import VendorDecoder
from rbln_cli.targets.npu.run.device import NpuDevice, VendorModel
from rbln_cli.targets.npu.run.diffuser import NpuDiffuser
from rbln_cli.targets.npu.run.encoder import NpuEncoder
from rbln_cli.targets.npu.run.runner import NpuRunner
from rbln_cli.targets.npu.run.seq2seq import NpuSeq2Seq


def open_runner(artifact: Artifact, options: RuntimeOptions) -> NpuDevice:
    manifest = artifact.manifest
    config = artifact.json(VENDOR_CONFIG)
    loadable = vendor.loadable(config)
    classes = {folder: sdk.vendor_class(vendor.architecture(m)) for folder, m in loadable.items()}
    by_folder = _runtime_options(config, _over_recipe(options, manifest.recipe))
    links = TemporaryDirectory(prefix="rbln-")
    link_files(artifact, Path(links.name))
    loaded = {}
    try:
        for folder, vendor_class in classes.items():
            loaded[folder] = vendor_class.from_pretrained(
                Path(links.name, folder), export=False, rbln_config=by_folder[folder]
            )
    except (OSError, RuntimeError, ValueError) as error:
        raise RblnError(f"optimum-rbln cannot load {artifact.path}: {str(error).strip()}") from None
    runner = _make_runner(loaded, manifest, config)
    runner.files = links
    return runner


def _make_runner(
    loaded: dict[str, VendorModel], manifest: Manifest, config: vendor.Config
) -> NpuDevice:
    match manifest.runner:
        case "engine":
            assert manifest.decoder
            decoder = VendorDecoder(
                loaded[""], manifest.modules["decoder"].folder, manifest.decoder
            )
            image_chunks = vendor.image_chunk_sizes(vendor.language_model(config))
            return NpuRunner(decoder, manifest.decoder, image_chunks)
        case "diffuser":
            assert manifest.diffusion
            return NpuDiffuser(loaded, manifest.diffusion)
        case "seq2seq":
            assert manifest.text
            return NpuSeq2Seq(loaded[""], manifest.text.batch_size)
        case "encoder":
            return NpuEncoder(loaded, manifest)


def link_files(artifact: Artifact, links: Path) -> None:
    """The vendor's loader wants each adapter's folder again, though the weights are in the graphs.
    So it is given a folder of links to the artifact, whose configs point at an empty adapter."""
    (links / "adapter").mkdir()
    (links / "adapter" / lora.CONFIG).write_text("{}")
    for name in artifact.manifest.files:
        (links / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".pth"):
            _check_tensors_only(artifact, name)
        if Path(name).name != VENDOR_CONFIG:
            (links / name).symlink_to((artifact.path / name).absolute())
            continue
        config = artifact.json(name)
        for entry in vendor.adapters(vendor.language_model(config)):
            entry["lora_path"] = str(links / "adapter")
        (links / name).write_text(json.dumps(config))


def _check_tensors_only(artifact: Artifact, name: str) -> None:
    """The vendor unpickles .pth files without restriction."""
    try:
        torch.load(artifact.path / name, "cpu", weights_only=True)
    except Exception:  # torch.load raises whatever its parsers do
        raise artifact.damaged(name, "it holds more than tensors, and could run code") from None


def _runtime_options(config: vendor.Config, options: RuntimeOptions) -> dict[str, vendor.Config]:
    """The vendor's options by folder, each holding its submodules' too. A module takes the first
    ids of `device` that it needs, unless `device_map` names the module or one of its graphs."""
    modules = dict(vendor.modules(config))
    if not (present := sdk.devices()):
        raise RblnError("no NPU is visible here; check `rbln doctor`, or compile with --target cpu")
    widest = max(map(vendor.num_devices, modules.values()))
    default = [int(id) for id in options.device or range(widest)]
    if len(set(default)) != widest or len(default) != widest:
        raise RblnError(f"this artifact was compiled for {widest} devices, and device is {default}")
    device_map = options.device_map or {}
    graphs = [
        (folder, graph) for folder in modules for graph in vendor.graph_names(modules[folder])
    ]
    known = {name for folder, graph in graphs for name in _graph_aliases(folder, graph)}
    if unknown := device_map.keys() - known:
        name = min(unknown)
        raise RblnError(f"device_map names no graph or module '{name}'; {suggest(name, known)}")

    npu = vendor.npu_name(config)
    shared = {"activate_profiler": options.activate_profiler, "timeout": options.timeout}
    shared = {key: value for key, value in shared.items() if value is not None}
    by_folder: dict[str, vendor.Config] = {}
    for folder, module in modules.items():
        width = vendor.num_devices(module)
        placed = {}
        for graph in vendor.graph_names(module):
            asked = [device_map[n] for n in _graph_aliases(folder, graph) if n in device_map]
            ids = list(asked[0]) if asked else default[:width]
            _check_devices(f"{folder}/{graph}".lstrip("/"), ids, width, present, npu)
            placed[graph] = ids if width > 1 else ids[0]
        by_folder[folder] = {}
        if len(placed) > 1:
            by_folder[folder] = {"device_map": placed, **shared}
        elif placed:  # a root's device_map would be shared with its submodules', and overwritten
            by_folder[folder] = {"device": placed[graph], **shared}
        if folder:
            parent, _, name = folder.rpartition("/")
            by_folder[parent][name] = by_folder[folder]
            if "device_map" in by_folder[parent]:  # a tower inherits it from a decoder at the root
                by_folder[parent]["device_map"] |= placed
    return by_folder


def _graph_aliases(folder: str, graph: str) -> list[str]:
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


def _over_recipe(options: RuntimeOptions, recipe: Mapping[str, Any]) -> RuntimeOptions:
    """Fills in from the recipe the options left out, and puts each lone device id in a list."""
    if isinstance(options.device, str):
        raise RblnError(f"an NPU is named by its id, such as 0 or 0,1; not '{options.device}'")
    stored = {**recipe.get("rbln_config", {}), **recipe}
    missing = {key: stored.get(key) for key in RUNTIME_KEYS if getattr(options, key) is None}
    merged = replace(options, **missing)
    device_map = {name: _id_list(ids) for name, ids in (merged.device_map or {}).items()}
    return replace(merged, device=_id_list(merged.device), device_map=device_map)


def _id_list(ids: Any) -> Any:
    return [ids] if isinstance(ids, int) else ids
