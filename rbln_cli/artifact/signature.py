"""Checks that an artifact's graphs take and give what its manifest leads an engine to expect.

What happens inside a graph is checked by the executor that binds it.
"""

from rbln_cli.artifact.manifest import MANIFEST, Decoder, Manifest
from rbln_cli.artifact.reader import Artifact
from rbln_cli.graph import Graph, decoder_graph

Shapes = dict[str, tuple[int, int, str]]  # rows, width and dtype, by name


def decoder_capacities(decoder: Decoder) -> dict[str, int]:
    """Each decoder graph's most rows."""
    capacities = {"prefill": decoder.prefill_chunk_size}
    if decoder.image_prefill_chunk_size:
        capacities["image_prefill"] = decoder.image_prefill_chunk_size
    return capacities | {decoder_graph(size): size for size in decoder.decoder_batch_sizes}


def _expected(manifest: Manifest, role: str) -> dict[str, Shapes]:
    decoder, vision = manifest.decoder, manifest.vision
    if role == "vision" and vision:
        pixels = (vision.image_size**2, 3, "float32")
        features = (vision.tokens_per_tile, decoder.hidden_size, "float32")
        return {"compiled_model": {"pixel_values": pixels, "image_features": features}}
    indices = ("input_ids", "cache_position", "attention_end", "query_position")
    return {
        name: dict.fromkeys(indices, (rows, 1, "int32"))
        | {
            "inputs_embeds": (rows, decoder.hidden_size, "float32"),
            "logits": (rows, decoder.vocab_size, "float32"),
        }
        for name, rows in decoder_capacities(decoder).items()
    }


def checked_graphs(artifact: Artifact, role: str) -> dict[str, Graph]:
    manifest, module = artifact.manifest, artifact.manifest.modules[role]
    graphs, expected = artifact.graphs(module), _expected(manifest, role)
    if graphs.keys() != expected.keys():
        raise artifact.damaged(MANIFEST, f"the {role} needs the graphs {', '.join(expected)}")
    for name, graph in graphs.items():
        ends = {key: graph.values[index] for key, index in (graph.inputs | graph.outputs).items()}
        found = {key: (value.rows, value.width, value.dtype) for key, value in ends.items()}
        windows = [op.attributes.get("window") for op in graph.ops if op.kind == "paged_attention"]
        if not expected[name].items() <= found.items() or windows != (
            manifest.decoder.windows if role == "decoder" else []
        ):
            raise artifact.damaged(module.path(f"{name}.json"), "it does not match the manifest")
    return graphs
