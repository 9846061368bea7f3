"""The manifest of an NPU artifact, from its rbln_config.json: planned, written or the vendor's."""

from typing import Any

from rbln_cli.artifact.manifest import Decoder, Module
from rbln_cli.compiler import decoder_rules
from rbln_cli.models.config import TextConfig
from rbln_cli.models.family import TorchModel
from rbln_cli.targets.npu import config as vendor
from rbln_cli.targets.npu.families import npu_family

_BITS = {"float32": 32, "int8": 8, "fp8": 8, "int4": 4}  # and 16 for the rest
_MXFP4_BITS = 4.25
_SEQ2SEQ_GRAPHS = {"text": ["encoder"], "decoder": ["decoder"]}


def folders(model: TorchModel) -> dict[str, str]:
    """Where the vendor keeps each role. Both halves of an encoder-decoder are at the root."""
    return dict.fromkeys(model.roles, "") if model.text and model.decoder else model.folders


def manifest_fields(
    model: TorchModel, config: vendor.Config, memory_budget: str | None = None
) -> dict[str, Any]:
    """The fields of a Manifest that the model and the vendor's config decide."""
    by_folder = dict(vendor.modules(config))
    modules = {}
    decoder = None
    for role, folder in folders(model).items():
        module = by_folder[folder]
        is_seq2seq = "dec_max_seq_len" in module
        parameters = list(model.get_submodule(role).parameters())
        count = sum(parameter.numel() for parameter in parameters)
        packed = 0
        if npu_family(vendor.architecture(module)).needs_mxfp4:  # its experts' stacks of matrices
            packed = sum(parameter.numel() for parameter in parameters if parameter.ndim == 3)
        format = vendor.weight_format(module)
        modules[role] = Module(
            folder=folder,
            graphs=_SEQ2SEQ_GRAPHS[role] if is_seq2seq else vendor.graph_names(module),
            parameters=count,
            format="float16" if format == "fp16" else format,
            weights_bytes=int((count - packed) * _BITS.get(format, 16) + packed * _MXFP4_BITS) // 8,
            activation_bytes=0,
        )
        if role == "decoder" and model.decoder:
            decoder = _decoder(model.decoder.config, module, memory_budget)
    return {
        "target": "npu",
        "architecture": vendor.architecture(config),
        "dtype": config["dtype"],
        "modules": modules,
        "prefixes": model.prefixes,
        "decoder": decoder,
        "vision": model.vision.spec if model.vision else None,
    }


def _decoder(config: TextConfig, module: vendor.Config, memory_budget: str | None) -> Decoder:
    if "dec_max_seq_len" in module:  # an encoder-decoder has a block for each row, and no prefill
        module = module | {
            "max_seq_len": module["dec_max_seq_len"],
            "decoder_batch_sizes": [module["batch_size"]],
            "prefill_chunk_size": 1,
            "kvcache_block_size": module["dec_max_seq_len"],
            "kvcache_num_blocks": module["batch_size"],
        }
    is_fp8 = (module.get("quantization") or {}).get("kv_caches") == "fp8"
    return Decoder(
        **decoder_rules.dimensions(config),
        max_seq_len=module["max_seq_len"],
        batch_size=module["batch_size"],
        decoder_batch_sizes=module["decoder_batch_sizes"],
        prefill_chunk_size=module["prefill_chunk_size"],
        image_prefill_chunk_size=max(vendor.image_chunk_sizes(module), default=None),
        kvcache_block_size=module["kvcache_block_size"],
        kvcache_num_blocks=module["kvcache_num_blocks"] or None,
        memory_budget=memory_budget,
        cache_format="fp8" if is_fp8 else module["dtype"],
    )
