"""Calls the vendor's prefill and decode runtimes directly, with our own block tables and masks.

The vendor's `generate` would prefill from position 0 every time, take only whole batches, keep the
chosen adapter as state, and sample its own way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.prompt.inputs import Placeholder, Tile
from rbln_cli.targets.npu.run import device, towers
from rbln_cli.targets.npu.run.device import Tensors, VendorModel, call, int16, int32


@dataclass(eq=False)
class BatchRow:
    """One row of the device's batch, and what its KV cache holds."""

    index: int  # also its row in the sliding layers' cache
    blocks: list[int] = field(default_factory=list)
    adapter_id: int = 0
    tokens: list[int] = field(default_factory=list)
    placeholders: Sequence[Placeholder] = ()
    features: dict[Placeholder, Floats] = field(default_factory=dict)
    skipped: int = 0  # cache slots left empty so that no chunk crossed a partition
    mask: torch.Tensor | None = None  # [max_seq_len]: the slots in use, if some are skipped


class VendorDecoder:
    def __init__(self, root: VendorModel, folder: str) -> None:
        self._root = root
        self.model = model = device.submodule(root, folder)
        self._options = options = model.rbln_config
        # The runtime with an image phase builds its mask from position 0, whatever it is given.
        self.can_resume = not (options.use_image_prefill or options.use_local_attention)
        self.takes_embeddings = options.use_inputs_embeds
        scales = device.family_of(model).scales_embeddings
        self._embedding_scale = model.config.hidden_size**0.5 if scales else 1.0

    def encode_image(self, tile: Tile) -> Floats:
        return call(towers.image_features, self._root, tile).numpy()

    @torch.inference_mode()
    def prefill(self, row: BatchRow, tokens: list[int], start: int, padding_block: int) -> Outputs:
        """`start` is a multiple of the chunk size."""
        options = self._options
        token_types = torch.zeros(1, len(tokens), dtype=torch.long)
        for placeholder in row.placeholders:
            token_types[0, placeholder.start : placeholder.end] = int(placeholder.bidirectional)
        block_tables = self._block_tables([row], padding_block)
        result = call(
            self.model.prefill_decoder,
            **self._inputs(row, tokens[start:], start),
            cache_position=torch.arange(start, len(tokens), dtype=torch.int32)[None],
            batch_idx=row.index,
            block_tables=None if block_tables is None else block_tables[0],
            local_block_tables=int16([row.index]) if options.use_local_attention else None,
            token_type_ids=token_types if options.use_image_prefill else None,
            lora_int_ids=int32([row.adapter_id]) if options.use_lora else None,
        )
        row.skipped = int(result.padded_cache_lengths or 0)
        row.mask = result.attention_mask[0].clone() if options.use_image_prefill else None
        return _last_position(result, 0)

    @torch.inference_mode()
    def decode(self, rows: list[BatchRow], tokens: list[int], padding_block: int) -> list[Outputs]:
        options = self._options
        # Some NPUs need the longest row first.
        order = sorted(range(len(rows)), key=lambda i: -len(rows[i].tokens) - rows[i].skipped)
        inputs = [self._inputs(rows[i], [tokens[i]], len(rows[i].tokens)) for i in order]
        rows = [rows[i] for i in order]
        slots = [len(row.tokens) + row.skipped for row in rows]
        local_tables = [[row.index] for row in rows]
        result = call(
            self.model.decoders[len(rows)],
            **{name: torch.cat([each[name] for each in inputs]) for name in inputs[0]},
            cache_position=int32(slots)[:, None],
            position_ids=int32([len(row.tokens) for row in rows])[:, None],
            attention_mask=self._decode_mask(rows, slots) if options.use_attention_mask else None,
            block_tables=self._block_tables(rows, padding_block),
            local_block_tables=int16(local_tables) if options.use_local_attention else None,
            lora_int_ids=int32([row.adapter_id for row in rows]) if options.use_lora else None,
        )
        return [_last_position(result, order.index(i)) for i in range(len(rows))]

    def _decode_mask(self, rows: list[BatchRow], slots: list[int]) -> torch.Tensor:
        options = self._options
        mask = (torch.arange(options.max_seq_len) <= int32(slots)[:, None]).to(options.dtype)
        for index, row in enumerate(rows):
            if row.mask is not None:
                row.mask[slots[index]] = 1
                mask[index] = row.mask
        return mask if options.use_position_ids else mask[:, None, None]

    def _inputs(self, row: BatchRow, tokens: list[int], start: int) -> Tensors:
        ids = torch.tensor([tokens])
        if not self.takes_embeddings:
            return {"input_ids": ids}
        spans = []
        for placeholder in row.placeholders:
            low = max(start, placeholder.start)
            high = min(start + len(tokens), placeholder.end)
            if low < high:
                span = slice(low - start, high - start)
                rows = row.features[placeholder][low - placeholder.start : high - placeholder.start]
                spans.append((span, rows))
                ids[0, span] = 0  # the image token may lie past the table
        embeddings = self.model.get_input_embeddings()(ids)
        for span, rows in spans:
            embeddings[0, span] = torch.from_numpy(np.array(rows)) / self._embedding_scale
        return {"inputs_embeds": embeddings}

    def _block_tables(self, rows: list[BatchRow], padding_block: int) -> torch.Tensor | None:
        if not self._options.use_global_attention:
            return None
        width = self._options.max_seq_len // self._options.kvcache_block_size
        return int16([row.blocks + [padding_block] * (width - len(row.blocks)) for row in rows])


def _last_position(result: Any, row: int) -> Outputs:
    tensors = device.numbered("hidden_states", result.hidden_states) | {"logits": result.logits}
    return {name: tensor[row, -1].float().numpy() for name, tensor in tensors.items()}
