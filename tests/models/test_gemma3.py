import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import rbln_cli
from rbln_cli import RecipeError
from tests import oracle, tiny

BOI, EOI, SOFT = 7, 8, 385
IMAGE = [BOI, *[SOFT] * 9, EOI]


def pixels(checkpoint, *images):
    return oracle.their_inputs(checkpoint, [*images, "x"])[1]


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_the_image_token_is_past_the_embedding_table(reference):
    config = reference("gemma3").config
    assert config.image_token_id == SOFT == config.text_config.vocab_size


@pytest.mark.parametrize(("chunk", "image_chunk"), [(6, 9), (16, 11), (4, 32)])
def test_an_image_at_every_offset_matches(chunk, image_chunk, load, reference, checkpoint):
    model = load("gemma3", prefill_chunk_size=chunk, image_prefill_chunk_size=image_chunk)
    inputs = pixels(checkpoint("gemma3"), tiny.image())
    for offset in range(chunk + 1):
        ids = tiny.token_ids(offset, offset) + IMAGE[1:] + tiny.token_ids(5)
        oracle.assert_matches(
            model, reference("gemma3"), inputs, prompt_token_ids=ids, images=[tiny.image()]
        )


@pytest.mark.parametrize("image_chunk", [9, 40])
@pytest.mark.parametrize("gap", [0, 7])
def test_the_first_of_two_images_never_sees_the_second(
    gap, image_chunk, load, reference, checkpoint
):
    model, ids = (
        load("gemma3", image_prefill_chunk_size=image_chunk),
        IMAGE + tiny.token_ids(gap) + IMAGE,
    )
    found = []
    for pair in ([tiny.image(0), tiny.image(1)], [tiny.image(0), tiny.image(2)]):
        inputs = pixels(checkpoint("gemma3"), *pair)
        found.append(
            oracle.assert_matches(
                model, reference("gemma3"), inputs, prompt_token_ids=ids, images=pair
            )
        )
    second = len(IMAGE) + gap + 1
    assert np.array_equal(found[0][:second], found[1][:second])
    assert not np.allclose(found[0][second], found[1][second], atol=0.01)


def test_a_chunk_too_small_for_an_image_is_refused(artifact):
    with pytest.raises(RecipeError, match=r"image_prefill_chunk_size 8 .* 9 tokens"):
        artifact("gemma3", image_prefill_chunk_size=8)


def test_pan_and_scan_gives_three_crops_and_the_original(load, reference, checkpoint):
    content = [tiny.image(0, 1536, 512), "What is it?"]
    messages, inputs = oracle.their_inputs(checkpoint("gemma3"), content, do_pan_and_scan=True)
    model = load("gemma3", image={"do_pan_and_scan": True})
    assert len(model.build_prompt(messages=messages).tiles) == len(inputs["pixel_values"]) == 4
    oracle.assert_matches(model, reference("gemma3"), inputs, messages=messages)


def test_a_sparse_config_in_the_old_spelling_gets_transformers_defaults(tmp_path, load):
    defaults = {"head_dim": 256, "query_pre_attn_scalar": 256, "num_hidden_layers": 7}
    folder = tiny.save("gemma3_text", tmp_path, layer_types=None, rope_parameters=None, **defaults)
    sparse = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], **tiny.DECODER}
    sparse |= {"vocab_size": 385, "num_hidden_layers": 7, "sliding_window": tiny.WINDOW}
    sparse |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    (folder / "config.json").write_text(json.dumps(sparse))
    model = load(folder)
    assert model.manifest.decoder.windows == [8, 8, 8, 8, 8, None, 8]
    oracle.assert_matches(model, tiny.load_reference(folder), prompt_token_ids=tiny.token_ids(40))


@pytest.mark.parametrize(
    ("text", "tower", "projector"),
    [
        ("language_model.model.", "vision_tower.vision_model.", "multi_modal_projector."),
        ("language_model.model.", "vision_tower.", "multi_modal_projector."),
        (
            "model.language_model.",
            "model.vision_tower.vision_model.",
            "model.multi_modal_projector.",
        ),
        ("model.language_model.", "model.vision_tower.", "model.multi_modal_projector."),
    ],
)
def test_every_naming_of_the_weights_matches(
    text, tower, projector, own_checkpoint, load, reference
):
    folder, model = own_checkpoint("gemma3"), reference("gemma3").model
    state = model.language_model.state_dict(prefix=text)
    state |= model.multi_modal_projector.state_dict(prefix=projector)
    state |= {
        tower + k.removeprefix("vision_model."): v
        for k, v in model.vision_tower.state_dict().items()
    }
    state[tower + "head.probe"] = torch.zeros(1, 1, 24)
    save_file(state, folder / "model.safetensors")
    messages, inputs = oracle.their_inputs(folder, [tiny.image(), "What is it?"])
    oracle.assert_matches(load(folder), reference("gemma3"), inputs, messages=messages)


