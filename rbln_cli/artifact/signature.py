"""The inputs and outputs of each role's graphs, which the compiler builds and a load checks.

What happens inside a graph is checked by the executor that binds it.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rbln_cli.artifact.manifest import MANIFEST, Decoder, Diffusion, Manifest, Patches, Text, Vision
from rbln_cli.artifact.reader import Artifact
from rbln_cli.graph import Extent, Graph, decoder_graph
from rbln_cli.graph.operands import CACHE_KINDS


class TensorSpec(NamedTuple):
    rows: int | Extent
    width: int = 1
    dtype: Literal["float32", "int32"] = "int32"


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, TensorSpec]  # a text encoder's graph may leave some out
    outputs: dict[str, TensorSpec]  # those whose shape is known; it may have more
    capacities: dict[str, dict[Extent, int]]  # for each graph


def signatures(
    decoder: Decoder | None, text: Text | None, vision: Vision | None, diffusion: Diffusion | None
) -> dict[str, Signature]:
    by_role = _pipeline(diffusion) if diffusion else {}
    if vision and vision.patches and decoder:
        by_role["vision"] = _patch_tower(vision.patches, vision.tokens_per_tile, decoder)
    elif vision:
        pixels = {"pixel_values": TensorSpec(vision.height * vision.width, 3, "float32")}
        features = {}
        language_model = decoder or text
        if language_model and vision.image_token_id is not None:
            width = language_model.hidden_size
            features["image_features"] = TensorSpec(vision.tokens_per_tile, width, "float32")
        by_role["vision"] = Signature(pixels, features, {"compiled_model": {}})
    if text:
        names = ("input_ids", "position_ids", "token_type_ids", "sequence_ids", "decoder_input_ids")
        hidden = TensorSpec("rows", text.hidden_size, "float32")
        inputs = dict.fromkeys(names, TensorSpec("rows"))
        inputs["inputs_embeds"] = hidden
        inputs["query_position"] = TensorSpec("wanted")
        capacities = {"encoder" if decoder else "compiled_model": _rows(text.step_rows)}
        by_role["text"] = Signature(inputs, {"last_hidden_state": hidden}, capacities)
    if decoder:
        by_role["decoder"] = _decoder(decoder, text)
    return by_role


def _rows(count: int) -> dict[Extent, int]:
    return {"rows": count, "wanted": count}


def _pipeline(diffusion: Diffusion) -> dict[str, Signature]:
    """Every shape is fixed. A graph has the name of its role."""

    def floats(rows: int, width: int) -> TensorSpec:
        return TensorSpec(rows, width, "float32")

    by_role, tokens = {}, diffusion.prompt_tokens
    for role, encoder in diffusion.text_encoders.items():
        inputs = dict.fromkeys(("input_ids", "position_ids", "sequence_ids"), TensorSpec(tokens))
        outputs = {"prompt_embeds": floats(tokens, encoder.hidden_size)}
        if encoder.pooled_size:
            inputs["query_position"] = TensorSpec(1)
            outputs["text_embeds"] = floats(1, encoder.pooled_size)
        by_role[role] = Signature(inputs, outputs, {role: {}})
    latents = floats(math.prod(diffusion.latent_size), diffusion.latent_channels)
    inputs = {
        "sample": latents,
        "timestep_embeds": floats(1, diffusion.timestep_size),
        "encoder_hidden_states": floats(tokens, diffusion.prompt_width),
    }
    if diffusion.guidance_size:
        inputs["guidance_embeds"] = floats(1, diffusion.guidance_size)
    if diffusion.side_size and diffusion.pooled_size:
        width = diffusion.pooled_size + len(diffusion.time_ids) * diffusion.side_size
        inputs["added_embeds"] = floats(1, width)
    by_role["unet"] = Signature(inputs, {"sample": latents}, {"unet": {}})
    pixels = floats(math.prod(diffusion.image_size), 3)
    by_role["vae"] = Signature({"z": latents}, {"sample": pixels}, {"vae": {}})
    return by_role


def _patch_tower(patches: Patches, max_tokens: int, decoder: Decoder) -> Signature:
    """A row is a patch, and a wanted row is a token."""
    inputs = {
        "pixel_values": TensorSpec("rows", 3 * patches.size**2, "float32"),
        "position_ids": TensorSpec("rows", 2),
        "query_position": TensorSpec("wanted"),
    }
    if patches.window:
        inputs["window_ids"] = TensorSpec("rows")
    if patches.table_side:
        inputs["table_index"] = TensorSpec("rows", 4)
        inputs["table_weights"] = TensorSpec("rows", 4, "float32")
    features = {"image_features": TensorSpec("wanted", decoder.embeds_width, "float32")}
    capacity: dict[Extent, int] = {"rows": max_tokens * patches.merge**2, "wanted": max_tokens}
    return Signature(inputs, features, {"compiled_model": capacity})


def _decoder(decoder: Decoder, encoder: Text | None) -> Signature:
    inputs = dict.fromkeys(("input_ids", "cache_position", "attention_end"), TensorSpec("rows"))
    inputs["query_position"] = TensorSpec("wanted")
    logits = {"logits": TensorSpec("wanted", decoder.vocab_size, "float32")}
    if encoder:
        inputs |= dict.fromkeys(("source_slot", "source_end"), TensorSpec("rows"))
        inputs["encoder_hidden_states"] = TensorSpec("source", encoder.hidden_size, "float32")
        capacity = _rows(decoder.batch_size)
        capacity["source"] = encoder.max_seq_len
        return Signature(inputs, logits, {"decoder": capacity})
    inputs["inputs_embeds"] = TensorSpec("rows", decoder.embeds_width, "float32")
    if decoder.position_axes > 1:
        inputs["position_ids"] = TensorSpec("rows", decoder.position_axes)
    sizes = {
        "prefill": decoder.prefill_chunk_size,
        "image_prefill": decoder.image_prefill_chunk_size,
        **{decoder_graph(size): size for size in decoder.decoder_batch_sizes},
    }
    return Signature(inputs, logits, {name: _rows(size) for name, size in sizes.items() if size})


def checked_graphs(artifact: Artifact, role: str) -> dict[str, Graph]:
    manifest, module = artifact.manifest, artifact.manifest.modules[role]
    by_role = signatures(manifest.decoder, manifest.text, manifest.vision, manifest.diffusion)
    expected = by_role[role]
    graphs = artifact.graphs(module)
    if graphs.keys() != expected.capacities.keys():
        names = ", ".join(expected.capacities)
        raise artifact.damaged(MANIFEST, f"the {role} needs the graphs {names}")
    for name, graph in graphs.items():
        if extra := graph.inputs.keys() - expected.inputs.keys():
            raise artifact.unknown(module.path(f"{name}.json"), f"the input {min(extra)!r:.60}")
        if not (_has_signature(graph, expected, role) and _uses_caches(graph, manifest, role)):
            raise artifact.damaged(module.path(f"{name}.json"), "it does not match the manifest")
    return graphs


def _has_signature(graph: Graph, expected: Signature, role: str) -> bool:
    def spec(index: int) -> TensorSpec | None:
        value = graph.values[index]
        if value.extent and value.rows != expected.capacities[graph.name].get(value.extent):
            return None
        return TensorSpec(value.extent or value.rows, value.width, value.dtype)

    if graph.name not in expected.capacities:
        return False
    inputs = {name: spec(index) for name, index in graph.inputs.items()}
    outputs = {name: spec(index) for name, index in graph.outputs.items()}
    return (
        inputs.items() <= expected.inputs.items()
        and (role == "text" or inputs.keys() == expected.inputs.keys())
        and expected.outputs.items() <= outputs.items()
        and all(outputs.values())
    )


def _uses_caches(graph: Graph, manifest: Manifest, role: str) -> bool:
    """Whether one op writes each of the manifest's caches, and all that name it fit it."""
    caches = manifest.decoder.caches if manifest.decoder and role == "decoder" else []
    written = []
    for op in graph.ops:
        if op.kind not in CACHE_KINDS:
            continue
        number = op.attributes.get("cache")
        if type(number) is not int or not 0 <= number < len(caches):
            return False
        cache = caches[number]
        if (cache.kind, cache.window) != (CACHE_KINDS[op.kind], op.attributes.get("window")):
            return False
        if "index" not in op.inputs:
            written.append(number)
        elif number not in written:
            return False
    return sorted(written) == list(range(len(caches)))
