"""`inspect` and `--dry-run` for an NPU. All but the weights' size comes from rbln_config.json."""

import math
from pathlib import Path

from rbln_cli.artifact.manifest import VENDOR_CONFIG, Manifest
from rbln_cli.artifact.summary import Record, describe_adapters, describe_input, describe_modules
from rbln_cli.errors import ArtifactError
from rbln_cli.targets.npu import config as vendor
from rbln_cli.targets.npu import rules
from rbln_cli.targets.npu.chips import ATOM, chip_named
from rbln_cli.units import parse_budget

_TASKS = {
    "ForCausalLM": "chat",
    "BartForConditionalGeneration": "summarize",
    "ForConditionalGeneration": "chat",
    "ForMaskedLM": "fill-mask",
    "ForQuestionAnswering": "answer",
    "ForRetrieval": "retrieve",
    "ForDepthEstimation": "depth",
}

_KEEP_TENSORS = ("Idefics3Vision", "LlavaNext", "ColPali", "PaliGemma")  # for use on the host


def summarize(
    path: Path, manifest: Manifest | None, config: vendor.Config, _: object = None
) -> Record:
    """Without a manifest, it also lists the files that the folder lacks."""
    try:
        return _summarize(path, manifest, config)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ArtifactError(
            f"{path / VENDOR_CONFIG} is damaged, or not from optimum-rbln 0.12 ({error!r}); "
            "compile the model again"
        ) from None


def _summarize(path: Path, manifest: Manifest | None, config: vendor.Config) -> Record:
    architecture, modules = vendor.architecture(config), dict(vendor.modules(config))
    decoder = (vendor.decoder_of(config) or ("", {}))[1]
    devices, npu = vendor.num_devices(decoder or config), vendor.npu_name(config)
    described = describe_modules(manifest) if manifest else _foreign_modules(path, modules)
    # Only the decoder is spread over devices; the first holds the rest as well.
    weights = sum(m["size_bytes"] for m in described[:-1]) + described[-1]["size_bytes"] // devices
    budget = (chip_named(npu) or ATOM).usable_bytes
    if manifest and manifest.decoder and manifest.decoder.memory_budget:
        budget = parse_budget(manifest.decoder.memory_budget, budget)
    cache = _cache(decoder, (budget - weights) * devices) if decoder else _summary_cache(config)
    task = next((task for end, task in _TASKS.items() if architecture.endswith(end)), "embed")
    cache_bytes = sum(pool["size_bytes"] for pool in cache["pools"]) // devices if cache else 0
    return {
        "path": str(path),
        "model": manifest.source.model if manifest else None,
        "revision": manifest.source.revision if manifest else None,
        "architecture": architecture,
        "target": "npu",
        "npu": npu,
        "num_devices": devices,
        "task": manifest.task if manifest else task,
        "config": config,
        "modules": described,
        "graphs": [
            {"name": graph["compiled_model_name"], "module": folder or architecture}
            | {"inputs": vendor.inputs(graph), "outputs": {}, "num_ops": None}
            for folder, module in modules.items()
            for graph in module["_compile_cfgs"]
        ],
        "input": describe_input(manifest) if manifest else {},
        "cache": cache,
        "adapters": describe_adapters(manifest) if manifest else _foreign_adapters(decoder),
        "memory": {
            "weights_bytes": weights,
            "kv_cache_bytes": cache_bytes,
            "total_bytes": weights + cache_bytes,
            "budget_bytes": budget,
        },
        "missing": [] if manifest else missing_files(path, config),
    }


def _summary_cache(config: vendor.Config) -> Record | None:
    """BART's: each row has a block for its summary, and one for its text."""
    if "dec_max_seq_len" not in config:
        return None
    inputs, pools = vendor.inputs(config["_compile_cfgs"][-1]), []
    for kind in ("self", "cross"):
        shapes = [shape for name, shape in inputs.items() if name.startswith(f"{kind}_key_value")]
        pool = {"window": None, "layers": len(shapes) // 2}
        pool |= {"num_blocks": shapes[0][0], "block_size": shapes[0][2]}
        size = sum(map(math.prod, shapes)) * _element_bytes(config["dtype"])
        pools.append(pool | {"size_bytes": size})
    sizes = {"max_seq_len": config["dec_max_seq_len"], "batch_size": config["batch_size"]}
    return sizes | {"format": config["dtype"], "pools": pools}


def _cache(decoder: vendor.Config, spare_bytes: int) -> Record:
    """An automatic count is estimated. Otherwise the count is trusted over the shapes, which show
    one block when it was automatic, and stay as they were when the cache is resized."""
    pools: list[Record] = []
    metas = decoder["cache_metas"]
    for kind in ("sliding_attention", "full_attention"):
        if not (tensors := [meta for meta in metas if meta["layer_type"] == kind]):
            continue
        block_bytes = sum(math.prod(t["shape"][1:]) * _element_bytes(t["dtype"]) for t in tensors)
        sliding = kind == "sliding_attention"
        fitting = min(spare_bytes // block_bytes, rules.full_blocks(decoder))
        blocks = decoder["batch_size"] if sliding else decoder["kvcache_num_blocks"]
        blocks = blocks or max(fitting, rules.min_blocks(decoder))
        spare_bytes -= blocks * block_bytes
        pool = {
            "window": decoder["sliding_window"] if sliding else None,
            "layers": len(tensors) // 2,
        }
        pool |= {"num_blocks": blocks, "block_size": tensors[0]["shape"][2]}
        pools.insert(0, pool | {"size_bytes": blocks * block_bytes})
    return {
        "max_seq_len": decoder["max_seq_len"],
        "batch_size": decoder["batch_size"],
        "format": metas[-1]["dtype"] if metas else None,
        "pools": pools,
    }


def _element_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 1 if "8" in dtype else 2


def _foreign_modules(path: Path, modules: dict[str, vendor.Config]) -> list[Record]:
    """A module's graphs share their weights, so its largest file stands for them."""
    ordered = sorted(modules.items(), key=lambda item: "cache_impl" in item[1])
    return [
        {
            "name": folder or vendor.architecture(module),
            "parameters": None,
            "weights": (module.get("quantization") or {}).get("weights") or module.get("dtype"),
            "size_bytes": max(
                (f.stat().st_size for f in (path / folder).glob("*.rbln")), default=0
            ),
        }
        for folder, module in ordered
    ]


def _foreign_adapters(decoder: vendor.Config) -> list[Record]:
    return [
        {"name": entry["lora_name"], "rank": entry["r"], "size_bytes": 0, "merged": False}
        | {"target_modules": entry["target_modules"] or []}
        for entry in vendor.adapters(decoder)
    ]


def missing_files(path: Path, config: vendor.Config) -> list[str]:
    needed = []
    for folder, module in vendor.modules(config):
        names = [
            VENDOR_CONFIG,
            "config.json",
            *(f"{name}.rbln" for name in vendor.graph_names(module)),
        ]
        name = vendor.architecture(module)
        if module.get("use_inputs_embeds") or name.startswith(_KEEP_TENSORS):
            names.append("torch_artifacts.pth")
        names += ["query_tokens.pth"] * (name == "Blip2ForConditionalGeneration")
        needed += [Path(folder, name).as_posix() for name in names]
    if vendor.decoder_of(config):
        needed.append("tokenizer.json")
    return [name for name in needed if not (path / name).is_file()]
