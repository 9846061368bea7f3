"""Quantizes a checkpoint with compressed-tensors, as llm-compressor does without calibration."""

import shutil

import torch
import transformers as tf

GROUP = {"num_bits": 4, "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float"}
FP4 = {"num_bits": 4, "type": "float"}
SCHEMES = {
    "int4": GROUP,
    "int4 with zero points": GROUP | {"symmetric": False},
    "int4 by channel": {"num_bits": 4, "strategy": "channel", "symmetric": False},
    "int8": {"num_bits": 8, "strategy": "channel"},
    "fp8": FP8 | {"strategy": "tensor"},
    "fp8 by channel": FP8 | {"strategy": "channel"},
    "fp8 by block": FP8 | {"strategy": "block", "block_structure": [16, 32]},
    "nvfp4": FP4
    | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
    "mxfp4": FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8},
}


@torch.no_grad()
def compress(source, folder, scheme):
    """Returns the model with the weights that the library's own rounding gives."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, widened = (
        tf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32) for _ in "ab"
    )
    weights = quantization.QuantizationArgs(**SCHEMES[scheme])
    group = quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    if weights.type == "float" and weights.num_bits == 8:  # or the library would not keep it as FP8
        group.input_activations = quantization.QuantizationArgs(
            **FP8, strategy="token", dynamic=True
        )
    config = quantization.QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, linear in model.named_modules():
        if not hasattr(linear, "weight_scale"):
            continue
        rows, columns = (*linear.weight_scale.shape, 1)[:2]
        blocks = linear.weight.view(rows, len(linear.weight) // rows, columns, -1)
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        overall = getattr(linear, "weight_global_scale", None)
        if overall is not None:
            overall.copy_(generate_gparam(low.min(), high.max()))
        scale, zero = calculate_qparams(low, high, weights, global_scale=overall)
        linear.weight_scale.copy_(scale.view_as(linear.weight_scale))
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.copy_(zero.view_as(linear.weight_zero_point))
        stored = linear.weight_scale, getattr(linear, "weight_zero_point", None)
        rounded = quantization.fake_quantize(linear.weight, *stored, weights, global_scale=overall)
        widened.get_submodule(name).weight.copy_(rounded)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return widened
