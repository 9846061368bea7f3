"""Runs an artifact's graphs on the CPU: one call into the extension for each step."""

import os
import time
from collections.abc import Generator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from rbln_cli import platform
from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.manifest import Manifest
from rbln_cli.artifact.memory import (
    CACHE_TILE,
    ELEMENT_BYTES,
    PoolShape,
    plan_memory,
    source_block_size,
)
from rbln_cli.artifact.reader import Artifact
from rbln_cli.artifact.signature import checked_graphs
from rbln_cli.artifact.tensors import Array
from rbln_cli.engine.executor import OpEvent, Step
from rbln_cli.engine.job import Outputs
from rbln_cli.engine.protocols import Device
from rbln_cli.engine.runners import runner_over
from rbln_cli.errors import RblnError
from rbln_cli.graph import EXTENTS
from rbln_cli.targets import RuntimeOptions
from rbln_cli.targets.cpu import _native
from rbln_cli.targets.cpu.adapters import pack_adapter
from rbln_cli.targets.cpu.program import Caches, Program, reserve
from rbln_cli.units import round_up

SLICE_SECONDS = 0.05  # between chances for Ctrl-C, a progress bar or another request
MAX_THREADS = 1024
PROBE_BYTES = 1 << 30


def chosen_isa() -> str:
    supported = _native.supported_isas()
    name = os.environ.get("RBLN_CPU_ISA") or supported[0]
    if name not in supported:
        raise RblnError(f"RBLN_CPU_ISA is '{name}', and this CPU runs: {', '.join(supported)}")
    return name


def open_runner(artifact: Artifact, options: RuntimeOptions) -> Device:
    memory = plan_memory(artifact.manifest)
    if shortfall := memory.shortfall():
        raise RblnError(shortfall)
    threads = platform.default_threads() if options.threads is None else options.threads
    if not 1 <= threads <= MAX_THREADS:
        raise RblnError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    return runner_over(CpuExecutor(artifact, memory.pools, threads), artifact, memory.pools)


