"""A stand-in for rebel-compiler that runs on the CPU, so that optimum-rbln can run unmodified.

"Compiling" pickles the module; a runtime calls it, checking each input's shape and type. It shows
what optimum-rbln expects of the real package, not what that package does.
REBEL_STAND_IN_DEVICES lists the pretend devices by name.
"""

import copyreg
import math
import os
import pkgutil
from pathlib import Path

import cloudpickle
import torch
from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY

from rebel import ops  # noqa: F401

RUNTIMES = []  # each one made, for tests to look at
_STATE = {}  # the static tensors of each compile context
# optimum-rbln expects the compiler to drop these inputs from Qwen3.5's decode graph.
_UNREAD_IN_DECODE = ("conv_state_mask", "recurrent_state_mask", "valid_mask")

# Depth Anything's backbone has hooks that refer to this, which can be pickled only by its name.
_COLLECTOR = "transformers.utils.output_capturing:_active_collector"
copyreg.pickle(
    type(pkgutil.resolve_name(_COLLECTOR)), lambda _: (pkgutil.resolve_name, (_COLLECTOR,))
)


def _devices():
    return os.environ.get("REBEL_STAND_IN_DEVICES", "").split()


def device_count():
    return len(_devices())


def npu_is_available(id=0):
    return id < device_count()


def get_npu_name(id=0):
    return _devices()[id] if npu_is_available(id) else None


def compile(module, num_devices=None):
    raise NotImplementedError("optimum-rbln only looks at this function's parameters")


def compile_from_torch(
    module, input_info, npu, num_devices, example_inputs=(), compile_context=None
):
    marked = compile_context.marked if compile_context else []
    compiled = RBLNCompiledModel()
    compiled.module, compiled.phase = module, getattr(module, "phase", None)
    buckets = [input_info] if isinstance(input_info[0][0], str) else input_info
    compiled.buckets = [{name: (list(shape), dtype) for name, shape, dtype in b} for b in buckets]
    compiled.inputs = compiled.buckets[0]
    examples = zip(compiled.inputs, example_inputs, strict=False)
    compiled.static = [
        name for name, given in examples if any(given is tensor for tensor in marked)
    ]
    compiled.context = compile_context and compile_context.id
    compiled.num_devices = num_devices or 1
    return compiled


class RBLNCompiledModel:
    def __init__(self, path=None):
        if path:
            vars(self).update(torch.load(path, weights_only=False))
            # Graphs that are loaded together share their state, and no others do.
            self.context, self.name = (self.context, Path(path).parent), Path(path).stem
            # transformers notes what a class can output as a model is built, which pickle skips.
            for part in self.module.modules():
                if outputs := getattr(part, "_can_record_outputs", None):
                    _CAN_RECORD_REGISTRY[str(type(part))] = outputs

    def save(self, path):
        torch.save(vars(self), path, pickle_module=cloudpickle)

    def get_alloc_per_chiplet_by_key(self):
        weights = sum(tensor.nbytes for tensor in self.module.parameters())
        return {"Kernel": [[weights // self.num_devices]] * self.num_devices}

    def exp_get_dram_tensor_sizes(self):
        sizes = {name: math.prod(self.inputs[name][0]) * 4 for name in self.static}
        return {
            name: [[size // self.num_devices]] * self.num_devices for name, size in sizes.items()
        }

    def exp_multiply_buffer_size(self, factors):
        for name, factor in factors.items():
            self.inputs[name][0][0] *= factor


class Runtime:
    def __init__(self, compiled, tensor_type, device, activate_profiler, timeout):
        ids = device if isinstance(device, list) else [device or 0]
        if len(ids) != compiled.num_devices or not all(map(npu_is_available, ids)):
            raise RuntimeError(f"no such devices: {device}")
        self.compiled, self.calls = compiled, []  # the shape of each call's first input
        self.options = {
            "device": device,
            "activate_profiler": activate_profiler,
            "timeout": timeout,
        }
        self.state = _STATE.setdefault(compiled.context, {})
        for name in set(compiled.static) - set(self.state):
            shape, dtype = compiled.inputs[name]
            # A recurrent state is cleared by multiplying it by zero, so it must start finite.
            stale = 7.0 if name.startswith(("conv_state", "recurrent_state")) else torch.nan
            self.state[name] = torch.full(shape, stale, dtype=getattr(torch, dtype))
        self.dropped = _UNREAD_IN_DECODE if compiled.phase == "decode" else ()
        fed = (name for name in compiled.inputs if name not in (*compiled.static, *self.dropped))
        self._index_to_input_name = dict(enumerate(fed))
        RUNTIMES.append(self)

    @torch.inference_mode()
    def __call__(self, *positional, out=None, **named):
        compiled = self.compiled
        open_names = [name for name in self._index_to_input_name.values() if name not in named]
        given = dict(zip(open_names, positional, strict=True)) | named | self.state
        found = {
            name: (list(given[name].shape), str(given[name].dtype).removeprefix("torch."))
            if name not in self.dropped
            else declared
            for name, declared in compiled.inputs.items()
        }
        assert found in compiled.buckets, f"{found} is none of {compiled.buckets}"
        if compiled.phase:
            compiled.module.phase = compiled.phase
        self.calls.append(next(iter(found.values()))[0])
        results = _flatten(compiled.module(*map(given.get, compiled.inputs)))
        for buffer, result in zip(
            [out] if torch.is_tensor(out) else out or (), results, strict=False
        ):
            buffer.copy_(result.reshape(buffer.shape))
        return results[0] if len(results) == 1 else results


def _flatten(result):
    if torch.is_tensor(result):
        return [result]
    parts = result.values() if isinstance(result, dict) else result or ()
    return [tensor for part in parts for tensor in _flatten(part)]
