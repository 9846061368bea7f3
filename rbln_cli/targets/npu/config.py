"""Reads rbln_config.json as plain JSON. The vendor's loader forgets `npu` and `num_devices`."""

from collections.abc import Iterator
from typing import Any

Config = dict[str, Any]
PAIRED = "CLIPModel"  # no class of the vendor's: a root of ours over two folders of theirs
TOWER_SWITCHES = ("interpolate_pos_encoding", "output_hidden_states", "output_attentions")


def header(architecture: str, dtype: str) -> Config:
    return {"cls_name": f"RBLN{architecture}Config", "dtype": dtype, "_compile_cfgs": []}


def nest(by_folder: dict[str, Config]) -> Config:
    """Puts each folder's entries under its name in its parent's."""
    root: Config = {}
    for folder, own in by_folder.items():
        place = root
        for name in filter(None, folder.split("/")):
            place = place.setdefault(name, {})
        place |= own
    return root


def modules(config: Config, folder: str = "") -> Iterator[tuple[str, Config]]:
    """The config and those nested in it, each with its folder."""
    yield folder, config
    for name, value in config.items():
        if isinstance(value, dict) and "cls_name" in value:
            yield from modules(value, f"{folder}/{name}".lstrip("/"))


def loadable(config: Config) -> dict[str, Config]:
    """The folders that the vendor loads, each with its submodules."""
    found = dict(modules(config))
    del found[""]
    return found if architecture(config) == PAIRED else {"": config}


def decoder_of(config: Config) -> tuple[str, Config] | None:
    return next((found for found in modules(config) if "cache_impl" in found[1]), None)


def architecture(config: Config) -> str:
    return config["cls_name"].removeprefix("RBLN").removesuffix("Config")


def graph_names(module: Config) -> list[str]:
    return [graph["compiled_model_name"] for graph in module["_compile_cfgs"]]


def inputs(graph: Config) -> dict[str, list[int]]:
    """Each input's shape; of a graph with buckets, in the longest."""
    info = graph["input_info"]
    bucketed = info and isinstance(info[0][0], list)
    return {name: shape for name, shape, _ in (info[-1] if bucketed else info)}


def num_devices(module: Config) -> int:
    return max((graph.get("num_devices") or 1 for graph in module["_compile_cfgs"]), default=1)


def npu_name(config: Config) -> str | None:
    graphs = (graph for _, module in modules(config) for graph in module["_compile_cfgs"])
    return next((graph["npu"] for graph in graphs if graph.get("npu")), None)


def adapters(decoder: Config) -> list[Config]:
    return (decoder.get("lora_config") or {}).get("adapters", [])
