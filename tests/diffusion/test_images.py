"""The same seed gives diffusers' picture."""

import diffusers as df
import numpy as np
import pytest
import torch

import rbln_cli
from rbln_cli.engine import noise_schedulers
from rbln_cli.verify.check import verify
from tests import tiny
from tests.diffusion import pipelines
from tests.diffusion.pipelines import NEGATIVE, PROMPT, distance, paint

INT8 = {"quantization": {"weights": "int8"}}


@pytest.mark.parametrize("name", pipelines.PIPELINES)
def test_an_image_is_diffusers(name, painter, pipeline):
    model, theirs = painter(name), pipelines.load(pipeline(name))
    cases = [{}, {"guidance_scale": 0.0}, {"guidance_scale": 2.5, "negative_prompt": NEGATIVE}]
    if name == "xl":  # an empty negative prompt is not the same as none
        cases.append({"negative_prompt": ""})
    for options in cases:
        ours = model.generate_image(PROMPT, steps=3, seed=1, **options)
        assert distance(ours, paint(theirs, **options)) <= 2
    assert distance(model.generate_image("The harbour", steps=3, seed=1, **options), ours) > 8


@pytest.mark.parametrize("size", [(8, 8), (24, 56), (40, 16)])
def test_a_size_that_the_unet_cannot_halve_evenly(size, painter, pipeline):
    ours = painter("xl", image_size=size).generate_image(PROMPT, steps=2, seed=2**64 - 1)
    options = {"steps": 2, "seed": 2**64 - 1, "height": size[0], "width": size[1]}
    assert distance(ours, paint(pipelines.load(pipeline("xl")), **options)) <= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [("sd1", name) for name in noise_schedulers.NAMES]
    + [("xl", f"{name}Scheduler") for name in ("HeunDiscrete", "DPMSolverMultistep", "EDMEuler")],
)
def test_each_scheduler(kind, name, painter, pipeline):
    theirs = pipelines.load(pipeline(kind))
    options = {"sigma_min": 0.002, "sigma_max": 80.0} if "EDM" in name else {}  # Euler's are None
    theirs.scheduler = getattr(df, name).from_config(theirs.scheduler.config, **options)
    model = painter(kind, scheduler=name, scheduler_config=options)
    ours = model.generate_image(PROMPT, steps=5, seed=1, guidance_scale=2)
    assert distance(ours, paint(theirs, steps=5, guidance_scale=2)) <= 2


def test_the_recipe_s_scheduler_and_defaults(painter, pipeline):
    options = {"use_karras_sigmas": True, "algorithm_type": "sde-dpmsolver++"}
    generation = {"steps": 4, "guidance_scale": 3, "negative_prompt": NEGATIVE, "seed": 5}
    keys = {"scheduler": "DPMSolverMultistepScheduler", "scheduler_config": options}
    model, theirs = painter("sd1", generation=generation, **keys), pipelines.load(pipeline("sd1"))
    theirs.scheduler = df.DPMSolverMultistepScheduler.from_config(
        theirs.scheduler.config, **options
    )
    ours = model.generate_image(PROMPT)
    assert distance(ours, paint(theirs, **generation)) <= 2
    assert ours.info == {"prompt": PROMPT} | generation and verify(model).ok


def test_an_old_scheduler_s_settings_are_corrected_as_diffusers_does(own_pipeline, painter):
    folder = own_pipeline("sd2")
    tiny.amend(folder / "scheduler/scheduler_config.json", steps_offset=0, clip_sample=True)
    ours = painter(folder).generate_image(PROMPT, steps=3, seed=1)
    assert distance(ours, paint(pipelines.load(folder))) <= 2


def test_a_long_prompt_is_refused_or_cut_as_diffusers_cuts_it(painter, pipeline):
    model, long = painter("xl"), PROMPT * 3
    for fields in ({"prompt": long}, {"prompt": "a", "negative_prompt": long}):
        with pytest.raises(rbln_cli.PromptTooLongError, match=f"takes {pipelines.LENGTH}.*--trunc"):
            model.generate_image(**fields)
    ours = model.generate_image(long, steps=3, seed=1, truncate=True)
    assert distance(ours, paint(pipelines.load(pipeline("xl")), long)) <= 2


def test_a_prompt_cannot_spell_a_control_token(painter):
    prompts = painter("sd2").prompts["text_encoder"]
    ids, _ = prompts.token_ids("<|endoftext|>", "prompt", truncate=False)
    assert ids.count(len(pipelines.tokenizer()) - 1) == 1


