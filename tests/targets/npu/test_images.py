"""Towers that take an image of any shape, and the decoders behind them."""

import pytest

import rbln_cli
from rbln_cli import ArtifactError, RequestError
from tests import oracle, tiny
from tests.targets.npu.checks import IMAGES, assert_matches, made_by_the_vendor

SHAPES = [tiny.image(0, 50, 20), tiny.image(1, 19, 43)]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma4", "gemma4_moe"])
def test_two_shapes_and_a_merged_adapter_match_peft(family, npu, npu_recipe, npu_checkpoint, here):
    source = npu_checkpoint(family)
    targets = r".*language_model.*\.(q_proj|down_proj|in_proj_qkv)"
    adapter = tiny.save_adapter(source, here / "peft", target_modules=targets)
    two_sizes = {"max_image_tokens": 1024} if family.startswith("qwen") else {}  # of its tower
    model = rbln_cli.load(npu_recipe(family, max_seq_len=512, adapters={"a": adapter}, **two_sizes))
    reference = tiny.load_reference(source, adapter)
    for question in ("What?", "And then?"):
        content = ["The tide. " * 6, SHAPES[0], "and", SHAPES[1], question]
        messages, inputs = oracle.their_inputs(source, content)
        probe = assert_matches(model, reference, npu, inputs, messages=messages, adapter="a")
    assert probe.prompt.token_ids == inputs["input_ids"][0].tolist()
    assert bool(probe.cached_tokens) == family.endswith("_vl")


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5", "gemma4_moe", "gpt_oss"])
def test_bfloat16_runs_on_several_devices(family, stand_in, npu_recipe):
    outcome = rbln_cli.compile(npu_recipe(family, dtype="bfloat16", num_devices=2))
    assert outcome.manifest.dtype == "bfloat16"
    is_qwen = family.startswith("qwen")
    model = rbln_cli.load(outcome, device=[2, 3], device_map={"visual": [1]} if is_qwen else None)
    placed = {runtime.compiled.name: runtime.options["device"] for runtime in stand_in.RUNTIMES}
    assert placed["prefill"] == [2, 3] and placed.get("compiled_model", 2) == (1 if is_qwen else 2)
    images = IMAGES[:1] if model.manifest.vision else []
    assert model.generate("Hi", images=images, max_new_tokens=2, ignore_eos=True).token_ids


def test_an_image_that_the_tower_cannot_hold_is_refused(npu, npu_recipe):
    model = rbln_cli.load(npu_recipe("qwen2_5_vl", max_image_tokens=36))
    with pytest.raises(RequestError, match="has room for 36"):
        model.generate("Hi", images=IMAGES[:1], max_image_tokens=37)
    with pytest.raises(RequestError, match=r"too long for the NPU's tower.*max_image_tokens"):
        model.generate("Hi", images=[tiny.image(0, 216, 6)])
    assert model.generate("Hi", images=[tiny.image(0, 72, 18)], max_new_tokens=1).token_ids


def test_outputs_inside_a_deepstack_image_are_refused(npu, npu_recipe):
    model = rbln_cli.load(npu_recipe("qwen3_vl"))
    with pytest.raises(RequestError, match="only from the last image on"):
        oracle.our_logits(model, [], prompt="Hi", images=IMAGES[:1])


def test_folders_that_the_vendor_made(stand_in, npu_checkpoint, here):
    def made(family, architecture, **options):
        source = npu_checkpoint(family)
        folder = made_by_the_vendor(source, architecture, here / family, **options)
        for file in (*source.glob("*processor_config.json"), *source.glob("*.jinja")):
            (folder / file.name).write_bytes(file.read_bytes())
        return folder

    sizes = {"max_seq_len": 256, "prefill_chunk_size": 64}
    folder = made(
        "qwen3_vl", "Qwen3VLForConditionalGeneration", visual={"max_seq_len": 160}, **sizes
    )
    source = npu_checkpoint("qwen3_vl")
    messages, inputs = oracle.their_inputs(source, [SHAPES[0], "What?"])
    model = rbln_cli.load(folder)
    assert model.manifest.vision.tokens_per_tile == 40
    assert_matches(model, tiny.load_reference(source), 1e-4, inputs, messages=messages)

    folder = made("gemma4_moe", "Gemma4ForConditionalGeneration", language_model=sizes)
    with pytest.raises(ArtifactError, match="look ahead in its full-attention layers"):
        rbln_cli.load(folder)
