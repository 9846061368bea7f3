"""Calls the vendor's prefill and decode runtimes directly, with our own block tables and masks.

Its `generate` would prefill from position 0 every time, take only whole batches, keep the chosen
adapter as state, and sample its own way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rbln_cli.artifact.manifest import Manifest
from rbln_cli.engine.job import Floats
from rbln_cli.errors import RblnError, RequestError
from rbln_cli.prompt.record import Insert, Tile

Outputs = dict[str, Floats]


@dataclass(eq=False)
class Row:
    """One of the batch's places on the device."""

    index: int  # its row of the sliding layers' cache
    blocks: list[int] = field(default_factory=list)
    adapter_id: int = 0
    tokens: list[int] = field(default_factory=list)  # those that the cache holds
    inserts: Sequence[Insert] = ()
    features: dict[Insert, Floats] = field(default_factory=dict)
    skipped: int = 0  # cache slots left empty so that no chunk crossed a partition
    mask: torch.Tensor | None = None  # [max_seq_len]: the slots in use, if some are skipped


class VendorRuntime:
    def __init__(self, model: Any, manifest: Manifest, files: object) -> None:
        """`files` is kept alive for as long as the runtime may read them."""
        self._model, self._files = model, files
        folder = manifest.modules["decoder"].folder
        self._decoder = getattr(model, folder) if folder else model
        self._options = options = self._decoder.rbln_config
        self._tiles_have_a_batch_axis = manifest.architecture.startswith("Idefics3")
        if options.use_bidirectional_prefill:
            raise RblnError(
                "this model was compiled so that a prompt's tokens see those after them, and its "
                "answers would be wrong; compile it with `rbln compile`"
            )
        adapters = options.lora_config.adapters if options.use_lora else ()
        self.adapter_ids = {adapter.lora_name: adapter.lora_int_id for adapter in adapters}
        # The runtime with an image phase builds its mask from position 0, whatever it is given.
        self.can_resume = not (options.use_image_prefill or options.use_local_attention)
        self.takes_embeddings = options.use_inputs_embeds

    @torch.inference_mode()
    def encode(self, tile: Tile) -> Floats:
        pixels = torch.from_numpy(tile.values()).permute(2, 0, 1)[None].contiguous()
        if self._tiles_have_a_batch_axis:  # and a tile of exact zeros would be dropped as padding
            pixels = pixels[None] if pixels.any() else pixels[None] + 1e-4
        return self._model.get_image_features(pixels)[0].float().numpy()

    @torch.inference_mode()
    def prefill(self, row: Row, tokens: list[int], start: int, spare: int) -> Outputs:
        """`start` is a multiple of the chunk size. Unassigned table entries point at `spare`."""
        options, types = self._options, torch.zeros(1, len(tokens), dtype=torch.long)
        for insert in row.inserts:
            types[0, insert.start : insert.end] = int(insert.two_way)
        found = self._call(
            self._decoder.prefill_decoder,
            **self._inputs(row, tokens[start:], start),
            cache_position=torch.arange(start, len(tokens), dtype=torch.int32)[None],
            batch_idx=row.index,
            block_tables=self._tables([row], spare)[0],
            local_block_tables=_shorts([row.index]) if options.use_local_attention else None,
            token_type_ids=types if options.use_image_prefill else None,
            lora_int_ids=_ints([row.adapter_id]) if options.use_lora else None,
        )
        row.skipped = int(found.padded_cache_lengths or 0)
        row.mask = found.attention_mask[0].clone() if options.use_image_prefill else None
        return _last(found, 0)

    @torch.inference_mode()
    def decode(self, rows: list[Row], tokens: list[int], spare: int) -> list[Outputs]:
        options = self._options
        # Some NPUs need the longest row first.
        order = sorted(range(len(rows)), key=lambda i: -len(rows[i].tokens) - rows[i].skipped)
        rows, tokens = [rows[i] for i in order], [tokens[i] for i in order]
        slots = [len(row.tokens) + row.skipped for row in rows]
        each = [
            self._inputs(row, [t], len(row.tokens)) for row, t in zip(rows, tokens, strict=True)
        ]
        mask = None
        if options.use_attention_mask:
            mask = (torch.arange(options.max_seq_len) <= _ints(slots)[:, None]).to(options.dtype)
            for line, row, slot in zip(mask, rows, slots, strict=True):
                if row.mask is not None:
                    row.mask[slot] = 1
                    line[:] = row.mask
        found = self._call(
            self._decoder.decoders[len(rows)],
            **{name: torch.cat([inputs[name] for inputs in each]) for name in each[0]},
            cache_position=_ints(slots)[:, None],
            position_ids=_ints([len(row.tokens) for row in rows])[:, None],
            attention_mask=mask
            if mask is None or options.use_position_ids
            else mask[:, None, None],
            block_tables=self._tables(rows, spare),
            local_block_tables=_shorts([[r.index] for r in rows])
            if options.use_local_attention
            else None,
            lora_int_ids=_ints([row.adapter_id for row in rows]) if options.use_lora else None,
        )
        return [_last(found, order.index(i)) for i in range(len(rows))]

    def _inputs(self, row: Row, tokens: list[int], start: int) -> dict[str, torch.Tensor]:
        ids = torch.tensor([tokens])
        if not self.takes_embeddings:
            return {"input_ids": ids}
        given = []
        for insert in row.inserts:
            if (low := max(start, insert.start)) < (high := min(start + len(tokens), insert.end)):
                rows = row.features[insert][low - insert.start : high - insert.start]
                given.append((slice(low - start, high - start), torch.from_numpy(np.array(rows))))
                ids[0, given[-1][0]] = 0  # the image token may lie past the table
        embeddings = self._decoder.get_input_embeddings()(ids)
        for place, values in given:
            embeddings[0, place] = values
        return {"inputs_embeds": embeddings}

    def _tables(self, rows: list[Row], spare: int) -> torch.Tensor:
        width = self._options.max_seq_len // self._options.kvcache_block_size
        return _shorts([row.blocks + [spare] * (width - len(row.blocks)) for row in rows])

    @staticmethod
    def _call(runtime: Any, **inputs: Any) -> Any:
        try:
            return runtime(**inputs)
        except RuntimeError as fault:  # a timeout, or a device that has gone
            raise RequestError(f"the NPU failed: {fault}; check it with rbln-smi") from None


def _ints(values: Any) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _shorts(values: Any) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int16)


def _last(found: Any, row: int) -> Outputs:
    named = {f"hidden_states.{i}": states for i, states in enumerate(found.hidden_states or ())}
    return {
        name: t[row, -1].float().numpy() for name, t in (named | {"logits": found.logits}).items()
    }
