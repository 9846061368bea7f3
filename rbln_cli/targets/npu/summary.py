"""`inspect` and `--dry-run` for an NPU. All but the weights' size comes from rbln_config.json."""

import math
from pathlib import Path

from rbln_cli.artifact.manifest import VENDOR_CONFIG, Manifest
from rbln_cli.artifact.summary import Record, describe_adapters, describe_input, describe_modules
from rbln_cli.errors import ArtifactError
from rbln_cli.targets.npu import config as vendor
from rbln_cli.targets.npu.chips import chip_named
from rbln_cli.targets.npu.families import HOST_TENSORS, npu_family, vendor_task
from rbln_cli.units import parse_budget


def summarize(
    path: Path, manifest: Manifest | None, config: vendor.Config, graphs: object = None
) -> Record:
    """A folder that optimum-rbln made has no manifest. Its missing files are listed too."""
    try:
        return _summarize(path, manifest, config)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ArtifactError(
            f"{path / VENDOR_CONFIG} is damaged, or not from optimum-rbln 0.12 ({error!r}); "
            "compile the model again"
        ) from None


def _summarize(path: Path, manifest: Manifest | None, config: vendor.Config) -> Record:
    architecture = vendor.architecture(config)
    language = vendor.language_model(config)
    num_devices = vendor.num_devices(language or config)
    npu = vendor.npu_name(config)
    modules = describe_modules(manifest) if manifest else _vendor_modules(path, config)
    # Only the language model, which is last, is spread over devices. The first holds the rest too.
    *unsplit, split = (module["size_bytes"] for module in modules)
    weights_bytes = sum(unsplit) + split // num_devices
    budget = chip_named(npu).usable_bytes
    if manifest and manifest.decoder and manifest.decoder.memory_budget:
        budget = parse_budget(manifest.decoder.memory_budget, budget)
    free_bytes = (budget - weights_bytes) * num_devices
    cache = _paged_cache(language, free_bytes) if language else _seq2seq_cache(config)
    cache_bytes = _cache_bytes(cache) // num_devices if cache else 0
    return {
        "path": str(path),
        "model": manifest.source.model if manifest else None,
        "revision": manifest.source.revision if manifest else None,
        "architecture": architecture,
        "target": "npu",
        "npu": npu,
        "num_devices": num_devices,
        "task": manifest.task if manifest else vendor_task(architecture),
        "config": config,
        "modules": modules,
        "graphs": [
            {"name": graph["compiled_model_name"], "module": folder or architecture}
            | {"inputs": vendor.input_shapes(graph), "outputs": {}, "num_ops": None}
            for folder, module in vendor.modules(config)
            for graph in module["_compile_cfgs"]
        ],
        "input": describe_input(manifest) if manifest else {},
        "cache": cache,
        "adapters": describe_adapters(manifest) if manifest else _vendor_adapters(language),
        "memory": {
            "weights_bytes": weights_bytes,
            "kv_cache_bytes": cache_bytes,
            "total_bytes": weights_bytes + cache_bytes,
            "budget_bytes": budget,
        },
        "missing": [] if manifest else _missing_files(path, config),
    }


def _cache_bytes(cache: Record) -> int:
    states = cache.get("states", {}).get("size_bytes", 0)
    return states + sum(pool["size_bytes"] for pool in cache["pools"])


def _seq2seq_cache(config: vendor.Config) -> Record | None:
    """Each row has a block for self-attention, and one for cross-attention."""
    if "dec_max_seq_len" not in config:
        return None
    inputs = vendor.input_shapes(config["_compile_cfgs"][-1])
    pools = []
    for prefix in ("self_key_value", "cross_key_value"):
        shapes = [shape for name, shape in inputs.items() if name.startswith(prefix)]
        size_bytes = sum(map(math.prod, shapes)) * _element_bytes(config["dtype"])
        pools.append(_pool(None, shapes, shapes[0][0], size_bytes))
    sizes = {"max_seq_len": config["dec_max_seq_len"], "batch_size": config["batch_size"]}
    return sizes | {"format": config["dtype"], "pools": pools}


