"""Runs the tasks other than chat over an executor."""

from array import array
from collections.abc import Generator, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.reader import Artifact
from rbln_cli.artifact.tensors import Array
from rbln_cli.engine.executor import EMBEDDED, Executor, Step, encode_image
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.engine.protocols import Beam
from rbln_cli.prompt.record import TextInput, Tile


class GraphEncoder:
    """Texts are packed end to end, so nothing is computed for padding."""

    def __init__(self, executor: Executor, artifact: Artifact) -> None:
        self.executor, self._manifest = executor, artifact.manifest
        if module := artifact.manifest.modules.get("text"):
            (self._graph,) = artifact.graphs(module).values()

    def describe(self) -> dict[str, Any]:
        return self.executor.describe()

    def measure_bandwidth(self) -> float | None:
        return None  # reading a whole text is bound by arithmetic

    def encode_image(self, tile: Tile, lora: Lora | None) -> Outputs:
        return _finish(encode_image(self.executor, tile, lora))

    def encode_texts(self, text_inputs: Sequence[TextInput], lora: Lora | None) -> list[Outputs]:
        return [found for step in self._steps(text_inputs) for found in self._read(step, lora)]

    def _steps(self, text_inputs: Sequence[TextInput]) -> Iterator[list[TextInput]]:
        assert self._manifest.text
        step: list[TextInput] = []
        rows = 0
        for text_input in text_inputs:
            if (rows := rows + len(text_input.token_ids)) > self._manifest.text.step_rows and step:
                yield step
                step, rows = [], len(text_input.token_ids)
            step.append(text_input)
        yield from [step] if step else ()

    def _read(self, text_inputs: list[TextInput], lora: Lora | None) -> list[Outputs]:
        graph = self._graph
        starts = {
            "rows": [0, *accumulate(len(p.token_ids) for p in text_inputs)],
            "wanted": [0, *accumulate(len(p.wanted) for p in text_inputs)],
        }
        each = [
            self._columns(p, number, starts["rows"][number]) for number, p in enumerate(text_inputs)
        ]
        inputs: dict[str, Array] = {
            name: np.array([n for columns in each for n in columns[name]], np.int32)[:, None]
            for name in graph.inputs.keys() - {"inputs_embeds"}
        }
        if "inputs_embeds" in graph.inputs:
            width = graph.values[graph.inputs["inputs_embeds"]].width
            given = inputs["inputs_embeds"] = np.zeros((starts["rows"][-1], width), np.float32)
            for text_input, start in zip(text_inputs, starts["rows"], strict=False):
                if text_input.page:
                    features = self.encode_image(text_input.page, lora)["image_features"]
                    given[start : start + len(features)] = features
                    inputs["input_ids"][start : start + len(features)] = EMBEDDED
        found = _finish(self.executor.execute("text", inputs, lora))
        spans = {
            n: list(pairwise(starts[graph.values[i].extent or "rows"]))
            for n, i in graph.outputs.items()
        }
        return [
            {name: rows[slice(*spans[name][number])] for name, rows in found.items()}
            for number in range(len(text_inputs))
        ]

    def _columns(self, text_input: TextInput, number: int, start: int) -> dict[str, Sequence[int]]:
        ids, embedding = text_input.token_ids, self._manifest.embedding
        first = embedding.decoder_start_id if embedding else None
        return {
            "input_ids": ids,
            "position_ids": text_input.position_ids or range(len(ids)),
            "token_type_ids": text_input.token_type_ids or [0] * len(ids),
            "sequence_ids": [number] * len(ids),
            "decoder_input_ids": [first or 0, *ids[:-1]],
            "query_position": [start + row for row in text_input.wanted],
        }


class GraphSeq2Seq(GraphEncoder):
    """Each token of each beam has a block of the cache, so a beam forks by copying its table."""

    def __init__(self, executor: Executor, artifact: Artifact) -> None:
        super().__init__(executor, artifact)
        decoder, text = artifact.manifest.decoder, artifact.manifest.text
        assert decoder and text
        self.slots, self.max_beams = text.batch_size, decoder.batch_size // text.batch_size
        self._length, self._width = decoder.max_seq_len, text.hidden_size
        self._tables: dict[int, dict[Beam, array[int]]] = {}
        self._sources: dict[int, tuple[int, Lora | None]] = {}  # each slot's length and adapter

    def begin(self, slot: int, text_input: TextInput, start_id: int, lora: Lora | None) -> Floats:
        states = self.encode_texts([text_input], lora)[0]["last_hidden_state"]
        self._tables[slot], self._sources[slot] = {(): array("i")}, (len(states), lora)
        return self._step({slot: [(start_id,)]}, states)[slot]

    def advance(self, beams: Mapping[int, Sequence[Beam]]) -> dict[int, Floats]:
        return self._step(beams, np.empty((0, self._width), np.float32))

    def _step(self, beams: Mapping[int, Sequence[Beam]], states: Floats) -> dict[int, Floats]:
        step, sources = Step("decoder"), []
        for slot, own in beams.items():
            before, self._tables[slot] = self._tables[slot], {}
            for lane, beam in enumerate(own, slot * self.max_beams):
                block = array("i", [lane * self._length + len(beam) - 1])
                table = self._tables[slot][beam] = before[beam[:-1]] + block
                step.token_ids.append(beam[-1])
                step.ends.append(len(beam))
                step.block_tables.append([table])
                step.loras.append(self._sources[slot][1])
                sources.append((slot, self._sources[slot][0]))
        step.positions = [end - 1 for end in step.ends]
        step.sequences = step.wanted = list(range(len(sources)))
        slots, ends = np.hsplit(np.array(sources, np.int32), 2)
        step.source = {"encoder_hidden_states": states, "source_slot": slots, "source_end": ends}
        cuts = list(accumulate(map(len, beams.values())))[:-1]
        return dict(zip(beams, np.split(self.executor.run(step)["logits"], cuts), strict=True))


def _finish(work: Generator[float, None, Outputs]) -> Outputs:
    while True:
        try:
            next(work)
        except StopIteration as done:
            return done.value
