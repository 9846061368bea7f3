"""However a request is cut up, batched, cached or interrupted, its logits have the same bits."""

import gc
import itertools
import random
import re
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rbln_cli.engine.ngram_proposer import NgramProposer
from tests import oracle, tiny
from tests.oracle import answer

EXACT = {"logprobs": 5, "max_new_tokens": 12, "ignore_eos": True}
PRECISIONS = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16"},
    "int4": {
        "quantization": {"weights": "int4"},
        "vision_tower": {"quantization": {"weights": "int8"}},
    },
    "a budget": {"quantization": {"bits": 10}},
    "int8 and fp8": {"quantization": {"weights": "int8", "kv_caches": "fp8"}},
}


@pytest.fixture(scope="module")
def adapters(checkpoint, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("adapters"), checkpoint("gemma3")
    return {
        "a": tiny.save_adapter(source, folder / "a", 1),
        "b": tiny.save_adapter(source, folder / "b", 2, r=20, target_modules=["o_proj", "up_proj"]),
    }


def mixed_requests(count, seed=0):
    draw = random.Random(seed)
    for number in range(count):
        request = {"adapter": draw.choice([None, "a", "b"]), "max_new_tokens": draw.randint(1, 30)}
        if number % 3 == 0:
            request |= {
                "prompt": "Look " * draw.randint(1, 4),
                "images": [tiny.image(draw.randrange(50))],
            }
        else:
            request["prompt_token_ids"] = tiny.token_ids(60, number % 2)[: draw.randint(1, 60)]
        yield EXACT | request | ({"temperature": 1.0, "seed": number} if number % 2 else {})


def cold(model, request):
    reply = model.prepare(model.parse(request))
    reply.use_caches = False
    list(model.pieces(reply))
    assert reply.cached_tokens == 0
    return answer(reply.completion())


@pytest.mark.parametrize("keys", PRECISIONS.values(), ids=PRECISIONS)
def test_chunks_blocks_and_threads_change_no_bit(keys, load):
    found = []
    for chunk, image_chunk, block, threads in ((300, 300, 16, 1), (7, 9, 5, 3), (64, 20, 32, 64)):
        sizes = {"prefill_chunk_size": chunk, "image_prefill_chunk_size": image_chunk}
        model = load("gemma3", threads, max_seq_len=512, kvcache_block_size=block, **sizes, **keys)
        request = {"prompt": "The tide. " * 50, "images": [tiny.image(0), tiny.image(1)]}
        found.append(oracle.our_logits(model, tiny.token_ids(10), **request)[1])
    assert len(found[0]) > 256 and all(np.array_equal(found[0], other) for other in found)


@pytest.mark.parametrize("keys", PRECISIONS.values(), ids=PRECISIONS)
def test_a_tight_batch_equals_solo_runs(keys, load, adapters):
    tight = {
        "batch_size": 4,
        "decoder_batch_sizes": [1, 4],
        "max_seq_len": 96,
        "kvcache_num_blocks": 24,
    }
    model = load("gemma3", adapters=adapters, **tight, **keys)
    for cache in model.runner.executor.caches:
        cache["keys"][:] = cache["values"][:] = 255  # NaN in every format
    requests = list(mixed_requests(40))
    together = list(model.generate_batch(requests))
    assert model.runner.scheduler.num_preemptions > 0 and any(
        r.usage.cached_tokens for r in together
    )
    assert list(map(answer, together)) == [cold(model, request) for request in requests]


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.3, "seed": 5, "repetition_penalty": 1.05}]
)
@pytest.mark.parametrize(
    "keys", [{}, {"batch_size": 3, "kvcache_num_blocks": 80}], ids=["alone", "tight"]
)
def test_speculation_changes_no_bit(keys, sampling, load, monkeypatch):
    """Each draft is the true continuation, spoilt at a random place."""
    model = load("gemma3", max_seq_len=320, quantization={"weights": "int4"}, **keys)
    draw = random.Random(0)
    requests = [
        EXACT | sampling | {"prompt_token_ids": tiny.token_ids(n, n), "max_new_tokens": 70}
        for n in (3, 90, 240, 280)
    ]
    expected = [cold(model, request) for request in requests]
    wholes = {
        r["prompt_token_ids"][0]: r["prompt_token_ids"] + e[1]
        for r, e in zip(requests, expected, strict=True)
    }

    def propose(self, tokens, max_tokens):
        draft = wholes[tokens[0]][len(tokens) :][: min(max_tokens, draw.randint(0, 20))]
        return [id if draw.random() < 0.9 else 11 for id in draft]

    steps, run = [], model.runner.executor.run
    monkeypatch.setattr(NgramProposer, "propose", propose)
    monkeypatch.setattr(model.runner.executor, "run", lambda step: steps.append(step) or run(step))
    for _ in range(2):  # the second time from blocks that held rejected drafts
        steps.clear()
        assert list(map(answer, model.generate_batch(requests, speculate=True))) == expected
        assert len(steps) < sum(len(e[1]) for e in expected) / 2 + 40


