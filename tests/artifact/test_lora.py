import json
import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import rbln_cli
from rbln_cli import RecipeError, RequestError
from tests import oracle, tiny, vocabularies

IDS = tiny.token_ids(21)
OPTIONS = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "patterns": {
        "rank_pattern": {"v_proj": 9, "layers.1.self_attn.q_proj": 2},
        "alpha_pattern": {r"^model\.layers\.0\..*q_proj": 20, "proj": 99},
    },
    "all-linear": {"target_modules": "all-linear", "r": 17},
    "regex": {"target_modules": r".*\.(0|2)\.mlp\.(gate|down)_proj"},
    "some layers": {"layers_to_transform": [1]},
    "head": {"target_modules": ["lm_head", "q_proj"]},
    "gaussian": {"init_lora_weights": "gaussian"},
    "bin": {"safe_serialization": False},
}


def rewrite(adapter, change):
    path = adapter / "adapter_model.safetensors"
    save_file(change(load_file(path)), path)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_an_adapter_matches_peft_from_the_recipe_and_from_a_path(
    family, options, checkpoint, load, tmp_path
):
    adapter = tiny.save_adapter(checkpoint(family), tmp_path / "adapter", **options)
    theirs = tiny.load_reference(checkpoint(family), adapter)
    brought = oracle.assert_matches(load(family), theirs, prompt_token_ids=IDS, adapter=adapter)
    model = load(family, adapters={"mine": adapter})
    shutil.rmtree(adapter)
    assert np.array_equal(
        oracle.assert_matches(model, theirs, prompt_token_ids=IDS, adapter="mine"), brought
    )
    assert np.abs(model.forward(prompt_token_ids=IDS).logits - brought[: len(IDS)]).max() > 0.05


@pytest.mark.parametrize(
    ("rslora", "factor", "scale"), [(False, 1, 2), (True, 1, 4), (False, 0.25, 0.5)]
)
def test_scales(rslora, factor, scale, checkpoint, load, tmp_path):
    adapter = tiny.save_adapter(checkpoint("llama"), tmp_path, use_rslora=rslora)
    model = load("llama", adapters={"a": {"path": adapter, "scaling_factor": factor}})
    assert {update.scale for update in model.adapters.find("a").updates.values()} == {scale}


@pytest.mark.parametrize(
    "prefix", ["model.", "model.language_model.", "language_model.model.", "model.text_model."]
)
def test_a_decoder_s_adapter_fits_under_any_names(prefix, checkpoint, load, tmp_path):
    only_text = r".*language_model.*\.(k_proj|down_proj)"
    adapter = tiny.save_adapter(checkpoint("gemma3"), tmp_path, target_modules=only_text)
    theirs = tiny.load_reference(checkpoint("gemma3"), adapter)
    rewrite(
        adapter,
        lambda state: {k.replace("model.language_model.", prefix): v for k, v in state.items()},
    )
    messages, inputs = oracle.their_inputs(checkpoint("gemma3"), [tiny.image(), "What is it?"])
    oracle.assert_matches(load("gemma3"), theirs, inputs, messages=messages, adapter=adapter)


@pytest.mark.parametrize("family", ["gemma3", "idefics3", "llava_next", "blip2"])
def test_an_adapter_that_changes_the_tower_matches(family, checkpoint, load, tmp_path):
    adapter = tiny.save_adapter(checkpoint(family), tmp_path, target_modules="all-linear")
    messages, inputs = oracle.their_inputs(checkpoint(family), [tiny.image(), "What is it?"])
    model = load(family)
    # The base model's image features must not be reused.
    model.generate(messages=messages, max_new_tokens=1)
    assert model.adapters.find(adapter).changes("vision")
    theirs = tiny.load_reference(checkpoint(family), adapter)
    oracle.assert_matches(model, theirs, inputs, messages=messages, adapter=adapter)


