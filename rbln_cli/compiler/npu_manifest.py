"""Describes an NPU artifact in our terms: one that is planned, made, or made by someone else."""

import os
from pathlib import Path
from typing import Any

from rbln_cli import hub
from rbln_cli.artifact.manifest import VENDOR_CONFIG, Adapter, Decoder, File, Manifest, Module
from rbln_cli.artifact.reader import Artifact
from rbln_cli.compiler import assets
from rbln_cli.compiler.source import Source
from rbln_cli.errors import ArtifactError, listing
from rbln_cli.models.family import Model
from rbln_cli.recipe.schema import Recipe
from rbln_cli.targets.npu import config as vendor
from rbln_cli.targets.npu.summary import summarize

_BITS = {"float32": 32, "int8": 8, "fp8": 8, "int4": 4}  # and 16 for the rest


def planned_config(
    model: Model, architecture: str, dtype: str, options: dict[str, Any], npu: str | None
) -> vendor.Config:
    """As much of rbln_config.json as is known before the vendor writes it."""
    config = model.decoder.config

    def module(
        name: str, graphs: dict[str, tuple[str, list[int]]], devices: int | None
    ) -> vendor.Config:
        compiled = [
            {
                "compiled_model_name": graph,
                "input_info": [[*first, "int64" if first[0] == "input_ids" else dtype]],
            }
            | {"npu": npu, "num_devices": devices}
            for graph, first in graphs.items()
        ]
        return {"cls_name": f"RBLN{name}Config", "dtype": dtype, "_compile_cfgs": compiled}

    def fed(*rows: int) -> tuple[str, list[int]]:
        embeds = options["use_inputs_embeds"]
        return ("inputs_embeds", [*rows, config.hidden_size]) if embeds else ("input_ids", [*rows])

    graphs = {phase: fed(1, options["prefill_chunk_size"]) for phase in options["phases"][:-1]}
    graphs |= {f"decoder_batch_{size}": fed(size, 1) for size in options["decoder_batch_sizes"]}
    fp8 = options.get("quantization", {}).get("kv_caches") == "fp8"
    metas = [
        {
            "shape": [
                1,
                config.layer.kv_heads,
                window or options["kvcache_block_size"],
                config.layer.head_dim,
            ],
            "layer_type": "sliding_attention" if window else "full_attention",
            "dtype": "float8_e4m3fn" if fp8 else dtype,
        }
        for window in config.windows
        for _ in "kv"
    ]
    window = max(filter(None, config.windows), default=None)
    saved = {
        key: value for key, value in options.items() if key not in ("num_devices", "memory_budget")
    }
    saved |= {
        "cache_impl": "hybrid" if window else "static",
        "sliding_window": window,
        "cache_metas": metas,
    }
    if not model.vision:
        return module(architecture, graphs, options.get("num_devices")) | saved
    decoder_class, tower_class = model.classes["decoder"], model.classes["vision"]
    side = model.vision.spec.height
    return module(architecture, {}, None) | {
        model.folders["vision"]: module(
            tower_class, {"compiled_model": ("pixel_values", [1, 3, side, side])}, None
        ),
        model.folders["decoder"]: module(decoder_class, graphs, options.get("num_devices")) | saved,
    }


def describe(
    model: Model,
    config: vendor.Config,
    adapters: dict[str, Adapter],
    memory_budget: str | None = None,
) -> Manifest:
    nested, shape = dict(vendor.modules(config)), model.decoder.config
    options, modules = nested[model.folders["decoder"]], {}
    for role in ("vision", "decoder") if model.vision else ("decoder",):
        own = nested[model.folders[role]]
        count = sum(parameter.numel() for parameter in model.get_submodule(role).parameters())
        format = (own.get("quantization") or {}).get("weights") or own["dtype"]
        modules[role] = Module(
            folder=model.folders[role],
            graphs=vendor.graph_names(own),
            parameters=count,
            format="float16" if format == "fp16" else format,
            weights_bytes=count * _BITS.get(format, 16) // 8,
            activation_bytes=0,
        )
    same = (
        "max_seq_len",
        "batch_size",
        "decoder_batch_sizes",
        "prefill_chunk_size",
        "kvcache_block_size",
    )
    fp8 = (options.get("quantization") or {}).get("kv_caches") == "fp8"
    decoder = Decoder(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        kv_heads=shape.layer.kv_heads,
        head_dim=shape.layer.head_dim,
        windows=list(shape.windows),
        image_prefill_chunk_size=options.get("image_prefill_chunk_size"),
        kvcache_num_blocks=options["kvcache_num_blocks"] or None,
        memory_budget=memory_budget,
        cache_format="fp8" if fp8 else options["dtype"],
        **{key: options[key] for key in same},
    )
    return Manifest(
        target="npu",
        task="chat",
        architecture=vendor.architecture(config),
        dtype=config["dtype"],
        modules=modules,
        prefixes=model.prefixes,
        decoder=decoder,
        vision=model.vision.spec if model.vision else None,
        adapters=adapters,
    )


class VendorArtifact(Artifact):
    """A folder that optimum-rbln made. Its manifest, and its settings in our one place for each,
    are worked out as it is opened."""

    def __init__(self, path: Path, config: vendor.Config) -> None:
        self.path = path
        summary = summarize(path, None, config)
        if absent := set(summary["missing"]) - {"tokenizer.json"}:
            raise ArtifactError(
                f"{path} lacks {listing(absent)}; copy it whole, or compile it again"
            )
        source = Source(str(path), hub.Folder(path, sorted(os.listdir(path))))
        settings = source.config()
        model = source.family.build(settings)
        options = dict(vendor.modules(config))[model.folders["decoder"]]
        adapters = {entry["lora_name"]: _adapter(entry) for entry in vendor.adapters(options)}
        self.manifest = describe(model, config, adapters)
        texts = assets.collect(source, settings, Recipe(model=str(path), target="npu"), model)
        self._files = {name: text.encode() for name, text in texts.items()}
        for folder, _ in vendor.modules(config):
            for file in (file for file in (path / folder).iterdir() if file.is_file()):
                name = file.relative_to(path).as_posix()
                self.manifest.files[name] = File(size_bytes=file.stat().st_size, sha256="")
                if file.name == VENDOR_CONFIG:
                    self._files[name] = file.read_bytes()


def _adapter(entry: vendor.Config) -> Adapter:
    name, targets = entry["lora_name"], entry["target_modules"] or []
    weak = entry["use_rslora"] and entry["scaling_factor"] == 1 and entry["r"] > 1
    if weak or isinstance(targets, str) or any("." in target for target in targets):
        cause = "scales rsLoRA too weakly" if weak else "skips modules named by their path"
        raise ArtifactError(
            f"adapter '{name}' was compiled wrongly, since optimum-rbln {cause}; compile the "
            "model with `rbln compile`, which corrects that"
        )
    return Adapter(
        path="", scaling_factor=1.0, rank=entry["r"], target_modules=targets, size_bytes=0
    )
