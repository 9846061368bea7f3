"""A screened head reads half its bytes, and changes no reply."""

import numpy as np
import pytest

from rbln_cli.verify.check import verify
from tests import oracle, tiny

INT8 = {"quantization": {"weights": "int8"}}
PROMPT = {"prompt_token_ids": tiny.token_ids(9), "max_new_tokens": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("large"), **tiny.LARGE_HEAD)


@pytest.fixture(scope="module")
def model(source, load):
    return load(source, batch_size=4, **INT8)


def screened_rows(model, monkeypatch, **request):
    executor, flags = model.runner.executor, set()
    run = executor.run
    monkeypatch.setattr(executor, "run", lambda step: flags.update(step.top_k) or run(step))
    model.generate(**request)
    return flags


@pytest.mark.parametrize(
    ("request_", "top_k"),
    [
        ({}, 1),
        ({"temperature": 1.0, "top_k": 64, "top_p": 0.9}, 64),
        ({"temperature": 1.0, "top_k": 65}, 0),
        ({"temperature": 1.0, "top_k": 0, "top_p": 0.5}, 0),
        ({"logprobs": 0}, 0),
        ({"repetition_penalty": 1.1}, 0),
        ({"json_schema": {"type": "integer"}}, 0),
    ],
)
def test_only_a_reply_that_picks_among_the_top_top_k(request_, top_k, model, monkeypatch):
    found = screened_rows(model, monkeypatch, prompt="Hi", max_new_tokens=3, **request_)
    assert found == {top_k}


@pytest.mark.parametrize("rule", [{"sequence_bias": [[[5], 30.0]]}, {"no_repeat_ngram_size": 1}])
def test_a_checkpoint_s_own_rules_get_exact_logits(rule, load, tmp_path, monkeypatch):
    tiny.amend(tiny.save("llama", tmp_path) / "generation_config.json", **rule)
    assert screened_rows(load(tmp_path), monkeypatch, prompt="Hi", max_new_tokens=3) == {0}


def test_a_screened_reply_is_the_exact_one_in_any_batch(model):
    sampled = [{"temperature": 2.0, "top_k": 64, "seed": seed} for seed in range(5)]
    requests = [PROMPT | own | more for own in [{}, *sampled] for more in ({}, {"logprobs": 1})]
    replies = [reply.token_ids for reply in model.generate_batch(requests)]
    assert replies[0::2] == replies[1::2] and len(set(map(tuple, replies))) == 6


def test_forward_and_verify_see_every_logit_to_eight_bits(source, model):
    *_, head = model.runner.executor.programs["decoder"]["prefill"].graph.ops
    assert head.attributes["format"] == "int4" and "remainder" in head.tensors
    assert model.manifest.format_version == 2
    ids = PROMPT["prompt_token_ids"]
    ours = model.forward(prompt_token_ids=ids).logits
    theirs = oracle.their_logits(tiny.load_reference(source), ids)
    assert np.abs(ours - theirs).std() < 0.025 * theirs.std()  # four bits would make 0.06
    assert verify(model).ok
