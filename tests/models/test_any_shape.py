"""The families whose images keep their own shape, within max_image_tokens."""

import json

import numpy as np
import pytest

import rbln_cli
from rbln_cli.cli.common.attachments import read_files
from rbln_cli.errors import RecipeError, RequestError
from rbln_cli.verify.check import verify
from rbln_cli.verify.processors import load_processor
from tests import oracle, tiny

SHRUNK = "small print may be lost"


def user(*parts):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


@pytest.mark.parametrize("family", [*tiny.ANY_SHAPE, "smolvlm"])
def test_two_shapes_and_a_second_turn_match_transformers(family, load, reference, checkpoint):
    model, processor = load(family, max_seq_len=400), load_processor(checkpoint(family))
    first = [user(tiny.image(0, 70, 23), "And", tiny.image(1, 19, 45), "Compare them.")]
    reply = {"role": "assistant", "content": [{"type": "text", "text": "Both are noise."}]}
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    for messages in (first, [*first, reply, user("This?", tiny.image(2, 13, 14))]):
        inputs = processor.apply_chat_template(messages, return_tensors="pt", **options)
        assert model.build_prompt(messages=messages).token_ids == inputs["input_ids"][0].tolist()
        completion = model.generate(
            messages=messages, max_new_tokens=3, ignore_eos=True, logprobs=1
        )
        logits = oracle.assert_matches(
            model, reference(family), inputs, completion.token_ids, messages=messages
        )
        steps = logits[-4:-1] - np.logaddexp.reduce(logits[-4:-1], axis=1, keepdims=True)
        ours = [step.logprob for step in completion.logprobs]
        np.testing.assert_allclose(ours, steps.max(axis=1), atol=1e-5)
    assert completion.usage.cached_tokens > 20


@pytest.mark.parametrize(
    ("family", "budget", "options"),
    [
        ("qwen3_vl", 12, {"size": {"shortest_edge": 4 * 36, "longest_edge": 12 * 36}}),
        ("qwen2_5_vl", 90, {"size": {"shortest_edge": 4 * 36, "longest_edge": 90 * 36}}),
        ("gemma4_moe", 200, {"max_soft_tokens": 140}),
    ],
)
def test_a_budget_is_transformers_own_option(family, budget, options, load, reference, checkpoint):
    messages, inputs = oracle.their_inputs(
        checkpoint(family), [tiny.image(0, 95, 61), "?"], **options
    )
    model = load(family)
    usual = model.build_prompt(messages=messages).image_tokens
    asked = model.build_prompt(messages=messages, max_image_tokens=budget)
    assert usual != asked.image_tokens <= budget
    assert asked.token_ids == inputs["input_ids"][0].tolist()
    by_recipe = load(family, max_image_tokens=budget).build_prompt(messages=messages)
    assert by_recipe.token_ids == asked.token_ids
    request = {"messages": messages, "max_image_tokens": budget}
    oracle.assert_matches(model, reference(family), inputs, **request)


@pytest.mark.filterwarnings(f"ignore:.*{SHRUNK}")
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_any_size_gives_transformers_grid_and_stays_in_its_budget(family, load, checkpoint):
    model, processor = load(family), load_processor(checkpoint(family)).image_processor
    budget, sizes = model.manifest.vision.patches.default_tokens, np.random.default_rng(0)
    for width, height in [(1, 1), (150, 1), (2, 300), *sizes.integers(1, 150, (60, 2)).tolist()]:
        image = tiny.image(0, width, height)
        (tile,) = model.build_prompt("?", images=[image]).tiles
        theirs = processor(image, input_data_format="channels_last")
        if family == "gemma4":
            grid = (theirs["image_position_ids"][0].max(axis=0)[::-1] + 1) // 2
        else:
            grid = theirs["image_grid_thw"][0][1:] // 2
        assert np.prod(tile.grid) <= budget
        assert tile.grid == tuple(grid) or np.prod(grid) > budget


def test_the_tower_gets_only_the_images_own_patches(load):
    model = load("qwen3_vl")
    (tile,) = model.build_prompt("?", images=[tiny.image(0, 18, 12)]).tiles
    assert tile.grid == (2, 3) and len(tile.tower_inputs()["pixel_values"]) == 24


def test_the_same_bytes_in_another_shape_are_not_a_cache_hit(load):
    model, pixels = load("qwen3_vl"), np.asarray(tiny.image(0, 24, 36))
    request = {"prompt": "What is it, then?", "max_new_tokens": 2, "logprobs": 3}
    model.generate(images=[pixels], **request)
    turned = [pixels.reshape(24, 36, 3)]
    fresh = load("qwen3_vl").generate(images=turned, **request)
    assert oracle.answer(model.generate(images=turned, **request)) == oracle.answer(fresh)


