"""Describes an NPU artifact in our terms: one that is planned, made, or made by someone else."""

from typing import Any

from rbln_cli.artifact.manifest import Decoder, Manifest, Module
from rbln_cli.models.family import TorchModel
from rbln_cli.targets.npu import config as vendor
from rbln_cli.targets.npu import limits

_BITS = {"float32": 32, "int8": 8, "fp8": 8, "int4": 4}  # and 16 for the rest
_BART_GRAPHS = {"text": ["encoder"], "decoder": ["decoder"]}


def folders(model: TorchModel) -> dict[str, str]:
    """Where the vendor keeps each role. Both halves of BART are at the root."""
    return dict.fromkeys(model.roles, "") if model.text and model.decoder else model.folders


def describe(
    model: TorchModel, config: vendor.Config, memory_budget: str | None = None, **fields: Any
) -> Manifest:
    """`fields` are those of a manifest that neither the model nor the config gives."""
    nested, modules = dict(vendor.modules(config)), {}
    for role, folder in folders(model).items():
        own = nested[folder]
        count = sum(parameter.numel() for parameter in model.get_submodule(role).parameters())
        format = (own.get("quantization") or {}).get("weights") or own["dtype"]
        modules[role] = Module(
            folder=folder,
            graphs=_BART_GRAPHS[role] if "dec_max_seq_len" in own else vendor.graph_names(own),
            parameters=count,
            format="float16" if format == "fp16" else format,
            weights_bytes=count * _BITS.get(format, 16) // 8,
            activation_bytes=0,
        )
    architecture = vendor.architecture(config)
    return Manifest(
        target="npu",
        architecture=architecture,
        dtype=config["dtype"],
        modules=modules,
        prefixes=model.prefixes,
        decoder=_decoder(model, nested, memory_budget),
        vision=model.vision.spec if model.vision else None,
        caveats=limits.caveats(model, architecture),
        **fields,
    )


def _decoder(
    model: TorchModel, nested: dict[str, vendor.Config], memory_budget: str | None
) -> Decoder | None:
    if model.decoder is None:
        return None
    shape, options = model.decoder.config, nested[folders(model)["decoder"]]
    if model.text:  # each row of BART's decoder is one block, and it has no prefill
        length, rows = options["dec_max_seq_len"], options["batch_size"]
        options = options | {"max_seq_len": length, "kvcache_block_size": length}
        options |= {"decoder_batch_sizes": [rows], "kvcache_num_blocks": rows}
        options |= {"prefill_chunk_size": 1}
    same = (
        "max_seq_len",
        "batch_size",
        "decoder_batch_sizes",
        "prefill_chunk_size",
        "kvcache_block_size",
    )
    fp8 = (options.get("quantization") or {}).get("kv_caches") == "fp8"
    return Decoder(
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