@pytest.mark.parametrize(("weights", "most"), [("int8", 0.05), ("int4", 0.3)])
def test_over_quantized_weights_it_stays_close_to_peft(
    weights, most, checkpoint, load, reference, tmp_path
):
    adapter = tiny.save_adapter(checkpoint("llama"), tmp_path, target_modules="all-linear")
    theirs = oracle.their_logits(tiny.load_reference(checkpoint("llama"), adapter), IDS)
    ours = load("llama", quantization={"weights": weights}).forward(
        prompt_token_ids=IDS, adapter=adapter
    )
    effect = (theirs - oracle.their_logits(reference("llama"), IDS)).std()
    assert (ours.logits - theirs).std() < most * effect


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, r"modules_to_save.*lm_head\.weight"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.lora_embedding_A"),
    ],
)
def test_what_cannot_be_applied_is_refused(options, cause, checkpoint, load, tmp_path):
    adapter = tiny.save_adapter(checkpoint("llama"), tmp_path, **options)
    with pytest.raises(RecipeError, match=cause):
        load("llama", adapters={"a": adapter})
    with pytest.raises(RequestError, match=cause):
        load("llama").generate("Hi", adapter=adapter)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"hidden_size": 48}, "does not fit"), ({"num_hidden_layers": 3}, "layers.2")],
)
def test_another_base_is_refused_whatever_name_it_records(
    changes, cause, checkpoint, load, tmp_path
):
    adapter = tiny.save_adapter(
        tiny.save("llama", tmp_path / "other", **changes), tmp_path / "adapter"
    )
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(checkpoint("llama"))
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(RequestError, match=cause):
        load("llama").generate("Hi", adapter=adapter)


