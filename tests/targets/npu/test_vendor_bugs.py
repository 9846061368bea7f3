"""Models that optimum-rbln, left alone, computes otherwise than transformers does."""

import json
import shutil

import numpy as np
import pytest
import torch

import rbln_cli
from rbln_cli.targets.npu import sdk
from rbln_cli.verify.check import verify
from tests import oracle, oracle_tasks, tiny
from tests.targets.npu.checks import IMAGES, assert_matches, made_by_the_vendor


def test_the_dropped_gemma2_soft_cap_is_announced_and_measured(
    npu, npu_recipe, npu_checkpoint, notes
):
    source = npu_checkpoint("gemma2", attn_logit_softcapping=2.0)
    outcome = rbln_cli.compile(npu_recipe(source), progress=notes)
    rbln_cli.load(outcome, progress=notes)
    assert sum("soft cap of 2 on attention" in note for note in notes) == 2
    with pytest.warns(UserWarning, match="--target cpu applies the cap"):
        model = rbln_cli.load(outcome)
    assert not verify(model).ok
    by_default = type(tiny.load_reference(source)).from_pretrained(source)
    assert_matches(model, by_default, npu, prompt_token_ids=tiny.token_ids(70))


def test_the_vendor_cannot_run_opt_350m(stand_in, npu_checkpoint, here):
    folder = made_by_the_vendor(npu_checkpoint("opt_350m"), "OPTForCausalLM", here, max_seq_len=128)
    theirs = sdk.vendor_class("OPTForCausalLM").from_pretrained(folder, export=False)
    with pytest.raises(RuntimeError, match="must match the size"):
        theirs(input_ids=torch.tensor([tiny.token_ids(5)]))


@pytest.mark.parametrize("family", ["gemma", "gemma2", "gemma3_text"])
def test_given_embeddings_are_not_scaled_again(family, npu, npu_recipe, npu_checkpoint):
    model = rbln_cli.load(npu_recipe(family, use_inputs_embeds=True))
    reference, ids = tiny.load_reference(npu_checkpoint(family)), tiny.token_ids(70)
    assert_matches(model, reference, npu, prompt_token_ids=ids)
    rows = reference.get_input_embeddings()(torch.tensor(ids)).detach().numpy()
    ours = model.forward(inputs_embeds=rows, positions=[-1]).logits
    np.testing.assert_allclose(ours, oracle.their_logits(reference, ids)[-1:], atol=npu, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [{"layers": [0, -2, -1]}, {"model_type": "gemma", "head_dim": 12}],
    ids=["several layers", "over Gemma"],
)
def test_other_forms_of_llava_next_match(changes, npu, npu_recipe, npu_checkpoint):
    source = npu_checkpoint("llava_next", **changes)
    messages, inputs = oracle.their_inputs(source, [IMAGES[0], "What?"])
    model = rbln_cli.load(npu_recipe(source))
    assert_matches(model, tiny.load_reference(source), npu, inputs, messages=messages)


def test_blip2_positions_are_interpolated(npu, npu_recipe, npu_checkpoint):
    source = npu_checkpoint("blip2")
    model = rbln_cli.load(npu_recipe(source, image_size=36, interpolate_pos_encoding=True))
    size = {"height": 36, "width": 36}
    messages, inputs = oracle.their_inputs(source, [IMAGES[0], "What?"], size=size)
    inputs["interpolate_pos_encoding"] = True
    assert_matches(model, tiny.load_reference(source), npu, inputs, messages=messages)


@pytest.mark.parametrize(
    ("family", "key"), [("blip2", "num_channels"), ("colpali", "num_image_tokens")]
)
def test_a_key_that_only_the_vendor_needs_may_be_absent(
    family, key, npu, npu_recipe, npu_checkpoint, here
):
    source = shutil.copytree(npu_checkpoint(family), here / family)
    config = json.loads((source / "config.json").read_text())
    del config.get("vlm_config", config)["vision_config"][key]
    (source / "config.json").write_text(json.dumps(config))
    assert verify(rbln_cli.load(npu_recipe(source))).max_abs_diff < npu


def test_bart_encoder_and_decoder_may_differ_in_heads(npu, npu_recipe, npu_checkpoint):
    source = npu_checkpoint("bart", decoder_attention_heads=2)
    assert verify(rbln_cli.load(npu_recipe(source))).max_abs_diff < npu


def test_the_vendor_takes_bert_positions_for_token_types(stand_in, npu_checkpoint, here):
    source, names = npu_checkpoint("bert"), ["input_ids", "attention_mask", "position_ids"]
    made_by_the_vendor(source, "BertModel", here, max_seq_len=2, model_input_names=names)
    ids, numbers = torch.tensor([[11, 12]]), torch.tensor([[0, 1]])
    found = sdk.vendor_class("BertModel").from_pretrained(here, export=False)(
        ids, torch.ones_like(ids), position_ids=numbers
    )
    torch.testing.assert_close(found[0], tiny.load_reference(source)(ids, None, numbers)[0])


def test_clip_text_outputs_have_the_right_names(npu, npu_recipe, npu_checkpoint):
    source, text = npu_checkpoint("clip_text"), oracle_tasks.TEXTS[1]
    ours = rbln_cli.load(npu_recipe(source, output_hidden_states=True)).encode(text)
    with torch.no_grad():
        given = oracle_tasks.tokens(source, text)
        theirs = tiny.load_reference(source)(**given, output_hidden_states=True)
    for name in ("last_hidden_state", "pooler_output"):
        np.testing.assert_allclose(ours[name], theirs[name][0], atol=npu)
    np.testing.assert_allclose(ours.hidden_states, torch.cat(theirs.hidden_states), atol=npu)


@pytest.mark.parametrize(
    "family", ["blip2", "llava_next", "colpali", "bart", "bert", "clip", "depth_anything"]
)
def test_every_module_takes_the_recipe_dtype(family, stand_in, npu_recipe):
    """The stand-in refuses an input of another type than was compiled."""
    model = rbln_cli.load(npu_recipe(family, dtype="float16"))
    assert {module.format for module in model.manifest.modules.values()} == {"float16"}
    assert verify(model).ok
