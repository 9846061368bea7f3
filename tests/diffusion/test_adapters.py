"""An adapter is fused as diffusers would apply it, whichever trainer saved it."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import rbln_cli
from rbln_cli.verify.check import verify
from tests import tiny
from tests.diffusion import pipelines
from tests.diffusion.pipelines import PROMPT, distance, paint

FILE = "pytorch_lora_weights.safetensors"


@pytest.fixture(scope="module")
def plain(pipeline, tmp_path_factory):
    """The tensors of an adapter for XL."""
    folder = pipelines.save_lora(pipeline("xl"), tmp_path_factory.mktemp("lora"), metadata=False)
    return load_file(folder / FILE)


def assert_as_diffusers(model, source, *files_and_scales):
    theirs = pipelines.load(source)
    base = paint(theirs, steps=2)
    names = [f"a{number}" for number in range(len(files_and_scales))]
    for name, (path, _) in zip(names, files_and_scales, strict=True):
        theirs.load_lora_weights(path.parent, weight_name=path.name, adapter_name=name)
    theirs.set_adapters(names, [scale for _, scale in files_and_scales])
    ours = model.generate_image(PROMPT, steps=2, seed=1)
    assert distance(ours, paint(theirs, steps=2)) <= 2 and distance(ours, base) > 20


def test_two_adapters_at_their_scales(pipeline, painter, tmp_path):
    source = pipeline("sd1")
    options = {"lora_alpha": 3, "use_rslora": True, "rank_pattern": {"to_q": 3}}
    one = pipelines.save_lora(source, tmp_path / "one", alpha_pattern={"to_v": 1}, **options)
    two = pipelines.save_lora(source, tmp_path / "two", seed=2, metadata=False, text=False) / FILE
    adapters = {
        "one": {"path": one, "scaling_factor": 0.4},
        "two": {"path": two, "scaling_factor": -1},
    }
    model = painter(source, adapters=adapters)
    assert_as_diffusers(model, source, (one / FILE, 0.4), (two, -1))
    assert verify(model).ok
    with pytest.raises(rbln_cli.RequestError, match="always on"):
        model.run(prompt="a", adapter="base")


def as_kohya(name):
    module, matrix = re.fullmatch(r"(.*)\.lora_([AB])\.weight", name).groups()
    role, _, path = module.partition(".")
    prefix = {"unet": "unet", "text_encoder": "te1", "text_encoder_2": "te2"}[role]
    path = path if role == "unet" else f"text_model.{path.removeprefix('text_model.')}"
    return f"lora_{prefix}_{path.replace('.', '_')}", {"A": "down", "B": "up"}[matrix]


def as_sgm(module):
    """For a UNet with two layers in a block, and attention in all but the finest."""
    parts = {"resnets": 0, "attentions": 1}
    for pattern, replacement in (
        (
            r"down_blocks_(\d)_downsamplers_0_conv",
            lambda m: f"input_blocks_{3 * int(m[1]) + 3}_0_op",
        ),
        (r"up_blocks_(\d)_upsamplers_0", lambda m: f"output_blocks_{3 * int(m[1]) + 2}_2"),
        (
            r"down_blocks_(\d)_(\w+?)_(\d)",
            lambda m: f"input_blocks_{3 * int(m[1]) + int(m[3]) + 1}_{parts[m[2]]}",
        ),
        (
            r"up_blocks_(\d)_(\w+?)_(\d)",
            lambda m: f"output_blocks_{3 * int(m[1]) + int(m[3])}_{parts[m[2]]}",
        ),
        (r"mid_block_(\w+?)_(\d)", lambda m: f"middle_block_{2 * int(m[2]) + parts[m[1]]}"),
        ("conv1", "in_layers_2"),
        ("conv2", "out_layers_3"),
        ("time_emb_proj", "emb_layers_1"),
        ("conv_shortcut", "skip_connection"),
    ):
        module = re.sub(pattern, replacement, module)
    return module


@pytest.mark.parametrize("rename", [str, as_sgm], ids=["diffusers' blocks", "Stability's blocks"])
def test_kohya_s_names_and_alphas(rename, plain, pipeline, painter, tmp_path):
    tensors = {}
    for name, tensor in plain.items():
        module, matrix = as_kohya(name)
        tensors[f"{rename(module)}.lora_{matrix}.weight"] = tensor.half()
        tensors[f"{rename(module)}.alpha"] = torch.tensor(1.5).half()
    save_file(tensors, path := tmp_path / "style v2.safetensors")
    model = painter(pipeline("xl"), adapters={"style": tmp_path})
    assert_as_diffusers(model, pipeline("xl"), (path, 1))


def test_the_names_of_old_diffusers(plain, pipeline, painter, tmp_path):
    tensors = {}
    for name, tensor in plain.items():
        if found := re.fullmatch(r"(unet.*attn\d)\.(to_[a-z]+)(?:\.0)?\.lora_([AB])\.weight", name):
            matrix = {"A": "down", "B": "up"}[found[3]]
            tensors[f"{found[1]}.processor.{found[2]}_lora.{matrix}.weight"] = 3 * tensor
    torch.save(tensors, path := tmp_path / "pytorch_lora_weights.bin")
    assert_as_diffusers(
        painter(pipeline("xl"), adapters={"a": tmp_path}), pipeline("xl"), (path, 1)
    )


@pytest.mark.parametrize(
    ("role", "layers"), [("unet", ["to_q", "to_v", "conv1"]), ("text_encoder", ["v_proj", "fc1"])]
)
def test_peft_s_own_folder(role, layers, pipeline, painter, tmp_path):
    import peft

    theirs = pipelines.load(pipeline("sd1"))
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=layers)
    tuned = peft.get_peft_model(getattr(theirs, role), config)
    tiny.randomize([(n, t) for n, t in tuned.named_parameters() if "lora_" in n], 1, 0.3)
    tuned.save_pretrained(tmp_path)
    model = painter(pipeline("sd1"), adapters={"a": tmp_path})
    assert distance(model.generate_image(PROMPT, steps=3, seed=1), paint(theirs)) <= 2
    assert verify(model).ok


def test_another_scale_or_file_is_packed_again(plain, pipeline, recipe, tmp_path):
    path, digests = tmp_path / "a.safetensors", set()
    for factor, scale in ((1, None), (1, 1), (1, 0.5), (3, 0.5), (3, None)):
        save_file({name: factor * tensor for name, tensor in plain.items()}, path)
        adapters = {"a": {"path": path, "scaling_factor": scale}} if scale else {}
        outcome = rbln_cli.compile(
            recipe(pipeline("xl"), adapters=adapters, output=tmp_path / "out")
        )
        digests.add(outcome.manifest.files["unet/weights.safetensors"].sha256)
    assert len(digests) == 4


Q = "unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_q"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({f"{Q}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector; DoRA"),
        ({"lora_unet_x.hada_w1_a": torch.ones(2, 2)}, "hada_w1_a; DoRA"),
        ({"transformer.blocks.0.lora_A.weight": torch.ones(2, 2)}, "lacks: transformer.blocks"),
        ({f"{Q}.lora_A.weight": torch.ones(2, 63)}, r"which is \[64, 64\], it has \[2, 63\]"),
        ({f"{Q}.lora_A.weight": None}, "lacks one of the two"),
        ({f"{Q}.lora.down.weight": torch.ones(2, 64)}, "twice"),
        ({f"{Q}.lora_A.weight": torch.full((2, 64), torch.nan)}, "NaN"),
        ({f"{Q}.alpha": torch.ones(3)}, "bad rank, alpha"),
    ],
)
def test_a_tensor_that_cannot_be_fused_is_named(change, cause, plain, pipeline, recipe, tmp_path):
    tensors = {name: tensor for name, tensor in (plain | change).items() if tensor is not None}
    save_file(tensors, path := tmp_path / "a.safetensors")
    with pytest.raises(rbln_cli.RecipeError, match=cause):
        rbln_cli.compile(recipe(pipeline("xl"), adapters={"a": path}), dry_run=True)


def test_one_of_several_files_is_chosen_by_name(plain, pipeline, recipe, tmp_path):
    save_file(plain, tmp_path / "a.safetensors")
    (tmp_path / "b.safetensors").write_text("not this one")

    def plan(**keys):
        adapters = {"a": {"path": tmp_path} | keys}
        return rbln_cli.compile(recipe(pipeline("xl"), adapters=adapters), dry_run=True)

    assert plan(weight_name="a.safetensors").manifest.adapters["a"].merged
    for keys, cause in (
        ({}, "several files.*weight_name"),
        ({"weight_name": "b.safetensors"}, "cut short"),
    ):
        with pytest.raises(rbln_cli.RecipeError, match=cause):
            plan(**keys)


def test_a_layer_that_no_image_depends_on_is_named(plain, pipeline, recipe, tmp_path, notes):
    unread = {f"lora_te1_text_projection.lora_{m}.weight": torch.ones(2, 2) for m in ("down", "up")}
    save_file(plain | unread, path := tmp_path / "a.safetensors")
    rbln_cli.compile(recipe(pipeline("xl"), adapters={"a": path}), dry_run=True, progress=notes)
    assert any("text_encoder.projection too" in note for note in notes)
