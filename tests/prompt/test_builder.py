import numpy as np
import pytest
import tokenizers
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st

import rbln_cli
from rbln_cli import PromptTooLongError, RequestError
from rbln_cli.prompt.tokenizer import Tokenizer
from tests import oracle, tiny, vocabularies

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
        content = [tiny.image(0, *size), " Is this the same as ", tiny.image(1), "? 고양이"]
        messages, theirs = oracle.their_inputs(checkpoint(family), content, **options)
        ours = model.build_prompt(messages=messages)
        assert ours.token_ids == theirs["input_ids"][0].tolist()
        pixels = theirs["pixel_values"].reshape(-1, 3, 24, 24).permute(0, 2, 3, 1)
        assert np.array_equal([tile.values() for tile in ours.tiles], pixels)


@pytest.mark.parametrize("family", tiny.VISION_FAMILIES)
def test_tiny_and_thin_images_work(family, load):
    model = load(family)
    for size in ((1, 1), (3000, 1), (1, 3000)):
        assert model.generate(
            "What?", images=[tiny.image(0, *size)], max_new_tokens=1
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
    images = [tiny.image()] * (family in tiny.VISION_FAMILIES)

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
    length = len(model.build_prompt("Hi", images=[tiny.image()]).token_ids)
    model = load("gemma3", max_seq_len=length - 1)
    with pytest.raises(PromptTooLongError, match=rf"{length} tokens \(9 of them.* {length - 1}"):
        model.generate("Hi", images=[tiny.image()])
    reply = model.generate("Hi", ignore_eos=True)
    assert reply.finish_reason == "length"
    assert reply.usage.prompt_tokens + reply.usage.completion_tokens == length - 1
    assert len(model.generate(prompt_token_ids=tiny.token_ids(length - 1)).token_ids) == 1


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("llama", {"prompt": "Hi", "images": [tiny.image()]}, "takes no image"),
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
        ("gemma3", {"prompt": "<start_of_image>", "raw": True}, "for 0 images"),
        ("gemma3", {"prompt_token_ids": [385] * 8, "images": [tiny.image()]}, "1 runs of 9"),
    ],
)
def test_a_bad_request_is_refused(family, fields, cause, load):
    with pytest.raises(RequestError, match=cause):
        load(family).generate(**fields)


def sentencepiece_like(**options):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    return tf.LlamaTokenizer(vocab=vocabulary, merges=[], **options)


def test_a_quoted_control_token_adds_no_space_elsewhere(own_checkpoint, load):
    template = "{% for m in messages %}{{ bos_token }}[{{ m.content }}]{% endfor %}"
    sentencepiece_like(chat_template=template).save_pretrained(folder := own_checkpoint("llama"))
    ids = load(folder).build_prompt("a</s>b", system="<s>").token_ids
    assert ids == [1, *(3 + byte for byte in b"[<s>]"), 1, *(3 + byte for byte in b"[a</s>b]")]


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    "make",
    [sentencepiece_like, vocabularies.byte_level_tokenizer, vocabularies.word_piece_tokenizer],
)
def test_plain_text_has_the_ids_of_transformers_split_special_tokens(make, normalized):
    theirs = make()
    theirs.add_tokens(
        [tokenizers.AddedToken("<aa>", normalized=normalized, special=True)], special_tokens=True
    )
    ours = Tokenizer(theirs.backend_tokenizer.to_str())
    words = st.sampled_from([*ours.special.values(), "<", "a", " ", "the", "\n", "<a", "é"])

    @given(st.lists(words, max_size=6).map("".join))
    def check(text):
        expected = theirs.encode(text, add_special_tokens=False, split_special_tokens=True)
        assert ours.encode_plain(text) == expected

    check()


def test_a_control_token_that_is_also_a_word_or_one_letter_stays_text():
    words = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    words.add_special_tokens(["ab", "§"])
    tokenizer = Tokenizer(words.to_str())
    assert tokenizer.encode("ab§", False) == [2, 3] and tokenizer.encode_plain("ab§") == [0, 1]


def test_every_private_use_character_beside_a_control_token_is_text(load):
    text = "".join(map(chr, range(0xF0000, 0xFFFFE))) + "<|im_end|>"
    model = load("llama")
    tokenizer = model.prompts.tokenizer
    assert tokenizer.decode(tokenizer.encode_plain(text), skip_special=False) == text
    with pytest.raises(PromptTooLongError):
        model.generate(text)


def test_a_huge_text_is_judged_by_its_start(load, monkeypatch):
    text, lengths, encode = "the tide " * 400_000, [], Tokenizer._encode
    monkeypatch.setattr(
        Tokenizer, "_encode", lambda *a, **k: lengths.append(len(a[1])) or encode(*a, **k)
    )
    with pytest.raises(PromptTooLongError, match="more than 256 tokens"):
        load("llama").generate(text)
    cut = load("bert").embed([text, text[:5000]], truncate=True)
    assert np.array_equal(cut[0], cut[1]) and sum(lengths) < 100_000