@pytest.mark.parametrize(
    ("family", "advice"),
    [
        ("qwen3_vl", "raise max_image_tokens .* up to 256"),
        ("gemma4", "raise max_image_tokens .* up to 140"),
        ("gemma3", "do_pan_and_scan: true"),
        ("idefics3", "longest_edge"),
        ("llava_next", "crop it"),
        ("blip2", "crop it"),
    ],
)
def test_a_shrunk_image_is_noted_with_a_way_to_more_detail(family, advice, load):
    model = load(family)
    assert not model.build_prompt("?", images=[tiny.image()]).notes
    with pytest.warns(UserWarning, match=f"{SHRUNK}.*{advice}"):
        model.build_prompt("?", images=[tiny.image(0, 900, 700)])


def test_a_budget_that_cannot_be_met_is_refused_or_named(load, recipe):
    def ask(family, budget):
        return load(family).build_prompt("?", images=[tiny.image()], max_image_tokens=budget)

    for family, budget, message in [
        ("qwen3_vl", 257, "has room for 256"),
        ("qwen3_vl", 0, "whole number"),
        ("qwen3_vl", True, "whole number"),
        ("gemma4", 69, "70 or more"),
    ]:
        with pytest.raises(RequestError, match=message):
            ask(family, budget)
    with pytest.warns(UserWarning, match="max_image_tokens has no effect"):
        ask("gemma3", 5)
    for family, keys, message in [
        ("qwen3_vl", {"image_size": 48}, "set max_image_tokens, not image_size"),
        ("qwen3_vl", {"max_image_tokens": 9, "image": {"max_pixels": 900}}, "keep only"),
        ("gemma4", {"max_image_tokens": 10}, "70 or more"),
        ("gemma4_unified", {"max_image_tokens": 140}, "75 or less"),
    ]:
        with pytest.raises(RecipeError, match=message):
            rbln_cli.compile(recipe(family, **keys))


def test_a_budget_that_fills_the_context_is_noted(recipe, rbln):
    done = rbln("compile", recipe("qwen3_vl", max_image_tokens=256), "--dry-run")
    assert "would not fit max_seq_len 256" in done.stderr


def test_the_flag_sets_the_budget_and_inspect_shows_it(artifact, rbln, here):
    tiny.image(0, 90, 60).save("a.png")
    path, flags = artifact("qwen3_5"), ["--image", "a.png", "--show-prompt", "--json"]
    shown = json.loads(rbln("run", path, *flags, "--max-image-tokens", 6).stdout)
    assert shown["prompt_token_ids"].count(331) == 6
    text = rbln("inspect", path).stdout
    assert "at most 40 tokens" in text and "recurrent, 6 snapshots" in text


@pytest.mark.parametrize("kind", ["video", "video_url", "audio", "input_audio"])
def test_video_and_audio_are_refused_by_name(kind, load):
    messages = [{"role": "user", "content": [{"type": kind, kind: "clip"}]}]
    with pytest.raises(RequestError, match=r"^(video|audio) is not supported"):
        load("qwen3_vl").generate(messages=messages)


def test_video_and_audio_files_are_refused_by_name(load, here):
    for name in ("clip.mp4", "talk.wav"):
        (here / name).write_bytes(bytes(range(256)))
    with pytest.raises(RequestError, match=r"^video is not supported.*frames"):
        load("qwen3_vl").generate("?", images=["clip.mp4"])
    with pytest.raises(RequestError, match=r"^audio is not supported.*transcript"):
        read_files(["talk.wav"])


def test_verify_gives_both_sides_the_same_shape_of_message(own_checkpoint, load):
    """Gemma 4's template ends a system prompt with a space only if it comes in parts."""
    path = own_checkpoint("gemma4") / "chat_template.jinja"
    path.write_text(path.read_text().replace("part.text | trim", "part.text | trim ~ ' '"))
    assert verify(load(path.parent)).ok


def test_embeddings_stand_in_for_ids_unless_the_layers_need_the_ids(load, reference):
    ids, model = tiny.token_ids(20), load("qwen3_vl")
    embeds = reference("qwen3_vl").get_input_embeddings().weight[ids]
    by_ids = model.forward(prompt_token_ids=ids).logits
    assert np.array_equal(model.forward(inputs_embeds=embeds).logits, by_ids)
    with pytest.raises(RequestError, match="give prompt_token_ids"):
        load("gemma4").forward(inputs_embeds=embeds)
