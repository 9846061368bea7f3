"""Writes samples/ with the libraries that cannot be installed beside ours: AutoAWQ 0.2.9, AutoGPTQ
0.7.1 and ModelOpt 0.49. Each quantizes a tiny Llama, and gives the logits of its own reading of it.

    python -m tests.quantized.make_samples FOLDER

FOLDER holds those packages, from `pip install --no-deps --target`, and ModelOpt's dependencies.
"""

import copy
import importlib
import json
import sys
import types
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests import tiny

SAMPLES = Path(__file__).parent / "samples"
IDS = [1, 20, 45, 7, 33, 60]
GROUP = 32


def new_model():
    torch.manual_seed(0)
    sizes = tiny.WHOLE_GROUPS | {"num_hidden_layers": 1, "vocab_size": 64}
    model, _ = tiny.llama(**sizes, tie_word_embeddings=True, architectures=["LlamaForCausalLM"])
    tiny.randomize(model.named_parameters())
    for weight in model.parameters():
        weight.copy_(weight.half())
    return model.eval()


def linears(model):
    layers = model.model.named_modules(prefix="model")
    return [(name, part) for name, part in layers if isinstance(part, torch.nn.Linear)]


def load(packages, module):
    """Without the packages' own start-up, which needs older versions of transformers."""
    parts = module.split(".")
    for count in range(1, len(parts)):
        stub = sys.modules.setdefault(".".join(parts[:count]), types.ModuleType(parts[count - 1]))
        stub.__path__ = [str(Path(packages, *parts[:count]))]
    return importlib.import_module(module)


def save_logits(model, folder):
    np.save(folder / "logits.npy", model(torch.tensor([IDS])).logits[0].numpy())


def save(name, model, packed, settings):
    """`packed` has each linear's quantized module, and `model` has their widened weights."""
    folder = SAMPLES / name
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {key: value.half() for key, value in model.named_parameters()}
    for path, module in packed.items():
        del tensors[f"{path}.weight"]
        tensors |= {f"{path}.{key}": t.contiguous() for key, t in module.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    config = model.config.to_diff_dict() | {"dtype": "float16", "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    save_logits(model, folder)


def awq(packages):
    gemm, model, packed = load(packages, "awq.modules.linear.gemm"), new_model(), {}
    for name, linear in linears(model):
        groups = linear.weight.view(len(linear.weight), -1, GROUP)
        scales = ((groups.amax(2) - groups.amin(2)) / 15).half().float()
        zeros = (-groups.amin(2) / scales).round().clamp(0, 15)
        codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
        groups.copy_((codes - zeros[..., None]) * scales[..., None])
        own = gemm.WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
        widened = gemm.dequantize_gemm(own.qweight, own.qzeros, own.scales.float(), 4, GROUP)
        linear.weight.copy_(widened.T)
        packed[name] = own
    settings = {"bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
    save("awq", model, packed, {"quant_method": "awq", **settings})


def gptq(packages, name, bits, group_size, is_reordered):
    algorithm = load(packages, "auto_gptq.quantization.gptq")
    kernels = load(packages, "auto_gptq.nn_modules.qlinear.qlinear_cuda")
    torch.cuda.synchronize = lambda: None
    model, packed = new_model(), {}
    for path, linear in linears(model):
        run, sizes = algorithm.GPTQ(linear), (linear.in_features, linear.out_features)
        run.quantizer.configure(bits, perchannel=True, sym=not is_reordered)
        run.add_batch(torch.randn(1, 200, sizes[0]) * torch.rand(sizes[0]), None)
        scales, zeros, groups = run.fasterquant(group_size=group_size, actorder=is_reordered)
        own = kernels.QuantLinear(bits, group_size, *sizes, bias=True)
        own.pack(linear, scales, zeros, groups)
        reader = copy.deepcopy(own)
        reader.scales = reader.scales.float()
        linear.weight.copy_(reader(torch.eye(sizes[0])).T)
        packed[path] = own
    settings = {"bits": bits, "group_size": group_size, "desc_act": is_reordered}
    save(name, model, packed, {"quant_method": "gptq", "sym": not is_reordered, **settings})


def modelopt():
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight

    ids, folder = torch.tensor([IDS]), SAMPLES / "modelopt"
    model = quantization.quantize(new_model(), quantization.FP8_DEFAULT_CFG, lambda m: m(ids))
    export_hf_checkpoint(model, export_dir=folder)
    widened, saved = new_model(), load_file(folder / "model.safetensors")
    for name, linear in linears(widened):
        codes, scale = saved[f"{name}.weight"], saved[f"{name}.weight_scale"]
        linear.weight.copy_(from_quantized_weight(codes, scale, "fp8", torch.float32))
    save_logits(widened, folder)


if __name__ == "__main__":
    sys.path.append(packages := sys.argv[1])
    torch.set_grad_enabled(False)
    awq(packages)
    gptq(packages, "gptq", 4, GROUP, is_reordered=True)
    gptq(packages, "gptq8", 8, -1, is_reordered=False)
    modelopt()
