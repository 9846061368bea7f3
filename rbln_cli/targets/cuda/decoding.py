"""Runs one decoder graph's steps. On a GPU, those of one shape are replayed as a CUDA graph."""

from collections.abc import Callable

import torch

from rbln_cli.artifact.manifest import Manifest
from rbln_cli.artifact.memory import PoolShape, source_block_size
from rbln_cli.engine.executor import Step
from rbln_cli.graph import Extent
from rbln_cli.targets.cuda.adapters import Bank
from rbln_cli.targets.cuda.caches import SOURCES, Controls
from rbln_cli.targets.cuda.program import Context, Program

STATES = "encoder_hidden_states"


def is_steady(step: Step) -> bool:
    """Padded to its graph's capacity, such a step always has the same shape."""
    return step.graph.startswith("decoder") and not len(step.source.get(STATES, ()))


def capture(run: Callable[[], None], device: torch.device) -> torch.cuda.CUDAGraph:
    """A graph that outlives any other.

    torch keeps one cuBLAS workspace for each stream, and frees it with any graph that was captured
    there. Its streams come from a small pool, so a new one may be shared all the same. With the
    workspaces cleared first, this graph allocates its own in its private memory, and with them
    cleared afterwards, nothing else is handed it. torch.compile does the same.
    """
    clear_workspaces = getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream(device)  # the default belongs to the first GPU that captured
    clear_workspaces()
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            run()
    finally:
        clear_workspaces()
    return graph


class Stepper:
    def __init__(self, program: Program, manifest: Manifest, pools: list[PoolShape]) -> None:
        decoder, graph = manifest.decoder, program.graph
        assert decoder
        self.program, self._max_seq_len = program, decoder.max_seq_len
        self._source_size = source_block_size(manifest.text) if manifest.text else None
        rows = graph.values[graph.inputs["input_ids"]].rows
        self._controls = Controls(rows, decoder, pools, program.weights.device)
        for name in graph.inputs.keys() & self._controls.views.keys():
            program.views[graph.inputs[name]] = self._controls.views[name]
        heads = next(graph.values[op.out] for op in graph.ops if op.kind == "paged_attention")
        sharing = heads.width // (decoder.kv_heads * decoder.head_dim)
        self._max_tile_rows = program.backend.max_tile_rows(sharing, decoder.head_dim)
        self.captured: dict[Bank | None, torch.cuda.CUDAGraph] = {}  # with adapters, and without

    def run(self, step: Step, bank: Bank | None, after_each_op: Callable[..., None] | None) -> None:
        """Queues the step, without waiting for it."""
        steady, count = is_steady(step), len(step.token_ids)
        tile_rows = 1 if count == len(step.block_tables) else min(self._max_tile_rows, count)
        tiles = self._controls.fill(step, steady, tile_rows, bank)
        for first, rows in step.embeddings:
            self.program.upload("inputs_embeds", rows, first)
        if len(states := step.source.get(STATES, ())):
            self.program.upload(STATES, step.source[STATES])
        replayable = steady and after_each_op is None and self.program.weights.device.type == "cuda"
        if replayable and bank in self.captured:
            self.captured[bank].replay()
            return

        counts: dict[Extent, int] = {
            "rows": count,
            "wanted": len(step.wanted),
            "source": len(states),
        }
        if steady:
            counts["rows"] = counts["wanted"] = self._controls.capacity
        self.program.run(
            self._context(counts, tiles, tile_rows, max(step.ends), bank), after_each_op
        )
        if replayable:  # now that every kernel has been compiled
            graph = capture(
                lambda: self.program.run(
                    self._context(counts, tiles, tile_rows, self._max_seq_len, bank)
                ),
                self.program.weights.device,
            )
            kept = {old: own for old, own in self.captured.items() if old is None or bank is None}
            self.captured = kept | {bank: graph}

    def _context(
        self, counts: dict[Extent, int], tiles: int, tile_rows: int, reach: int, bank: Bank | None
    ) -> Context:
        controls, own = self._controls, self._controls.views["adapters"]
        pools = controls.pools(tiles, tile_rows, reach)
        if self._source_size:
            pools[SOURCES] = controls.sources(tiles, self._source_size, counts["source"])
        numbers: dict[Extent | None, torch.Tensor] = {
            "rows": own[: counts["rows"]],
            "source": own[:1],
        }
        numbers["wanted"] = controls.views["wanted_adapters"][: counts["wanted"]]
        return Context(counts, bank, numbers, pools)
