"""Calls the vendor's prefill and decode runtimes directly, with our own block tables and masks.

The vendor's `generate` would prefill from position 0 every time, take only whole batches, keep the
chosen adapter as state, and sample its own way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from rbln_cli.artifact.manifest import Decoder
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.engine.positions import grid_positions
from rbln_cli.prompt.inputs import Placeholder, Tile
from rbln_cli.targets.npu.run import device, towers
from rbln_cli.targets.npu.run.device import Tensors, VendorModel, call, int16, int32
from rbln_cli.units import round_up


@dataclass(eq=False)
class BatchRow:
    """One row of the device's batch, and what its KV cache holds."""

    index: int  # also its row in the sliding layers' cache, and in the recurrent layers' states
    blocks: list[int] = field(default_factory=list)
    adapter_id: int = 0
    tokens: list[int] = field(default_factory=list)
    placeholders: Sequence[Placeholder] = ()
    features: dict[Placeholder, Floats] = field(default_factory=dict)
    skipped: int = 0  # cache slots left empty so that no chunk crossed a partition
    mask: torch.Tensor | None = None  # [max_seq_len]: the slots in use, if some are skipped


class VendorDecoder:
    def __init__(self, root: VendorModel, folder: str, settings: Decoder) -> None:
        self._root, self._settings = root, settings
        self.model = model = device.submodule(root, folder)
        self._options = options = model.rbln_config
        self.is_recurrent = any(cache.kind == "state" for cache in settings.caches)
        # The runtime with an image phase builds its mask from position 0, whatever it is given.
        self.can_resume = not (
            options.use_image_prefill or options.use_local_attention or self.is_recurrent
        )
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
        end = len(tokens)
        if self.is_recurrent:  # it starts a chunk at its least position, and would pad with zeros
            end = round_up(end, options.prefill_chunk_size)
        result = call(
            self.model.prefill_decoder,
            **self._inputs(row, tokens[start:], start, with_deepstack=True),
            cache_position=torch.arange(start, end, dtype=torch.int32)[None],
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
        if self.is_recurrent:  # a state belongs to a place in the batch
            order.sort(key=lambda i: rows[i].index)
        inputs = [self._inputs(rows[i], [tokens[i]], len(rows[i].tokens)) for i in order]
        rows = [rows[i] for i in order]
        slots = [len(row.tokens) + row.skipped for row in rows]
        local_tables = [[row.index] for row in rows]
        result = call(
            self.model.decoders[len(rows)],
            **_batch(inputs),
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

    def _inputs(
        self, row: BatchRow, tokens: list[int], start: int, with_deepstack: bool = False
    ) -> Tensors:
        settings, ids = self._settings, torch.tensor([tokens])
        if not self.takes_embeddings:
            return {"input_ids": ids}
        # The rows that are given: each is an embedding, and then one for each deepstack layer.
        is_given = torch.zeros(1, len(tokens), dtype=torch.bool)
        given = torch.zeros(1 + settings.deepstack_layers, len(tokens), settings.hidden_size)
        for placeholder in row.placeholders:
            low = max(start, placeholder.start)
            high = min(start + len(tokens), placeholder.end)
            if low < high:
                span = slice(low - start, high - start)
                rows = row.features[placeholder][low - placeholder.start : high - placeholder.start]
                given[:, span] = torch.tensor(rows).unflatten(1, (len(given), -1)).transpose(0, 1)
                is_given[0, span] = True
        # The image token may lie past the table. Gemma 4's layers look up the padding token for it.
        ids[is_given] = 0 if settings.takes_embeddings else self.model.config.pad_token_id or 0
        embeddings = self.model.get_input_embeddings()(ids)
        embeddings[is_given] = (given[:1][is_given] / self._embedding_scale).to(embeddings.dtype)
        inputs = {"inputs_embeds": embeddings}
        if not settings.takes_embeddings:
            inputs["input_ids"] = ids
        if settings.position_axes == 3:
            positions = grid_positions(start, start + len(tokens), row.placeholders)
            by_axis = torch.from_numpy(positions).T[:, None]
            inputs["position_embed"] = self.model._get_position_embeddings(embeddings, by_axis)
        if with_deepstack and settings.deepstack_layers:
            inputs["visual_pos_mask"] = is_given
            inputs["deepstack_embeds"] = given[1:].to(embeddings.dtype)
        return inputs

    def _block_tables(self, rows: list[BatchRow], padding_block: int) -> torch.Tensor | None:
        if not self._options.use_global_attention:
            return None
        width = self._options.max_seq_len // self._options.kvcache_block_size
        return int16([row.blocks + [padding_block] * (width - len(row.blocks)) for row in rows])


def _batch(rows: list[Tensors]) -> Tensors:
    """`position_embed` is [cosine and sine, batch, ...]; the others start with the batch."""
    return {
        name: torch.cat([row[name] for row in rows], dim=int(name == "position_embed"))
        for name in rows[0]
    }


def _last_position(result: Any, row: int) -> Outputs:
    tensors = device.numbered("hidden_states", result.hidden_states) | {"logits": result.logits}
    return {name: tensor[row, -1].float().numpy() for name, tensor in tensors.items()}
