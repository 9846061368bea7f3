import json

import pytest
from safetensors.torch import load_file, save_file

from rbln_cli.prompt.tiling import Tiler
from rbln_cli.verify.check import verify
from tests import tiny

INT8 = {"quantization": {"weights": "int8"}}


@pytest.mark.parametrize(
    "keys", [{}, {"dtype": "bfloat16"}, INT8], ids=["float32", "bfloat16", "int8"]
)
@pytest.mark.parametrize("family", ["llama", "gemma3", "idefics3"])
def test_a_sound_artifact_passes(family, keys, load):
    report = verify(load(family, **keys))
    assert report.ok and len(report.cases) == 2 + (family in tiny.VISION_FAMILIES)
    assert (report.max_abs_diff < 1e-4) == (not keys)


def test_it_uses_the_recipe_s_image_options(load):
    report = verify(
        load("gemma3", image={"do_pan_and_scan": True}), images=[tiny.picture(0, 900, 300)]
    )
    assert report.ok and int(report.cases[-1].name.split()[1]) > 4 * 9 + 40


@pytest.mark.parametrize("keys", [{}, INT8], ids=["float32", "int8"])
def test_a_window_that_is_one_too_long_is_caught(keys, load, own_checkpoint, checkpoint):
    config = own_checkpoint("gemma3_text") / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"sliding_window": tiny.WINDOW + 1})
    )
    report = verify(load(config.parent, **keys), source=str(checkpoint("gemma3_text")))
    assert not report.ok and not any(case.ok for case in report.cases)


def test_wrong_pixels_fail_the_picture_case_alone(load, monkeypatch):
    model, levels = load("idefics3"), Tiler.levels
    monkeypatch.setattr(Tiler, "levels", lambda self: levels(self) + 0.5)
    assert [case.ok for case in verify(model).cases] == [True, True, False]


def test_an_adapter_is_compared_with_peft(load, checkpoint, tmp_path, monkeypatch):
    options = {"rank_pattern": {"v_proj": 9}, "alpha_pattern": {"q_proj": 3}, "use_rslora": True}
    adapter = tiny.save_adapter(checkpoint("gemma3"), tmp_path, **options)
    path = adapter / "adapter_model.safetensors"
    save_file(
        {
            k.replace("model.language_model", "language_model.model"): v
            for k, v in load_file(path).items()
        },
        path,
    )
    model = load("gemma3", adapters={"a": {"path": adapter, "scaling_factor": 0.5}})
    assert verify(model, adapter="a").ok and verify(model, adapter=str(adapter)).ok
    whole = model.adapters.find(adapter)
    monkeypatch.setattr(model.adapters, "find", lambda _: whole)
    assert not verify(model, adapter="a").ok


def test_the_command_exits_1_on_damaged_weights(own_artifact, rbln):
    weights = own_artifact("llama") / "weights.safetensors"
    state = load_file(weights)
    offset = weights.read_bytes().index(state["norm.weight"].numpy().tobytes())
    with weights.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(4))
    report = json.loads(rbln("verify", weights.parent, "--json", status=1).stdout)
    assert not report["ok"] and report["max_abs_diff"] > 0.01 and report["mean_kl"] > 0
    assert report["top1_agreement"] <= 1 and report["cases"][0]["fault"]
    assert (
        "weights.safetensors is damaged"
        in rbln("inspect", weights.parent, "--check", status=2).stderr
    )
