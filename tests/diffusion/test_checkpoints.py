"""What a pipeline's files may hold, and what is refused."""

import inspect
import json
import shutil

import diffusers as df
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import rbln_cli
from benchmarks import pipelines as published
from rbln_cli import RecipeError
from rbln_cli.checkpoint.find import find_source
from rbln_cli.checkpoint.pipeline import lora
from rbln_cli.checkpoint.pipeline.config import FIXED, HARMLESS
from rbln_cli.checkpoint.tensors import CheckpointTensors
from rbln_cli.models.diffusion.config import UNetConfig, VaeConfig
from rbln_cli.prompt.clip_prompts import tokenizer_folder
from rbln_cli.refs import read_recipe
from tests import tiny
from tests.diffusion import pipelines
from tests.diffusion.pipelines import PROMPT, distance, paint
from tests.loopback_hub import contents
from tests.loopback_hub import hub as hub

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize(
    ("role", "ours", "theirs"),
    [("unet", UNetConfig, df.UNet2DConditionModel), ("vae", VaeConfig, df.AutoencoderKL)],
)
def test_every_key_of_diffusers_is_known_with_its_default(role, ours, theirs):
    defaults = {key: getattr(ours(), key) for key in ours.__struct_fields__} | FIXED[role]
    for key, parameter in inspect.signature(theirs.__init__).parameters.items():
        assert key in {"self", *HARMLESS[role]} or defaults[key] == parameter.default, key


@pytest.mark.slow
@pytest.mark.parametrize("name", published.FOLDERS)
def test_a_shipped_recipe_fits_its_published_settings(name, here, notes, monkeypatch):
    assert read_recipe(name).model.endswith(f"/{published.FOLDERS[name][-1]}")
    folder = published.write_settings(name, here / "model")
    overrides = {"model": str(folder)}
    outcome = rbln_cli.compile(
        name, target="cpu", dry_run=True, overrides=overrides, progress=notes
    )
    assert len(notes) == 1 and "safety checker" in notes[0]
    assert outcome.manifest.diffusion.prompt_tokens == 77

    with torch.device("meta"):
        models = published.build_models(folder)
    stored = {
        f"{role}.{key}": np.broadcast_to(np.float16(0), tensor.shape)  # takes no memory
        for role, model in models.items()
        for key, tensor in model.state_dict().items()
    }
    source = find_source(outcome.recipe)
    monkeypatch.setattr(source, "stored_tensors", lambda: stored)
    model = source.family.build(source.config())
    CheckpointTensors(source, model.prefixes).check_and_untie(model)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("sd15", "sd1"), ("sd-turbo", "sd2"), ("sdxl", "xl")])
def test_published_tokenizers_and_schedulers(name, kind, pipeline, painter, here):
    """On a tiny pipeline. Those of version 2 name two different padding tokens."""
    folder, real = (
        shutil.copytree(pipeline(kind), here / "a"),
        published.write_settings(name, here / "b"),
    )
    shutil.copy(real / "model_index.json", folder)
    for part in (*real.glob("tokenizer*"), real / "scheduler"):
        shutil.rmtree(folder / part.name)
        shutil.copytree(part, folder / part.name)
    for part in folder.glob("text_encoder*"):
        config = json.loads((part / "config.json").read_text())
        encoder = getattr(pipelines.tf, config["architectures"][0])
        sizes = {"vocab_size": 49408, "max_position_embeddings": 77}
        pipelines.text_encoder(encoder, config["hidden_size"], **sizes).save_pretrained(part)
    model = painter(folder)
    theirs = find_source(read_recipe(name, [f"model={folder}", "variant=null"])).load(torch.float32)
    for role, prompts in model.prompts.items():
        tokenizer = getattr(theirs, tokenizer_folder(role))
        expected = tokenizer(PROMPT, padding="max_length").input_ids
        assert prompts.token_ids(PROMPT, "prompt", truncate=False)[0] == expected
    assert distance(model.generate_image(PROMPT, steps=3, seed=1), paint(theirs)) <= 2


def test_only_the_variant_s_files_are_downloaded(hub, own_pipeline, pipeline, notes):
    folder = own_pipeline("sd1")
    half = pipelines.load(folder, torch_dtype=torch.float16)
    half.unet.save_pretrained(folder / "unet", variant="fp16", max_shard_size="400KB")
    half.text_encoder.save_pretrained(folder / "text_encoder", variant="fp16")
    tiny.amend(folder / "model_index.json", safety_checker=["stable_diffusion", "Checker"])
    unneeded = ("safety_checker/model.safetensors", "v1-5.safetensors", "unet/model.onnx")
    hub.commit("org/sd", contents(folder) | dict.fromkeys(unneeded, b"unneeded"))
    for status in ("compiled", "up_to_date"):
        notes.clear()
        outcome = rbln_cli.compile("org/sd", progress=notes, overrides={"quantization": None})
        assert outcome.status == status and any("checker is not run" in note for note in notes)
    fetched = {
        path.split("/resolve/")[1].partition("/")[2] for path in hub.asked if "/resolve/" in path
    }
    assert not fetched & {*unneeded, f"unet/{WEIGHTS}", "text_encoder/model.safetensors"}
    assert f"vae/{WEIGHTS}" in fetched and outcome.manifest.dtype == "float16"
    with pytest.warns(match="safety checker is not run"):
        ours = rbln_cli.load(outcome).generate_image(PROMPT, steps=3, seed=1)
    theirs = pipelines.load(folder, variant="fp16", torch_dtype=torch.float32, safety_checker=None)
    assert distance(ours, paint(theirs)) <= 2