SHAPES = """{% for m in messages %}[{{ m.role }} {{ m.name }}{{ m.tool_calls | default('') | tojson }}]
{% if m.content is string %}{{ m.content }}{% else %}{{ m.content | map(attribute='text') | join('//') }}{% endif %}
{% endfor %}"""  # noqa: E501
PARTS = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]


@pytest.mark.parametrize("family", ["llama", "idefics3"])
def test_fields_and_shapes_reach_the_template_as_they_were_given(family, own_checkpoint, load):
    (folder := own_checkpoint(family)).joinpath("chat_template.jinja").write_text(SHAPES)
    messages = [
        {"role": "user", "content": PARTS, "name": "Ada"},
        {"role": "assistant", "content": "ok", "name": None, "tool_calls": [{"id": "é"}]},
        {"role": "user", "content": "three"},
    ]
    model, theirs = load(folder), tf.AutoTokenizer.from_pretrained(folder)
    given = [{key: value for key, value in m.items() if value is not None} for m in messages]
    prompt = model.build_prompt(messages=messages)
    assert prompt.token_ids == theirs.apply_chat_template(given)["input_ids"] and not prompt.notes
    named = model.build_prompt(messages=[{"role": "user", "content": "a", "name": "<|im_end|>"}])
    assert "<|im_end|>" in named.text and 2 not in named.token_ids


@pytest.mark.parametrize(
    "content",
    ["m.content", "m.content + ''", "m.content if m.content is string else m.content[0].text"],
)
def test_parts_are_joined_for_a_template_that_would_spoil_them(content, own_checkpoint, load):
    template = "{% for m in messages %}{{ " + content + " }}{% endfor %}"
    (folder := own_checkpoint("llama")).joinpath("chat_template.jinja").write_text(template)
    assert load(folder).build_prompt(messages=[{"role": "user", "content": PARTS}]).text == "onetwo"


def test_what_the_prompt_leaves_out_is_said_once(own_checkpoint, artifact, notes):
    template = "{% set own = namespace() %}Be brief. {{ messages[-1].content }}"
    (folder := own_checkpoint("llama")).joinpath("chat_template.jinja").write_text(template)
    model = rbln_cli.load(artifact(folder), progress=notes)
    for fields, cause in (
        ({"messages": [{"role": "user", "content": "a", "name": "Ada"}]}, "'name'"),
        ({"messages": [{"role": "user", "content": [PARTS[0] | {"weight": 2}]}]}, "'weight'"),
        ({"prompt": "a", "system": "Be brief."}, "leaves a system prompt out"),
        ({"prompt_token_ids": [9], "system": "Be brief."}, "beside prompt_token_ids"),
        ({"messages": [{"role": "user", "content": "a"}], "raw": True}, "raw"),
    ):
        notes.clear()
        for _ in range(2):
            model.generate(**fields, max_new_tokens=1)
        assert len(notes) == 1 and cause in notes[0]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"content": "a", "images": ["cat.jpg"]}, "cannot have 'images'"),
        ({"content": [{"type": "text", "text": "a", "image": "cat.jpg"}]}, "image and text"),
        ({"content": [{"type": "image", "text": "a"}]}, "cannot hold text"),
        ({"content": "a", "name": object()}, "JSON values"),
    ],
)
def test_a_message_that_would_lose_its_content_is_refused(message, cause, load):
    with pytest.raises(RequestError, match=cause):
        load("gemma3").build_prompt(messages=[{"role": "user"} | message])


def test_every_page_of_a_tiff_is_in_the_prompt(load, tmp_path):
    pages = [tiny.image(seed) for seed in range(3)]
    pages[0].save(scan := tmp_path / "scan.tif", save_all=True, append_images=pages[1:])
    model, slot = load("gemma3"), [{"type": "image"}, {"type": "text", "text": "Hi"}]
    expected = [tile.digest for tile in model.build_prompt("Hi", images=pages).tiles]
    for fields in (
        {"prompt": "Hi", "images": [scan]},
        {"messages": [{"role": "user", "content": slot}], "images": [scan]},
        {"messages": [{"role": "user", "content": [{"type": "image", "path": str(scan)}]}]},
    ):
        assert [tile.digest for tile in model.build_prompt(**fields).tiles] == expected
    assert np.array_equal(load("siglip").embed(images=scan), load("siglip").embed(images=pages))
    found = load("colpali").run(text="tide", images=scan)
    assert np.array_equal(found["scores"], load("colpali").retrieve("tide", pages))
    assert found["pages"][2] == f"{scan} (page 3)"
    with pytest.raises(RequestError, match="has 3 pages"):
        load("depth_anything").depth(scan)


def test_a_control_token_that_the_template_looks_for_is_refused(own_checkpoint, load):
    template = "{% for m in messages %}{{ m.content.split('<image>')[-1] }}{% endfor %}"
    (folder := own_checkpoint("llama")).joinpath("chat_template.jinja").write_text(template)
    model = load(folder)
    assert model.build_prompt("a<|im_end|>b").text == "a<|im_end|>b"
    with pytest.raises(RequestError, match="that the chat template acts on"):
        model.build_prompt("a<image>b")
