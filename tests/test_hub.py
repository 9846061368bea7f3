"""Checkpoints and adapters from the hub."""

import pytest

import rbln_cli
from tests import tiny
from tests.loopback_hub import contents
from tests.loopback_hub import hub as hub


def test_a_model_and_an_adapter_come_from_the_hub(hub, checkpoint, here, notes):
    commit = hub.commit("org/tiny", contents(checkpoint("llama")))
    hub.commit("org/lora", contents(tiny.save_adapter(checkpoint("llama"), here / "published")))
    (here / "a.yaml").write_text("model: org/tiny\nadapters: {a: org/lora}")
    rbln_cli.compile("a.yaml", dry_run=True)
    assert "model.safetensors" not in hub.downloads()
    assert rbln_cli.compile("a.yaml").summary()["revision"] == commit

    hub.asked.clear()
    model, asked = rbln_cli.load("a.yaml"), {"max_new_tokens": 5, "temperature": 0}
    reply = model.generate("Hi", adapter="a", **asked).text
    assert hub.asked == []
    assert model.generate("Hi", adapter="org/lora", **asked).text == reply
    hub.stop()
    assert rbln_cli.compile("a.yaml", progress=notes).status == "up_to_date"
    assert "out of reach" in notes[0]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("org/gated", ["is gated", "licence at https://huggingface.co/org/gated", "hf auth login"]),
        ("org/absent", ["org/absent", "Check the name"]),
    ],
)
def test_a_refusal_says_what_to_do(name, words, hub, checkpoint, here):
    hub.commit("org/gated", contents(checkpoint("llama")))
    hub.repositories["org/gated"].gated = True
    (here / "a.yaml").write_text(f"model: {name}")
    with pytest.raises(rbln_cli.RecipeError) as caught:
        rbln_cli.compile("a.yaml")
    assert all(word in str(caught.value) for word in words)
