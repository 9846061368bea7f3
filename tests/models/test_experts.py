"""Experts in each layout that checkpoints use, and what a step reads of them."""

import mmap
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import rbln_cli
from rbln_cli.errors import RecipeError
from rbln_cli.verify.check import verify
from tests import oracle, tiny

IDS = tiny.token_ids(20)


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = change(load_file(path))
    save_file({name: t.contiguous() for name, t in tensors.items()}, path, {"format": "pt"})


@pytest.mark.parametrize("inputs_first", [False, True])
def test_stacked_experts_match_transformers(inputs_first, own_checkpoint, reference, load):
    folder, theirs = own_checkpoint("qwen3_vl_moe"), reference("qwen3_vl_moe")

    def stacked(_):
        return {
            name: tensor.mT if inputs_first and ".experts." in name else tensor
            for name, tensor in theirs.state_dict().items()
        }

    rewrite(folder, stacked)
    oracle.assert_matches(load(folder), tiny.load_reference(folder), prompt_token_ids=IDS)


@pytest.mark.parametrize(("family", "name"), [("mixtral", "4.w3"), ("qwen3_moe", "4.up_proj")])
def test_a_missing_expert_is_refused(family, name, own_checkpoint, recipe):
    folder = own_checkpoint(family)
    assert any(name in key for key in load_file(folder / "model.safetensors"))
    rewrite(folder, lambda tensors: {key: t for key, t in tensors.items() if name not in key})
    with pytest.raises(RecipeError, match=r"lacks .*experts\.up"):
        rbln_cli.compile(recipe(folder))


def test_mxfp4_matches_transformers_widening_of_it(tmp_path, load):
    folder = tiny.save("gpt_oss", tmp_path / "model", hidden_size=64, intermediate_size=96)
    theirs, generator = tiny.load_reference(folder), torch.Generator().manual_seed(0)

    def quantized(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            count, inputs, outputs = tensors.pop(name).shape
            shape = (count, outputs, inputs // 32)
            blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            theirs.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
        return tensors

    rewrite(folder, quantized)
    tiny.amend(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    model = load(folder)
    oracle.assert_matches(model, theirs, prompt_token_ids=IDS)
    report = verify(model)
    assert report.ok and report.max_abs_diff < oracle.TOLERANCE, report


def test_a_step_reads_only_the_chosen_experts(load, reference, monkeypatch):
    """The others are made NaN, in a private copy of the weights."""
    routed = reference("mixtral")(input_ids=torch.tensor([[11]]), output_router_logits=True)
    expected = load("mixtral").forward(prompt_token_ids=[11]).logits

    def writable(descriptor):
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)

    monkeypatch.setattr("rbln_cli.platform.map_file", writable)
    model = load("mixtral")
    tensors = model.runner.executor.programs["decoder"]["prefill"].tensors
    for layer, logits in enumerate(routed.router_logits):
        for part in ("gate_up", "down"):
            tensors[f"layers.{layer}.mlp.experts.{part}"][logits[0].argsort()[:-2].numpy()] = 255
    assert np.array_equal(model.forward(prompt_token_ids=[11]).logits, expected)


def test_an_adapter_on_the_experts_is_refused(checkpoint, recipe, tmp_path):
    on_experts = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]}
    adapter = tiny.save_adapter(checkpoint("mixtral"), tmp_path / "a", **on_experts)
    with pytest.raises(RecipeError, match="target_parameters"):
        rbln_cli.compile(recipe("mixtral", adapters={"a": adapter}))
