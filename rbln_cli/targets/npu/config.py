"""Reads rbln_config.json as plain JSON. The vendor's loader forgets `npu` and `num_devices`."""

from collections.abc import Iterator
from typing import Any

from rbln_cli.targets.npu.families import npu_family

Config = dict[str, Any]
TOWER_SWITCHES = ("interpolate_pos_encoding", "output_hidden_states", "output_attentions")


def submodules(config: Config) -> dict[str, Config]:
    sections = {name: value for name, value in config.items() if isinstance(value, dict)}
    return {name: section for name, section in sections.items() if "cls_name" in section}


def modules(config: Config, folder: str = "") -> Iterator[tuple[str, Config]]:
    """The config and all that are nested in it, each with its folder."""
    yield folder, config
    for name, submodule in submodules(config).items():
        yield from modules(submodule, f"{folder}/{name}".lstrip("/"))


def loadable(config: Config) -> dict[str, Config]:
    """The folders that the vendor loads, each with its submodules."""
    return submodules(config) if npu_family(architecture(config)).separate else {"": config}


def language_model(config: Config) -> Config:
    """The module with a prefill graph and a KV cache. It is empty if there is none."""
    return next((module for _, module in modules(config) if "cache_impl" in module), {})


def architecture(config: Config) -> str:
    return config["cls_name"].removeprefix("RBLN").removesuffix("Config")


def graph_names(module: Config) -> list[str]:
    return [graph["compiled_model_name"] for graph in module["_compile_cfgs"]]


def input_shapes(graph: Config) -> dict[str, list[int]]:
    """A graph with buckets gives those of its longest."""
    inputs = graph["input_info"]
    if inputs and isinstance(inputs[0][0], list):
        inputs = inputs[-1]
    return {name: shape for name, shape, _ in inputs}


def num_devices(module: Config) -> int:
    return max((graph.get("num_devices") or 1 for graph in module["_compile_cfgs"]), default=1)


def npu_name(config: Config) -> str | None:
    graphs = (graph for _, module in modules(config) for graph in module["_compile_cfgs"])
    return next((graph["npu"] for graph in graphs if graph.get("npu")), None)


def adapters(module: Config) -> list[Config]:
    return (module.get("lora_config") or {}).get("adapters", [])


def weight_format(module: Config) -> Any:
    return (module.get("quantization") or {}).get("weights") or module.get("dtype")


def image_chunk_sizes(module: Config) -> list[int]:
    """Gemma 3 has one, and Gemma 4 a list."""
    sizes = module.get("image_prefill_chunk_size") or []
    return sorted(sizes) if isinstance(sizes, list) else [sizes]


def max_blocks(module: Config) -> int:
    """The blocks that a full batch of the longest sequences uses."""
    return module["batch_size"] * (module["max_seq_len"] // module["kvcache_block_size"])


def min_blocks(module: Config) -> int:
    if module["attn_impl"] == "eager":
        return module["batch_size"]
    partitions = module["max_seq_len"] // module["kvcache_block_size"]
    return min(max_blocks(module), max(partitions, module["batch_size"]) + 1)
