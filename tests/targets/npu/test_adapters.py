"""Adapters on an NPU, switched or merged, against PEFT."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import rbln_cli
from rbln_cli import RequestError
from rbln_cli.targets.npu import sdk
from rbln_cli.verify.check import verify
from tests import oracle, tiny
from tests.targets.npu.checks import (
    IMAGES,
    assert_matches,
    assert_replies_match,
    made_by_the_vendor,
)


def test_adapters_that_the_vendor_misreads_match_peft_row_by_row(
    npu, npu_recipe, npu_checkpoint, here, monkeypatch
):
    source = npu_checkpoint("llama")
    options = {
        "rslora": {"use_rslora": True},
        "patterns": {"rank_pattern": {"q_proj": 9, "v_proj": 2}, "alpha_pattern": {"v_proj": 30}},
        "renamed": {"target_modules": "all-linear"},
    }
    adapters = {
        name: tiny.save_adapter(source, here / "peft" / name, **own)
        for name, own in options.items()
    }
    references = [tiny.load_reference(source, folder) for folder in (*adapters.values(), None)]
    file = adapters["renamed"] / "adapter_model.safetensors"
    save_file(
        {
            k.replace("model.layers", "language_model.model.layers"): v
            for k, v in load_file(file).items()
        },
        file,
    )
    outcome = rbln_cli.compile(npu_recipe("llama", adapters=adapters, batch_size=4))
    shutil.rmtree(here / "peft")
    sdk.vendor_class("LlamaForCausalLM").from_pretrained(outcome.path, export=False).set_adapter(
        "rslora"
    )

    model, ids = rbln_cli.load(shutil.move(outcome.path, "moved")), tiny.token_ids(70)
    requests = [{"prompt_token_ids": ids, "adapter": name} for name in (*adapters, None)]
    for _ in range(2):  # the second time from the cache
        assert_replies_match(
            model.generate_batch(requests, logprobs=0, max_new_tokens=4), [ids] * 4, references, npu
        )
    assert verify(model, adapter="patterns").ok
    with pytest.raises(RequestError, match="listed in the recipe and compiled"):
        model.generate("Hi", adapter="moved/adapters/rslora")


@pytest.mark.parametrize(
    ("family", "modules", "merged"),
    [
        ("gemma3", "all-linear", True),
        ("idefics3", "all-linear", True),
        ("idefics3", r".*text_model.*up_proj", False),
    ],
)
def test_a_multimodal_adapter_is_switched_or_merged(
    family, modules, merged, npu, npu_recipe, npu_checkpoint, here
):
    adapter = tiny.save_adapter(npu_checkpoint(family), here / "a", target_modules=modules)
    model = rbln_cli.load(npu_recipe(family, adapters={"a": adapter}))
    messages, inputs = oracle.their_inputs(npu_checkpoint(family), [IMAGES[0], "What?"])
    assert_matches(
        model,
        tiny.load_reference(npu_checkpoint(family), adapter),
        npu,
        inputs,
        messages=messages,
        adapter="a",
    )
    if merged:
        with pytest.raises(RequestError, match="always on"):
            model.generate("Hi", adapter="base")
    else:
        assert_matches(
            model, tiny.load_reference(npu_checkpoint(family)), npu, inputs, messages=messages
        )


@pytest.mark.parametrize(
    ("family", "merged"),
    [
        *((family, False) for family in ("mistral", "qwen2", "gemma", "gemma2", "qwen2_bare")),
        *((family, True) for family in ("qwen3", "opt", "blip2", "llava_next", "qwen3_bare")),
        *((family, True) for family in ("bert_masked", "bart", "clip", "colpali")),
    ],
)
def test_each_kind_of_model_takes_an_adapter(family, merged, npu, npu_recipe, npu_checkpoint, here):
    """Once merged, the base model is gone; switched, it is still there."""
    modules = ["query", "value"] if family == "bert_masked" else "all-linear"
    adapter = tiny.save_adapter(npu_checkpoint(family), here / "a", target_modules=modules)
    model = rbln_cli.load(npu_recipe(family, adapters={"a": adapter}))
    assert model.manifest.adapters["a"].merged == merged
    for name in ["a"] if merged else ["a", "base"]:
        report = verify(model, adapter=name)
        assert report.max_abs_diff < npu and ("PEFT" in report.reference) == (name == "a")


@pytest.mark.parametrize("family", ["qwen3", "opt"])
def test_the_vendor_cannot_switch_those_that_we_merge(family, stand_in, npu_checkpoint, here):
    source = npu_checkpoint(family)
    entry = {"lora_int_id": 1, "lora_name": "a", "lora_path": str(tiny.save_adapter(source, here))}
    name, options = type(tiny.load_reference(source)).__name__, {"adapters": [entry]}
    folder = made_by_the_vendor(source, name, here / "made", max_seq_len=128, lora_config=options)
    theirs = sdk.vendor_class(name).from_pretrained(folder, export=False)
    theirs.set_adapter("a")
    with pytest.raises((TypeError, AttributeError), match=r"positional argument|gate_proj"):
        theirs(input_ids=torch.tensor([tiny.token_ids(5)]))
