"""Runs an artifact's graphs through torch, on one device."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.manifest import MANIFEST
from rbln_cli.artifact.memory import PoolShape, plan_memory
from rbln_cli.artifact.reader import Artifact
from rbln_cli.artifact.tensors import Array
from rbln_cli.engine.executor import OpEvent, Step, extent_counts
from rbln_cli.engine.job import Outputs
from rbln_cli.engine.protocols import BaseRunner
from rbln_cli.engine.runners import make_runner
from rbln_cli.errors import RblnError, RequestError
from rbln_cli.graph import EXTENTS, Graph, Op
from rbln_cli.targets import RuntimeOptions
from rbln_cli.targets.cpu.program import bind_graphs
from rbln_cli.targets.cuda import devices
from rbln_cli.targets.cuda.adapters import AdapterSet
from rbln_cli.targets.cuda.caches import allocate_caches
from rbln_cli.targets.cuda.decoding import DecoderRunner, is_decode
from rbln_cli.targets.cuda.lookup import check_lookups
from rbln_cli.targets.cuda.program import Context, Program
from rbln_cli.targets.cuda.torch_backend import product_dtype
from rbln_cli.targets.cuda.weights import Weights

PROBE_BYTES = 1 << 30
_OOM_ADVICE = "free some of it, lower max_seq_len, batch_size or prefill_chunk_size, or quantize"


def open_runner(artifact: Artifact, options: RuntimeOptions) -> BaseRunner:
    manifest = artifact.manifest
    device = devices.find_device(options.device)
    # The CPU's executor checks every operand as it binds, and touches no memory until it runs.
    checked, _ = bind_graphs(artifact, plan_memory(manifest, 1).pools)
    graphs = {role: {n: p.graph for n, p in by_name.items()} for role, by_name in checked.items()}
    check_lookups(artifact, graphs)
    _check_formats(artifact, graphs)
    # The memory plan counts only the activations that are touched, but a device holds whole arenas.
    planned_bytes = sum(module.activation_bytes for module in manifest.modules.values())
    unplanned_bytes = sum(map(_arena_bytes, graphs.values())) - planned_bytes
    free_bytes = max(1, devices.free_bytes(device) - unplanned_bytes)
    memory = plan_memory(manifest, free_bytes, f"what is free on {device}")
    if shortfall := memory.shortfall():
        raise RblnError(shortfall)
    try:
        executor = TorchExecutor(artifact, graphs, memory.pools, device)
        return make_runner(executor, artifact, memory.pools)
    except torch.OutOfMemoryError:
        raise RblnError(f"{device} ran out of memory while loading; {_OOM_ADVICE}") from None


def _check_formats(artifact: Artifact, graphs: Mapping[str, Mapping[str, Graph]]) -> None:
    """A compile for cuda never chooses these, so only an edited manifest leads here."""
    ops = (op for by_name in graphs.values() for graph in by_name.values() for op in graph.ops)
    if any(value in ("int2", "int5", "int6") for op in ops for value in op.attributes.values()):
        raise artifact.damaged(MANIFEST, "cuda has no kernels for weights of 5 or 6 bits")


def _arena_bytes(graphs: Mapping[str, Graph]) -> int:
    return max(graph.arena_bytes for graph in graphs.values())


class TorchExecutor:
    def __init__(
        self,
        artifact: Artifact,
        graphs: dict[str, dict[str, Graph]],
        pools: list[PoolShape],
        device: torch.device,
    ) -> None:
        manifest = artifact.manifest
        fp8_cache = manifest.decoder is not None and manifest.decoder.cache_format == "fp8"
        self.device = device
        self.backend = devices.choose_backend(device, fp8_cache)
        self.caches = allocate_caches(manifest, pools, device)
        self.events: list[OpEvent] | None = None
        self.programs: dict[str, dict[str, Program]] = {}
        for role, by_name in graphs.items():
            module = manifest.modules[role]
            weights = Weights(artifact.weights(module), device)
            arena = torch.empty(_arena_bytes(by_name) // 4, device=device)
            dtype = torch.float32 if module.format == "float32" else torch.bfloat16
            dtype = product_dtype(dtype, device)
            self.programs[role] = {
                name: Program(graph, weights, arena, self.backend, dtype, self.caches)
                for name, graph in by_name.items()
            }
        programs = self.programs.get("decoder", {})
        self.decoders = {name: DecoderRunner(p, manifest, pools) for name, p in programs.items()}
        self._adapters = AdapterSet([], device)
        self._host_outputs: dict[str, Tensor] = {}

    def describe(self) -> dict[str, Any]:
        is_gpu = self.device.type == "cuda"
        name = torch.cuda.get_device_name(self.device) if is_gpu else str(self.device)
        return {"device": name, "kernels": self.backend.name}

    def measure_bandwidth(self) -> float:
        """Bytes per second: the median of a few sums over more memory than any cache holds."""
        size_bytes = min(PROBE_BYTES, devices.free_bytes(self.device) // 16)
        probe = torch.ones(size_bytes // 4, device=self.device)
        seconds = []
        for _ in range(7):
            started = time.perf_counter()
            torch.stack([probe.sum() for _ in range(4)]).sum().item()
            seconds.append((time.perf_counter() - started) / 4)
        return probe.nbytes / float(np.median(seconds))

    def run(self, step: Step) -> Outputs:
        decoder = self.decoders[step.graph]
        with self._on_device("decode" if is_decode(step) else "prefill"):
            decoder.run(step, self._adapters_for(step.loras), self._op_timer(step.graph))
            return self._download(decoder.program, len(step.wanted))

    def execute(
        self, role: str, inputs: Mapping[str, Array], lora: Lora | None
    ) -> Generator[float, None, Outputs]:
        (program,) = self.programs[role].values()
        graph = program.graph
        counts = extent_counts(graph, inputs)
        with self._on_device(role):
            for name, values in inputs.items():
                program.upload(name, values)
            adapters = self._adapters_for([lora])
            adapter_id = torch.tensor([[self._adapters.id_of(lora)]], device=self.device)
            context = Context(counts, adapters, dict.fromkeys((*EXTENTS, None), adapter_id))
            program.run(context, self._op_timer(graph.name))
            outputs = {
                name: program.rows(index, counts).to("cpu", copy=True).numpy()
                for name, index in graph.outputs.items()
            }
        yield 1.0
        return outputs

    @contextmanager
    def _on_device(self, nvtx_range: str) -> Iterator[None]:
        with ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.nvtx.range(nvtx_range))
            try:
                yield
            except torch.OutOfMemoryError:
                raise RequestError(f"{self.device} ran out of memory; {_OOM_ADVICE}") from None

    def _adapters_for(self, loras: list[Lora | None]) -> AdapterSet | None:
        needed = list(dict.fromkeys(filter(None, loras)))
        self._adapters = self._adapters.including(needed)
        return self._adapters if needed else None

    def _op_timer(self, graph: str) -> Callable[[Op], None] | None:
        """While profiling: a function to call after each op, which records the op's time."""
        if (events := self.events) is None:
            return None
        started = time.perf_counter()

        def record(op: Op) -> None:
            nonlocal started
            self._synchronize()
            ended = time.perf_counter()
            events.append(OpEvent(graph, op, started, ended))
            started = ended

        return record

    def _download(self, program: Program, wanted: int) -> Outputs:
        """Copies the outputs to reused pinned memory. This is a step's only wait for the device."""
        host = self._host_outputs
        for name, index in program.graph.outputs.items():
            rows = program.views[index][:wanted]
            if name not in host or len(host[name]) < wanted:
                host[name] = torch.empty(rows.shape, pin_memory=self.device.type == "cuda")
            host[name][:wanted].copy_(rows, non_blocking=True)
        self._synchronize()
        return {name: rows[:wanted].numpy() for name, rows in host.items()}

    def _synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.current_stream(self.device).synchronize()
