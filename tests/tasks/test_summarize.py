"""Beam search, against transformers' `generate`."""

import json

import pytest

from rbln_cli import PromptTooLongError, RecipeError, RequestError
from rbln_cli.verify.inputs import TEXT
from tests import oracle_tasks, tiny

TEXTS = [TEXT[start : start + 40 + start % 90] for start in range(0, 800, 133)]
SETTINGS = [
    {},
    {"num_beams": 1},
    {"num_beams": 2, "early_stopping": False, "length_penalty": 0.5},
    {"early_stopping": False, "length_penalty": 1.5, "no_repeat_ngram_size": 0},
    {"min_new_tokens": 0, "length_penalty": -1.0, "no_repeat_ngram_size": 1},
    {"max_new_tokens": 4, "min_new_tokens": 2},
    {"repetition_penalty": 1.7, "no_repeat_ngram_size": 0, "max_new_tokens": 40},
    {"num_beams": 1, "repetition_penalty": 1.7, "no_repeat_ngram_size": 3},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_batch_has_transformers_ids(settings, load, reference, checkpoint):
    found = list(load("bart", batch_size=3).run_batch([{"prompt": t} for t in TEXTS], **settings))
    for text, ours in zip(TEXTS, found, strict=True):
        theirs = oracle_tasks.summary(reference("bart"), checkpoint("bart"), text, **settings)
        assert {"token_ids": ours.token_ids, "text": ours.text} == theirs


def test_the_cases_end_both_ways(load):
    model = load("bart", batch_size=3)
    found = [model.summarize(text, **own) for text in TEXTS for own in SETTINGS]
    assert {reply.finish_reason for reply in found} == {"stop", "length"}
    assert len({len(reply.token_ids) for reply in found}) > 5


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_settings_are_read_from_either_file(file, own_checkpoint, load):
    folder = own_checkpoint("bart")
    (folder / "generation_config.json").unlink()
    stored = json.loads((folder / "config.json").read_text())
    tokens = {key: value for key, value in stored.items() if key.endswith("_token_id")}
    settings = tiny.SEARCH | {"early_stopping": "never", "length_penalty": 1.2}
    (folder / file).write_text(json.dumps((stored if file == "config.json" else tokens) | settings))
    model, theirs = load(folder), tiny.load_reference(folder)
    for text in TEXTS:
        assert (
            model.summarize(text).token_ids
            == oracle_tasks.summary(theirs, folder, text)["token_ids"]
        )
    (folder / file).write_text(json.dumps(stored | {"encoder_repetition_penalty": 2.0}))
    with pytest.raises(RecipeError, match="encoder_repetition_penalty"):
        load(folder)


def test_limits(load):
    model = load("bart", enc_max_seq_len=20, dec_max_seq_len=5)
    with pytest.raises(PromptTooLongError, match="enc_max_seq_len is 20"):
        model.summarize(TEXT)
    found = model.summarize(TEXT, truncate=True)
    assert (found.usage.prompt_tokens, len(found.token_ids), found.finish_reason) == (
        20,
        4,
        "length",
    )
    with pytest.raises(RequestError, match=r"generation\.num_beams=4"):
        model.summarize("Tide.", num_beams=4)
    with pytest.raises(RequestError, match="--num-beams 1"):
        model.summarize("Tide.", temperature=1)


def test_one_beam_samples_by_its_seed(load):
    model, settings = load("bart"), {"num_beams": 1, "temperature": 1.5, "logprobs": 0}
    first, again, other = (model.summarize("Tide.", seed=seed, **settings) for seed in (1, 1, 2))
    assert first.logprobs == again.logprobs != other.logprobs


def test_a_dropped_batch_gives_its_slots_back(load):
    model = load("bart", batch_size=3)
    alone, batch = model.summarize(TEXTS[2]), model.run_batch([{"prompt": t} for t in TEXTS])
    next(batch), batch.close()
    assert model.summarize(TEXTS[2]).token_ids == alone.token_ids
