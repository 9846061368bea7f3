"""What the tasks share whose head gives a logit for each of the checkpoint's labels."""

from collections.abc import Mapping
from dataclasses import replace

from rbln_cli.artifact.manifest import MANIFEST
from rbln_cli.engine.job import Floats
from rbln_cli.graph import Graph
from rbln_cli.prompt.inputs import TextInput
from rbln_cli.tasks.base.activations import ACTIVATIONS
from rbln_cli.tasks.base.encoder import EncoderOnlyModel


class LabelModel(EncoderOnlyModel):
    def _open(self) -> None:
        if self.manifest.classes is None:
            raise self.artifact.damaged(MANIFEST, "it has no labels")
        self.labels = list(self.manifest.classes.labels)
        self._activation = ACTIVATIONS[self.manifest.classes.activation]
        super()._open()

    def _check_graphs(self, graphs: Mapping[str, Mapping[str, Graph]]) -> None:
        super()._check_graphs(graphs)
        for graph in graphs.get("text", {}).values():
            logits = graph.values[graph.outputs["logits"]]
            if (logits.extent, logits.width) != ("wanted", len(self.labels)):
                raise self.artifact.damaged(MANIFEST, "its labels are not those of its head")

    def for_head(self, text_input: TextInput) -> TextInput:
        return replace(text_input, wanted=[0])

    def scores(self, logits: Floats) -> Floats:
        return self._activation(logits)
