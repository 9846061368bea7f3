"""Runs encoder and encoder-decoder models over an executor. They need no scheduler."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.reader import Artifact
from rbln_cli.artifact.tensors import Array
from rbln_cli.engine.executor import EMBEDDED, Executor, Step, encode_image, run_to_end
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.engine.protocols import Beam
from rbln_cli.prompt.inputs import TextInput, Tile


class GraphEncoder:
    """Texts are packed end to end, so nothing is computed for padding."""

    def __init__(self, executor: Executor, artifact: Artifact) -> None:
        self.executor, self._manifest = executor, artifact.manifest
        if module := artifact.manifest.modules.get("text"):
            (self._graph,) = artifact.graphs(module).values()

    def describe(self) -> dict[str, Any]:
        return self.executor.describe()

    def measure_bandwidth(self) -> float | None:
        return None  # encoding is bound by arithmetic, not by memory

    def encode_image(self, tile: Tile, lora: Lora | None) -> Outputs:
        return run_to_end(encode_image(self.executor, tile, lora))

    def encode_texts(self, text_inputs: Sequence[TextInput], lora: Lora | None) -> list[Outputs]:
        assert self._manifest.text
        outputs: list[Outputs] = []
        start = num_rows = 0
        for index, text in enumerate(text_inputs):
            if index > start and num_rows + len(text.token_ids) > self._manifest.text.step_rows:
                outputs += self._encode_batch(text_inputs[start:index], lora)
                start, num_rows = index, 0
            num_rows += len(text.token_ids)
        if text_inputs:
            outputs += self._encode_batch(text_inputs[start:], lora)
        return outputs

    def _encode_batch(self, texts: Sequence[TextInput], lora: Lora | None) -> list[Outputs]:
        graph = self._graph
        offsets = {  # where each text starts, along each extent of the graph
            "rows": [0, *accumulate(len(text.token_ids) for text in texts)],
            "wanted": [0, *accumulate(len(text.wanted) for text in texts)],
        }
        per_text = [self._inputs(text, i, offsets["rows"][i]) for i, text in enumerate(texts)]
        inputs: dict[str, Array] = {
            name: np.array([n for columns in per_text for n in columns[name]], np.int32)[:, None]
            for name in graph.inputs.keys() - {"inputs_embeds"}
        }
        if "inputs_embeds" in graph.inputs:
            width = graph.values[graph.inputs["inputs_embeds"]].width
            inputs["inputs_embeds"] = np.zeros((offsets["rows"][-1], width), np.float32)
            for text, start in zip(texts, offsets["rows"], strict=False):
                if text.page:
                    features = self.encode_image(text.page, lora)["image_features"]
                    inputs["inputs_embeds"][start : start + len(features)] = features
                    inputs["input_ids"][start : start + len(features)] = EMBEDDED
        outputs: list[Outputs] = [{} for _ in texts]
        for name, rows in run_to_end(self.executor.execute("text", inputs, lora)).items():
            starts = offsets[graph.values[graph.outputs[name]].extent or "rows"]
            for text_outputs, (start, end) in zip(outputs, pairwise(starts), strict=True):
                text_outputs[name] = rows[start:end]
        return outputs

    def _inputs(self, text: TextInput, index: int, start: int) -> dict[str, Sequence[int]]:
        assert self._manifest.text
        ids, embedding = text.token_ids, self._manifest.embedding
        decoder_start_id = embedding.decoder_start_id if embedding else None
        return {
            "input_ids": ids,
            "position_ids": text.position_ids or self._manifest.text.positions(ids),
            "token_type_ids": text.token_type_ids or [0] * len(ids),
            "sequence_ids": [index] * len(ids),
            "decoder_input_ids": [decoder_start_id or 0, *ids[:-1]],
            "query_position": [start + row for row in text.wanted],
        }


class GraphSeq2Seq(GraphEncoder):
    """Each token of each beam has a block of the cache, so a beam forks by copying its table."""

    def __init__(self, executor: Executor, artifact: Artifact) -> None:
        super().__init__(executor, artifact)
        decoder, text = artifact.manifest.decoder, artifact.manifest.text
        assert decoder and text
        self.slots, self.max_beams = text.batch_size, decoder.batch_size // text.batch_size
        self._max_seq_len, self._hidden_size = decoder.max_seq_len, text.hidden_size
        self._tables: dict[int, dict[Beam, array[int]]] = {}
        self._sources: dict[int, tuple[int, Lora | None]] = {}  # each slot's length and adapter

    def prefill(self, slot: int, text_input: TextInput, start_id: int, lora: Lora | None) -> Floats:
        states = self.encode_texts([text_input], lora)[0]["last_hidden_state"]
        self._tables[slot], self._sources[slot] = {(): array("i")}, (len(states), lora)
        return self._step({slot: [(start_id,)]}, states)[slot]

    def decode(self, beams: Mapping[int, Sequence[Beam]]) -> dict[int, Floats]:
        return self._step(beams, np.empty((0, self._hidden_size), np.float32))

    def _step(self, beams: Mapping[int, Sequence[Beam]], states: Floats) -> dict[int, Floats]:
        step, sources = Step("decoder"), []
        for slot, slot_beams in beams.items():
            parent_tables, self._tables[slot] = self._tables[slot], {}
            source_length, lora = self._sources[slot]
            for row, beam in enumerate(slot_beams, slot * self.max_beams):
                new_block = array("i", [row * self._max_seq_len + len(beam) - 1])
                table = self._tables[slot][beam] = parent_tables[beam[:-1]] + new_block
                step.token_ids.append(beam[-1])
                step.attention_ends.append(len(beam))
                step.block_tables.append([table])
                step.loras.append(lora)
                sources.append((slot, source_length))
        step.positions = [end - 1 for end in step.attention_ends]
        step.sequences = step.wanted = list(range(len(sources)))
        slots, ends = np.hsplit(np.array(sources, np.int32), 2)
        step.cross_attention_inputs = {
            "encoder_hidden_states": states,
            "source_slot": slots,
            "source_end": ends,
        }
        cuts = list(accumulate(map(len, beams.values())))[:-1]
        return dict(zip(beams, np.split(self.executor.run(step)["logits"], cuts), strict=True))
