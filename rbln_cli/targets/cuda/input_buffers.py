"""A decoder step's integer inputs on the device: token ids, positions, slots and block tables."""

from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rbln_cli.artifact.manifest import Decoder
from rbln_cli.artifact.memory import PoolShape, blocks_per_sequence
from rbln_cli.artifact.tensors import Array
from rbln_cli.engine.executor import Step
from rbln_cli.engine.sequence import NO_BLOCK
from rbln_cli.targets.cuda.adapters import NO_ADAPTER, AdapterSet
from rbln_cli.targets.cuda.operands import AttentionMetadata, Segments
from rbln_cli.units import round_up


class Tiles(NamedTuple):
    """See `AttentionMetadata`."""

    table: Tensor
    max_rows: int


class StepLayout(NamedTuple):
    """How a step's rows divide among its sequences."""

    tiles: Tiles
    wanted_tiles: Tiles  # of the wanted rows alone
    segments: Segments


class InputBuffers:
    """Named views of one buffer, which is copied to the device at once and never moves, so that a
    CUDA graph can read it."""

    def __init__(
        self,
        capacity: int,
        decoder: Decoder,
        pools: list[PoolShape],
        max_tile_rows: int,
        device: torch.device,
    ) -> None:
        self.capacity = capacity
        self._block_size = decoder.kvcache_block_size
        self._max_tile_rows = max_tile_rows
        self.pools = [pool for pool in pools if not pool.holds_states]
        self._spare_state = pools[-1].num_blocks if pools[-1].holds_states else None
        columns = ["input_ids", "cache_position", "attention_end", "query_position", "source_slot"]
        columns += ["source_end", "adapter_ids", "wanted_adapter_ids", "zeros"]
        shapes = dict.fromkeys(columns, (capacity, 1))
        shapes |= dict.fromkeys(("tiles", "wanted_tiles"), (capacity, 3))
        shapes |= {"segments": (capacity, 4), "position_ids": (capacity, decoder.position_axes)}
        tables_shape = (min(capacity, decoder.batch_size), blocks_per_sequence(decoder))
        for pool in range(len(self.pools)):
            shapes[f"slots{pool}"] = shapes[f"begins{pool}"] = (capacity, 1)
            shapes[f"block_tables{pool}"] = tables_shape
        sizes = [round_up(rows * width, 4) for rows, width in shapes.values()]  # 16-byte aligned
        self._on_host = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
        self._on_device = torch.zeros_like(self._on_host, device=device)

        def split(buffer: Tensor) -> dict[str, Tensor]:
            parts = zip(shapes.items(), buffer.split(sizes), strict=True)
            return {name: part[: n * width].view(n, width) for (name, (n, width)), part in parts}

        self.views = split(self._on_device)
        self._arrays = {name: view.numpy() for name, view in split(self._on_host).items()}

    def fill(self, step: Step, pad: bool, adapters: AdapterSet | None) -> StepLayout:
        """With `pad`, unused rows become sequences of one token."""
        self._fill_rows(step, adapters)
        rows = len(step.token_ids)
        padding = range(rows, self.capacity if pad else rows)
        sequences = [*step.sequences, *padding]
        wanted = self._arrays["query_position"][:, 0] if pad else step.wanted
        max_tile_rows = 1 if pad else self._max_tile_rows
        layout = StepLayout(
            self._fill_tiles("tiles", sequences, max_tile_rows),
            self._fill_tiles("wanted_tiles", [sequences[row] for row in wanted], max_tile_rows),
            self._fill_segments(step, sequences),
        )
        self._fill_pools(step, np.array(sequences), padding)
        self._on_device.copy_(self._on_host, non_blocking=True)
        return layout

    def _fill_tiles(self, name: str, sequences: list[int], max_rows: int) -> Tiles:
        tiles = _cut_into_tiles(sequences, max_rows)
        self._arrays[name][: len(tiles)] = np.reshape(tiles, (-1, 3))
        return Tiles(self.views[name][: len(tiles)], max((n for _, n, _ in tiles), default=1))

    def _fill_segments(self, step: Step, sequences: list[int]) -> Segments:
        if self._spare_state is None:
            return Segments(self.views["segments"][:0], 0)
        runs = _cut_into_tiles(sequences, len(sequences))
        slots = [list(by_pool[-1]) for by_pool in step.block_tables]
        slots += [[NO_BLOCK, self._spare_state]] * (len(runs) - len(slots))
        self._arrays["segments"][: len(runs)] = [(first, n, *slots[s]) for first, n, s in runs]
        return Segments(self.views["segments"][: len(runs)], max(n for _, n, _ in runs))

    def _fill_rows(self, step: Step, adapters: AdapterSet | None) -> None:
        ids = [adapters.id_of(step.loras[s]) if adapters else NO_ADAPTER for s in step.sequences]
        columns = {
            "input_ids": (step.token_ids, 0),
            "cache_position": (step.positions, 0),
            "attention_end": (step.attention_ends, 1),
            "query_position": (step.wanted, 0),
            "adapter_ids": (ids, NO_ADAPTER),
            "wanted_adapter_ids": ([ids[row] for row in step.wanted], NO_ADAPTER),
        }
        if step.cross_attention_inputs:
            columns["source_slot"] = (step.cross_attention_inputs["source_slot"][:, 0].tolist(), 0)
            columns["source_end"] = (step.cross_attention_inputs["source_end"][:, 0].tolist(), 1)
        for name, (values, pad_value) in columns.items():
            self._arrays[name][:, 0] = pad_value
            self._arrays[name][: len(values), 0] = values
        if step.position_ids:
            self._arrays["position_ids"][: len(step.token_ids)] = np.concatenate(step.position_ids)

    def _fill_pools(self, step: Step, sequences: Array, padding: range) -> None:
        arrays, size = self._arrays, self._block_size
        rows = len(sequences)
        positions = arrays["cache_position"][:rows, 0]
        for index, pool in enumerate(self.pools):
            tables = arrays[f"block_tables{index}"]
            for table, by_pool in zip(tables, step.block_tables, strict=False):
                table[: len(by_pool[index])] = by_pool[index]
            tables[padding.start : padding.stop, 0] = pool.num_blocks  # the spare block
            blocks = tables[sequences, positions // size]
            arrays[f"slots{index}"][:rows, 0] = blocks * size + positions % size
            if pool.window:
                arrays[f"begins{index}"][:rows, 0] = np.maximum(0, positions - pool.window + 1)

    def paged_attention(
        self, pool: int, tiles: Tiles, max_seq_len: int
    ) -> tuple[Tensor, AttentionMetadata]:
        """The slots that the step's keys go to, and the keys that its rows attend to."""
        views = self.views
        return views[f"slots{pool}"][:, 0], AttentionMetadata(
            begins=views[f"begins{pool}"][:, 0],
            ends=views["attention_end"][:, 0],
            tiles=tiles.table,
            tile_rows=tiles.max_rows,
            max_seq_len=max_seq_len,
            block_tables=views[f"block_tables{pool}"],
            block_size=self._block_size,
        )

    def cross_attention(
        self, tiles: Tiles, block_size: int, source_rows: int
    ) -> tuple[Tensor, AttentionMetadata]:
        """The same for cross-attention. Each row is a sequence, whose one block is its source."""
        views = self.views
        offsets = torch.arange(source_rows, device=self._on_device.device)
        return views["source_slot"][0] * block_size + offsets, AttentionMetadata(
            begins=views["zeros"][:, 0],
            ends=views["source_end"][:, 0],
            tiles=tiles.table,
            tile_rows=1,
            max_seq_len=block_size,
            block_tables=views["source_slot"],
            block_size=block_size,
        )


def _cut_into_tiles(sequences: list[int], tile_rows: int) -> list[tuple[int, int, int]]:
    """Takes each row's sequence, and gives each tile's first row, number of rows and sequence."""
    tiles = []
    first = 0
    for sequence, rows in groupby(sequences):
        end = first + len(list(rows))
        for row in range(first, end, tile_rows):
            tiles.append((row, min(tile_rows, end - row), sequence))
        first = end
    return tiles
