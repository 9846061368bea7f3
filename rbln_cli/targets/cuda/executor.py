"""Runs an artifact's graphs through torch, on one device."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.memory import PoolShape, plan_memory
from rbln_cli.artifact.reader import Artifact
from rbln_cli.artifact.tensors import Array
from rbln_cli.engine.executor import OpEvent, Step
from rbln_cli.engine.job import Outputs
from rbln_cli.engine.protocols import Device
from rbln_cli.engine.runners import runner_over
from rbln_cli.errors import RblnError, RequestError
from rbln_cli.graph import EXTENTS, Graph, Op
from rbln_cli.targets import RuntimeOptions
from rbln_cli.targets.cpu.executor import bind_graphs
from rbln_cli.targets.cuda import caches, devices
from rbln_cli.targets.cuda.adapters import Bank
from rbln_cli.targets.cuda.decoding import Stepper, is_steady
from rbln_cli.targets.cuda.plain import product_dtype
from rbln_cli.targets.cuda.program import Context, Program
from rbln_cli.targets.cuda.weights import Weights

PROBE_BYTES = 1 << 30
_TOO_FULL = "free some of it, lower max_seq_len, batch_size or prefill_chunk_size, or quantize"


def open_runner(artifact: Artifact, options: RuntimeOptions) -> Device:
    device, manifest = devices.find_device(options.device), artifact.manifest
    # The CPU's executor checks every operand as it binds, and touches no memory until it runs.
    checked = bind_graphs(artifact, plan_memory(manifest, 1).pools)[0]
    graphs = {role: {name: p.graph for name, p in own.items()} for role, own in checked.items()}
    arenas = sum(max(graph.arena_bytes for graph in own.values()) for own in graphs.values())
    untouched = arenas - sum(module.activation_bytes for module in manifest.modules.values())
    memory = plan_memory(
        manifest, max(1, devices.free_bytes(device) - untouched), f"what is free on {device}"
    )
    if shortfall := memory.shortfall():
        raise RblnError(shortfall)
    try:
        return runner_over(
            TorchExecutor(artifact, graphs, memory.pools, device), artifact, memory.pools
        )
    except torch.OutOfMemoryError:
        raise RblnError(f"{device} ran out of memory while loading; {_TOO_FULL}") from None


class TorchExecutor:
    def __init__(
        self,
        artifact: Artifact,
        graphs: dict[str, dict[str, Graph]],
        pools: list[PoolShape],
        device: torch.device,
    ) -> None:
        manifest, decoder = artifact.manifest, artifact.manifest.decoder
        self.device = device
        self.backend = devices.backend_for(device, bool(decoder and decoder.cache_format == "fp8"))
        self.caches = caches.allocate(manifest, pools, device)
        self.events: list[OpEvent] | None = None
        self.programs: dict[str, dict[str, Program]] = {}
        for role, own in graphs.items():
            module = manifest.modules[role]
            weights = Weights(artifact.weights(module), device)
            size = max(graph.arena_bytes for graph in own.values())
            arena = torch.empty(size // 4, device=device)
            dtype = torch.float32 if module.format == "float32" else torch.bfloat16
            dtype = product_dtype(dtype, device)
            self.programs[role] = {
                name: Program(graph, weights, arena, self.backend, dtype, self.caches)
                for name, graph in own.items()
            }
        self._bank = Bank([], device)
        decoders = self.programs.get("decoder", {}).items()
        self.steppers = {name: Stepper(program, manifest, pools) for name, program in decoders}
        self._results: dict[str, Tensor] = {}

    def describe(self) -> dict[str, Any]:
        name = (
            torch.cuda.get_device_name(self.device)
            if self.device.type == "cuda"
            else str(self.device)
        )
        return {"device": name, "kernels": self.backend.name}

    def measure_bandwidth(self) -> float:
        """The median of a few sums over more memory than any cache holds."""
        probe = torch.ones(
            min(PROBE_BYTES, devices.free_bytes(self.device) // 16) // 4, device=self.device
        )
        seconds = []
        for _ in range(7):
            started = time.perf_counter()
            torch.stack([probe.sum() for _ in range(4)]).sum().item()
            seconds.append((time.perf_counter() - started) / 4)
        return probe.nbytes / float(np.median(seconds))

    def run(self, step: Step) -> Outputs:
        stepper = self.steppers[step.graph]
        with self._working("decode" if is_steady(step) else "prefill"):
            stepper.run(step, self._bank_for(step.loras), self._timer(step.graph))
            return self._download(stepper.program, len(step.wanted))

    def execute(
        self, role: str, inputs: Mapping[str, Array], lora: Lora | None
    ) -> Generator[float, None, Outputs]:
        (program,) = self.programs[role].values()
        graph, counts = program.graph, dict.fromkeys(EXTENTS, 0)
        with self._working(role):
            for name, values in inputs.items():
                program.upload(name, values)
                if extent := graph.values[graph.inputs[name]].extent:
                    counts[extent] = len(values)
            bank = self._bank_for([lora])
            number = torch.tensor([[self._bank.number(lora)]], device=self.device)
            context = Context(counts, bank, dict.fromkeys((*EXTENTS, None), number))
            program.run(context, self._timer(graph.name))
            found = {
                n: program.rows(i, counts).to("cpu", copy=True).numpy()
                for n, i in graph.outputs.items()
            }
        yield 1.0
        return found

    @contextmanager
    def _working(self, phase: str) -> Iterator[None]:
        with ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.nvtx.range(phase))
            try:
                yield
            except torch.OutOfMemoryError:
                raise RequestError(f"{self.device} ran out of memory; {_TOO_FULL}") from None

    def _bank_for(self, loras: list[Lora | None]) -> Bank | None:
        needed = list(dict.fromkeys(filter(None, loras)))
        self._bank = self._bank.holding(needed)
        return self._bank if needed else None

    def _timer(self, graph: str) -> Callable[[Op], None] | None:
        if (events := self.events) is None:
            return None
        started = time.perf_counter()

        def note(op: Op) -> None:
            nonlocal started
            self._wait()
            events.append(OpEvent(graph, op, started, started := time.perf_counter()))

        return note

    def _download(self, program: Program, wanted: int) -> Outputs:
        """Into pinned memory that is used again. This is a step's one wait for the device."""
        for name, index in program.graph.outputs.items():
            rows = program.views[index][:wanted]
            if name not in self._results or len(self._results[name]) < wanted:
                self._results[name] = torch.empty(rows.shape, pin_memory=self.device.type == "cuda")
            self._results[name][:wanted].copy_(rows, non_blocking=True)
        self._wait()
        return {name: rows[:wanted].numpy() for name, rows in self._results.items()}

    def _wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.current_stream(self.device).synchronize()
