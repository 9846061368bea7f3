"""The tasks other than chat, through the Python API."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import rbln_cli
from rbln_cli import PromptTooLongError, RecipeError, RequestError
from rbln_cli.verify.check import verify
from rbln_cli.verify.inputs import TEXT
from tests import oracle, oracle_tasks, tiny
from tests.oracle_tasks import IMAGES, TEXTS


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=oracle.TOLERANCE, rtol=0)


@pytest.mark.parametrize("keys", [{}, {"quantization": {"weights": "int8"}}], ids=["float", "int8"])
@pytest.mark.parametrize("family", ["bert", "bart_bare", "clip_text", "gemma2_bare"])
def test_a_text_has_the_same_bits_alone_and_beside_longer_ones(family, keys, load):
    texts = [TEXT[:300], "Tide.", TEXT[300:380], TEXTS[1], TEXT[500:700]]
    together = load(family, batch_size=4, prefill_chunk_size=400, **keys).embed(texts)
    alone = load(family, threads=1, **keys)
    assert np.array_equal(together, np.concatenate([alone.embed(text) for text in texts]))


def test_a_text_past_the_last_bucket_is_refused_or_cut(load, reference, checkpoint):
    model = load("bert", max_seq_len=[8, 16])
    assert model.artifact.json("rbln_config.json")["max_seq_len"] == [8, 16]
    with pytest.raises(PromptTooLongError, match=r"max_seq_len is 16.*--truncate"):
        model.embed(TEXT[:200])
    ids = oracle_tasks.tokens(checkpoint("bert"), TEXT[:200]).input_ids[0].tolist()
    theirs = reference("bert")(torch.tensor([ids[:15] + ids[-1:]])).last_hidden_state.mean(1)
    assert_close(model.embed(TEXT[:200], truncate=True), theirs)


def test_only_the_context_is_cut_and_never_a_mask(load):
    found = load("bert_answering", max_seq_len=24).answer("What?", TEXT, truncate=True)
    assert found["answer"] == TEXT[found["start"] : found["end"]] and 0 < found["end"] < 100
    with pytest.raises(PromptTooLongError, match="would drop a"):
        load("bert_masked", max_seq_len=24).fill_mask(TEXT + "[MASK]", truncate=True)


def test_text_that_spells_a_control_token_stays_text(load):
    spelled = load("bert_masked").input_builder.from_masked_text("[SEP] a [MASK]", False).token_ids
    assert (spelled.count(3), spelled.count(4)) == (1, 1)
    assert 4 not in load("bert").input_builder.from_text("[MASK]", False).token_ids
    assert (
        load("colpali")
        .input_builder.from_query("<image_soft_token><bos>", False)
        .token_ids.count(2)
        == 1
    )


def test_token_types_and_positions(load, reference):
    given = {"token_type_ids": [0, 0, 1, 1, 0], "position_ids": [7, 3, 500, 0, 1]}
    ours = load("bert").encode(token_ids=tiny.token_ids(5), **given)
    tensors = {name: torch.tensor([numbers]) for name, numbers in given.items()}
    # Without a mask, it takes a jump in the positions for the start of another text.
    theirs = reference("bert")(torch.tensor([tiny.token_ids(5)]), torch.ones(1, 5), **tensors)
    assert_close(ours["last_hidden_state"], theirs.last_hidden_state[0])
    with pytest.raises(RequestError, match="token_type_ids needs a number from 0 to 1"):
        load("bert").encode(token_ids=[5], token_type_ids=[2])


@pytest.mark.parametrize("family", ["clip_vision_projected", "siglip", "clip_text", "bert"])
def test_hidden_states_and_attentions(family, load, reference, checkpoint):
    wanted, source = {"output_hidden_states": True, "output_attentions": True}, checkpoint(family)
    model = load(family, **wanted)
    if model.manifest.text:
        ours, given = model.encode(TEXTS[1]), oracle_tasks.tokens(source, TEXTS[1])
    else:
        ours = model.encode(image=IMAGES[1])
        given = oracle_tasks.image_processor(source)(IMAGES[1], return_tensors="pt")
    theirs = reference(family)(**given, **wanted)
    assert_close(ours.hidden_states, torch.cat(theirs.hidden_states))
    assert_close(ours.attentions, torch.cat(theirs.attentions))
    for name, rows in ours.outputs.items():
        assert_close(rows, theirs[name][0])


@pytest.mark.parametrize("family", ["clip", "siglip", "blip2"])
def test_another_image_size_needs_interpolation_and_matches(family, load):
    with pytest.raises(RecipeError, match="interpolate_pos_encoding: true"):
        load(family, image_size=[32, 20])
    model = load(family, image_size=[32, 20], interpolate_pos_encoding=True)
    report = verify(model)
    assert model.manifest.vision.height == 32 and report.ok, report
    assert report.max_abs_diff < oracle.TOLERANCE


def write_pooling(folder, steps, **pooling):
    kinds = [{"type": f"sentence_transformers.models.{step}"} for step in ("Transformer", *steps)]
    (folder / "modules.json").write_text(json.dumps(kinds))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.mark.parametrize(
    ("stored", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode_max_tokens": True}, lambda x: x.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
    ],
)
def test_sentence_transformers_settings_are_followed(stored, pool, own_checkpoint, load, reference):
    folder = own_checkpoint("bert")
    write_pooling(folder, ["Pooling", "Normalize"], **stored)
    rows = reference("bert")(**oracle_tasks.tokens(folder, TEXTS[1])).last_hidden_state[0]
    assert_close(load(folder).embed(TEXTS[1])[0], pool(rows) / pool(rows).norm())
    assert_close(load(folder, pooling="mean", normalize=False).embed(TEXTS[1])[0], rows.mean(0))
    write_pooling(folder, ["Pooling", "LSTM"], **stored)
    with pytest.raises(RecipeError, match="LSTM"):
        load(folder)


@pytest.mark.parametrize("family", ["bert_masked", "qwen3", "bart", "clip"])
def test_a_checkpoint_with_a_head_embeds_without_it(family, load):
    model = load(family, task="embed")
    assert len(model.embed(TEXTS)) == 2 and verify(model).max_abs_diff < oracle.TOLERANCE


def test_a_task_or_key_that_does_not_suit_is_refused(load):
    for family, keys, cause in (
        ("bert", {"task": "chat"}, "task to embed$"),
        ("bert", {"task": "answer"}, r"lacks qa_outputs"),
        ("bert", {"max_seq_len": 513}, "past the model's 512"),
        ("bert", {"quantization": {"weights": "int4"}}, "use int8"),
        ("llama", {"max_seq_len": [8, 16]}, "only for an encoder"),
        ("llama", {"generation": {"num_beams": 2}}, "for the task summarize"),
        ("depth_anything", {"image_size": 21}, r"such as \[20, 20\]"),
        ("depth_anything", {"image": {"keep_aspect_ratio": True}}, "image_size"),
        ("colpali", {"image_size": 48}, "leave image_size out"),
    ):
        with pytest.raises(RecipeError, match=cause):
            load(family, **keys)
    with pytest.raises(RequestError, match=r"task is embed; call embed\(\)"):
        load("bert").generate("Hi")


def test_old_names_for_norms_are_read(own_checkpoint, load):
    folder = own_checkpoint("bert_masked")
    state = load_file(folder / "model.safetensors")
    old = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
        for k, v in state.items()
    }
    save_file(old, folder / "model.safetensors")
    assert load(folder).fill_mask("A [MASK].") == load("bert_masked").fill_mask("A [MASK].")


def test_each_line_has_its_own_adapter_and_a_bad_one_fails_alone(load, checkpoint, tmp_path):
    source = checkpoint("qwen3_bare")
    adapter = tiny.save_adapter(source, tmp_path, target_modules="all-linear")
    lines = [
        {"text": TEXTS[0], "adapter": str(adapter)},
        {"text": 5},
        {"prompt": "a"},
        {"text": TEXTS[0]},
    ]
    first, number, prompt, last = load("qwen3_bare").run_batch(lines)
    for found, folder in ((first, adapter), (last, None)):
        theirs = oracle_tasks.embedding(
            tiny.load_reference(source, folder), source, TEXTS[0], "last"
        )
        assert_close(found["embeddings"][0], theirs)
    assert np.abs(first["embeddings"] - last["embeddings"]).max() > 0.1
    assert "must be text" in str(number) and "no field 'prompt'" in str(prompt)


@pytest.mark.parametrize("size", [(1, 1), (3, 4000), (40_000, 1)])
@pytest.mark.parametrize("family", ["clip_vision", "siglip", "depth_anything", "colpali"])
def test_tiny_and_very_thin_images_work(family, size, load):
    found = load(family).encode(image=Image.new("RGB", size, "red")).outputs
    assert found and all(np.isfinite(rows).all() for rows in found.values())


def test_a_folder_stands_for_its_pages_in_order(load, here):
    (here / "pages").mkdir()
    for number, image in ((10, IMAGES[0]), (2, IMAGES[1])):
        image.save(f"pages/p{number}.PNG")
    for name in ("notes.txt", ".DS_Store", "._p2.PNG"):
        (here / "pages" / name).write_text("x")
    found = load("colpali").run(text=TEXTS, images="pages")
    assert found["pages"] == ["pages/p2.PNG", "pages/p10.PNG"]
    assert np.array_equal(found["scores"], load("colpali").retrieve(TEXTS, IMAGES[::-1]))


def test_verify_catches_a_wrong_encoder(own_checkpoint, recipe):
    folder = own_checkpoint("depth_anything")
    model = rbln_cli.load(recipe(folder))
    other = shutil.copytree(folder, folder.with_name("other"))
    state = load_file(other / "model.safetensors")
    state["backbone.encoder.layer.1.layer_scale1.lambda1"] *= 1.2
    save_file(state, other / "model.safetensors", {"format": "pt"})
    assert verify(model).ok and not verify(model, source=str(other)).ok
