import json
from itertools import pairwise

import pytest

import rbln_cli
from rbln_cli import RequestError
from tests import tiny
from tests.oracle import answer

SHORT = {"max_new_tokens": 6, "ignore_eos": True, "logprobs": 1}


def test_roles_alternate_after_interrupted_and_failed_turns(load):
    chat = load("gemma3", max_seq_len=512).chat(max_new_tokens=40, ignore_eos=True)
    with chat.stream("One") as stream:
        said = next(stream)
    for text, images in (("x" * 600, []), ("Two", ["absent.png"])):
        with pytest.raises(RequestError):
            chat.send(text, images)
    chat.stream("Never read").close()
    chat.send("Three")
    assert [message.role for message in chat.messages] == ["user", "assistant"] * 2
    assert [message.text for message in chat.messages[:3]] == [
        "One",
        said,
        "Three",
    ]


def test_an_outgrown_context_drops_the_oldest_turns_and_says_so(artifact, notes, monkeypatch):
    model = rbln_cli.load(artifact("llama", max_seq_len=128), progress=notes)
    chat, prompts, submit = model.chat(system="RULES", **SHORT), [], model.submit
    monkeypatch.setattr(model, "submit", lambda job: (prompts.append(job.prompt.text), submit(job)))
    for number in range(8):
        assert len(chat.send(f"Q{number}").token_ids) == 6
    assert all(word in prompts[-1] for word in ("RULES", "Q6", "Q7")) and "Q0" not in prompts[-1]
    assert any("dropped the oldest" in note for note in notes) and len(chat.messages) == 16


def test_retry_replaces_the_last_answer(load):
    chat = load("llama").chat(temperature=2.0, seed=1, **SHORT)
    first = chat.send("Hi")
    chat.set(seed=2)
    second = chat.retry().result()
    assert second.token_ids != first.token_ids
    assert [message.text for message in chat.messages] == ["Hi", second.text]


def test_a_program_may_edit_the_messages_and_settings_itself(load, tmp_path):
    model = load("llama")
    chat = model.chat(**SHORT)
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    chat.messages = list(history)
    chat.settings["max_new_tokens"] = 3
    messages = [*history, {"role": "user", "content": "And?"}]
    expected = model.generate(messages=messages, **SHORT | {"max_new_tokens": 3})
    assert answer(chat.send("And?")) == answer(expected)
    chat.save(tmp_path / "chat.json")
    chat.load(tmp_path / "chat.json")
    assert [message.text for message in chat.messages[:3]] == ["Hi", "Hello", "And?"]
    chat.messages.insert(0, {"role": "system", "content": "Be brief."})
    with pytest.raises(RequestError, match="must alternate"):
        chat.save(tmp_path / "chat.json")


def test_a_saved_chat_goes_on_the_same_without_its_image_file(load, tmp_path):
    tiny.image().save(tmp_path / "a.jpg")
    chat = load("gemma3").chat(system="Réponds.", **SHORT)
    chat.send("What?", [tmp_path / "a.jpg"])
    chat.save(tmp_path / "chat.json")
    (tmp_path / "a.jpg").unlink()
    resumed = load("gemma3").chat()
    resumed.load(tmp_path / "chat.json")
    assert answer(resumed.send("And?")) == answer(chat.send("And?"))


def test_saving_and_loading_lose_nothing(load, tmp_path):
    chat, path = load("llama").chat(**SHORT), tmp_path / "file"
    chat.send("Hi")
    path.write_text("my thesis")
    with pytest.raises(RequestError, match="left alone"):
        chat.save(path)
    assert path.read_text() == "my thesis"
    path.write_text(json.dumps({"format": "rbln-chat", "format_version": 9}))
    with pytest.raises(RequestError, match=r"version 9.*version 2"):
        chat.load(path)
    with pytest.raises(RequestError, match="top_p"):
        chat.set(seed=1, top_p=7)
    assert len(chat.messages) == 2 and chat.settings == SHORT


def test_turns_after_a_drop_hit_the_prefix_cache(artifact, notes):
    chat = rbln_cli.load(artifact("llama", max_seq_len=512), progress=notes).chat(max_new_tokens=1)
    usages = [chat.send(f"Q{number}").usage for number in range(60)]
    hits = [now.cached_tokens > before.prompt_tokens - 8 for before, now in pairwise(usages)]
    assert 1 <= hits.count(False) == sum("dropped" in note for note in notes) <= 6


@pytest.mark.parametrize("turns", [300, 1200])
def test_a_long_saved_chat_is_tokenized_in_linear_time(turns, load, tmp_path, monkeypatch):
    roles = ["user", "assistant"] * turns
    messages = [{"role": role, "content": f"Line {n:04}"} for n, role in enumerate(roles)]
    record = {"format": "rbln-chat", "format_version": 1, "messages": messages}
    (tmp_path / "chat.json").write_text(json.dumps(record))
    model, counts = load("llama"), []
    chat, prepare = model.chat(**SHORT), model.prepare
    monkeypatch.setattr(model, "prepare", lambda r: counts.append(len(r.messages)) or prepare(r))
    chat.load(tmp_path / "chat.json")
    assert 64 < chat.send("And?").usage.prompt_tokens < 192
    assert len(counts) <= 14 and sum(counts) < 2.1 * len(messages)


def test_the_last_turn_is_kept_if_it_fits_at_all(load):
    chat = load("llama").chat(max_new_tokens=1)
    chat.send("a" * 100)
    long = chat.send("b" * 150).usage.prompt_tokens
    assert chat.send("c" * 10).usage.prompt_tokens > long > 150
    chat.send("d" * 60)
    assert chat.send("e" * 10).usage.prompt_tokens > 70


def test_loading_says_which_settings_it_changed(artifact, notes, tmp_path):
    model = rbln_cli.load(artifact("llama"), progress=notes)
    model.chat(temperature=0.5, seed=1, top_k=3).save(tmp_path / "chat.json")
    chat = model.chat(system="Be brief", temperature=0.9, seed=1)
    chat.load(tmp_path / "chat.json")
    chat.load(tmp_path / "chat.json")
    assert notes[1:] == [
        "The saved chat changed system from Be brief to the default; temperature from 0.9 to 0.5; "
        "top_k from the default to 3"
    ]


def test_a_loaded_chat_gives_the_template_what_the_saved_one_did(own_checkpoint, load, tmp_path):
    template = (
        "{% for m in messages %}{{ m.content if m.content is string else "
        "'parts: ' + m.content | map(attribute='text') | join }}{% endfor %}"
    )
    (folder := own_checkpoint("llama")).joinpath("chat_template.jinja").write_text(template)
    chat = (model := load(folder)).chat(max_new_tokens=2)
    chat.send("Hi")
    before = model.build_prompt(messages=chat.messages).text
    chat.save(tmp_path / "chat.json")
    chat.load(tmp_path / "chat.json")
    assert model.build_prompt(messages=chat.messages).text == before
