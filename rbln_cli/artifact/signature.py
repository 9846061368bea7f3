"""What each role's graphs take and give. The compiler builds them so, and a load checks them.

What happens inside a graph is checked by the executor that binds it.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from rbln_cli.artifact.manifest import MANIFEST, Decoder, Manifest, Text, Vision
from rbln_cli.artifact.reader import Artifact
from rbln_cli.graph import Extent, Graph, decoder_graph

POOLED = ("text_embeds", "image_embeds", "pooler_output")  # where a model pools for itself
# What a text's or an image's graph must give, by task.
_RESULTS = {
    "text": {
        "fill-mask": {"logits"},
        "answer": {"start_logits", "end_logits"},
        "classify": {"text_embeds"},
        "retrieve": {"embeddings"},
    },
    "vision": {"classify": {"image_embeds"}, "depth": {"predicted_depth"}},
}


class TensorSpec(NamedTuple):
    rows: int | Extent
    width: int = 1
    dtype: Literal["float32", "int32"] = "int32"


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, TensorSpec]  # a graph may leave some out
    outputs: dict[str, TensorSpec]  # those whose shape is known; it may have more
    capacities: dict[str, dict[Extent, int]]  # for each graph


def signatures(
    decoder: Decoder | None, text: Text | None, vision: Vision | None
) -> dict[str, Signature]:
    found, fed = {}, decoder or text
    if vision:
        pixels = {"pixel_values": TensorSpec(vision.height * vision.width, 3, "float32")}
        features = {}
        if fed and vision.image_token_id is not None:
            features["image_features"] = TensorSpec(
                vision.tokens_per_tile, fed.hidden_size, "float32"
            )
        found["vision"] = Signature(pixels, features, {"compiled_model": {}})
    if text:
        names = ("input_ids", "position_ids", "token_type_ids", "sequence_ids", "decoder_input_ids")
        rows = TensorSpec("rows", text.hidden_size, "float32")
        found["text"] = Signature(
            dict.fromkeys(names, TensorSpec("rows"))
            | {"inputs_embeds": rows, "query_position": TensorSpec("wanted")},
            {"last_hidden_state": rows},
            {"encoder" if decoder else "compiled_model": _rows(text.step_rows)},
        )
    if decoder:
        found["decoder"] = _decoder(decoder, text)
    return found


def _rows(count: int) -> dict[Extent, int]:
    return {"rows": count, "wanted": count}


def _decoder(decoder: Decoder, source: Text | None) -> Signature:
    inputs = dict.fromkeys(("input_ids", "cache_position", "attention_end"), TensorSpec("rows"))
    inputs["query_position"] = TensorSpec("wanted")
    logits = {"logits": TensorSpec("wanted", decoder.vocab_size, "float32")}
    if source:
        inputs |= dict.fromkeys(("source_slot", "source_end"), TensorSpec("rows"))
        inputs["encoder_hidden_states"] = TensorSpec("source", source.hidden_size, "float32")
        capacity = _rows(decoder.batch_size)
        capacity["source"] = source.max_seq_len
        return Signature(inputs, logits, {"decoder": capacity})
    inputs["inputs_embeds"] = TensorSpec("rows", decoder.hidden_size, "float32")
    sizes = {
        "prefill": decoder.prefill_chunk_size,
        "image_prefill": decoder.image_prefill_chunk_size,
    }
    sizes |= {decoder_graph(size): size for size in decoder.decoder_batch_sizes}
    return Signature(inputs, logits, {name: _rows(size) for name, size in sizes.items() if size})


def checked_graphs(artifact: Artifact, role: str) -> dict[str, Graph]:
    manifest, module = artifact.manifest, artifact.manifest.modules[role]
    expected = signatures(manifest.decoder, manifest.text, manifest.vision)[role]
    graphs = artifact.graphs(module)
    if graphs.keys() != expected.capacities.keys():
        names = ", ".join(expected.capacities)
        raise artifact.damaged(MANIFEST, f"the {role} needs the graphs {names}")
    for name, graph in graphs.items():
        if not (_has_ends(graph, expected, role == "text") and _suits(graph, manifest, role)):
            raise artifact.damaged(module.path(f"{name}.json"), "it does not match the manifest")
    if manifest.task in ("embed", "classify") and not _pools_alike(artifact):
        raise artifact.damaged(MANIFEST, "its graphs do not give the embeddings that it describes")
    return graphs


def _pools_alike(artifact: Artifact) -> bool:
    """Texts and images give vectors of one width, and a text that pools is told at which row."""
    widths, embedding = set(), artifact.manifest.embedding
    for role, graphs in artifact.all_graphs().items():
        for graph in graphs.values():
            name = next((name for name in POOLED if name in graph.outputs), "last_hidden_state")
            at_end = bool(embedding and embedding.pooling == "end")
            if name not in graph.outputs or (role == "text" and at_end != (name in POOLED)):
                return False
            widths.add(graph.values[graph.outputs[name]].width)
    return len(widths) == 1


def _has_ends(graph: Graph, expected: Signature, may_omit: bool) -> bool:
    def end(index: int) -> TensorSpec | None:
        value = graph.values[index]
        if value.extent and value.rows != expected.capacities[graph.name].get(value.extent):
            return None
        return TensorSpec(value.extent or value.rows, value.width, value.dtype)

    if graph.name not in expected.capacities:
        return False
    inputs, outputs = (
        {n: end(i) for n, i in ends.items()} for ends in (graph.inputs, graph.outputs)
    )
    takes = inputs.items() <= expected.inputs.items() if may_omit else inputs == expected.inputs
    return takes and expected.outputs.items() <= outputs.items() and all(outputs.values())


def _suits(graph: Graph, manifest: Manifest, role: str) -> bool:
    layers = manifest.decoder.windows if manifest.decoder and role == "decoder" else []
    windows = [op.attributes.get("window") for op in graph.ops if op.kind == "paged_attention"]
    crossings = sum(op.kind == "cross_attention" for op in graph.ops)
    results = _RESULTS.get(role, {}).get(manifest.task, set())
    return (
        windows == layers
        and crossings == len(layers) * bool(manifest.text)
        and results <= graph.outputs.keys()
    )
