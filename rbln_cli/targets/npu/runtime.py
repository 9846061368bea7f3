"""Calls the vendor's prefill and decode runtimes directly, with our own block tables and masks.

Its `generate` would prefill from position 0 every time, take only whole batches, keep the chosen
adapter as state, and sample its own way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.manifest import Manifest
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.prompt.record import Placeholder, Tile
from rbln_cli.targets.npu import towers
from rbln_cli.targets.npu.device import adapter_id, call, numbered, submodule


@dataclass(eq=False)
class Row:
    """One of the batch's places on the device."""

    index: int  # its row of the sliding layers' cache
    blocks: list[int] = field(default_factory=list)
    adapter_id: int = 0
    tokens: list[int] = field(default_factory=list)  # those that the cache holds
    placeholders: Sequence[Placeholder] = ()
    features: dict[Placeholder, Floats] = field(default_factory=dict)
    skipped: int = 0  # cache slots left empty so that no chunk crossed a partition
    mask: torch.Tensor | None = None  # [max_seq_len]: the slots in use, if some are skipped


class VendorRuntime:
    def __init__(self, model: Any, manifest: Manifest, files: object) -> None:
        """`files` is kept alive for as long as the runtime may read them."""
        self._model, self._files = model, files
        self._decoder = submodule(model, manifest.modules["decoder"].folder)
        self._options = options = self._decoder.rbln_config
        # The runtime with an image phase builds its mask from position 0, whatever it is given.
        self.can_resume = not (options.use_image_prefill or options.use_local_attention)
        self.takes_embeddings = options.use_inputs_embeds
        # These graphs scale whatever rows they are fed. transformers scales only the table's.
        scales = type(self._decoder).__name__ in ("RBLNGemmaForCausalLM", "RBLNGemma2ForCausalLM")
        self._graph_scale = self._decoder.config.hidden_size**0.5 if scales else 1.0

    def adapter_id(self, lora: Lora | None) -> int:
        return adapter_id(self._options, lora)

    def encode(self, tile: Tile) -> Floats:
        return call(towers.image_features, self._model, tile)

    @torch.inference_mode()
    def prefill(self, row: Row, tokens: list[int], start: int, spare: int) -> Outputs:
        """`start` is a multiple of the chunk size. Unassigned table entries point at `spare`."""
        options, types = self._options, torch.zeros(1, len(tokens), dtype=torch.long)
        for insert in row.placeholders:
            types[0, insert.start : insert.end] = int(insert.bidirectional)
        found = call(
            self._decoder.prefill_decoder,
            **self._inputs(row, tokens[start:], start),
            cache_position=torch.arange(start, len(tokens), dtype=torch.int32)[None],
            batch_idx=row.index,
            block_tables=self._tables([row], spare)[0] if options.use_global_attention else None,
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
        found = call(
            self._decoder.decoders[len(rows)],
            **{name: torch.cat([inputs[name] for inputs in each]) for name in each[0]},
            cache_position=_ints(slots)[:, None],
            position_ids=_ints([len(row.tokens) for row in rows])[:, None],
            attention_mask=mask
            if mask is None or options.use_position_ids
            else mask[:, None, None],
            block_tables=self._tables(rows, spare) if options.use_global_attention else None,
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
        for insert in row.placeholders:
            if (low := max(start, insert.start)) < (high := min(start + len(tokens), insert.end)):
                rows = row.features[insert][low - insert.start : high - insert.start]
                given.append((slice(low - start, high - start), torch.from_numpy(np.array(rows))))
                ids[0, given[-1][0]] = 0  # the image token may lie past the table
        embeddings = self._decoder.get_input_embeddings()(ids)
        for place, values in given:
            embeddings[0, place] = values / self._graph_scale
        return {"inputs_embeds": embeddings}

    def _tables(self, rows: list[Row], spare: int) -> torch.Tensor:
        width = self._options.max_seq_len // self._options.kvcache_block_size
        return _shorts([row.blocks + [spare] * (width - len(row.blocks)) for row in rows])


def _ints(values: Any) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _shorts(values: Any) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int16)


def _last(found: Any, row: int) -> Outputs:
    named = numbered("hidden_states", found.hidden_states)
    return {
        name: t[row, -1].float().numpy() for name, t in (named | {"logits": found.logits}).items()
    }