def test_drafts_come_from_the_longest_earlier_match():
    proposer, tokens = NgramProposer(100), [9, 1, 2, 3, 4, 5, 6, 7, 8, 4, 5, 6, 50, 51, 52, 100, 9]
    assert proposer.propose(tokens, 99) == []
    assert proposer.propose([*tokens, 4, 5, 6], 99) == [50, 51, 52]
    assert proposer.propose([*tokens, 4, 5, 6, 1, 2, 3], 99) == []  # that one missed
    assert NgramProposer(100).propose([*tokens, 1, 2, 3, 4, 5, 6], 5) == [7, 8, 4, 5, 6]
    # An image token cannot be fed.
    assert NgramProposer(100).propose([*tokens, 50, 51, 52], 99) == []
    assert NgramProposer(100).propose([7, 8] * 3, 99) == [7, 8, 7]


def test_decoding_gives_the_bits_of_prefill(load):
    model, ids = load("gemma3_text", quantization={"weights": "int8"}), tiny.token_ids(40)
    decoded = oracle.our_logits(model, ids[1:], prompt_token_ids=ids[:1])[1]
    assert np.array_equal(decoded, model.forward(prompt_token_ids=ids).logits)


@pytest.mark.parametrize("family", tiny.VISION_FAMILIES)
def test_another_image_at_the_same_path_is_not_a_hit(family, load, tmp_path):
    model, request = load(family), EXACT | {"prompt": "What?", "images": [tmp_path / "a.png"]}
    found = []
    for seed in (0, 1, 0):
        tiny.image(seed).save(tmp_path / "a.png")
        found.append(model.generate(**request))
        assert answer(found[-1]) == cold(load(family), request)
    assert answer(found[0]) != answer(found[1])
    assert found[1].timings.vision_ms > 0 == found[2].timings.vision_ms


def test_another_adapter_is_not_a_hit(load, adapters):
    model = load("gemma3", adapters=adapters, batch_size=4)
    request = EXACT | {"prompt": "What?", "images": [tiny.image()]}
    names = ["a", "b", None, "a", adapters["b"]]
    found = [model.generate(**request, adapter=name) for name in names]
    assert list(map(answer, found)) == [cold(model, request | {"adapter": name}) for name in names]
    assert [reply.usage.cached_tokens > 0 for reply in found] == [False, False, False, True, True]


def test_an_adapter_saved_over_is_read_again(load, checkpoint, tmp_path):
    model, found = load("llama"), []
    for seed in (1, 2):
        request = EXACT | {
            "prompt": "Hi",
            "adapter": tiny.save_adapter(checkpoint("llama"), tmp_path, seed),
        }
        found.append(answer(model.generate(**request)))
        assert found[-1] == cold(load("llama"), request)
    assert found[0] != found[1]


def test_a_prefix_whose_window_has_passed_equals_the_cold_run(load):
    model, ids = load("gemma3_text"), tiny.token_ids(30)
    hits = []
    for prompt in (ids, ids[:12] + tiny.token_ids(5, 1), ids, tiny.token_ids(200, 2), ids):
        reply = model.generate(prompt_token_ids=prompt, **EXACT)
        assert answer(reply) == cold(load("gemma3_text"), EXACT | {"prompt_token_ids": prompt})
        hits.append(reply.usage.cached_tokens)
    assert hits == [0, 12, 28, 0, 0]