@pytest.mark.parametrize("template_file", ["chat_template.json", "tokenizer_config.json"])
def test_settings_in_their_older_places_give_the_same_prompt(template_file, own_checkpoint, load):
    folder = own_checkpoint("gemma3")
    edit_json(
        folder / "processor_config.json",
        lambda c: c["image_processor"].update(image_mean=[0.2] * 3),
    )
    expected = load(folder).build_prompt("Hi", images=[tiny.image()])
    images = json.loads((folder / "processor_config.json").read_text())["image_processor"]
    (folder / "preprocessor_config.json").write_text(json.dumps(images | {"do_pan_and_scan": None}))
    edit_json(folder / "processor_config.json", lambda config: config.pop("image_processor"))
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text("{}")
    edit_json(
        folder / template_file, lambda config: config.update(chat_template=tiny.GEMMA_TEMPLATE)
    )

    found = load(folder).build_prompt("Hi", images=[tiny.image()])
    assert found.token_ids == expected.token_ids
    assert np.array_equal(found.tiles[0].values(), expected.tiles[0].values())
    assert found.tiles[0].values().max() > 1.2


@pytest.mark.parametrize("keys", [{"dtype": "bfloat16"}, {"quantization": {"weights": "int8"}}])
def test_a_residual_past_float16_gives_finite_logits(keys, own_checkpoint, load):
    folder, ids = own_checkpoint("gemma3_text"), tiny.token_ids(20)
    state = load_file(folder / "model.safetensors")
    state["model.layers.0.post_feedforward_layernorm.weight"] += 2e5
    save_file(state, folder / "model.safetensors")
    found = load(folder, output_hidden_states=True, **keys).forward(prompt_token_ids=ids)
    assert np.abs(found.hidden_states[1]).max() > 65504
    theirs = oracle.their_logits(tiny.load_reference(folder), ids)
    assert (found.logits - theirs).std() < 0.05 * theirs.std()


@pytest.mark.parametrize("family", ["gemma3", "gemma3_text"])
def test_there_is_exactly_one_bos(family, load):
    model = load(family)
    for request in (
        {"prompt": "Hi"},
        {"prompt": "Hi", "raw": True},
        {"prompt": "<bos>Hi", "raw": True},
    ):
        ids = model.build_prompt(**request).token_ids
        assert ids[0] == 2 and ids.count(2) == 1


@pytest.mark.parametrize("place", [0, 1])
def test_either_end_token_ends_the_reply(place, own_checkpoint, load):
    free = load("gemma3_text").generate("Hi", max_new_tokens=8, ignore_eos=True).token_ids
    ends = [0, 0]
    ends[place] = free[3]
    folder = own_checkpoint("gemma3_text")
    edit_json(folder / "generation_config.json", lambda config: config.update(eos_token_id=ends))
    reply = load(folder).generate("Hi", max_new_tokens=8)
    assert (reply.token_ids, reply.finish_reason) == (free[: free.index(free[3]) + 1], "stop")


def test_graphs_share_one_copy_of_the_weights(recipe):
    outcome = rbln_cli.compile(recipe("gemma3", batch_size=4, decoder_batch_sizes=[1, 2]))
    names = {path.name for path in (outcome.path / "language_model").iterdir()}
    graphs = ["prefill", "image_prefill", "decoder_batch_4", "decoder_batch_2", "decoder_batch_1"]
    assert names == {
        "rbln_config.json",
        "weights.safetensors",
        *(f"{name}.json" for name in graphs),
    }
    stored = load_file(outcome.path / "language_model/weights.safetensors")
    assert not any("lm_head" in name for name in stored)


def test_partial_rope_on_the_sliding_layers_is_refused(tmp_path, load):
    ropes = tiny.GEMMA["rope_parameters"]
    sliding = {"sliding_attention": ropes["sliding_attention"] | {"partial_rotary_factor": 0.5}}
    with pytest.raises(RecipeError, match="rotates whole heads"):
        load(tiny.save("gemma3_text", tmp_path, rope_parameters=ropes | sliding))
