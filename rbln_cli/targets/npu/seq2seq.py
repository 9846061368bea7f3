"""Beam search over the vendor's BART, whose decoder has fixed rows and cannot copy a cache.

Each row has its own position, though. So a beam takes the row that holds the most of it, and the
tokens that the row lacks are fed again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine.job import Floats
from rbln_cli.engine.protocols import Beam
from rbln_cli.prompt.record import TextInput
from rbln_cli.targets.npu.device import Npu, call, shared_length


@dataclass(eq=False)
class _Row:
    index: int
    tokens: Beam = ()  # those that its cache holds
    text: TextInput | None = None  # the one that its cross-attention reads


class NpuSeq2Seq(Npu):
    def __init__(self, model: Any, slots: int, files: object) -> None:
        """`files` is kept alive for as long as the model may read them."""
        self._model, self._options, self._files = model, model.rbln_config, files
        rows = self._options.batch_size
        self.slots, self.max_beams = slots, rows // slots
        self._rows = [_Row(index) for index in range(rows)]
        self._texts: dict[int, TextInput] = {}
        self._mask = torch.zeros(rows, self._options.enc_max_seq_len, dtype=self._options.dtype)
        self._mask[:, 0] = 1  # a row with no text must still see something

    def begin(self, slot: int, text_input: TextInput, start_id: int, lora: Lora | None) -> Floats:
        self._texts[slot] = text_input
        for row in self._rows_of(slot):
            row.tokens, row.text = (), None
        return self.advance({slot: [(start_id,)]})[slot]

    def advance(self, beams: Mapping[int, Sequence[Beam]]) -> dict[int, Floats]:
        places = {slot: self._place(slot, own) for slot, own in beams.items()}
        goals = {
            row: beam
            for slot, own in beams.items()
            for row, beam in zip(places[slot], own, strict=True)
        }
        logits = self._step(goals)
        while any(row.tokens != beam for row, beam in goals.items()):
            logits = self._step(goals)
        return {slot: logits[[row.index for row in rows]] for slot, rows in places.items()}

    def _rows_of(self, slot: int) -> list[_Row]:
        return self._rows[slot * self.max_beams : (slot + 1) * self.max_beams]

    def _place(self, slot: int, beams: Sequence[Beam]) -> list[_Row]:
        """A row for each beam, cut back to what the two share."""
        matches = [
            (shared_length(row.tokens, beam[:-1]), number, row)
            for number, beam in enumerate(beams)
            for row in self._rows_of(slot)
        ]
        placed: dict[int, _Row] = {}
        for shared, number, row in sorted(matches, key=lambda match: -match[0]):
            if number not in placed and row not in placed.values():
                placed[number], row.tokens = row, row.tokens[:shared]
                if row.text is None:  # only now, since a greedy search needs just one row
                    self._encode(row, self._texts[slot])
        return [placed[number] for number in range(len(beams))]

    def _encode(self, row: _Row, text: TextInput) -> None:
        length, mask = len(text.token_ids), self._mask[row.index]
        ids = torch.zeros(1, len(mask), dtype=torch.int64)
        ids[0, :length] = torch.tensor(text.token_ids)
        mask[:length], mask[length:] = 1, 0
        place = torch.tensor([row.index], dtype=torch.int16)
        call(self._model.encoder, ids, mask[None].clone(), place)
        row.text = text

    def _step(self, goals: Mapping[_Row, Beam]) -> Floats:
        """Every row must be fed. One with nothing new gets its last token again, which leaves its
        cache as it was and repeats its logits."""
        fed = [goals.get(row, row.tokens)[: len(row.tokens) + 1] for row in self._rows]
        options = self._options
        own_mask = torch.zeros(len(fed), options.dec_max_seq_len, dtype=options.dtype)
        found = call(
            self._model.decoder,
            decoder_input_ids=torch.tensor([tokens[-1:] or (0,) for tokens in fed]),
            attention_mask=self._mask,
            decoder_attention_mask=own_mask,  # the vendor fills it in
            cache_position=torch.tensor([[max(0, len(t) - 1)] for t in fed], dtype=torch.int32),
        )
        for row, tokens in zip(self._rows, fed, strict=True):
            row.tokens = tokens
        return found.logits[:, 0].float().numpy()
