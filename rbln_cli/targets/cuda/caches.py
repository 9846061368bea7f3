"""The KV cache on a device, and the integers that steer a decoder's step through it."""

from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rbln_cli.artifact.manifest import Decoder, Manifest
from rbln_cli.artifact.memory import PoolShape, blocks_per_sequence, source_block_size
from rbln_cli.artifact.tensors import Array
from rbln_cli.engine.executor import Step
from rbln_cli.targets.cuda.adapters import NO_ADAPTER, Bank
from rbln_cli.targets.cuda.operands import Sight
from rbln_cli.units import round_up

SOURCES = -1  # the pool of cross-attention
_DTYPES = {"fp8": torch.float8_e4m3fn}


class Cache(NamedTuple):
    pool: int
    keys: Tensor  # [slots, kv_heads * head_dim]
    values: Tensor


def allocate(
    manifest: Manifest, pools: list[PoolShape], device: torch.device
) -> dict[str, list[Cache]]:
    """By kind of op. Each pool has a block more than the engine knows, for padding to write to."""
    decoder, text = manifest.decoder, manifest.text
    if decoder is None:
        return {}
    dtype = _DTYPES.get(decoder.cache_format) or getattr(torch, decoder.cache_format)

    def cache(pool: int, slots: int) -> Cache:
        shape = (slots, decoder.kv_heads * decoder.head_dim)
        return Cache(pool, *(torch.empty(shape, dtype=dtype, device=device) for _ in "kv"))

    numbers = map([pool.window for pool in pools].index, decoder.windows)
    paged = [cache(n, (pools[n].num_blocks + 1) * decoder.kvcache_block_size) for n in numbers]
    slots = text.batch_size * source_block_size(text) if text else 0
    return {
        "paged_attention": paged,
        "cross_attention": [cache(SOURCES, slots) for _ in paged if text],
    }


class Controls:
    """All of a step's integers, in one buffer that is copied to the device at once and never
    moves, so that a CUDA graph can read it."""

    def __init__(
        self, rows: int, decoder: Decoder, pools: list[PoolShape], device: torch.device
    ) -> None:
        self._decoder, self._pools, self.capacity = decoder, pools, rows
        names = ["input_ids", "cache_position", "attention_end", "query_position", "source_slot"]
        names += ["source_end", "adapters", "wanted_adapters", "zeros"]
        shapes = dict.fromkeys(names, (rows, 1)) | {"tiles": (rows, 3)}
        for number in range(len(pools)):
            shapes |= dict.fromkeys((f"slots{number}", f"begins{number}"), (rows, 1))
            shapes[f"tables{number}"] = (
                min(rows, decoder.batch_size),
                blocks_per_sequence(decoder),
            )
        sizes = [round_up(rows * width, 4) for rows, width in shapes.values()]
        self._host = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = torch.zeros_like(self._host, device=device)

        def views(buffer: Tensor) -> dict[str, Tensor]:
            parts = zip(shapes.items(), buffer.split(sizes), strict=True)
            return {name: part[: n * width].view(n, width) for (name, (n, width)), part in parts}

        self.views = views(self._device)
        self._arrays: Mapping[str, Array] = {n: t.numpy() for n, t in views(self._host).items()}

    def fill(self, step: Step, padded: bool, tile_rows: int, bank: Bank | None) -> int:
        """Rows past the step's become sequences of one token, if `padded`. Returns the tiles."""
        arrays, size, count = self._arrays, self._decoder.kvcache_block_size, len(step.token_ids)
        spare = range(count, self.capacity if padded else count)
        numbers = [bank.number(step.loras[s]) if bank else NO_ADAPTER for s in step.sequences]
        columns = {
            "input_ids": (step.token_ids, 0),
            "cache_position": (step.positions, 0),
            "attention_end": (step.ends, 1),
            "query_position": (step.wanted, 0),
            "adapters": (numbers, NO_ADAPTER),
            "wanted_adapters": ([numbers[row] for row in step.wanted], NO_ADAPTER),
        }
        if step.source:
            columns["source_slot"] = (step.source["source_slot"][:, 0].tolist(), 0)
            columns["source_end"] = (step.source["source_end"][:, 0].tolist(), 1)
        for name, (values, filler) in columns.items():
            arrays[name][:, 0] = filler
            arrays[name][: len(values), 0] = values

        tiles, first = [], 0
        for sequence, rows in groupby([*step.sequences, *spare]):
            end = first + len(list(rows))
            tiles += [
                (row, min(tile_rows, end - row), sequence) for row in range(first, end, tile_rows)
            ]
            first = end
        arrays["tiles"][: len(tiles)] = tiles

        sequences, positions = (
            np.array([*step.sequences, *spare]),
            arrays["cache_position"][:first, 0],
        )
        for number, pool in enumerate(self._pools):
            tables = arrays[f"tables{number}"]
            for table, own in zip(tables, step.block_tables, strict=False):
                table[: len(own[number])] = own[number]
            tables[spare.start : spare.stop, 0] = pool.num_blocks
            arrays[f"slots{number}"][:first, 0] = (
                tables[sequences, positions // size] * size + positions % size
            )
            if pool.window:
                arrays[f"begins{number}"][:first, 0] = np.maximum(0, positions - pool.window + 1)
        self._device.copy_(self._host, non_blocking=True)
        return len(tiles)

    def pools(self, tiles: int, tile_rows: int, reach: int) -> dict[int, tuple[Tensor, Sight]]:
        views, size = self.views, self._decoder.kvcache_block_size
        shared = (views["attention_end"][:, 0], views["tiles"][:tiles], tile_rows, reach)
        return {
            n: (
                views[f"slots{n}"][:, 0],
                Sight(views[f"begins{n}"][:, 0], *shared, views[f"tables{n}"], size),
            )
            for n in range(len(self._pools))
        }

    def sources(self, tiles: int, block_size: int, new_rows: int) -> tuple[Tensor, Sight]:
        """Each row is a sequence, whose one block is its source's."""
        views = self.views
        slots = views["source_slot"][0] * block_size + torch.arange(
            new_rows, device=self._device.device
        )
        seen = (
            views["zeros"][:, 0],
            views["source_end"][:, 0],
            views["tiles"][:tiles],
            1,
            block_size,
        )
        return slots, Sight(*seen, views["source_slot"], block_size)
