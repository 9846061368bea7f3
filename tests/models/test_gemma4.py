"""What Gemma 4 skips, leaves on disk and leaves out."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import rbln_cli
from rbln_cli.artifact.lora import WEIGHTS
from rbln_cli.artifact.memory import plan_memory
from tests import oracle, tiny
from tests.models.test_experts import rewrite


def test_a_prompts_rows_skip_the_layers_that_share_keys_and_values(load):
    graph = load("gemma4").runner.executor.programs["decoder"]["prefill"].graph
    extents = {
        name.split(".")[2]: graph.values[op.out].extent
        for op in graph.ops
        for name in op.parts
        if name.endswith("q_proj")
    }
    assert extents == {"0": "rows", "1": "rows", "2": "rows", "3": "wanted", "4": "wanted"}


@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("bfloat16", 2)])
def test_the_per_layer_table_is_not_counted_as_memory(dtype, size, load):
    manifest = load("gemma4_text", dtype=dtype).manifest
    module = manifest.modules["decoder"]
    assert module.lookup_bytes == 386 * 5 * 10 * size and len(manifest.decoder.caches) == 3
    assert plan_memory(manifest).parts["weights"] == module.weights_bytes - module.lookup_bytes


def test_audio_is_left_out_with_a_note(own_checkpoint, recipe, rbln, reference):
    folder = own_checkpoint("gemma4")
    names = ("model.audio_tower.layers.0.norm_out.weight", "model.embed_audio.proj.weight")
    shared = "model.language_model.layers.4.self_attn.k_proj.weight"
    rewrite(folder, lambda tensors: tensors | {name: torch.ones(3) for name in (*names, shared)})
    tiny.amend(folder / "config.json", audio_config={"model_type": "gemma4_audio"})
    path = recipe(folder)
    assert "audio tensors are left out" in rbln("compile", path).stderr
    model = rbln_cli.load(rbln_cli.compile(path).path)
    oracle.assert_matches(model, reference("gemma4"), prompt_token_ids=tiny.token_ids(20))


def test_an_adapter_may_hold_layers_that_are_left_out(checkpoint, load, tmp_path):
    adapter = tiny.save_adapter(
        checkpoint("gemma4"), tmp_path, target_modules=r".*language.*v_proj"
    )
    theirs, path = tiny.load_reference(checkpoint("gemma4"), adapter), tmp_path / WEIGHTS[0]
    tensors = load_file(path)
    for layer in ("language_model.layers.4.self_attn.v_proj", "audio_tower.output_proj"):
        for matrix in "AB":
            tensors[f"base_model.model.model.{layer}.lora_{matrix}.weight"] = torch.ones(4, 4)
    save_file(tensors, path)
    oracle.assert_matches(load("gemma4"), theirs, adapter=adapter, prompt_token_ids=[11, 12, 13])


@pytest.mark.parametrize("family", ["gemma4", "qwen3_vl"])
def test_hidden_states_match_transformers(family, load, reference, checkpoint):
    messages, inputs = oracle.their_inputs(checkpoint(family), [tiny.image(), "What is it?"])
    ours = load(family, output_hidden_states=True).forward(messages=messages).hidden_states
    with torch.no_grad():
        theirs = reference(family)(**inputs, output_hidden_states=True).hidden_states
    np.testing.assert_allclose(ours, torch.cat(theirs), atol=oracle.TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("keys", "format"),
    [
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"dtype": "bfloat16", "vision_tower": {"quantization": {"weights": "int8"}}}, "int8"),
    ],
)
def test_the_towers_first_and_last_linears_stay_in_float32(keys, format, load):
    (program,) = load("gemma4", **keys).runner.executor.programs["vision"].values()
    first, *rest, last = (
        op.attributes["format"] for op in program.graph.ops if op.kind == "linear"
    )
    assert first == last == "float32" and set(rest) == {format}
