"""Finds how a checkpoint is quantized from its settings, so that an unknown layout is refused
before any weights are downloaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rbln_cli.checkpoint.files import TextFiles
from rbln_cli.errors import RecipeError

MODELOPT_FILE, GPTQ_FILE = "hf_quant_config.json", "quantize_config.json"
WHOLE = 1 << 30  # a block's side that covers any matrix
Block = tuple[int, int]  # the outputs and inputs that share a scale
_PLAIN_BLOCKS = ((WHOLE, WHOLE), (1, WHOLE))  # one scale for a tensor, or for each output
_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
_FP4_FORMATS = ("nvfp4-pack-quantized", "mxfp4-pack-quantized")


@dataclass(frozen=True)
class Layout:
    kind: Literal["scaled", "awq", "gptq"]  # widen.py has a function for each
    blocks: tuple[Block, ...]  # each matrix's scales fit one of these
    bits: int = 8  # of a code; the fewest, where compressed-tensors has several kinds
    zero_offset: int = 0  # the first GPTQ format stores each zero point less one
    rounds_activations: bool = False
    needs_zero_points: bool = False  # every matrix must then have them
    needs_order: bool = False  # every matrix must then have a g_idx (desc_act)


class _Unknown(Exception):
    """Names the part of a layout that we cannot read."""


def declares_quantization(files: TextFiles) -> bool:
    """Whether or not we know the layout."""
    return bool(_stated_settings(files)) or files.has(MODELOPT_FILE) or files.has(GPTQ_FILE)


def _stated_settings(files: TextFiles) -> Any:
    """Those in config.json, or None."""
    config = files.json("config.json")
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    keys = ("quantization_config", "compression_config")
    return next((part[key] for part in parts for key in keys if part.get(key)), None)


def find_layout(files: TextFiles, name: str) -> Layout | None:
    """None if the checkpoint is not quantized, or is gpt-oss, whose experts.py reads its own."""
    settings = _stated_settings(files)
    try:
        if files.has(MODELOPT_FILE):
            settings = {
                **files.json(MODELOPT_FILE).get("quantization", {}),
                "quant_method": "modelopt",
            }
        elif files.has(GPTQ_FILE):  # which may say more than config.json does
            settings = {"quant_method": "gptq", **files.json(GPTQ_FILE), **(settings or {})}
        if not settings:
            return None
        method = str(settings.get("quant_method")).lower()
        if (method, files.json("config.json").get("model_type")) == ("mxfp4", "gpt_oss"):
            return None
        if method not in _READERS:
            raise _Unknown(
                f"quant_method {method}" if "quant_method" in settings else "no quant_method"
            )
        layout = _READERS[method](settings)
        if not all(type(side) is int and side > 0 for block in layout.blocks for side in block):
            raise _Unknown("a group or block size that is not a positive whole number")
        return layout
    except _Unknown as error:
        cause = str(error)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"settings that are damaged ({error!r})"
    raise RecipeError(
        f"{name} is quantized with {cause[:200]}, which rbln cannot read; compile the unquantized "
        "checkpoint, or one in a layout that docs/checkpoints.md lists"
    )


def _expect(settings: Mapping[str, Any], key: str, *allowed: object) -> None:
    """A key may also be absent, or empty."""
    value = settings.get(key)
    if value and (value.lower() if isinstance(value, str) else value) not in allowed:
        raise _Unknown(f"{key} {value}")


def _fp8(settings: Mapping[str, Any]) -> Layout:
    _expect(settings, "fmt", "e4m3")
    _expect(settings, "scale_fmt", "float")
    _expect(settings, "expert_dtype", "fp8")
    if size := settings.get("weight_block_size"):
        rows, columns = size
        return Layout("scaled", ((rows, columns),), rounds_activations=True)
    return Layout("scaled", _PLAIN_BLOCKS, rounds_activations=True)


def _modelopt(settings: Mapping[str, Any]) -> Layout:
    algorithm = settings.get("quant_algo")
    if algorithm == "FP8_PB_WO":
        return Layout("scaled", ((128, 128),))
    if algorithm not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        raise _Unknown(f"ModelOpt's quant_algo {algorithm}")
    return Layout("scaled", _PLAIN_BLOCKS, rounds_activations=True)


def _compressed_tensors(settings: Mapping[str, Any]) -> Layout:
    _expect(settings, "quantization_status", "compressed")
    _expect(settings.get("sparsity_config") or {}, "format", "dense")
    for key in ("transform_config", "moe_sparsity_config"):
        if settings.get(key):
            raise _Unknown(f"a {key}")
    blocks, symmetric, bits, rounds_activations = [], [], 8, False
    for group in settings.get("config_groups", {}).values():
        rounds_activations |= bool(
            group.get("input_activations") or group.get("output_activations")
        )
        if weights := group.get("weights"):
            blocks.append(_compressed_block(group.get("format") or settings["format"], weights))
            bits = min(bits, weights.get("num_bits", 8))
            symmetric.append(weights.get("symmetric") is not False)
    return Layout(
        "scaled",
        tuple(blocks),
        bits,
        rounds_activations=rounds_activations,
        needs_zero_points=not any(symmetric),
    )


def _compressed_block(format: str, weights: Mapping[str, Any]) -> Block:
    if format not in (*_FORMATS, *_FP4_FORMATS):
        raise _Unknown(f"the format {format}")
    kind = (weights.get("type", "int"), weights.get("num_bits", 8))
    kinds = [("float", 4)] if format in _FP4_FORMATS else [("int", 4), ("int", 8), ("float", 8)]
    if kind not in kinds:
        raise _Unknown(
            "weights of type {!r} and num_bits {!r} in the format {}".format(*kind, format)
        )
    _expect(weights, "sub_block_structure")
    match weights.get("strategy") or ("group" if weights.get("group_size") else "tensor"):
        case "tensor":
            return WHOLE, WHOLE
        case "channel":
            return 1, WHOLE
        case "group" | "tensor_group":
            return _group(weights)
        case "block":
            rows, columns = weights["block_structure"]
            return rows, columns
        case other:
            raise _Unknown(f"the strategy {other}")


def _group(settings: Mapping[str, Any]) -> Block:
    size = settings.get("group_size", 128)
    return 1, WHOLE if size == -1 else size


def _awq(settings: Mapping[str, Any]) -> Layout:
    _expect(settings, "bits", 4)
    for key in ("version", "format", "checkpoint_format"):
        _expect(settings, key, "gemm")
    _expect(settings, "backend", "autoawq", "auto")
    if settings.get("zero_point") is False:
        raise _Unknown("AWQ without zero points")
    return Layout("awq", (_group(settings),), 4)


def _gptq(settings: Mapping[str, Any]) -> Layout:
    _expect(settings, "bits", 2, 4, 8)
    _expect(settings, "pack_dtype", "int32")
    for key in ("is_marlin_format", "rotation", "adapter"):
        _expect(settings, key)
    if any(not rule.startswith("-:") for rule in settings.get("dynamic") or ()):
        raise _Unknown("dynamic settings for some layers")
    for key in ("checkpoint_format", "format"):
        _expect(settings, key, "gptq", "gptq_v2")
    format = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    block, offset = _group(settings), int(format.lower() == "gptq")
    is_reordered = settings.get("desc_act") and not settings.get("static_groups")
    needs_order = bool(is_reordered) and block[1] != WHOLE
    return Layout("gptq", (block,), settings["bits"], offset, needs_order=needs_order)


_READERS = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
}