def _paged_cache(module: vendor.Config, free_bytes: int) -> Record:
    """An automatic count is estimated. Otherwise the count is trusted over the shapes, which show
    one block when it was automatic, and stay as they were when the cache is resized."""
    pools: list[Record] = []
    record: Record = {"max_seq_len": module["max_seq_len"], "batch_size": module["batch_size"]}
    metas = [meta for meta in module["cache_metas"] if meta["layer_type"] != "linear_attention"]
    if states := [meta for meta in module["cache_metas"] if meta not in metas]:
        size_bytes = sum(math.prod(t["shape"]) * _element_bytes(t["dtype"]) for t in states)
        free_bytes -= size_bytes
        record["states"] = {
            "layers": len(states) // 2,
            "num_states": module["batch_size"],
            "snapshots": 0,
            "format": states[0]["dtype"],
            "size_bytes": size_bytes,
        }
    for layer_type in ("sliding_attention", "full_attention"):
        tensors = [meta for meta in metas if meta["layer_type"] == layer_type]
        if not tensors:
            continue
        block_bytes = sum(math.prod(t["shape"][1:]) * _element_bytes(t["dtype"]) for t in tensors)
        is_sliding = layer_type == "sliding_attention"
        fitting = min(free_bytes // block_bytes, vendor.max_blocks(module))
        blocks = module["batch_size"] if is_sliding else module["kvcache_num_blocks"]
        blocks = blocks or max(fitting, vendor.min_blocks(module))
        free_bytes -= blocks * block_bytes
        window = module["sliding_window"] if is_sliding else None
        pools.insert(0, _pool(window, [t["shape"] for t in tensors], blocks, blocks * block_bytes))
    return record | {"format": metas[-1]["dtype"] if metas else None, "pools": pools}


def _pool(window: int | None, shapes: list[list[int]], num_blocks: int, size_bytes: int) -> Record:
    """`shapes` has each layer's keys and values, as [blocks, heads, block_size, head_dim]."""
    layers = {"window": window, "layers": len(shapes) // 2}
    return layers | {"num_blocks": num_blocks, "block_size": shapes[0][2], "size_bytes": size_bytes}


def _element_bytes(dtype: str) -> int:
    if dtype == "float32":
        return 4
    return 1 if "8" in dtype else 2


def _vendor_modules(path: Path, config: vendor.Config) -> list[Record]:
    """A module's graphs share their weights, so its largest file stands for them."""
    records = []
    for folder, module in sorted(vendor.modules(config), key=lambda pair: "cache_impl" in pair[1]):
        sizes = [file.stat().st_size for file in (path / folder).glob("*.rbln")]
        records.append(
            {"name": folder or vendor.architecture(module), "parameters": None}
            | {"weights": vendor.weight_format(module), "size_bytes": max(sizes, default=0)}
        )
    return records


def _vendor_adapters(module: vendor.Config) -> list[Record]:
    return [
        {"name": entry["lora_name"], "rank": entry["r"], "size_bytes": 0, "merged": False}
        | {"target_modules": entry["target_modules"] or []}
        for entry in vendor.adapters(module)
    ]


def _missing_files(path: Path, config: vendor.Config) -> list[str]:
    needed = []
    for folder, module in vendor.modules(config):
        names = [VENDOR_CONFIG, "config.json"]
        names += [f"{graph}.rbln" for graph in vendor.graph_names(module)]
        if module.get("use_inputs_embeds"):
            names.append(HOST_TENSORS)
        names += npu_family(vendor.architecture(module)).host_files
        needed += [Path(folder, name).as_posix() for name in dict.fromkeys(names)]
    if vendor.language_model(config):
        needed.append("tokenizer.json")
    return [name for name in needed if not (path / name).is_file()]
