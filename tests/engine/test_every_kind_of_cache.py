"""The same bits every way, for families with states, shared caches, experts or other positions."""

import random
from unittest.mock import Mock

import numpy as np
import pytest

from rbln_cli.engine.ngram_proposer import NgramProposer
from tests import oracle, tiny
from tests.engine.test_same_answer import EXACT, cold
from tests.oracle import answer

FAMILIES = ["qwen3_5_moe", "qwen3_vl", "qwen2_5_vl", "gemma4", "gemma4_moe", "gpt_oss", "phi3"]
INT4 = {"quantization": {"weights": "int4"}, "vision_tower": {"quantization": {"weights": "int8"}}}


def requests_for(family, count):
    draw = random.Random(0)
    for number in range(count):
        request = EXACT | {
            "max_new_tokens": draw.randint(1, 40),
            "temperature": 1.0,
            "seed": number,
        }
        if number % 4 == 0 and family in tiny.VISION_FAMILIES:
            image = tiny.image(number % 8, 20 + number % 8 * 5, 30)
            yield request | {"prompt": "Look " * draw.randint(1, 4), "images": [image]}
        else:
            yield request | {
                "prompt_token_ids": tiny.token_ids(90, number % 2)[: draw.randint(1, 90)]
            }


@pytest.mark.parametrize("keys", [{}, INT4], ids=["float32", "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_chunks_blocks_and_threads_change_no_bit(family, keys, load):
    request = {"prompt": "The tide. " * 40}
    if family in tiny.VISION_FAMILIES:
        request["images"] = [tiny.image(0), tiny.image(1, 20, 50)]
    found = []
    for chunk, block, threads in ((400, 16, 1), (7, 5, 3)):
        sizes = {"max_seq_len": 500, "prefill_chunk_size": chunk, "kvcache_block_size": block}
        model = load(family, threads, **sizes, **keys)
        found.append(oracle.our_logits(model, tiny.token_ids(10), **request)[1])
    assert np.isfinite(found[0]).all() and np.array_equal(*found)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tight_batch_that_speculates_equals_solo_runs(family, load, monkeypatch):
    tight = {"batch_size": 4, "max_seq_len": 160, "kvcache_num_blocks": 40}
    model = load(family, **tight, quantization={"weights": "int8"})
    for cache in model.runner.executor.caches:
        for name in cache.keys() & {"keys", "values", "states"}:
            cache[name][:] = 255  # NaN in every format
    requests = list(requests_for(family, 28))
    expected = [cold(model, request) for request in requests]
    together = list(model.generate_batch(requests))
    assert list(map(answer, together)) == expected
    assert model.runner.scheduler.num_preemptions > 0
    assert any(completion.usage.cached_tokens for completion in together)

    prompts = [model.prepare(model.parse(request)).prompt.token_ids for request in requests]
    wholes = [prompt + reply[1] for prompt, reply in zip(prompts, expected, strict=True)]
    draw, drafted = random.Random(1), []

    def propose(self, tokens, max_tokens):
        """The true continuation, spoilt here and there."""
        whole = next(whole for whole in wholes if whole[: len(tokens)] == tokens)
        draft = whole[len(tokens) :][: min(max_tokens, draw.randint(0, 6))]
        drafted.extend(draft)
        return [id if draw.random() < 0.8 else 11 for id in draft]

    monkeypatch.setattr(NgramProposer, "propose", propose)
    assert list(map(answer, model.generate_batch(requests, speculate=True))) == expected
    assert len(drafted) > 100


def cached(model, ids, **settings):
    request = EXACT | {"prompt_token_ids": ids} | settings
    completion = model.generate(**request)
    return completion.usage.cached_tokens, completion


def test_the_next_turn_starts_from_a_snapshot(load):
    model, ids = load("qwen3_5_text"), tiny.token_ids(101)
    _, first = cached(model, ids, max_new_tokens=30)
    # The history keeps the reply as it was; or the template drops the last of the prompt.
    for turn, hit in ((ids + first.token_ids, 128), (ids[:-4] + first.token_ids, 92)):
        count, completion = cached(model, [*turn, 11, 12])
        assert count == hit
        assert answer(completion) == cold(model, EXACT | {"prompt_token_ids": [*turn, 11, 12]})


def test_a_shared_system_prompt_is_a_hit_from_its_third_use(load):
    model, system = load("qwen3_5_text"), tiny.token_ids(50)
    hits = [cached(model, system + tiny.token_ids(40, seed))[0] for seed in (1, 2, 3)]
    assert hits == [0, 0, 48]


def test_a_long_reply_does_not_push_out_other_snapshots(load):
    model, ids = load("qwen3_5_text", max_seq_len=512, state_snapshots=3), tiny.token_ids(60)
    cached(model, ids, max_new_tokens=1)
    cached(model, tiny.token_ids(20, 1), max_new_tokens=200)
    assert cached(model, ids)[0] == 52


def test_a_grammar_that_is_not_ready_takes_a_state_back(load):
    model, request = load("qwen3_5_text"), EXACT | {"prompt_token_ids": tiny.token_ids(30)}
    reply, draw = model.prepare(model.parse(request)), random.Random(0)
    reply.wait_for_token = lambda seconds: draw.random() < 0.4
    list(model.pieces(reply))
    assert answer(reply.completion()) == cold(model, request)


def test_cancelled_requests_leave_no_state_behind(load):
    model, draw = load("qwen3_5_text", batch_size=3, state_snapshots=0), random.Random(0)
    engine, live = model.runner, []
    for number in range(150):
        ids = tiny.token_ids(60, number % 2)[: draw.randint(1, 60)]
        live.append(model.prepare(model.parse(EXACT | {"prompt_token_ids": ids})))
        live[-1].group = number % 7 + 1
        engine.submit(live[-1])
        for _ in range(draw.randint(0, 4)):
            engine.step()
        if len(live) > 6:
            engine.cancel(live.pop(draw.randrange(len(live))))
    for job in live:
        engine.cancel(job)
    pool = engine.scheduler.kv_cache.states.pool
    assert pool.num_free_blocks == pool.num_blocks == 7


def test_a_reply_that_passes_long_ropes_trained_length_matches_transformers(load, reference):
    model, ids = load("phi3"), tiny.token_ids(58)
    cached(model, tiny.token_ids(80))  # the same start, rotated the other way
    completion = model.generate(prompt_token_ids=ids, **EXACT)
    for step in completion.logprobs:
        theirs = oracle.their_logits(reference("phi3"), ids)[-1]
        theirs = theirs - np.logaddexp.reduce(theirs)
        assert step.token_id == theirs.argmax()
        assert abs(step.logprob - theirs.max()) < oracle.TOLERANCE
        ids = [*ids, step.token_id]
    assert len(ids) == 70


def test_an_interrupted_step_gives_its_states_back(load, monkeypatch):
    model = load("qwen3_5_text", state_snapshots=0)
    requests = [EXACT | {"prompt_token_ids": tiny.token_ids(6, seed)} for seed in range(2)]
    replies = [model.prepare(model.parse(request)) for request in requests]
    for group, reply in enumerate(replies, 1):
        reply.group = group
        model.submit(reply)
    for _ in range(5):
        model.step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model.runner.executor, "run", Mock(side_effect=KeyboardInterrupt))
        model.step()
    for reply, request in zip(replies, requests, strict=True):
        model.finish(reply)
        assert answer(reply.completion()) == cold(model, request)


def test_a_served_long_prompt_keeps_a_snapshot_well_before_its_end(load):
    model, ids = load("qwen3_5_text", max_seq_len=512), tiny.token_ids(400)
    reply = model.prepare(model.parse(EXACT | {"prompt_token_ids": ids}))
    reply.group = 1
    list(model.pieces(reply))
    assert cached(model, ids[:350])[0] == 300
