"""Which matrices each family keeps wider when it is quantized, as the fused graph has them."""

from collections import defaultdict

import pytest

from rbln_cli.artifact.signature import TensorSpec
from rbln_cli.compiler.capture import capture
from rbln_cli.compiler.fuse import fuse, prune
from rbln_cli.models import find_family
from rbln_cli.models.layers import Sensitivity
from tests import tiny


def matrices_with(sensitivity, family, role, **changes):
    """Each fused matrix is named by its first part, without the role."""
    reference, _ = (tiny.FAMILIES | tiny.OTHERS)[family](**changes)
    config = reference.config
    model = find_family(config.model_type, [type(reference).__name__], None).build(config)
    module = model.get_submodule(role)
    inputs = defaultdict(lambda: TensorSpec("rows"))
    if role == "vision":
        inputs["pixel_values"] = TensorSpec(module.spec.height * module.spec.width, 3, "float32")
    else:
        inputs["inputs_embeds"] = TensorSpec("rows", module.config.hidden_size, "float32")
    trace = capture(module, role, inputs)
    prune(trace, lambda name: "." not in name)
    fuse(trace)
    return [
        node.weights["weight"][0].name.removeprefix(f"{role}.").removesuffix(".weight")
        for node in trace.nodes
        if node.kind in ("linear", "embed", "convolution") and node.sensitivity is sensitivity
    ]


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llama", {}, ["0.self_attn.q_proj", "0.mlp.gate_proj"]),
        ("gemma2", {}, ["0.self_attn.q_proj", "0.mlp.gate_proj"]),
        ("opt", {}, ["0.self_attn.q_proj", "0.fc1"]),
        ("opt", {"word_embed_proj_dim": 24}, ["0.self_attn.q_proj", "0.fc1", "1.self_attn.q_proj"]),
        ("opt", {"do_layer_norm_before": False}, ["0.fc1"]),
        ("opt_350m", {}, ["0.fc1", "1.self_attn.q_proj"]),
    ],
)
def test_int4_is_for_the_linears_after_a_norm_except_the_last_two(family, changes, expected):
    matrices = matrices_with(Sensitivity.LOW, family, "decoder", **changes)
    assert matrices == [f"layers.{name}" for name in expected]


@pytest.mark.parametrize(("family", "head"), [("llama", "lm_head"), ("llama3", "embed_tokens")])
def test_the_head_and_the_token_table_are_marked_tied_or_not(family, head):
    assert matrices_with(Sensitivity.VOCABULARY, family, "decoder") == ["embed_tokens", head]


@pytest.mark.parametrize(
    ("family", "last"),
    [
        ("gemma3", "projector.mm_input_projection_weight"),
        ("idefics3", "projector.modality_projection.proj"),
        ("llava_next", "projector.linear_2"),
        ("blip2", "projector.language_projection"),
        ("colpali", "projector.linear"),
        ("clip", "projector"),
        ("clip_vision", "tower.encoder.layers.1.mlp.fc2"),
        ("siglip", "head.mlp.fc2"),
        ("siglip_headless", "tower.encoder.layers.1.mlp.fc2"),
        ("dinov2", "tower.encoder.layer.3.mlp.fc2"),
    ],
)
def test_a_towers_first_and_last_linears_are_never_quantized(family, last):
    first, *rest = matrices_with(Sensitivity.HIGH, family, "vision")
    assert first.startswith("tower.embeddings.patch_embedding")
    assert rest == [last]


def test_a_depth_head_is_never_quantized():
    for sensitivity in (Sensitivity.LOW, Sensitivity.MEDIUM):
        matrices = matrices_with(sensitivity, "depth_anything", "vision")
        assert matrices and all(name.startswith("tower.encoder.") for name in matrices)
