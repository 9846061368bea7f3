"""Reads rbln_config.json as plain JSON. The vendor's loader forgets `npu` and `num_devices`."""

from collections.abc import Iterator
from typing import Any

Config = dict[str, Any]


def modules(config: Config, folder: str = "") -> Iterator[tuple[str, Config]]:
    """The config and those nested in it, each with its folder."""
    yield folder, config
    for name, value in config.items():
        if isinstance(value, dict) and "cls_name" in value:
            yield from modules(value, f"{folder}/{name}".lstrip("/"))


def decoder_of(config: Config) -> tuple[str, Config] | None:
    return next((found for found in modules(config) if "cache_impl" in found[1]), None)


def architecture(config: Config) -> str:
    return config["cls_name"].removeprefix("RBLN").removesuffix("Config")


def graph_names(module: Config) -> list[str]:
    return [graph["compiled_model_name"] for graph in module["_compile_cfgs"]]


def num_devices(module: Config) -> int:
    return max((graph.get("num_devices") or 1 for graph in module["_compile_cfgs"]), default=1)


def npu_name(config: Config) -> str | None:
    graphs = (graph for _, module in modules(config) for graph in module["_compile_cfgs"])
    return next((graph["npu"] for graph in graphs if graph.get("npu")), None)


def adapters(decoder: Config) -> list[Config]:
    return (decoder.get("lora_config") or {}).get("adapters", [])
