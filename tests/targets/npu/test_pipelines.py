import pytest

import rbln_cli
from rbln_cli.verify.check import verify
from tests.diffusion import pipelines
from tests.diffusion.pipelines import NEGATIVE, PROMPT, distance, paint

pytestmark = pytest.mark.filterwarnings("ignore:.*safety checker")


@pytest.mark.parametrize(
    ("name", "generation"), [("sd2", {}), ("xl", {}), ("xl_turbo", {"guidance_scale": 0})]
)
def test_an_image_is_diffusers(name, generation, npu, npu_recipe, pipeline):
    """A UNet of either batch size serves a request with guidance, and one without."""
    recipe = npu_recipe(pipeline(name), generation=generation, image_size=[32, 40])
    planned = rbln_cli.compile(recipe, dry_run=True).vendor_config
    model, theirs = rbln_cli.load(recipe), pipelines.load(pipeline(name))
    for options in ({"guidance_scale": 0.0}, {"guidance_scale": 3, "negative_prompt": NEGATIVE}):
        ours = model.generate_image(PROMPT, steps=3, seed=1, **options)
        assert distance(ours, paint(theirs, height=32, width=40, **options)) <= max(2, 255 * npu)
    saved = model.artifact.json("rbln_config.json")
    assert saved["unet"]["batch_size"] == (1 if generation else 2)
    for role in model.manifest.modules:
        (ours,), (vendors,) = (config[role]["_compile_cfgs"] for config in (planned, saved))
        assert ours["input_info"][0] == vendors["input_info"][0]
    assert verify(model).ok


def test_optimum_rbln_loads_it_with_its_adapter_fused(stand_in, npu_recipe, pipeline, tmp_path):
    from optimum.rbln import RBLNStableDiffusionPipeline

    adapter = pipelines.save_lora(pipeline("sd1"), tmp_path, text=False)
    adapters = {"style": {"path": adapter, "scaling_factor": 0.5}}
    outcome = rbln_cli.compile(npu_recipe(pipeline("sd1"), adapters=adapters))
    theirs = pipelines.load(pipeline("sd1"))
    theirs.load_lora_weights(adapter)
    theirs.fuse_lora(lora_scale=0.5)
    vendors = RBLNStableDiffusionPipeline.from_pretrained(str(outcome.path), export=False)
    for image in (rbln_cli.load(outcome).generate_image(PROMPT, steps=3, seed=1), paint(vendors)):
        assert distance(image, paint(theirs)) <= 2


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("lcm", {}, "no class for LatentConsistencyModelPipeline"),
        ("xl_lcm", {}, "leaves out the guidance scale"),
        ("sd1", {"unet": {"quantization": {"weights": "int8"}}}, "cannot quantize a pipeline"),
        ("sd1", {"quantization": {"weights": "int8"}}, "move quantization under targets.cpu"),
        ("sd1", {"num_devices": 2}, "on one device"),
    ],
)
def test_what_the_vendor_would_get_wrong_is_refused(name, keys, cause, npu_recipe, pipeline):
    with pytest.raises(rbln_cli.RecipeError, match=cause):
        rbln_cli.compile(npu_recipe(pipeline(name), **keys), dry_run=True)
