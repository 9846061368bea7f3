"""FP8, compressed-tensors, AWQ and GPTQ checkpoints give the logits of their own libraries."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import rbln_cli
from rbln_cli import RecipeError
from rbln_cli.verify.check import verify
from tests import oracle, tiny
from tests.loopback_hub import contents, hub  # noqa: F401
from tests.quantized import compressed
from tests.quantized.make_samples import IDS, SAMPLES

WIDE = {"dtype": "float32", "max_seq_len": 64}


def logits(model):
    return model.forward(prompt_token_ids=IDS).logits


@pytest.mark.parametrize("name", ["awq", "gptq", "gptq8", "modelopt"])
def test_a_sample_gives_its_library_s_logits(name, load):
    theirs = np.load(SAMPLES / name / "logits.npy")
    np.testing.assert_allclose(logits(load(SAMPLES / name, **WIDE)), theirs, atol=oracle.TOLERANCE)
    model = load(SAMPLES / name, max_seq_len=64)
    assert model.manifest.modules["decoder"].format == "int8"
    assert 1e-4 < (logits(model) - theirs).std() / theirs.std() < 0.05


@pytest.mark.parametrize("scheme", compressed.SCHEMES)
def test_compressed_tensors(scheme, load, tmp_path):
    source = tiny.save("llama", tmp_path / "wide", **tiny.WHOLE_GROUPS)
    theirs = compressed.compress(source, tmp_path / "narrow", scheme)
    model = load(tmp_path / "narrow", **WIDE)
    expected = oracle.their_logits(theirs, IDS)
    assert np.abs(expected - oracle.their_logits(tiny.load_reference(source), IDS)).max() > 0.003
    np.testing.assert_allclose(logits(model), expected, atol=oracle.TOLERANCE)


def save_fp8(family, folder, **sizes):
    """Each linear goes through transformers' own quantizer."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = tf.FineGrainedFP8Config(weight_block_size=(16, 32))
    quantize = Fp8Quantize(type("Quantizer", (), {"quantization_config": settings}))
    tensors = load_file(tiny.save(family, folder, **sizes) / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= quantize.convert({name: [tensors[name]]})
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tiny.amend(folder / "config.json", quantization_config=settings.to_dict())
    return folder


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_fp8_as_transformers_saves_it(family, recipe, tmp_path, notes):
    folder = save_fp8(family, tmp_path, **tiny.WHOLE_GROUPS, moe_intermediate_size=32)
    options = {"quantization_config": tf.FineGrainedFP8Config(dequantize=True)}
    theirs = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    model = rbln_cli.load(rbln_cli.compile(recipe(folder, **WIDE), progress=notes))
    np.testing.assert_allclose(logits(model), oracle.their_logits(theirs, IDS), atol=1e-4)
    assert any("activations are not rounded" in note for note in notes)
    report = verify(model)
    assert report.ok and report.max_abs_diff < oracle.TOLERANCE, report
    assert any("as rbln widens it" in note for note in report.notes)


def test_stacked_fp8_experts_equal_separate_ones(load, tmp_path):
    folder = save_fp8("qwen3_moe", tmp_path, **tiny.WHOLE_GROUPS, moe_intermediate_size=32)
    separate, tensors = logits(load(folder, **WIDE)), load_file(folder / "model.safetensors")
    for path in {name.partition(".experts.")[0] for name in tensors if ".experts." in name}:
        for suffix in ("", "_scale_inv"):
            gate, up, down = (
                torch.stack(
                    [
                        tensors.pop(f"{path}.experts.{n}.{part}_proj.weight{suffix}")
                        for n in range(5)
                    ]
                )
                for part in ("gate", "up", "down")
            )
            tensors[f"{path}.experts.gate_up_proj{suffix}"] = torch.cat([gate, up], 1)
            tensors[f"{path}.experts.down_proj{suffix}"] = down
    save_file(tensors, folder / "model.safetensors")
    np.testing.assert_array_equal(logits(load(folder, **WIDE)), separate)


@pytest.mark.parametrize("quantization", [{"weights": "int4"}, {"bits": 6}])
def test_fewer_bits_are_calibrated_and_noted(quantization, recipe, notes):
    path = recipe(SAMPLES / "awq", quantization=quantization, max_seq_len=64)
    ours = logits(rbln_cli.load(rbln_cli.compile(path, progress=notes)))
    theirs = np.load(SAMPLES / "awq/logits.npy")
    assert (ours - theirs).std() / theirs.std() < 0.25
    assert any("rounded a second time" in note for note in notes)


def groups(format="pack-quantized", **weights):
    group = {"weights": {"num_bits": 4, "strategy": "group", "group_size": 32} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"a": group}}


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "no quant_method"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "awq", "version": "GEMV"}, "version GEMV"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "group_size": "big"}, "group or block size"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (groups("marlin-24"), "marlin-24"),
        (groups(num_bits=3), "num_bits 3"),
        (groups() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (groups() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (groups() | {"config_groups": 5}, "damaged"),
    ],
)
def test_an_unknown_layout_is_named_before_the_download(settings, name, hub, here):  # noqa: F811
    files = contents(SAMPLES / "awq")
    config = json.loads(files["config.json"]) | {"quantization_config": settings}
    hub.commit("org/tiny", files | {"config.json": json.dumps(config).encode()})
    Path("a.yaml").write_text("model: org/tiny\ntarget: cpu")
    with pytest.raises(RecipeError, match=f"is quantized with .*{name}"):
        rbln_cli.compile("a.yaml")
    assert "model.safetensors" not in hub.downloads()


