import numpy as np
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st

from rbln_cli import RequestError
from rbln_cli.engine.sampler import Sampler
from rbln_cli.sampling import Sampling
from tests import tiny


@given(
    st.integers(0, 1000),
    st.sampled_from([0.2, 1.0, 3.0]),
    st.sampled_from([0, 1, 7, 500]),
    st.sampled_from([0.01, 0.5, 0.95, 1.0]),
    st.sampled_from([0.0, 0.05, 1.0]),
)
def test_the_distribution_is_transformers(seed, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).standard_normal(200, np.float32) * 3
    steps = [tf.TemperatureLogitsWarper(temperature), tf.TopKLogitsWarper(top_k or 200)]
    steps += [tf.TopPLogitsWarper(top_p), tf.MinPLogitsWarper(min_p)]
    theirs = tf.LogitsProcessorList(steps)(None, torch.tensor(logits[None]).double()).softmax(1)[0]
    settings = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    ids, weights = Sampler(settings, ()).distribution(logits)
    np.testing.assert_allclose(np.bincount(ids, weights / weights.sum(), 200), theirs, atol=1e-5)


def test_draws_follow_the_distribution_and_the_seed():
    chances = np.array([0.5, 0.1, 0.4], np.float32)

    def draws(seed):
        sampler = Sampler(Sampling(temperature=1.0, seed=seed), ())
        return [sampler.sample(np.log(chances), position) for position in range(4000)]

    np.testing.assert_allclose(np.bincount(draws(0)) / 4000, chances, atol=0.025)
    assert draws(0) == draws(0) != draws(1)
    assert draws(None) != draws(None)


def test_the_repetition_penalty_gives_transformers_tokens(load, reference):
    ids, options = [20, 30, 40], {"repetition_penalty": 1.8, "max_new_tokens": 30}
    theirs = (
        reference("llama3")
        .generate(torch.tensor([ids]), do_sample=False, **options)[0, 3:]
        .tolist()
    )
    model = load("llama3")
    assert model.generate(prompt_token_ids=ids, **options).token_ids == theirs
    assert model.generate(prompt_token_ids=ids, max_new_tokens=30).token_ids != theirs


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_are_an_error(bad):
    with pytest.raises(RequestError, match="not finite"):
        Sampler(Sampling(), ()).sample(np.array([1, bad, 2], np.float32), 0)


def test_penalties_and_biases_follow_openai_s_formula_and_count_only_the_reply(load, reference):
    prompt, presence, frequency, bias = tiny.token_ids(20), 0.3, 0.2, {7: 4.0, 9: 3.5}
    settings = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": bias}
    ours = load("llama").generate(
        prompt_token_ids=prompt, max_new_tokens=30, ignore_eos=True, **settings
    )
    theirs = []
    for _ in range(30):
        with torch.inference_mode():
            logits = reference("llama")(torch.tensor([prompt + theirs])).logits[0, -1].tolist()
        scores = [
            logit + bias.get(id, 0) - theirs.count(id) * frequency - (id in theirs) * presence
            for id, logit in enumerate(logits)
        ]
        theirs.append(int(np.argmax(scores)))
    assert ours.token_ids == theirs and 1 < theirs.count(7) < 25


def test_special_tokens_can_be_kept(load):
    model = load("llama")
    settings = {"logit_bias": {model.prompts.tokenizer.id_of("<image>"): 100}, "max_new_tokens": 2}
    assert model.generate("Hi", **settings).text == ""
    assert model.generate("Hi", keep_special_tokens=True, **settings).text == "<image><image>"
