"""`verify` passes a checkpoint that is read rightly, and fails it once that reading is undone.

The artifacts are int8 wherever a fault is one of settings, so that no limit on rounding can be
what catches it, and no drift of a reply may raise a false alarm.
"""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import rbln_cli
from rbln_cli.checkpoint import peft, peft_base, peft_prompts
from rbln_cli.compiler import encoder_settings
from rbln_cli.engine import generation_config
from rbln_cli.engine.logits_processors import GenerationRules
from rbln_cli.verify import sentence_model
from rbln_cli.verify.check import verify
from tests import tiny

INT8 = {"quantization": {"weights": "int8"}, "max_seq_len": 64}


def edit(path, **changes):
    path.parent.mkdir(exist_ok=True)
    stored = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(stored | changes))


def faults(model, **options):
    report = verify(model, **options)
    found = {one.name: one.fault for one in (*report.cases, *report.checks) if not one.ok}
    assert report.ok == (not found) and not any("Not checked" in note for note in report.notes)
    return found


def test_the_tokenizer_s_end_token_not_ending_a_reply(own_checkpoint, load, monkeypatch):
    folder = own_checkpoint("llama")
    edit(folder / "generation_config.json", eos_token_id=0)
    model = load(folder, **INT8)
    assert not faults(model)
    monkeypatch.setattr(GenerationRules, "with_end_ids", lambda self, *ids: self)
    found = faults(rbln_cli.load(model.artifact.path, threads=1))
    assert "transformers stops at '<|im_end|>' (id 2)" in found["generation rules"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("suppress_tokens", [301]),
        ("begin_suppress_tokens", [301]),
        ("bad_words_ids", [[301, 302, 303]]),
        ("sequence_bias", [[[301, 302], 0.1]]),
        ("sequence_bias", [[[301], -0.1]]),
        ("stop_strings", ["zq!"]),
        ("min_length", 30),
        ("min_new_tokens", 20),
        ("no_repeat_ngram_size", 9),
        ("forced_bos_token_id", 301),
        ("forced_eos_token_id", 301),
        ("repetition_penalty", 1.01),
        ("max_length", 50),
        ("max_new_tokens", 50),
    ],
)
def test_a_generation_key_that_is_ignored(key, value, own_checkpoint, load, monkeypatch):
    folder = own_checkpoint("llama")
    edit(folder / "generation_config.json", **{key: value})
    model = load(folder, **INT8)
    assert not faults(model)
    monkeypatch.delitem(generation_config.HONOURED, key)
    found = faults(rbln_cli.load(model.artifact.path, threads=1))
    assert ("reply length" if key.startswith("max") else "generation rules") in found
    assert set(found) <= {"reply", "reply length", "generation rules"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "rules",
    [
        {"suppress_tokens": [301]},
        {"sequence_bias": {(301,): {302: 0.1}}},
        {"stop_strings": ("zq!",)},
        {"end_ids": (2, 301)},
        {"min_new_tokens": 1},
    ],
    ids=lambda rules: next(iter(rules)),
)
def test_a_rule_that_the_checkpoint_does_not_have(rules, load):
    model = load("llama", **INT8)
    model.rules = replace(model.rules, **rules)
    assert "generation rules" in faults(model)


@pytest.mark.parametrize("key", ["do_sample", "temperature", "top_k", "top_p"])
def test_a_sampling_key_in_config_json_that_is_ignored(key, own_checkpoint, load, monkeypatch):
    folder = own_checkpoint("llama")
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", do_sample=True, temperature=0.9, top_k=60, top_p=0.95)
    model = load(folder, **INT8)
    assert not faults(model)
    monkeypatch.delitem(generation_config.HONOURED, key)
    assert list(faults(rbln_cli.load(model.artifact.path, threads=1))) == ["sampling"]


@pytest.mark.slow
def test_the_recipe_s_generation_keys_are_the_user_s_own(own_checkpoint, load):
    folder = own_checkpoint("gemma3")
    edit(folder / "generation_config.json", do_sample=False, top_k=-1, stop_strings="tide")
    own = {"system": "Be kind.", "temperature": 0.5, "top_k": 7, "repetition_penalty": 1.3}
    own |= {"stop": ["wall"], "max_new_tokens": 9, "ignore_eos": True}
    assert not faults(load(folder, generation=own, quantization={"weights": "int4"}))


def test_a_reply_that_generate_makes_without_its_adapter(load, checkpoint, here, monkeypatch):
    model, adapter = load("llama"), str(tiny.save_adapter(checkpoint("llama"), here / "a"))
    stream = model.stream
    monkeypatch.setattr(model, "stream", lambda *a, **k: stream(*a, **k | {"adapter": None}))
    assert list(faults(model, adapter=adapter)) == ["reply"]


@pytest.mark.slow
@pytest.mark.parametrize("key", ["no_repeat_ngram_size", "num_beams", "forced_bos_token_id"])
def test_a_summary_s_key_that_is_ignored(key, load, monkeypatch):
    assert not faults(load("bart", **INT8))
    monkeypatch.delitem(generation_config.HONOURED, key)
    assert list(faults(load("bart", **INT8))) == ["summary"]


