"""Runs one decoder graph's steps. On a GPU, decode steps are replayed as a CUDA graph."""

from collections.abc import Callable

import torch

from rbln_cli.artifact.manifest import Manifest
from rbln_cli.artifact.memory import PoolShape, source_block_size
from rbln_cli.engine.executor import Step
from rbln_cli.graph import Extent, Op
from rbln_cli.targets.cuda.adapters import AdapterSet
from rbln_cli.targets.cuda.caches import CROSS_POOL
from rbln_cli.targets.cuda.input_buffers import InputBuffers
from rbln_cli.targets.cuda.program import Context, Program

ENCODER_STATES = "encoder_hidden_states"


def is_decode(step: Step) -> bool:
    """A decode step always has the same shape, once it is padded to its graph's batch size."""
    return step.graph.startswith("decoder") and not len(
        step.cross_attention_inputs.get(ENCODER_STATES, ())
    )


def capture(run: Callable[[], None], device: torch.device) -> torch.cuda.CUDAGraph:
    """Captures a CUDA graph that stays valid when any other graph is dropped.

    torch keeps one cuBLAS workspace for each stream, and frees it with any graph that was captured
    there. Its streams come from a small pool, so a new one may be shared all the same. With the
    workspaces cleared first, this graph allocates its own in its private memory, and with them
    cleared afterwards, nothing else is handed it. torch.compile does the same.
    """
    clear_workspaces = getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream(device)  # torch's default is on the first GPU that captured
    clear_workspaces()
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            run()
    finally:
        clear_workspaces()
    return graph


class DecoderRunner:
    def __init__(self, program: Program, manifest: Manifest, pools: list[PoolShape]) -> None:
        decoder, graph = manifest.decoder, program.graph
        assert decoder
        self.program = program
        # At most two: one without adapters, and one for the latest set of them.
        self.cuda_graphs: dict[AdapterSet | None, torch.cuda.CUDAGraph] = {}
        self._device = program.weights.device
        self.can_capture = self._device.type == "cuda"
        self._max_seq_len = decoder.max_seq_len
        self._source_block_size = source_block_size(manifest.text) if manifest.text else None
        capacity = graph.values[graph.inputs["input_ids"]].rows
        tile_rows = program.max_tile_rows()
        self._buffers = InputBuffers(capacity, decoder, pools, tile_rows, self._device)
        for name in graph.inputs.keys() & self._buffers.views.keys():
            program.views[graph.inputs[name]] = self._buffers.views[name]

    def run(
        self, step: Step, adapters: AdapterSet | None, after_each_op: Callable[[Op], None] | None
    ) -> None:
        """Queues the step, without waiting for the device."""
        buffers = self._buffers
        decode = is_decode(step)
        rows = len(step.token_ids)
        layout = buffers.fill(step, decode, adapters)
        for table in self.program.host_tables:
            table.fetch(step.token_ids)
        for first, embeddings in step.embeddings:
            self.program.upload("inputs_embeds", embeddings, first)
        source_rows = len(step.cross_attention_inputs.get(ENCODER_STATES, ()))
        if source_rows:
            self.program.upload(ENCODER_STATES, step.cross_attention_inputs[ENCODER_STATES])
        use_cuda_graph = decode and after_each_op is None and self.can_capture
        if use_cuda_graph and adapters in self.cuda_graphs:
            self.cuda_graphs[adapters].replay()
            return

        wanted = len(step.wanted)
        if decode:
            rows = wanted = buffers.capacity
        counts: dict[Extent, int] = {"rows": rows, "wanted": wanted, "source": source_rows}
        adapter_ids: dict[Extent | None, torch.Tensor] = {
            "rows": buffers.views["adapter_ids"][:rows],
            "wanted": buffers.views["wanted_adapter_ids"][:wanted],
            "source": buffers.views["adapter_ids"][:1],
        }

        def context(max_seq_len: int) -> Context:
            pools = {
                pool: buffers.paged_attention(pool, layout.tiles, max_seq_len)
                for pool in range(len(buffers.pools))
            }
            if block_size := self._source_block_size:
                pools[CROSS_POOL] = buffers.cross_attention(layout.tiles, block_size, source_rows)
            return Context(counts, adapters, adapter_ids, pools, layout, decode)

        self.program.run(context(max(step.attention_ends)), after_each_op)
        if use_cuda_graph:  # the eager run above has compiled every kernel
            graph = capture(lambda: self.program.run(context(self._max_seq_len)), self._device)
            if adapters is not None:
                self.cuda_graphs = {key: g for key, g in self.cuda_graphs.items() if key is None}
            self.cuda_graphs[adapters] = graph
