"""Runs an artifact's graphs on the CPU: one call into the extension for each step."""

import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from rbln_cli import platform
from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.memory import PoolShape, plan_memory
from rbln_cli.artifact.reader import Artifact
from rbln_cli.artifact.tensors import Array
from rbln_cli.engine.executor import OpEvent, Step, extent_counts
from rbln_cli.engine.job import Outputs
from rbln_cli.engine.protocols import BaseRunner
from rbln_cli.engine.runners import make_runner
from rbln_cli.errors import RblnError
from rbln_cli.targets import RuntimeOptions
from rbln_cli.targets.cpu import _native
from rbln_cli.targets.cpu.adapters import pack_adapter
from rbln_cli.targets.cpu.isa import choose_isa
from rbln_cli.targets.cpu.program import Program, bind_graphs

SLICE_SECONDS = 0.05  # in the extension, before Ctrl-C, a progress bar or a request is served
MAX_THREADS = 1024
PROBE_BYTES = 1 << 30


def open_runner(artifact: Artifact, options: RuntimeOptions) -> BaseRunner:
    memory = plan_memory(artifact.manifest)
    if shortfall := memory.shortfall():
        raise RblnError(shortfall)
    if options.threads is None:
        threads, cpus = platform.default_threads(), platform.cpus_to_pin()
    else:  # others may have the rest of the cores, and only the system knows which
        threads, cpus = options.threads, []
    if not 1 <= threads <= MAX_THREADS:
        raise RblnError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    return make_runner(CpuExecutor(artifact, memory.pools, threads, cpus), artifact, memory.pools)


class CpuExecutor:
    def __init__(
        self, artifact: Artifact, pools: list[PoolShape], threads: int, cpus: Sequence[int] = ()
    ) -> None:
        self.isa, self._warnings = choose_isa()
        self.threads = threads
        self._artifact = artifact
        self._adapters: WeakKeyDictionary[Lora, _native.Adapter] = WeakKeyDictionary()
        self.programs, self.caches = bind_graphs(artifact, pools)
        self.events: list[OpEvent] | None = None
        try:
            self._machine = _native.Machine(self.isa, threads, cpus)
        except RuntimeError as error:
            raise RblnError(f"cannot start {threads} threads: {error}; lower --threads") from None

    def describe(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"isa": self.isa, "threads": self.threads}
        return facts | {"warnings": self._warnings} if self._warnings else facts

    def measure_bandwidth(self) -> float:
        """Bytes per second: the median of a few reads of more memory than any cache holds."""
        probe = np.ones(min(PROBE_BYTES, platform.memory_bytes() // 16), np.uint8)
        seconds = []
        for _ in range(7):
            started = time.perf_counter()
            self._machine.read_through(probe)
            seconds.append(time.perf_counter() - started)
        return probe.nbytes / float(np.median(seconds))

    def run(self, step: Step) -> Outputs:
        program = self.programs["decoder"][step.graph]
        inputs = program.inputs
        rows, wanted = len(step.token_ids), len(step.wanted)
        source_rows = len(step.cross_attention_inputs.get("encoder_hidden_states", ()))
        inputs["input_ids"][:rows, 0] = step.token_ids
        inputs["cache_position"][:rows, 0] = step.positions
        inputs["attention_end"][:rows, 0] = step.attention_ends
        inputs["query_position"][:wanted, 0] = step.wanted
        if step.position_ids:
            inputs["position_ids"][:rows] = np.concatenate(step.position_ids)
        for first, embeddings in step.embeddings:
            inputs["inputs_embeds"][first : first + len(embeddings)] = embeddings
        for name, values in step.cross_attention_inputs.items():
            inputs[name][: len(values)] = values
        adapters = []  # for each of EXTENTS, each row's adapter
        if any(step.loras):
            by_sequence = [self._adapter(lora) for lora in step.loras]
            by_row = [by_sequence[sequence] for sequence in step.sequences]
            adapters = [by_row, [by_row[row] for row in step.wanted], by_row[:1] * source_rows]
        by_pool = zip(*step.block_tables, strict=True)
        tables = [[np.array(table) for table in pool] for pool in by_pool]
        extents = (rows, wanted, source_rows)
        native_step = _native.Step(extents, step.sequences, tables, adapters, step.top_k)
        for _ in self._run_ops("decoder", program, native_step):
            pass
        return {name: output[:wanted] for name, output in program.outputs.items()}

    def execute(
        self, role: str, inputs: Mapping[str, Array], lora: Lora | None
    ) -> Generator[float, None, Outputs]:
        (program,) = self.programs[role].values()
        graph = program.graph
        counts = extent_counts(graph, inputs)
        for name, values in inputs.items():
            program.inputs[name][: len(values)] = values
        adapters = [[self._adapter(lora)] * max(1, n) for n in counts.values()] if lora else []
        yield from self._run_ops(role, program, _native.Step([*counts.values()], (), (), adapters))
        outputs = {}
        for name, index in graph.outputs.items():
            value = graph.values[index]
            rows = counts[value.extent] if value.extent else value.rows
            outputs[name] = program.outputs[name][:rows].copy()
        return outputs

    def _adapter(self, lora: Lora | None) -> _native.Adapter | None:
        """Packs an adapter at its first use. A module's graphs all have the same linears."""
        if lora and lora not in self._adapters:
            programs = (next(iter(by_name.values())) for by_name in self.programs.values())
            linears = [
                (op, program.tensors.get(op.tensors.get("input_factors", "")))
                for program in programs
                for op in program.graph.ops
                if op.parts
            ]
            self._adapters[lora] = pack_adapter(lora, linears)
        return self._adapters[lora] if lora else None

    def _run_ops(self, role: str, program: Program, step: _native.Step) -> Iterator[float]:
        """Yields the share of the ops that are done, about every SLICE_SECONDS."""
        graph = program.graph
        try:
            if self.events is not None:
                for index, op in enumerate(graph.ops):
                    started = time.perf_counter()
                    self._machine.run(program.native, step, index, 0)
                    self.events.append(OpEvent(graph.name, op, started, time.perf_counter()))
                return
            done, total = 0, len(program.native)
            while (done := self._machine.run(program.native, step, done, SLICE_SECONDS)) < total:
                yield done / total
        except ValueError as error:
            path = self._artifact.manifest.modules[role].path(f"{graph.name}.json")
            raise self._artifact.damaged(path, error) from None