@pytest.fixture
def embedder(own_checkpoint):
    """As sentence-transformers 6 saves one that was trained under its chat template."""
    folder, package = own_checkpoint("qwen3_bare"), "sentence_transformers.models"
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    steps = [
        {"idx": n, "name": str(n), "path": path, "type": f"{package}.{kind}"}
        for n, (path, kind) in enumerate(kinds.items())
    ]
    (folder / "modules.json").write_text(json.dumps(steps))
    edit(folder / "1_Pooling/config.json", embedding_dimension=40, pooling_mode="mean")
    edit(folder / "tokenizer_config.json", model_max_length=100)
    general = folder / "config_sentence_transformers.json"
    edit(general, prompts={"query": "Find: "}, default_prompt_name="query")
    way = {"method": "forward", "method_output_name": "last_hidden_state"}
    modalities = {"text": way, "message": way | {"format": "flat"}}
    names = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
    edit(folder / "sentence_bert_config.json", modality_config=modalities, **names)
    return folder


EMBEDDER_INT8 = INT8 | {"max_seq_len": None}


def test_an_embedder_is_compared_with_sentence_transformers(embedder, load, monkeypatch):
    model = load(embedder, **EMBEDDER_INT8)
    report = verify(model, text="A text that spells <|im_end|> and goes on. " * 9)
    assert report.ok and report.reference == "sentence-transformers in float32"
    assert "windows" in report.cases[0].name and "<|im_end|>" in report.notes[0]
    assert not faults(model)
    assert not faults(load(embedder, pooling="cls", normalize=False, max_seq_len=60))
    monkeypatch.setattr(sentence_model, "is_installed", lambda: False)
    report = verify(model)
    assert report.ok and "pip install sentence-transformers" in report.notes[0]


@pytest.mark.parametrize(
    ("undone", "check"),
    [
        ({"max_seq_len": None}, "length limit"),
        ({"pooling": "weighted_mean"}, "pooling"),
        ({"normalize": False}, "pooling"),
        ({"prefix": ""}, "prompt"),
        ({"messages": None}, "prompt"),
    ],
    ids=str,
)
def test_an_embedder_s_setting_that_is_missed(undone, check, embedder, load, monkeypatch):
    read = encoder_settings.sentence_settings

    def misread(*arguments):
        found = read(*arguments)
        if "max_seq_len" in undone:
            return replace(found, **undone)
        return replace(found, embedding=found.embedding | undone)

    monkeypatch.setattr(encoder_settings, "sentence_settings", misread)
    assert check in faults(load(embedder, **EMBEDDER_INT8))


def test_an_adapter_s_own_template_that_is_ignored(load, checkpoint, here, monkeypatch):
    adapter = tiny.save_adapter(checkpoint("llama"), here / "a")
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("llama"))
    tokenizer.chat_template = "{% for m in messages %}# {{ m.content }}\n{% endfor %}# Reply\n"
    tokenizer.eos_token = "<end_of_utterance>"
    tokenizer.save_pretrained(adapter)

    def both_ways():
        model = load(checkpoint("llama"), adapters={"a": adapter}, **INT8)
        return [faults(model, adapter=name) for name in ("a", str(adapter))]

    assert both_ways() == [{}, {}]
    monkeypatch.setattr(peft_prompts, "with_chat_format", lambda lora, *_: lora)
    for found in both_ways():
        assert "transformers has '# Name" in found["prompt"]
        assert "stops at '<end_of_utterance>'" in found["generation rules"]


@pytest.mark.parametrize("names", ["its own", "another class's"])
def test_an_adapter_whose_initialisation_changed_the_base(
    names, load, checkpoint, here, monkeypatch
):
    adapter = tiny.save_adapter(checkpoint("llama"), here / "a", init_lora_weights="olora")
    model = load("llama") if names == "its own" else load("llama", task="embed")
    with pytest.raises(rbln_cli.RblnError, match="olora"):
        verify(model, adapter=str(adapter))
    monkeypatch.setattr(peft, "SUPPORTED_INITS", ("olora", "true"))
    assert not verify(model, adapter=str(adapter)).cases[0].ok
    edit(adapter / "adapter_config.json", init_lora_weights=True)
    report = verify(model, adapter=str(adapter))
    assert report.ok and any("renamed" in n for n in report.notes) == (names != "its own")


@pytest.mark.parametrize("family", ["llama", "llama3"], ids=["untied", "tied"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_lora_on_the_head_that_is_dropped(family, load, checkpoint, here, monkeypatch):
    targets = ["q_proj", "lm_head"]
    adapter = str(tiny.save_adapter(checkpoint(family), here / "a", target_modules=targets))
    assert not faults(load(family), adapter=adapter)
    read = peft.read_lora

    def without_head(name, config, tensors, *rest):
        return read(name, config, {k: v for k, v in tensors.items() if "lm_head" not in k}, *rest)

    monkeypatch.setattr(peft, "read_lora", without_head)
    assert not verify(load(family), adapter=adapter).cases[0].ok


@pytest.mark.slow
def test_an_adapter_s_changed_head_that_is_taken_for_a_copy(load, checkpoint, here, monkeypatch):
    with pytest.warns(UserWarning, match="save_embedding_layers"):
        adapter = tiny.save_adapter(checkpoint("llama"), here / "a", target_modules=["lm_head"])
    state = load_file(path := adapter / "adapter_model.safetensors")
    head = state["base_model.model.lm_head.base_layer.weight"]
    head.copy_(torch.roll(head, 1, 0))
    save_file(state, path)
    monkeypatch.setattr(peft_base, "check_packed_copies", lambda *_: None)
    assert not verify(load("llama"), adapter=str(adapter)).cases[0].ok


@pytest.mark.parametrize("family", ["qwen3_bare", "llama"])
def test_an_is_causal_key_that_is_ignored(family, own_checkpoint, load):
    folder = own_checkpoint(family)
    edit(folder / "config.json", is_causal=False)
    assert not faults(load(folder, task="embed", **INT8))
    # This is the artifact that a compiler which did not know the key would make.
    assert not verify(load(family, **INT8), source=str(folder)).cases[0].ok
