"""Beam search over the vendor's BART, whose decoder has fixed rows and cannot copy a cache.

Each row has its own position, though. So a beam takes the row that holds its longest prefix, and
the tokens that the row lacks are fed again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Floats
from rbln_cli.engine.protocols import Beam
from rbln_cli.prompt.inputs import TextInput, common_prefix_length
from rbln_cli.targets.npu.run import device
from rbln_cli.targets.npu.run.device import NpuDevice, VendorModel, call


@dataclass(eq=False)
class _BeamRow:
    index: int
    tokens: Beam = ()  # those that its cache holds
    is_encoded: bool = False  # whether its cross-attention cache holds the slot's text


class NpuSeq2Seq(NpuDevice):
    def __init__(self, model: VendorModel, slots: int) -> None:
        self._model = model
        self._options = options = model.rbln_config
        self.slots, self.max_beams = slots, options.batch_size // slots
        self._rows = [_BeamRow(index) for index in range(options.batch_size)]
        self._texts: dict[int, TextInput] = {}
        self._mask = torch.zeros(options.batch_size, options.enc_max_seq_len, dtype=options.dtype)
        self._mask[:, 0] = 1  # a row with no text must still see something

    def prefill(self, slot: int, text_input: TextInput, start_id: int, lora: Lora | None) -> Floats:
        self._texts[slot] = text_input
        for row in self._rows_of(slot):
            row.tokens, row.is_encoded = (), False
        return self.decode({slot: [(start_id,)]})[slot]

    def decode(self, beams: Mapping[int, Sequence[Beam]]) -> dict[int, Floats]:
        assigned = {slot: self._assign_rows(slot, beams[slot]) for slot in beams}
        goals: dict[_BeamRow, Beam] = {}
        for slot, rows in assigned.items():
            goals.update(zip(rows, beams[slot], strict=True))
        logits = self._decode(goals)
        while any(row.tokens != beam for row, beam in goals.items()):
            logits = self._decode(goals)
        return {slot: logits[[row.index for row in rows]] for slot, rows in assigned.items()}

    def _rows_of(self, slot: int) -> list[_BeamRow]:
        return self._rows[slot * self.max_beams : (slot + 1) * self.max_beams]

    def _assign_rows(self, slot: int, beams: Sequence[Beam]) -> list[_BeamRow]:
        """A row for each beam, cut back to the prefix that the two share."""
        matches = [
            (common_prefix_length(row.tokens, beam[:-1]), number, row)
            for number, beam in enumerate(beams)
            for row in self._rows_of(slot)
        ]
        assigned: dict[int, _BeamRow] = {}
        for length, number, row in sorted(matches, key=lambda match: -match[0]):
            if number not in assigned and row not in assigned.values():
                assigned[number] = row
                row.tokens = row.tokens[:length]
                if not row.is_encoded:  # only now, since a greedy search needs just one row
                    self._encode(row, self._texts[slot].token_ids)
        return [assigned[number] for number in range(len(beams))]

    def _encode(self, row: _BeamRow, token_ids: list[int]) -> None:
        mask = self._mask[row.index]
        mask[: len(token_ids)] = 1
        mask[len(token_ids) :] = 0
        ids = torch.zeros(1, len(mask), dtype=torch.int64)
        ids[0, : len(token_ids)] = torch.tensor(token_ids)
        call(self._model.encoder, ids, mask[None].clone(), device.int16([row.index]))
        row.is_encoded = True

    def _decode(self, goals: Mapping[_BeamRow, Beam]) -> Floats:
        """Moves each row one token towards its beam. Every row must be fed, so one with nothing new
        gets its last token again, which leaves its cache as it was and repeats its logits."""
        fed = [goals.get(row, row.tokens)[: len(row.tokens) + 1] for row in self._rows]
        mask = torch.zeros(len(fed), self._options.dec_max_seq_len, dtype=self._options.dtype)
        result = call(
            self._model.decoder,
            decoder_input_ids=torch.tensor([tokens[-1:] or (0,) for tokens in fed]),
            attention_mask=self._mask,
            decoder_attention_mask=mask,  # the vendor fills it in
            cache_position=device.int32([[max(0, len(tokens) - 1)] for tokens in fed]),
        )
        for row, tokens in zip(self._rows, fed, strict=True):
            row.tokens = tokens
        return result.logits[:, 0].float().numpy()