class CpuExecutor:
    def __init__(self, artifact: Artifact, pools: list[PoolShape], threads: int) -> None:
        self.isa, self.threads, self._artifact = chosen_isa(), threads, artifact
        self._adapters: WeakKeyDictionary[Lora, _native.Adapter] = WeakKeyDictionary()
        self.programs, self.caches = bind_graphs(artifact, pools)
        self.events: list[OpEvent] | None = None
        try:
            self._machine = _native.Machine(self.isa, threads)
        except RuntimeError as error:
            raise RblnError(f"cannot start {threads} threads: {error}; lower --threads") from None

    def describe(self) -> dict[str, Any]:
        return {"isa": self.isa, "threads": self.threads}

    def measure_bandwidth(self) -> float:
        """The median of a few reads through more memory than any cache holds."""
        probe, seconds = np.ones(min(PROBE_BYTES, platform.memory_bytes() // 16), np.uint8), []
        for _ in range(7):
            started = time.perf_counter()
            self._machine.read_through(probe)
            seconds.append(time.perf_counter() - started)
        return probe.nbytes / float(np.median(seconds))

    def _packed(self, lora: Lora | None) -> _native.Adapter | None:
        if lora and lora not in self._adapters:
            programs = (next(iter(programs.values())) for programs in self.programs.values())
            linears = [
                (op, program.tensors.get(op.tensors.get("input_factors", "")))
                for program in programs
                for op in program.graph.ops
                if op.parts
            ]
            self._adapters[lora] = pack_adapter(lora, linears)
        return self._adapters[lora] if lora else None

    def run(self, step: Step) -> Outputs:
        program = self.programs["decoder"][step.graph]
        inputs, rows, wanted = program.inputs, len(step.token_ids), len(step.wanted)
        inputs["input_ids"][:rows, 0] = step.token_ids
        inputs["cache_position"][:rows, 0] = step.positions
        inputs["attention_end"][:rows, 0] = step.ends
        inputs["query_position"][:wanted, 0] = step.wanted
        for first, embeddings in step.embeddings:
            inputs["inputs_embeds"][first : first + len(embeddings)] = embeddings
        for name, values in step.source.items():
            inputs[name][: len(values)] = values
        adapters, source = [], len(step.source.get("encoder_hidden_states", ()))
        if any(step.loras):
            packed = [self._packed(lora) for lora in step.loras]
            by_row = [packed[sequence] for sequence in step.sequences]
            adapters = [by_row, [by_row[row] for row in step.wanted], by_row[:1] * source]
        tables = [
            [np.array(table) for table in pool] for pool in zip(*step.block_tables, strict=True)
        ]
        native = _native.Step((rows, wanted, source), step.sequences, tables, adapters)
        for _ in self._execute("decoder", program, native):
            pass
        return {name: output[:wanted] for name, output in program.outputs.items()}

    def execute(
        self, role: str, inputs: Mapping[str, Array], lora: Lora | None
    ) -> Generator[float, None, Outputs]:
        (program,) = self.programs[role].values()
        graph, counts = program.graph, dict.fromkeys(EXTENTS, 0)
        for name, values in inputs.items():
            program.inputs[name][: len(values)] = values
            if extent := graph.values[graph.inputs[name]].extent:
                counts[extent] = len(values)
        adapters = [[self._packed(lora)] * max(1, n) for n in counts.values()] if lora else []
        yield from self._execute(role, program, _native.Step([*counts.values()], (), (), adapters))
        extents = {name: graph.values[index].extent for name, index in graph.outputs.items()}
        return {n: program.outputs[n][: e and counts[e]].copy() for n, e in extents.items()}

    def _execute(
        self, role: str, program: Program, step: _native.Step
    ) -> Generator[float, None, None]:
        done, total = 0, len(program.native)
        try:
            if self.events is not None:
                for number, op in enumerate(program.graph.ops):
                    started = time.perf_counter()
                    self._machine.run(program.native, step, number, 0)
                    self.events.append(
                        OpEvent(program.graph.name, op, started, time.perf_counter())
                    )
                return
            while (done := self._machine.run(program.native, step, done, SLICE_SECONDS)) < total:
                yield done / total
        except ValueError as error:
            name = self._artifact.manifest.modules[role].path(f"{program.graph.name}.json")
            raise self._artifact.damaged(name, error) from None


def bind_graphs(
    artifact: Artifact, pools: list[PoolShape]
) -> tuple[dict[str, dict[str, Program]], Caches]:
    """By role and name. Binding checks every operand."""
    caches = _reserve_caches(artifact.manifest, pools)
    programs: dict[str, dict[str, Program]] = {}
    for role, module in artifact.manifest.modules.items():
        graphs, tensors = checked_graphs(artifact, role), artifact.weights(module)
        arena, programs[role] = reserve(max(graph.arena_bytes for graph in graphs.values())), {}
        for name, graph in graphs.items():
            try:
                programs[role][name] = Program(
                    graph, tensors, arena, caches if role == "decoder" else {}
                )
            except ValueError as error:
                raise artifact.damaged(module.path(f"{name}.json"), error) from None
    return programs, caches


def _reserve_caches(manifest: Manifest, pools: list[PoolShape]) -> Caches:
    decoder, text = manifest.decoder, manifest.text
    if decoder is None:
        return {}

    def cache(num_blocks: int, block_size: int) -> dict[str, Any]:
        slots = round_up(num_blocks * block_size, CACHE_TILE)
        column_bytes = slots * decoder.kv_heads * ELEMENT_BYTES[decoder.cache_format]
        return {
            "num_blocks": num_blocks,
            "block_size": block_size,
            # The kernels have no bfloat16 cache. Only cuda asks for one, and binds just to check.
            "cache_format": decoder.cache_format.removeprefix("b"),
            "keys": reserve(column_bytes * decoder.head_dim),
            "values": reserve(column_bytes * round_up(decoder.head_dim, CACHE_TILE)),
        }

    numbers = map([pool.window for pool in pools].index, decoder.windows)
    paged = [cache(pools[n].num_blocks, decoder.kvcache_block_size) | {"pool": n} for n in numbers]
    crossing = [cache(text.batch_size, source_block_size(text)) for _ in paged] if text else []
    return {"paged_attention": paged, "cross_attention": crossing}
