"""Runs an artifact's graphs through torch. On a GPU, decode steps replay CUDA graphs."""

import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.memory import PoolShape, plan_memory, source_block_size
from rbln_cli.artifact.reader import Artifact
from rbln_cli.artifact.tensors import Array
from rbln_cli.engine.executor import OpEvent, Step
from rbln_cli.engine.job import Device, Outputs
from rbln_cli.engine.runners import runner_over
from rbln_cli.errors import RblnError, RequestError
from rbln_cli.graph import EXTENTS, Extent, Graph
from rbln_cli.targets import RuntimeOptions
from rbln_cli.targets.cpu.executor import bind_graphs
from rbln_cli.targets.cuda import caches, devices
from rbln_cli.targets.cuda.adapters import Bank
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
        self.device, self._manifest = device, manifest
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
            self.programs[role] = {
                name: Program(graph, weights, arena, self.backend, dtype, self.caches)
                for name, graph in own.items()
            }
        self._bank = Bank([], device)
        self._controls: dict[str, caches.Controls] = {}
        self.captured: dict[
            tuple[str, bool], torch.cuda.CUDAGraph
        ] = {}  # by name, and if it adapts
        self._results: dict[str, Tensor] = {}
        for name, program in self.programs.get("decoder", {}).items():
            assert decoder
            inputs = program.graph.inputs
            controls = self._controls[name] = caches.Controls(
                len(program.views[inputs["input_ids"]]), decoder, pools, device
            )
            for key in inputs.keys() & controls.views.keys():
                program.views[inputs[key]] = controls.views[key]
            first = next(op for op in program.graph.ops if op.kind == "paged_attention")
            sharing = program.graph.values[first.out].width // (decoder.kv_heads * decoder.head_dim)
            self._tile_rows = self.backend.most_tile_rows(sharing, decoder.head_dim)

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
        program, controls = self.programs["decoder"][step.graph], self._controls[step.graph]
        states = step.source.get("encoder_hidden_states", np.empty(0))
        # Padded to its capacity, a step of one row for each sequence always has the same shape.
        steady = step.graph.startswith("decoder") and not len(states)
        with self._working("decode" if steady else "prefill"):
            bank = self._bank_for(step.loras)
            tile_rows = (
                1
                if len(step.token_ids) == len(step.block_tables)
                else min(self._tile_rows, len(step.token_ids))
            )
            tiles = controls.fill(step, steady, tile_rows, self._bank)
            for first, rows in step.embeddings:
                self._upload(program, "inputs_embeds", rows, first)
            if len(states):
                self._upload(program, "encoder_hidden_states", states)

            def context(reach: int) -> Context:
                rows, wanted = (
                    (controls.capacity,) * 2 if steady else map(len, (step.token_ids, step.wanted))
                )
                own, pools = controls.views["adapters"], controls.pools(tiles, tile_rows, reach)
                if text := self._manifest.text:
                    pools[caches.SOURCES] = controls.sources(
                        tiles, source_block_size(text), len(states)
                    )
                numbers: dict[Extent | None, Tensor] = {"rows": own[:rows], "source": own[:1]}
                numbers["wanted"] = controls.views["wanted_adapters"][:wanted]
                return Context(
                    {"rows": rows, "wanted": wanted, "source": len(states)}, bank, numbers, pools
                )

            key, capturable = (step.graph, bank is not None), steady and self.events is None
            if capturable and key in self.captured:
                self.captured[key].replay()
            else:
                self._queue(program, context(max(step.ends)))
                if capturable and self.device.type == "cuda":  # now that every kernel is compiled
                    assert self._manifest.decoder
                    graph = torch.cuda.CUDAGraph()
                    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                        self._queue(program, context(self._manifest.decoder.max_seq_len))
                    self.captured[key] = graph
            return self._download(program, len(step.wanted))

    def execute(
        self, role: str, inputs: Mapping[str, Array], lora: Lora | None
    ) -> Generator[float, None, Outputs]:
        (program,) = self.programs[role].values()
        graph, counts = program.graph, dict.fromkeys(EXTENTS, 0)
        with self._working(role):
            for name, values in inputs.items():
                self._upload(program, name, values)
                if extent := graph.values[graph.inputs[name]].extent:
                    counts[extent] = len(values)
            bank = self._bank_for([lora])
            number = torch.tensor([[self._bank.number(lora)]], device=self.device)
            context = Context(counts, bank, dict.fromkeys((*EXTENTS, None), number))
            self._queue(program, context)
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
        if (bank := self._bank.holding(needed)) is not self._bank:
            self.captured = {key: graph for key, graph in self.captured.items() if not key[1]}
            self._bank = bank
        return bank if needed else None

    def _queue(self, program: Program, context: Context) -> None:
        started = time.perf_counter()
        for op in program.run(context):
            if self.events is not None:
                self._wait()
                self.events.append(
                    OpEvent(program.graph.name, op, started, started := time.perf_counter())
                )

    def _upload(self, program: Program, name: str, rows: Array, first: int = 0) -> None:
        view = program.views[program.graph.inputs[name]]
        view[first : first + len(rows)] = torch.from_numpy(np.require(rows, requirements="W"))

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
