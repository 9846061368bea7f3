"""A checkpoint's generation settings give the ids that transformers' `generate` gives."""

import json

import pytest
import torch
import transformers as tf

import rbln_cli
from tests import tiny

PROMPT, COUNT = [20, 30, 40], 24
FILE = "generation_config.json"


def their_ids(folder, prompt=PROMPT, **options):
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (tf.AutoModelForCausalLM, tf.AutoTokenizer)
    )
    return model.generate(torch.tensor([prompt]), tokenizer=tokenizer, **options)[
        0, len(prompt) :
    ].tolist()


@pytest.fixture(scope="module")
def plain(checkpoint):
    """What the model says with no rules. It repeats itself, as tiny tied models do."""
    return their_ids(checkpoint("llama3"), max_new_tokens=COUNT)


@pytest.mark.parametrize(
    "rules",
    [
        lambda ids: {"suppress_tokens": [ids[0], 9999]},
        lambda ids: {"begin_suppress_tokens": [ids[0]]},
        lambda ids: {"bad_words_ids": [[PROMPT[-1], ids[0]], [2]]},
        lambda ids: {"bad_words_ids": [ids[2:5]]},
        lambda ids: {"sequence_bias": [[[77], 9.0], [[77, 77], -30.0]], "repetition_penalty": 1.2},
        lambda ids: {"no_repeat_ngram_size": 1},
        lambda ids: {"no_repeat_ngram_size": 2},
        lambda ids: {"eos_token_id": [2, ids[0]], "min_new_tokens": 5, "min_length": 50},
        lambda ids: {"eos_token_id": ids[0], "min_length": 7},
        lambda ids: {"forced_eos_token_id": 2},
        lambda ids: {"max_new_tokens": None, "max_length": 9},
    ],
)
def test_the_ids_are_transformers(rules, plain, own_checkpoint, load):
    folder = own_checkpoint("llama3")
    tiny.amend(folder / FILE, **{"max_new_tokens": COUNT} | rules(plain))
    theirs, model = their_ids(folder), load(folder)
    assert model.generate(prompt_token_ids=PROMPT).token_ids == theirs != plain
    assert model.generate(prompt_token_ids=PROMPT, speculate=True).token_ids == theirs


def test_stop_strings_end_a_reply_beside_the_request_s(own_checkpoint, load):
    whole = load("llama").generate(prompt_token_ids=PROMPT, max_new_tokens=COUNT).text
    stop = next(letter for letter in whole[3:] if letter.isascii() and letter.isalpha())
    tiny.amend((folder := own_checkpoint("llama")) / FILE, stop_strings=stop)
    reply = load(folder).generate(prompt_token_ids=PROMPT, max_new_tokens=COUNT, stop="never")
    assert reply.token_ids == their_ids(folder, max_new_tokens=COUNT)
    assert (reply.text, reply.finish_reason) == (whole.partition(stop)[0], "stop")


def test_settings_in_config_json_count_only_without_their_own_file(plain, own_checkpoint, load):
    folder = own_checkpoint("llama3")
    tiny.amend(folder / "config.json", repetition_penalty=3.0, max_length=20)
    assert load(folder).generate(prompt_token_ids=PROMPT, max_new_tokens=COUNT).token_ids == plain
    (folder / FILE).unlink()
    theirs = their_ids(folder, max_new_tokens=COUNT)
    model = load(folder, max_seq_len=len(PROMPT) + COUNT)
    assert model.generate(prompt_token_ids=PROMPT).token_ids == theirs != plain


@pytest.mark.parametrize(
    "stored", [{"top_k": -1}, {"top_p": 0, "do_sample": True}, {"top_p": 1.5, "max_new_tokens": 0}]
)
def test_whatever_compiles_loads(stored, plain, own_checkpoint, recipe, notes):
    tiny.amend((folder := own_checkpoint("llama3")) / FILE, **stored)
    model = rbln_cli.load(rbln_cli.compile(recipe(folder)), progress=notes)
    assert model.generate(prompt_token_ids=PROMPT, max_new_tokens=COUNT).token_ids == plain


def test_the_tokenizer_s_end_token_ends_a_reply_too(own_checkpoint, load):
    folder = own_checkpoint("llama")
    tiny.amend(folder / FILE, eos_token_id=0, sequence_bias=[[[2], 50.0]])
    reply = load(folder).generate("Hi", max_new_tokens=5)
    assert (reply.token_ids, reply.finish_reason) == ([2], "stop")


def test_a_schema_outranks_the_rules(own_checkpoint, load):
    tiny.amend((folder := own_checkpoint("llama")) / FILE, no_repeat_ngram_size=1, stop_strings="a")
    reply = load(folder).generate("Hi", json_schema={"const": "aaaaaa"})
    assert (json.loads(reply.text), reply.finish_reason) == ("aaaaaa", "stop")


def test_a_summary_obeys_them_too(own_checkpoint, load):
    first = load("bart").summarize(prompt_token_ids=tiny.token_ids(9)).token_ids
    tiny.amend(
        (folder := own_checkpoint("bart")) / FILE,
        bad_words_ids=[first[1:3]],
        suppress_tokens=first[3:4],
    )
    theirs = tiny.load_reference(folder).generate(torch.tensor([tiny.token_ids(9)]))[0, 1:].tolist()
    assert load(folder).summarize(prompt_token_ids=tiny.token_ids(9)).token_ids == theirs != first


def test_a_raw_reply_keeps_its_first_space_and_a_chat_s_has_none(own_checkpoint, load):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁sea"]
    folder, template = own_checkpoint("llama"), "{{ messages[0].content }}:"
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    tf.LlamaTokenizer(vocab=vocabulary, merges=[], chat_template=template).save_pretrained(folder)
    tiny.amend(folder / FILE, sequence_bias=[[[260], 50.0]], max_new_tokens=2)
    model = load(folder)
    assert model.generate("The", raw=True).text == " sea sea"
    assert model.generate(prompt_token_ids=[1, 100]).text == " sea sea"
    assert model.generate(prompt_token_ids=[1]).text == model.generate("The").text == "sea sea"

    spaced = tf.AutoTokenizer.from_pretrained(folder := own_checkpoint("qwen2")).encode(" the")
    tiny.amend(folder / FILE, sequence_bias=[[spaced, 50.0]], max_new_tokens=2)
    assert load(folder).generate("Hi").text == "the the"
    assert load(folder).generate("Hi", stop=" ").text == "the"