@pytest.mark.parametrize(
    ("sample", "settings", "cause"),
    [
        ("awq", {"quant_method": "gptq", "bits": 4, "group_size": 32}, "does not fit its settings"),
        ("gptq", {"quant_method": "awq", "group_size": 32}, "does not fit its settings"),
        ("gptq", {"quant_method": "gptq", "bits": 4, "group_size": 16}, "its scales are"),
        ("gptq8", {"quant_method": "gptq", "bits": 4, "group_size": -1}, "does not fit"),
        ("awq", {"quant_method": "fp8"}, "lacks"),
        ("awq", None, "lacks"),
    ],
)
def test_one_layout_is_never_read_as_another(sample, settings, cause, load, tmp_path):
    folder = Path(shutil.copytree(SAMPLES / sample, tmp_path / "copy"))
    tiny.amend(folder / "config.json", quantization_config=settings)
    with pytest.raises(RecipeError, match=cause):
        load(folder, **WIDE)


def test_a_tensor_that_the_settings_call_for_is_needed(load, checkpoint, tmp_path):
    compressed.compress(
        tiny.save("llama", tmp_path / "a", **tiny.WHOLE_GROUPS),
        tmp_path / "b",
        "int4 with zero points",
    )
    ordered = Path(shutil.copytree(SAMPLES / "gptq", tmp_path / "c"))
    for folder, ending in ((tmp_path / "b", "zero_point"), (ordered, "g_idx")):
        tensors = load_file(path := folder / "model.safetensors")
        save_file({name: t for name, t in tensors.items() if not name.endswith(ending)}, path)
        with pytest.raises(RecipeError, match=f"has no {ending.replace('o_p', 'o p')}"):
            load(folder, **WIDE)


def test_the_npu_does_not_take_scaled_weights_for_plain_ones(recipe, tmp_path):
    folder = Path(shutil.copytree(SAMPLES / "modelopt", tmp_path / "copy"))
    tiny.amend(folder / "config.json", quantization_config=None)
    keys = {
        "target": "npu",
        "kvcache_block_size": None,
        "prefill_chunk_size": 64,
        "max_seq_len": 64,
    }
    with pytest.raises(RecipeError, match="is quantized; say how"):
        rbln_cli.compile(recipe(folder, **keys), dry_run=True)
