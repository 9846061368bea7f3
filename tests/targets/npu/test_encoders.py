"""What is particular to the tasks other than chat on an NPU: padding, inputs, outputs and beams."""

import json

import numpy as np
import pytest
import torch
import transformers as tf

import rbln_cli
from rbln_cli import RequestError
from rbln_cli.prompt.images.loading import load_image
from rbln_cli.prompt.inputs import TextInput
from rbln_cli.targets.npu import sdk
from rbln_cli.tasks.base.encoder import l2_normalize
from rbln_cli.verify.check import verify
from tests import oracle_tasks, tiny
from tests.targets.npu.checks import FLASH, IMAGES

INPUTS = ["input_ids", "attention_mask", "token_type_ids", "position_ids"]


@torch.no_grad()
def their_rows(reference, ids, **more):
    more = {name: torch.tensor([values]) for name, values in more.items()}
    return reference(input_ids=torch.tensor([ids]), **more)[0][0].numpy()


@pytest.mark.parametrize("family", ["bert", "bart_bare"])
def test_a_batch_takes_the_shortest_bucket(family, stand_in, npu_recipe, npu_checkpoint):
    model = rbln_cli.load(npu_recipe(family, max_seq_len=[8, 16, 64], batch_size=2))
    texts = [tiny.token_ids(length, length) for length in (17, 8, 1, 16, 9)]
    records = list(model.run_batch({"prompt_token_ids": ids} for ids in texts))
    assert stand_in.RUNTIMES[-1].calls == [[2, 8], [2, 16], [2, 64]]
    reference = tiny.load_reference(npu_checkpoint(family))
    theirs = [their_rows(reference, ids).mean(0) for ids in texts]
    np.testing.assert_allclose([r["embeddings"][0] for r in records], theirs, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "output"), [("bert", "last_hidden_state"), ("bert_masked", "logits")]
)
def test_types_and_positions_reach_bert(family, output, npu, npu_recipe, npu_checkpoint):
    model = rbln_cli.load(npu_recipe(family, model_input_names=INPUTS[::-1]))
    ids, reference = tiny.token_ids(4), tiny.load_reference(npu_checkpoint(family))
    for more in ({}, {"token_type_ids": [0, 1, 1, 0], "position_ids": [7, 0, 300, 3]}):
        ours = model.encode(token_ids=ids, **more)[output]
        np.testing.assert_allclose(ours, their_rows(reference, ids, **more), atol=npu)


@pytest.mark.parametrize(
    ("family", "keys", "name", "way_out"),
    [
        ("bert", {"model_input_names": INPUTS[:2]}, "token_type_ids", "model_input_names"),
        ("bert", {}, "position_ids", "model_input_names"),
        ("clip_text", {}, "position_ids", "--target cpu"),
        ("opt_bare", {}, "position_ids", "--target cpu"),
    ],
)
def test_an_input_that_was_not_compiled_is_refused(family, keys, name, way_out, npu, npu_recipe):
    model, ids = rbln_cli.load(npu_recipe(family, **keys)), [11, 12]
    usual = {"token_type_ids": [0, 0], "position_ids": [0, 1]}
    good, bad = model.run_batch(
        [{"prompt_token_ids": ids} | own for own in (usual, {name: [1, 0]})]
    )
    assert good["embeddings"].any()
    with pytest.raises(RequestError, match=f"no input {name}.*{way_out}"):
        raise bad


@pytest.mark.parametrize(("family", "keys"), [("mistral", {}), ("gemma2", {}), ("qwen3", FLASH)])
def test_a_chat_checkpoint_embeds_over_chunks(family, keys, npu, npu_recipe, npu_checkpoint):
    model = rbln_cli.load(npu_recipe(family, task="embed", output_hidden_states=True, **keys))
    reference = tiny.load_reference(npu_checkpoint(family)).model
    for length in (model.manifest.text.max_seq_len, 65, 64, 1):
        ids = tiny.token_ids(length, length)
        with torch.no_grad():
            theirs = reference(torch.tensor([ids]), output_hidden_states=True).hidden_states
        ours = model.encode(token_ids=ids).hidden_states
        np.testing.assert_allclose(ours, torch.cat(theirs), atol=npu, rtol=0)


@pytest.mark.parametrize("family", ["clip", "clip_vision", "siglip", "siglip_headless"])
def test_a_resized_tower_gives_every_layer(family, npu, npu_recipe, npu_checkpoint):
    switches = {"interpolate_pos_encoding": True}
    switches |= {"output_hidden_states": True, "output_attentions": True}
    model = rbln_cli.load(npu_recipe(family, image_size=[32, 20], **switches))
    ours, tile = (
        model.encode(image=IMAGES[0]),
        model.input_builder.from_image(load_image(IMAGES[0])),
    )
    reference = tiny.load_reference(npu_checkpoint(family))
    with torch.no_grad():
        pixels = torch.tensor(tile.values()).permute(2, 0, 1)[None]
        theirs = getattr(reference, "vision_model", reference)(pixels, **switches)
    assert pixels.shape == (1, 3, 32, 20) and verify(model).max_abs_diff < npu
    np.testing.assert_allclose(ours.hidden_states, torch.cat(theirs.hidden_states), atol=npu)
    np.testing.assert_allclose(ours.attentions, torch.cat(theirs.attentions), atol=npu)


