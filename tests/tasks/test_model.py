import gc
import json
import weakref

import numpy as np
import pytest
import torch

import rbln_cli
from rbln_cli import RblnError, RequestError
from rbln_cli.prompt.images.loading import load_image
from rbln_cli.sampling import SAMPLING_KEYS, SEARCH_KEYS, SearchFields
from rbln_cli.tasks.base.request import Settings
from tests import oracle, tiny
from tests.oracle import answer

IDS = tiny.token_ids(21)


def test_every_public_name_resolves_and_every_setting_is_typed():
    assert all(getattr(rbln_cli, name) for name in rbln_cli.__all__)
    assert set(Settings.__annotations__) == {
        "system",
        "adapter",
        "json_schema",
        "max_image_tokens",
        *("tools", "tool_choice", "parallel_tool_calls"),
        *SAMPLING_KEYS,
    }
    assert tuple(SearchFields.__annotations__) == SAMPLING_KEYS + SEARCH_KEYS


def test_a_stream_joins_to_the_reply(load):
    stream = load("gemma3").stream("Hi", max_new_tokens=30, ignore_eos=True)
    pieces = list(stream)
    assert len(pieces) > 1 and "".join(pieces) == stream.result().text


def test_a_dropped_stream_frees_its_place(load):
    model = load("llama")
    next(model.stream("Hi", ignore_eos=True))
    model.generate("Hello", max_new_tokens=2)
    assert (
        not model.runner.scheduler.running and model.runner.scheduler.pools[0]._num_ever_used < 20
    )


def test_a_stop_string_ends_the_reply_and_is_left_out(load):
    model, options = load("llama"), {"max_new_tokens": 40, "ignore_eos": True}
    text = model.generate("Hi", **options).text
    stop = next(text[i : i + 2] for i in range(3, len(text)) if "\ufffd" not in text[i : i + 2])
    reply = model.generate("Hi", stop=stop, **options)
    assert (reply.text, reply.finish_reason) == (text[: text.index(stop)], "stop")


def test_an_image_may_be_a_path_an_image_or_an_array(load, tmp_path):
    tiny.image().save(tmp_path / "a.png")
    kinds = (
        tmp_path / "a.png",
        str(tmp_path / "a.png"),
        tiny.image(),
        np.asarray(tiny.image()),
    )
    found = [load("idefics3").forward("What?", images=[kind]).logits for kind in kinds]
    assert all(np.array_equal(found[0], other) for other in found)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@torch.no_grad()
def test_hidden_states_and_embeddings_match(family, load, reference):
    theirs = reference(family)(torch.tensor([IDS]), output_hidden_states=True)
    model = load(family, output_hidden_states=True)
    embeddings = reference(family).get_input_embeddings()(torch.tensor([IDS]))
    for request in ({"prompt_token_ids": IDS}, {"inputs_embeds": embeddings}):
        ours = model.forward(**request)
        np.testing.assert_allclose(ours.logits, theirs.logits[0], atol=oracle.TOLERANCE)
        np.testing.assert_allclose(
            ours.hidden_states, torch.cat(theirs.hidden_states), atol=oracle.TOLERANCE
        )
    some = load(family).forward(prompt_token_ids=IDS, positions=[-1, 3, 3])
    assert np.array_equal(some.hidden_states, [ours.hidden_states[-1][[-1, 3, 3]]])


def test_embeddings_are_cached_by_content(load):
    model, rows = load("llama"), np.random.default_rng(0).standard_normal((2, 20, 40))
    found = [model.generate(inputs_embeds=rows[i], max_new_tokens=3, logprobs=1) for i in (0, 1, 0)]
    assert [reply.usage.cached_tokens for reply in found] == [0, 0, 16]
    assert answer(found[0]) == answer(found[2]) != answer(found[1])


def test_flags_beat_the_recipe_which_beats_the_checkpoint(own_checkpoint, load):
    folder = own_checkpoint("llama")
    stored = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 64}
    (folder / "generation_config.json").write_text(json.dumps(stored))
    model = load(folder, generation={"top_p": 0.5, "top_k": 5, "system": "Be brief."})
    found = model.sampling(model.parse({"top_k": 0}))
    assert (found.temperature, found.top_p, found.top_k) == (0.6, 0.5, 0)
    assert "Be brief." in model.build_prompt("Hi").text
    assert "system" not in model.build_prompt("Hi", system="").text
    assert load("llama").sampling().temperature == 0
    assert load("llama").sampling(model.parse({"top_p": 0.9})).temperature == 1


def test_a_batch_keeps_order_isolates_faults_and_reads_little_ahead(load):
    model, read = load("llama", batch_size=3), []

    def requests():
        for number in range(100_000):
            read.append(number)
            yield {
                "prompt_token_ids": [999 if number == 2 else 9],
                "max_new_tokens": 9 - number % 9,
            }

    results = model.generate_batch(requests(), ignore_eos=True)
    found = [next(results) for _ in range(5)]
    assert isinstance(found.pop(2), RequestError) and [len(r.token_ids) for r in found] == [
        9,
        8,
        6,
        5,
    ]
    assert len(read) < 20


def test_a_closed_model_says_so(load):
    with load("llama") as model:
        pass
    with pytest.raises(RblnError, match="closed"):
        model.generate("Hi")


def test_a_reply_does_not_keep_its_images_at_their_full_size(load):
    image = load_image(tiny.image())
    model = load("gemma3")
    watched, reply = weakref.ref(image), model.prepare(model.parse({"images": [image]}))
    del image
    gc.collect()
    assert reply.prompt.tiles and watched() is None