def test_a_bin_that_holds_code_is_not_run(checkpoint, load, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    adapter = tiny.save_adapter(checkpoint("llama"), tmp_path, safe_serialization=False)
    torch.save({"a": Payload()}, adapter / "adapter_model.bin")
    with pytest.raises(RequestError, match="more than tensors"):
        load("llama").generate("Hi", adapter=adapter)
    assert not (tmp_path / "ran").exists()


def test_an_unknown_name_and_too_high_a_rank_are_refused(checkpoint, load, tmp_path):
    adapters = {"sql": tiny.save_adapter(checkpoint("llama"), tmp_path)}
    with pytest.raises(RequestError, match="did you mean 'sql'"):
        load("llama", adapters=adapters).generate("Hi", adapter="sqll")
    with pytest.raises(RecipeError, match=r"rank 4.*max_lora_rank"):
        load("llama", adapters=adapters, lora_config={"max_lora_rank": 2})


def test_changing_only_adapters_does_not_repack(checkpoint, recipe, tmp_path):
    path = recipe("llama", adapters={"a": tiny.save_adapter(checkpoint("llama"), tmp_path / "a")})
    weights = rbln_cli.compile(path).path / "weights.safetensors"
    before = weights.stat()
    tiny.save_adapter(checkpoint("llama"), tmp_path / "a", seed=2)
    assert rbln_cli.compile(path).status == "compiled"
    outcome = rbln_cli.compile(path, overrides={"adapters.b": tmp_path / "a"})
    assert (weights.stat().st_ino, weights.stat().st_mtime_ns) == (
        before.st_ino,
        before.st_mtime_ns,
    )
    theirs = tiny.load_reference(checkpoint("llama"), tmp_path / "a")
    oracle.assert_matches(rbln_cli.load(outcome), theirs, prompt_token_ids=IDS, adapter="b")


@pytest.mark.parametrize("family", ["llama", "llama3"])  # the second has a tied head
@pytest.mark.parametrize(
    ("keys", "most"),
    [
        ({"dtype": "float16"}, 0.01),
        ({"dtype": "bfloat16"}, 0.05),
        ({"quantization": {"weights": "int8"}}, 0.1),
        ({"quantization": {"weights": "int4"}}, 0.6),
    ],
)
def test_a_copy_of_the_head_is_dropped_only_if_it_is_the_model_s(
    family, keys, most, checkpoint, load, reference, tmp_path
):
    adapter = tiny.save_adapter(checkpoint(family), tmp_path, target_modules=["lm_head"])
    theirs = oracle.their_logits(tiny.load_reference(checkpoint(family), adapter), IDS)
    effect = (theirs - oracle.their_logits(reference(family), IDS)).std()
    model = load(family, **keys)
    ours = model.forward(prompt_token_ids=IDS, adapter=adapter).logits
    assert (ours - theirs).std() < most * effect

    def retrain_one_token(state):
        (name,) = (name for name in state if name.endswith("lm_head.base_layer.weight"))
        state[name] = state[name].clone()
        state[name][300] *= 1.1
        return state

    rewrite(adapter, retrain_one_token)
    with pytest.raises(RequestError, match=r"whole lm_head\.weight that is not this model's"):
        model.generate("Hi", adapter=adapter)
    with pytest.raises(RecipeError, match=r"whole lm_head\.weight that is not this model's"):
        load(family, adapters={"a": adapter})


@pytest.mark.parametrize("start", ["pissa_niter_4", "OLoRA", "astra", "invented_next_year"])
def test_an_initialisation_that_may_change_the_base_is_refused(start, checkpoint, load, tmp_path):
    adapter = tiny.save_adapter(checkpoint("llama"), tmp_path)
    tiny.amend(adapter / "adapter_config.json", init_lora_weights=start)
    with pytest.raises(RequestError, match=f"{start}.*merge_and_unload"):
        load("llama").generate("Hi", adapter=adapter)


def test_an_unknown_key_is_noted(checkpoint, artifact, recipe, notes, tmp_path):
    adapter = tiny.save_adapter(checkpoint("llama"), tmp_path)
    tiny.amend(adapter / "adapter_config.json", use_magic=True, unset=None)
    rbln_cli.compile(recipe("llama", adapters={"a": adapter}), progress=notes)
    rbln_cli.load(artifact("llama"), progress=notes).build_prompt("Hi", adapter=adapter)
    assert sum("has use_magic in" in note for note in notes) == 2


def test_an_adapter_brings_its_template_and_its_end_token(checkpoint, load, tmp_path):
    adapter = tiny.save_adapter(checkpoint("llama"), tmp_path / "tuned")
    tokenizer = vocabularies.byte_level_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(adapter)
    assert load("llama", adapters={"a": adapter}).manifest.format_version == 1

    tokenizer.chat_template = "{% for m in messages %}# {{ m.content }}{{ eos_token }}{% endfor %}"
    tokenizer.eos_token = "<end_of_utterance>"
    tokenizer.save_pretrained(adapter)
    messages = [{"role": "user", "content": "Hi"}]
    theirs = tf.AutoTokenizer.from_pretrained(adapter).apply_chat_template(messages)["input_ids"]
    compiled = load("llama", adapters={"b": adapter})
    assert compiled.manifest.format_version == 2
    for model, name in ((compiled, "b"), (load("llama"), adapter)):
        reply = model.prepare(model.parse({"prompt": "Hi", "adapter": name}))
        assert reply.prompt.token_ids == theirs and reply.end_ids == (2, tokenizer.eos_token_id)
        number = model.prepare(
            model.parse({"prompt": "Hi", "adapter": name, "json_schema": {"type": "integer"}})
        )
        for token in (tokenizer.convert_tokens_to_ids("7"), tokenizer.eos_token_id):
            number.next_token(np.eye(333, dtype=np.float32)[token])
        assert (number.completion().text, number.finish_reason) == ("7", "stop")
        assert model.build_prompt("Hi").text.startswith("<|im_start|>user")

    tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn|>"]})
    tokenizer.save_pretrained(adapter)
    with pytest.raises(RequestError, match=r"tokenizer lacks: <\|turn\|>"):
        load("llama").generate("Hi", adapter=adapter)


def test_an_embedder_s_adapter_may_change_the_pooler(checkpoint, load, tmp_path):
    adapter = tiny.save_adapter(checkpoint("bert"), tmp_path, target_modules="all-linear")
    theirs = tiny.load_reference(checkpoint("bert"), adapter)(torch.tensor([IDS]))
    ours = load("bert").encode(token_ids=IDS, adapter=str(adapter))["last_hidden_state"]
    np.testing.assert_allclose(ours, theirs.last_hidden_state[0].detach(), atol=oracle.TOLERANCE)


def test_an_adapter_s_other_image_settings_are_noted(checkpoint, artifact, notes, tmp_path):
    model = rbln_cli.load(artifact("idefics3"), progress=notes)
    for splits in (True, False):
        adapter = tiny.save_adapter(checkpoint("idefics3"), tmp_path / str(splits))
        options = {"backend": "pil", "do_image_splitting": splits}
        tf.AutoProcessor.from_pretrained(checkpoint("idefics3"), **options).save_pretrained(adapter)
        notes.clear()
        model.build_prompt("Hi", adapter=adapter)
        assert ["another do_image_splitting for" in note for note in notes] == [True] * (not splits)


def test_weights_that_are_not_finite_are_refused(own_checkpoint, load, tmp_path):
    folder = own_checkpoint("llama")
    adapter = tiny.save_adapter(folder, tmp_path / "diverged")
    for path in (adapter / "adapter_model.safetensors", folder / "model.safetensors"):
        state = load_file(path)
        next(tensor for name, tensor in state.items() if "q_proj" in name)[0, 0] = float("nan")
        save_file(state, path)
    with pytest.raises(RequestError, match="holds NaN"):
        load("llama").generate("Hi", adapter=adapter)
    with pytest.raises(rbln_cli.RecipeError, match="holds a NaN"):
        load(folder)