def test_a_whole_siglip_checkpoint_gives_its_tower(npu, npu_recipe, here):
    whole = tf.SiglipModel(tf.SiglipConfig(text_config=tiny.LLAMA, vision_config=tiny.SQUARE))
    tiny.randomize(whole.named_parameters())
    whole.save_pretrained(source := here / "whole")
    tiny.siglip()[1].save_pretrained(source)
    with torch.no_grad():
        theirs = oracle_tasks.embedding(whole.vision_model, source, IMAGES[0])
    ours = rbln_cli.load(npu_recipe(source)).embed(images=IMAGES[0])
    np.testing.assert_allclose(ours[0], theirs, atol=npu)


def test_clip_is_two_folders_that_the_vendor_loads(npu, npu_recipe, npu_checkpoint):
    source, text = npu_checkpoint("clip", max_position_embeddings=77), oracle_tasks.TEXTS[0]
    outcome = rbln_cli.compile(npu_recipe(source, task="embed", max_seq_len=None))
    for folder, name in (("text_model", "Text"), ("vision_model", "Vision")):
        kind = sdk.vendor_class(f"CLIP{name}ModelWithProjection")
        kind.from_pretrained(outcome.path / folder, export=False)
    pixels = oracle_tasks.image_processor(source)(IMAGES[0], return_tensors="pt")
    with torch.no_grad():
        theirs = tiny.load_reference(source)(**oracle_tasks.tokens(source, text), **pixels)
    ours = l2_normalize(rbln_cli.load(outcome).embed(text, IMAGES[0]))
    np.testing.assert_allclose(ours, torch.cat([theirs.text_embeds, theirs.image_embeds]), atol=npu)


def test_colpali_nested_graphs_go_to_their_devices(stand_in, npu_recipe):
    path = npu_recipe("colpali", num_devices=2, output_hidden_states=True)
    model = rbln_cli.load(path, device=[2, 3], device_map={"vision_tower": [1]}, timeout=9)
    placed = [(r.options["device"], r.options["timeout"]) for r in stand_in.RUNTIMES]
    assert placed == [(1, 9), ([2, 3], 9)]
    assert len(model.encode("Hi").hidden_states) == 3 and verify(model).max_abs_diff < 1e-4


def test_beams_of_several_texts_find_transformers_summaries(stand_in, npu_recipe, npu_checkpoint):
    source = npu_checkpoint("bart")
    keys = {"batch_size": 2, "generation": {"num_beams": 4}, "dec_max_seq_len": 24}
    model, reference = rbln_cli.load(npu_recipe(source, **keys)), tiny.load_reference(source)
    searches = [{"num_beams": beams, "max_new_tokens": 23 - beams} for beams in (4, 1, 3, 4, 2)]
    searches[3] |= {"min_new_tokens": 22, "max_new_tokens": 23}  # to the cache's last slot
    texts = ["The tide was high. " * count for count in (9, 1, 3, 2, 5)]
    pairs = list(zip(texts, searches, strict=True))
    ours = model.run_batch({"prompt": text} | search for text, search in pairs)
    theirs = [oracle_tasks.summary(reference, source, text, **search) for text, search in pairs]
    assert [found.token_ids for found in ours] == [found["token_ids"] for found in theirs]
    assert len(stand_in.RUNTIMES[0].calls) == 4 + 1 + 3 + 4 + 2  # the encoder, once for each beam


def test_a_forked_beam_replays_only_what_its_row_lacks(stand_in, npu_recipe, npu_checkpoint):
    runner, ids = rbln_cli.load(npu_recipe("bart")).runner, tiny.token_ids(9)
    reference, calls = tiny.load_reference(npu_checkpoint("bart")), stand_in.RUNTIMES[1].calls
    runner.prefill(0, TextInput(ids), 2, None)
    for beams, steps in [
        ([(2, 11), (2, 12)], 2),
        ([(2, 12, 14), (2, 11, 13)], 1),
        ([(2, 11, 13, 15), (2, 11, 13, 16)], 3),
        ([(2, 11, 13, 16, 17), (2, 11, 13, 16, 18)], 2),
    ]:
        calls.clear()
        theirs = [their_rows(reference, ids, decoder_input_ids=beam)[-1] for beam in beams]
        np.testing.assert_allclose(runner.decode({0: beams})[0], theirs, atol=1e-4)
        assert len(calls) == steps


def test_the_command_runs_an_artifact_from_another_process(
    stand_in, npu_recipe, npu_checkpoint, rbln, here
):
    outcome = rbln_cli.compile(npu_recipe("depth_anything"))
    flags, theirs = oracle_tasks.example(outcome.manifest, npu_checkpoint("depth_anything"))
    ours = json.loads(rbln("run", outcome.path, *flags, "--json").stdout)
    oracle_tasks.assert_record(ours, theirs)
