"""What a checkpoint holds is honoured, refused or named."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as tf

import rbln_cli
from rbln_cli import RecipeError
from rbln_cli.prompt.images.loading import load_image
from tests import oracle, tiny

IDS = tiny.token_ids(30)
TOKENIZER, IMAGES = "tokenizer_config.json", "preprocessor_config.json"


@pytest.mark.parametrize(
    ("family", "file", "changes", "cause"),
    [
        ("llama", "config.json", {"is_causal": False}, "is_causal: false.*task to embed"),
        ("mistral_bare", "config.json", {"is_causal": False}, "is_causal.*sliding window"),
        ("bert", "config.json", {"is_causal": True}, "is_causal in its config.json"),
        ("clip_text", "config.json", {"is_causal": False}, "is_causal in its config.json"),
        ("llama", "config.json", {"attention_chunk_size": 4}, "attention_chunk_size"),
        ("llama", "config.json", {"configuration_files": ["config.5.0.json"]}, "configuration_f"),
        ("llama", "config.json", {"transformers_weights": "new.safetensors"}, "transformers_w"),
        ("llama", "generation_config.json", {"guidance_scale": 2.0}, "guidance_scale"),
        ("llama", "generation_config.json", {"do_sample": True, "typical_p": 0.5}, "temperature"),
        ("bart", "generation_config.json", {"num_beam_groups": 3}, "num_beam_groups"),
        ("llama", TOKENIZER, {"split_special_tokens": True}, "split_special_tokens"),
        ("dinov2", IMAGES, {"image_processor_type": "ConvNextImageProcessor"}, "ConvNext"),
        ("dinov2", IMAGES, {"do_pad": True, "pad_size": {"height": 32, "width": 32}}, "do_pad"),
    ],
)
def test_what_would_change_the_answer_is_refused(
    family, file, changes, cause, own_checkpoint, load
):
    tiny.amend((folder := own_checkpoint(family)) / file, **changes)
    with pytest.raises(RecipeError, match=cause):
        load(folder)


@pytest.mark.parametrize(
    ("file", "changes", "named", "at_every_load"),
    [
        ("config.json", {"my_scale": 2}, "config.json has my_scale,", False),
        ("generation_config.json", {"my_scale": 2}, "generation_config.json has my_scale,", False),
        (TOKENIZER, {"my_scale": 2}, "tokenizer_config.json has my_scale,", False),
        ("modules.json", {}, "sentence-transformers' files", False),
        ("config.json", {"auto_map": {"AutoModel": "mine.Model"}}, "auto_map", True),
        ("config.json", {"sliding_window": 64}, "sliding_window", True),
        ("generation_config.json", {"num_beams": 4}, "num_beams 4", True),
        ("generation_config.json", {"typical_p": 0.5}, "typical_p", True),
        ("generation_config.json", {"temperature": "hot"}, "temperature of 'hot'", True),
    ],
)
def test_other_settings_get_a_caveat_or_a_note(
    file, changes, named, at_every_load, own_checkpoint, recipe, notes
):
    tiny.amend((folder := own_checkpoint("llama")) / file, **changes)
    outcome = rbln_cli.compile(recipe(folder), progress=notes)
    assert len(notes) == 1 and named in notes.pop()
    assert rbln_cli.load(outcome, progress=notes).generate("Hi", max_new_tokens=1).token_ids
    assert sum(named in note for note in notes) == at_every_load


@pytest.mark.parametrize("family", ["gemma3", "idefics3", "llava_next", "blip2", "colpali", "bart"])
def test_a_checkpoint_as_transformers_saves_it_needs_no_note(family, recipe, notes):
    rbln_cli.compile(recipe(family), dry_run=True, progress=notes)
    assert [note for note in notes if "has no effect" not in note] == []


def test_a_mistral_with_layer_types_is_read_as_the_auto_class_reads_it(own_checkpoint, load):
    folder = own_checkpoint("mistral")
    tiny.amend(folder / "config.json", layer_types=["full_attention", "sliding_attention"])
    theirs = tf.AutoModelForCausalLM.from_pretrained(folder)
    oracle.assert_matches(load(folder), theirs, prompt_token_ids=IDS)


def test_an_embedder_that_is_not_causal_attends_bidirectionally(own_checkpoint, load):
    tiny.amend((folder := own_checkpoint("llama_bare")) / "config.json", is_causal=False)
    theirs = tf.AutoModel.from_pretrained(folder)(torch.tensor([IDS])).last_hidden_state[0]
    ours = load(folder).encode(token_ids=IDS)["last_hidden_state"]
    np.testing.assert_allclose(ours, theirs.detach(), atol=oracle.TOLERANCE)


@pytest.mark.parametrize(
    ("family", "stored"),
    [
        ("dinov2", {"image_processor_type": "ViTImageProcessor", "size": 24}),
        (
            "clip_vision",
            {"image_processor_type": "SiglipImageProcessor", "size": {"height": 24, "width": 24}},
        ),
        ("siglip", {"image_processor_type": "CLIPImageProcessor", "size": 30, "crop_size": 24}),
    ],
)
def test_pixels_follow_the_image_processor_that_is_named(family, stored, own_checkpoint, load):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    (folder := own_checkpoint(family)).joinpath(IMAGES).write_text(json.dumps(stored))
    theirs = AutoImageProcessor.from_pretrained(folder, backend="pil")(tiny.image())
    ours = load(folder).input_builder.from_image(load_image(tiny.image()))
    assert np.array_equal(ours.values().transpose(2, 0, 1), theirs["pixel_values"][0])


@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "AutoTokenizer"), ("gemma3", "AutoProcessor")]
)
def test_of_several_templates_transformers_choice_is_taken(family, kind, own_checkpoint, load):
    folder = own_checkpoint(family)
    tiny.amend(folder / "chat_template.json", chat_template="from json")
    tiny.amend(folder / TOKENIZER, chat_template="from the config")
    if family == "llama":
        (folder / "chat_template.jinja").unlink()
    theirs = getattr(tf, kind).from_pretrained(folder, backend="pil").chat_template
    assert load(folder).build_prompt("Hi").text == theirs
    tiny.amend(folder / "processor_config.json", chat_template="from the processor")
    theirs = getattr(tf, kind).from_pretrained(folder, backend="pil").chat_template
    assert load(folder).build_prompt("Hi").text == theirs


def test_an_adapter_in_the_model_s_folder_is_not_ignored(own_checkpoint, load, tmp_path):
    folder = own_checkpoint("llama")
    shutil.copytree(tiny.save_adapter(folder, tmp_path / "a"), folder, dirs_exist_ok=True)
    with pytest.raises(RecipeError, match=r"adapters: \{tuned: "):
        load(folder)
    theirs = tf.AutoModelForCausalLM.from_pretrained(folder)
    model = load(folder.parent, subfolder=folder.name, adapters={"tuned": folder})
    oracle.assert_matches(model, theirs, prompt_token_ids=IDS, adapter="tuned")


def test_an_unsupported_head_is_not_sent_to_another_task(own_checkpoint, recipe, notes):
    folder = own_checkpoint("bert")
    tiny.amend(folder / "config.json", architectures=["BertForMultipleChoice"])
    with pytest.raises(RecipeError, match="head that is not supported") as refusal:
        rbln_cli.compile(recipe(folder))
    assert "embed" not in str(refusal.value)
    caveats = rbln_cli.compile(recipe(folder, task="embed")).manifest.caveats
    assert "its head is left out" in caveats[0]


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors"])
def test_a_git_lfs_pointer_is_named_as_one(name, own_checkpoint, load):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    (folder := own_checkpoint("llama")).joinpath(name).write_text(pointer)
    with pytest.raises(RecipeError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        load(folder)


def test_a_sentencepiece_model_alone_is_enough(own_checkpoint, load):
    import sentencepiece

    from rbln_cli.verify.inputs import TEXT

    folder = own_checkpoint("llama")
    (folder / "tokenizer.json").unlink()
    (folder / TOKENIZER).write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    options = {"vocab_size": 330, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    with (folder / "tokenizer.model").open("wb") as file:
        lines = iter(TEXT.lower().split(". "))
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=file, **options
        )
    theirs = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(
        "the tide"
    )
    assert load(folder).build_prompt("the tide", raw=True).token_ids[-len(theirs) :] == theirs


def test_a_cache_that_may_lack_files_says_so(checkpoint, recipe, tmp_path):
    repository, commit = tmp_path / "models--org--name", "a" * 40
    shutil.copytree(checkpoint("bert"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    keys = {"model": "org/name", "cache_dir": str(tmp_path), "local_files_only": True}
    (caveat,) = rbln_cli.compile(recipe("bert"), overrides=keys).manifest.caveats
    assert "lacks modules.json" in caveat and "online, with --force" in caveat
    (repository / ".no_exist" / commit).mkdir(parents=True)
    (repository / ".no_exist" / commit / "modules.json").touch()
    assert rbln_cli.compile(recipe("bert"), overrides=keys).manifest.caveats == []


def test_a_class_that_a_trainer_renamed_is_its_family_s(own_checkpoint, load, reference):
    folder = own_checkpoint("llama")
    tiny.amend(folder / "config.json", architectures=["FSDPLlamaForCausalLM"])
    oracle.assert_matches(model := load(folder), reference("llama"), prompt_token_ids=IDS)
    assert model.manifest.caveats == []


@pytest.mark.parametrize(("last_step", "advised"), [("Pooling", True), ("SpladePooling", False)])
def test_the_task_embed_is_advised_only_if_it_works(
    last_step, advised, own_checkpoint, recipe, notes
):
    folder = own_checkpoint("bert_masked")
    steps = [{"type": f"sentence_transformers.models.{s}"} for s in ("Transformer", last_step)]
    (folder / "modules.json").write_text(json.dumps(steps))
    (folder / "1_Pooling").mkdir()
    tiny.amend(folder / "1_Pooling/config.json", pooling_mode="mean")
    rbln_cli.compile(recipe(folder), dry_run=True, progress=notes)
    assert ("task to embed" in notes[-1]) == advised