@pytest.mark.parametrize("keys", [{}, INT8], ids=["float32", "int8"])
def test_threads_change_no_pixel(keys, painter):
    images = [
        painter("xl", threads=n, **keys).generate_image(PROMPT, steps=2, seed=1) for n in (1, 5)
    ]
    assert np.array_equal(*images)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("keys", "formats"),
    [
        ({}, "float32 float32 float32 float32"),
        (INT8, "float32 float32 int8 int8"),
        ({"dtype": "float16"}, "float16 float16 float16 float32"),
        (
            INT8 | {"text_encoder_2": INT8, "vae": {"dtype": "bfloat16"}},
            "float32 int8 int8 bfloat16",
        ),
    ],
)
def test_each_module_s_format_verifies(target, keys, formats, painter):
    model = painter("xl", target=target, **keys)
    assert [module.format for module in model.manifest.modules.values()] == formats.split()
    report = verify(model)
    assert report.ok and len(report.cases) == 5 and report.max_abs_diff > 0, report


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("keys", [{}, INT8, {"dtype": "float16"}])
def test_a_gpu_verifies(keys, painter):
    assert verify(painter("xl", target="cuda", device="cuda", **keys)).ok


@pytest.mark.parametrize(
    ("file", "change", "failed"),
    [
        ("text_encoder/config.json", {"hidden_act": "relu"}, ["prompt"]),
        ("unet/config.json", {"attention_head_dim": 4}, ["unet"]),
        ("vae/config.json", {"norm_num_groups": 2}, ["vae"]),
        ("scheduler/scheduler_config.json", {"beta_end": 0.02}, []),
    ],
)
def test_verify_names_the_module_that_differs(file, change, failed, own_pipeline, painter):
    folder = own_pipeline("sd1")
    tiny.amend(folder / file, **change)
    report = verify(painter("sd1"), source=str(folder))
    assert [case.name for case in report.cases if not case.ok] == [*failed, "image in 3 steps"]


def test_a_textual_inversion_of_several_vectors(pipeline, painter, tmp_path):
    theirs, prompt = pipelines.load(pipeline("sd1")), "a <cat> here"
    vectors = torch.randn(3, 20, generator=torch.Generator().manual_seed(0))
    theirs.load_textual_inversion({"<cat>": vectors})
    theirs.save_pretrained(tmp_path)
    ours = painter(tmp_path).generate_image(prompt, steps=3, seed=1)
    assert distance(ours, paint(theirs, prompt)) <= 2


def test_upcast_attention_is_kept_from_int16(own_pipeline, painter):
    folder = own_pipeline("sd2")
    for upcast in (False, True):
        tiny.amend(folder / "unet/config.json", upcast_attention=upcast)
        model = painter(folder, **INT8)
        ops = model.artifact.all_graphs()["unet"]["unet"].ops
        attentions = [op.attributes for op in ops if op.kind == "attention"]
        assert {"upcast" in each for each in attentions} == {upcast}
        assert any("quantized" in each for each in attentions) != upcast
    assert verify(model).ok and verify(painter(folder, target="cuda", **INT8)).ok


def test_each_component_keeps_the_dtype_that_it_was_saved_in(pipeline, painter, tmp_path):
    theirs = pipelines.load(pipeline("sd1"))
    theirs.text_encoder.to(torch.bfloat16), theirs.unet.half()
    theirs.save_pretrained(tmp_path)
    formats = [module.format for module in painter(tmp_path).manifest.modules.values()]
    assert formats == ["bfloat16", "float16", "float32"]


def test_the_recipe_replaces_a_scheduler_that_we_lack(own_pipeline, pipeline, painter):
    folder = own_pipeline("sd1")
    tiny.amend(folder / "model_index.json", scheduler=["diffusers", "DPMSolverSDEScheduler"])
    with pytest.raises(rbln_cli.RecipeError, match="DPMSolverSDEScheduler is not supported"):
        painter(folder)
    model = painter(folder, scheduler="DDIMScheduler")
    theirs = pipelines.load(
        pipeline("sd1"), scheduler=df.DDIMScheduler.from_pretrained(folder / "scheduler")
    )
    assert distance(model.generate_image(PROMPT, steps=3, seed=1), paint(theirs)) <= 2
    assert verify(model).ok