@pytest.mark.parametrize("family", ["gemma3", "idefics3", "llava_next"])
def test_a_second_turn_neither_encodes_nor_prefills_the_first_again(family, load):
    chat = load(family, max_seq_len=512).chat(**EXACT)
    first = chat.send("Tell me about the harbour wall.", [tiny.image()])
    second = chat.send("And then?")
    assert second.usage.cached_tokens > first.usage.prompt_tokens - 4 > tiny.WINDOW
    assert second.timings.vision_ms == 0
    assert answer(second) == cold(
        load(family, max_seq_len=512), EXACT | {"messages": chat.messages[:-1]}
    )


def test_threads_that_share_a_model_get_their_own_answers(load, adapters):
    model, requests = load("gemma3", adapters=adapters, batch_size=3), list(mixed_requests(16))
    with ThreadPoolExecutor(5) as pool:
        found = list(pool.map(lambda request: answer(model.generate(**request)), requests))
    assert found == [cold(model, request) for request in requests]


def is_interrupted(stream, stop, files=""):
    """Finishes a stream, unless it gets as far as its `stop`th line in the engine's `files`, where
    Ctrl-C is raised."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == stop:
            raise KeyboardInterrupt
        is_traced = re.search(f"rbln_cli/engine/({files})", frame.f_code.co_filename)
        return trace if is_traced and frame.f_code.co_name[0] != "<" else None

    sys.settrace(trace)
    try:
        stream.result()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_an_interrupt_at_any_line_of_the_engine_leaves_it_sound(load):
    model = load("gemma3", max_seq_len=48)
    request = EXACT | {"prompt": "Hi", "images": [tiny.image()], "max_new_tokens": 3}
    expected = cold(model, request)
    for stop in itertools.count(1, 7):
        if not is_interrupted(model.stream(**request | {"images": [tiny.image(stop % 2)]}), stop):
            break
        assert answer(model.generate(**request)) == expected
        assert all(pool.num_free_blocks == pool.num_blocks for pool in model.runner.scheduler.pools)
    assert stop > 300


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5, "temperature": 1, "seed": 1, "stop": ["zzz"], **EXACT},
        {"json_schema": {"type": "array", "items": {"type": "integer"}, "minItems": 9}},
    ],
)
def test_an_interrupt_in_one_call_leaves_another_reply_as_it_was(settings, load):
    model = load("gemma3", batch_size=2)
    request = {"prompt": "Hi"} | settings | {"max_new_tokens": 4}
    expected = answer(model.generate(**request))
    for stop in itertools.count(1, 5):
        model.submit(other := model.prepare(model.parse(request)))
        stream = model.stream("Bye", max_new_tokens=5, ignore_eos=True)
        if not is_interrupted(stream, stop, "engine|reply|text_stream|sampler"):
            break
        model.finish(other)
        assert answer(other.completion()) == expected
    assert stop > 600


def test_a_cancelled_reply_can_go_on(load):
    model = load("gemma3")
    model.submit(reply := model.prepare(model.parse(EXACT | {"prompt": "Hi"})))
    while len(reply.token_ids) < 5:
        model.step()
    model.runner.cancel(reply)
    model.submit(reply)
    model.finish(reply)
    assert answer(reply.completion()) == answer(model.generate("Hi", **EXACT))


@pytest.mark.slow
def test_a_thousand_requests_through_a_tight_pool_keep_memory_flat(load, adapters):
    model = load("gemma3", adapters=adapters, batch_size=4, max_seq_len=96, kvcache_num_blocks=24)
    requests = ({**r, "max_new_tokens": r["max_new_tokens"] // 4 + 1} for r in mixed_requests(1000))
    sizes = []
    tracemalloc.start()
    for number, result in enumerate(model.generate_batch(requests), 1):
        assert result.finish_reason == "length"
        if number in (300, 1000):
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] < sizes[0] + 50_000