def test_old_names_in_bin_files(own_pipeline, pipeline, painter):
    folder, old = own_pipeline("sd1"), {"to_q": "query", "to_k": "key", "to_v": "value"}
    tensors = load_file(folder / "vae" / WEIGHTS)
    for new, name in (old | {"to_out.0": "proj_attn"}).items():
        tensors = {key.replace(new, name): tensor for key, tensor in tensors.items()}
    torch.save(tensors, folder / "vae/diffusion_pytorch_model.bin")
    tensors = load_file(folder / "text_encoder/model.safetensors")
    tensors = {f"text_model.{key.removeprefix('text_model.')}": t for key, t in tensors.items()}
    tensors["text_model.embeddings.position_ids"] = torch.arange(pipelines.LENGTH)[None]
    torch.save(tensors, folder / "text_encoder/pytorch_model.bin")
    for path in (folder / "vae" / WEIGHTS, folder / "text_encoder/model.safetensors"):
        path.unlink()
    images = [painter(each).generate_image(PROMPT, steps=1, seed=1) for each in (folder, "sd1")]
    assert np.array_equal(*images)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("model_index.json", {"_class_name": "FluxPipeline"}, "FluxPipeline is not supported"),
        ("model_index.json", {"_class_name": ["my", "Own"]}, "is not supported, only"),
        ("model_index.json", {"unet": ["optimum.rbln", "RBLNUNet"]}, "already compiled"),
        (
            "model_index.json",
            {"scheduler": ["diffusers", "AutoPipeline"]},
            "scheduler AutoPipeline",
        ),
        ("unet/config.json", {"in_channels": 9}, "as for inpainting"),
        ("unet/config.json", {"act_fn": "mish"}, 'act_fn: "mish"'),
        ("unet/config.json", {"up_block_types": ["AttnUpBlock2D"] * 3}, "up_block_types"),
        ("unet/config.json", {"layers_per_block": [1, 1]}, "layers_per_block is not as long"),
        ("unet/config.json", {"cross_attention_dim": 21}, "cross_attention_dim"),
        ("vae/config.json", {"_class_name": "AutoencoderTiny"}, "AutoencoderTiny"),
        ("text_encoder/config.json", {"use_attention_mask": True}, "use_attention_mask"),
        ("scheduler/scheduler_config.json", {"beta_schedule": "odd"}, "PNDMScheduler fails: odd"),
    ],
)
def test_a_setting_that_we_lack_is_refused_before_the_weights(
    file, change, cause, own_pipeline, recipe
):
    tiny.amend((folder := own_pipeline("sd1")) / file, **change)
    with pytest.raises(RecipeError, match=cause):
        rbln_cli.compile(recipe(folder), dry_run=True)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"image_size": [30, 64]}, r"multiples of 8 .* use \[32, 64\]"),
        ({"variant": "fp16"}, "no variant 'fp16'; leave variant out"),
        ({"task": "chat"}, "cannot do the task chat"),
        ({"scheduler": "LcmScheduler"}, "did you mean 'LCMScheduler'"),
        ({"scheduler_config": {"use_karras_sigmas": True}}, "PNDMScheduler has no setting"),
        ({"scheduler_config": {"prediction_type": "v-prediction"}}, "fails: prediction_type"),
        ({"scheduler_config": {"num_train_timesteps": 1 << 31}}, "past our limit"),
        ({"generation": {"temperature": 1}}, "for a model that writes text"),
        ({"quantization": {"weights": "int4"}}, "a pipeline is bound by arithmetic"),
    ],
)
def test_a_key_that_does_not_suit_is_refused(keys, cause, pipeline, recipe):
    with pytest.raises(RecipeError, match=cause):
        rbln_cli.compile(recipe(pipeline("sd1"), **keys), dry_run=True)


def test_a_pipeline_s_keys_do_not_pass_unseen_elsewhere(recipe, notes):
    for keys in ({"variant": "fp16"}, {"generation": {"steps": 2}}):
        with pytest.raises(RecipeError, match=r"is for (a diffusers|the task text-to-image)"):
            rbln_cli.compile(recipe("llama", **keys), dry_run=True)
    keys = {"scheduler": "LCMScheduler", "unet": {"dtype": "float16"}}
    rbln_cli.compile(recipe("llama", **keys), dry_run=True, progress=notes)
    assert [note.split()[0] for note in notes if "no effect" in note] == ["scheduler", "unet"]


def test_a_stray_tensor_and_an_unknown_key_are_named(own_pipeline, recipe, notes):
    tiny.amend((folder := own_pipeline("sd1")) / "unet/config.json", new_trick=3)
    tensors = load_file(folder / "unet" / WEIGHTS) | {"extra.weight": torch.ones(1)}
    save_file(tensors, folder / "unet" / WEIGHTS)
    with pytest.raises(RecipeError, match=r"does not use: unet\.extra\.weight"):
        rbln_cli.compile(recipe(folder), progress=notes)
    assert any("unet/config.json has new_trick" in note for note in notes)


def test_a_lora_s_damaged_metadata_is_a_clear_error(tmp_path):
    header = json.dumps({"__metadata__": {"rank": 4}}).encode()
    (path := tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(RecipeError, match=r"cannot read .*a\.safetensors"):
        lora._open(path)
