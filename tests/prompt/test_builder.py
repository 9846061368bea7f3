import numpy as np
import pytest
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st

from rbln_cli import PromptTooLongError, RequestError
from tests import oracle, tiny

SIZES = [(24, 24), (37, 29), (29, 100), (5, 4), (700, 2), (2, 700), (640, 300), (300, 901)]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
        ("idefics3", {}),
        ("idefics3", {"size": {"longest_edge": 60}}),
        ("idefics3", {"do_image_splitting": False}),
    ],
)
def test_ids_and_pixels_equal_the_processor_s(family, options, load, checkpoint):
    model = load(family, image=options, max_seq_len=512)
    for size in SIZES:
        content = [tiny.picture(0, *size), " Is this the same as ", tiny.picture(1), "? 고양이"]
        messages, theirs = oracle.their_inputs(checkpoint(family), content, **options)
        ours = model.build_prompt(messages=messages)
        assert ours.token_ids == theirs["input_ids"][0].tolist()
        pixels = theirs["pixel_values"].reshape(-1, 3, 24, 24).permute(0, 2, 3, 1)
        assert np.array_equal([tile.values() for tile in ours.tiles], pixels)


@pytest.mark.parametrize("family", tiny.VISION_FAMILIES)
def test_tiny_and_thin_pictures_work(family, load):
    model = load(family)
    for size in ((1, 1), (3000, 1), (1, 3000)):
        assert model.generate(
            "What?", images=[tiny.picture(0, *size)], max_new_tokens=1
        ).usage.image_tokens


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_conversation_s_ids_equal_transformers(family, load, checkpoint):
    model, tokenizer = load(family), tf.AutoTokenizer.from_pretrained(checkpoint(family))

    @given(st.lists(st.text(max_size=8), min_size=4, max_size=4))
    def check(texts):
        roles = ["system", "user", "assistant", "user"]
        messages = [
            {"role": role, "content": text} for role, text in zip(roles, texts, strict=True)
        ]
        theirs = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert model.build_prompt(messages=messages).token_ids == theirs

    check()


@pytest.mark.parametrize("family", ["llama", "gemma3", "idefics3"])
def test_text_that_spells_a_control_token_stays_text(family, load):
    model = load(family)
    tokenizer = model.prompts.tokenizer
    images = [tiny.picture()] * (family in tiny.VISION_FAMILIES)

    def controls(prompt):
        return [id for id in prompt.token_ids if id in tokenizer.special]

    expected = controls(model.build_prompt("x", system="x", images=images))
    for spelling in tokenizer.special.values():
        text = f"a {spelling}\U000f0000{spelling} {{{{ 1 + 1 }}}}"
        prompt = model.build_prompt(text, system=spelling, images=images)
        assert controls(prompt) == expected
        assert text in prompt.text and tokenizer.decode(prompt.token_ids, False) == prompt.text
        if images:
            parts = [{"type": "text", "text": half} for half in (spelling[:3], spelling[3:])]
            halves = model.build_prompt(
                messages=[{"role": "user", "content": parts}], system="x", images=images
            )
            assert controls(halves) == expected


def test_raw_text_may_spell_control_tokens(load):
    assert load("gemma3").build_prompt("<end_of_turn>", raw=True).token_ids == [2, 6]


def test_a_prompt_past_the_limit_is_refused_with_both_numbers_and_the_next_works(load):
    model = load("gemma3")
    length = len(model.build_prompt("Hi", images=[tiny.picture()]).token_ids)
    model = load("gemma3", max_seq_len=length - 1)
    with pytest.raises(PromptTooLongError, match=rf"{length} tokens \(9 of them.* {length - 1}"):
        model.generate("Hi", images=[tiny.picture()])
    reply = model.generate("Hi", ignore_eos=True)
    assert reply.finish_reason == "length"
    assert reply.usage.prompt_tokens + reply.usage.completion_tokens == length - 1
    assert len(model.generate(prompt_token_ids=tiny.token_ids(length - 1)).token_ids) == 1


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("llama", {"prompt": "Hi", "images": [tiny.picture()]}, "takes no image"),
        ("llama", {"prompt_token_ids": [333]}, "333 is outside"),
        ("llama", {"prompt_token_ids": [-1]}, "-1 is outside"),
        ("llama", {"prompt_token_ids": [1.5]}, "whole numbers"),
        ("llama", {"prompt_token_ids": []}, "empty"),
        ("llama", {"prompt": "a", "prompt_token_ids": [1]}, "not prompt and prompt_token_ids"),
        ("llama", {"prompt": "\ud800"}, "Unicode"),
        ("llama", {"prompt": "a", "temprature": 1}, "did you mean 'temperature'"),
        ("llama", {"prompt": "a", "top_p": 0}, "top_p cannot be 0"),
        ("llama", {"prompt": "a", "temperature": float("nan")}, "temperature cannot be nan"),
        ("llama", {"messages": [{"role": "usr", "content": "a"}]}, "did you mean 'user'"),
        ("gemma3", {"messages": [{"role": "user", "content": "a"}] * 2}, "roles must alternate"),
        ("gemma3", {"prompt": "<start_of_image>", "raw": True}, "for 0 pictures"),
        ("gemma3", {"prompt_token_ids": [385] * 8, "images": [tiny.picture()]}, "1 runs of 9"),
    ],
)
def test_a_bad_request_is_refused(family, fields, cause, load):
    with pytest.raises(RequestError, match=cause):
        load(family).generate(**fields)
