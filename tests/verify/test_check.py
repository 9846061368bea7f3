import dataclasses
import json
import re

import msgspec
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import rbln_cli
from rbln_cli.prompt.images.processors.base import ImageProcessor
from rbln_cli.verify import inputs
from rbln_cli.verify.check import verify
from rbln_cli.verify.measure import Limits, compare, compare_values, limits_for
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


def test_a_new_encoder_task_gets_the_generic_cases(load):
    model = load("bert_masked")
    expected = verify(model, max_kl=0.1)
    model.task = dataclasses.replace(model.task, name="proofread")
    assert verify(model, max_kl=0.1) == expected and len(expected.cases) == 2


def test_a_limit_on_kl_needs_a_task_with_logits(load):
    with pytest.raises(rbln_cli.RblnError, match="embed gives no logits"):
        verify(load("bert"), max_kl=0.1)


def test_it_uses_the_recipe_s_image_options(load):
    report = verify(
        load("gemma3", image={"do_pan_and_scan": True}), images=[tiny.image(0, 900, 300)]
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


def test_wrong_pixels_fail_the_image_case_alone(load, monkeypatch):
    model, lookup_table = load("idefics3"), ImageProcessor.lookup_table
    monkeypatch.setattr(ImageProcessor, "lookup_table", lambda self: lookup_table(self) + 0.5)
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
    assert "weights.safetensors is damaged" in report["checks"][0]["fault"]
    assert (
        "weights.safetensors is damaged"
        in rbln("inspect", weights.parent, "--check", status=2).stderr
    )


def test_a_damaged_weight_that_changes_no_output_fails(own_artifact):
    weights = own_artifact("bert") / "weights.safetensors"
    data = bytearray(weights.read_bytes())
    data[-4] ^= 1  # the lowest bit of a number
    weights.write_bytes(data)
    report = verify(rbln_cli.load(weights.parent))
    assert all(case.ok for case in report.cases) and not report.ok
    assert [check.name for check in report.checks if not check.ok] == ["file hashes"]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("measure", [compare, compare_values])
def test_what_is_not_finite_fails_under_any_limit(measure, value):
    sound = np.arange(6, dtype=np.float32).reshape(2, 3)
    broken = np.where(sound == 4, np.float32(value), sound)
    for ours, theirs in ((sound, broken), (broken, sound), (broken, broken)):
        case = measure("", ours, theirs, Limits(1e300, None))
        assert not case.ok and "NaN or infinity" in case.fault and case.max_abs_diff == 1e30


def test_a_reference_too_large_to_square_in_float32_hides_no_error():
    ours = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert compare_values("", ours, ours * 1e25, Limits(1, 0.1)).relative_error > 1


@pytest.mark.parametrize(
    "family",
    ["bert", "llama", *(pytest.param(f, marks=pytest.mark.slow) for f in ("idefics3", "bart"))],
)
def test_nan_on_either_side_fails_with_valid_json(family, own_checkpoint, checkpoint, load):
    path = own_checkpoint(family) / "model.safetensors"
    state = load_file(path)
    for name in (name for name in state if re.search(r"(?i)norm\d?\.weight", name)):
        state[name].fill_(3e38)
    save_file(state, path, {"format": "pt"})
    for model, source in ((load(family), path.parent), (load(path.parent), checkpoint(family))):
        report = json.loads(msgspec.json.encode(verify(model, source=str(source))))
        assert not report["ok"] and report["max_abs_diff"] == 1e30
        assert all(case["relative_error"] is not None for case in report["cases"])


def true_kl(model, reference, windows):
    found = []
    for ids in windows:
        ours = torch.tensor(model.forward(prompt_token_ids=ids).logits).double().log_softmax(-1)
        with torch.no_grad():
            theirs = reference(torch.tensor([ids])).logits[0].double().log_softmax(-1)
        found += (theirs.exp() * (theirs - ours)).sum(-1).tolist()
    return np.mean(found)


@pytest.mark.parametrize("characters", [150, 1200])
def test_a_text_is_judged_whole_and_once(characters, load, reference, checkpoint):
    model, text = load("llama", **INT8), inputs.TEXT[:characters]
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint("llama")).encode(text)
    windows = [ids[start : start + 256] for start in range(0, len(ids), 256)]
    report = verify(model, text=text)
    assert report.ok and report.cases[0].positions == len(ids) and not report.notes
    assert (len(windows) > 1) == ("windows" in report.cases[0].name) == (characters > 150)
    assert report.mean_kl == pytest.approx(true_kl(model, reference("llama"), windows), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "bert_answering", "bart"])
def test_a_fault_at_the_end_of_a_long_text_is_found(family, own_checkpoint, load):
    folder = own_checkpoint(family)
    model, text = load(family, max_seq_len=64), inputs.TEXT[:300].replace("7", "")
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(" 7", add_special_tokens=False)
    state = load_file(folder / "model.safetensors")
    for name in (name for name in state if re.search("embed_tokens|word_emb|shared", name)):
        state[name][ids[-1]] = state[name][ids[-1] - 1]
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    sound = verify(model, text=text + " 7")
    assert sound.ok and "windows" in sound.cases[0].name
    assert not verify(model, text=text + " 7", source=str(folder)).cases[0].ok


def test_what_is_left_out_of_a_text_is_said(load, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_CHARACTERS", 100)
    (note,) = verify(load("llama"), text=inputs.TEXT[:130]).notes
    assert note.startswith("Left out the last 30 characters")


def test_each_page_of_a_tiff_is_compared(load, here):
    tiny.image(0).save("scan.tif", save_all=True, append_images=[tiny.image(1)])
    report = verify(load("clip_vision"), images=["scan.tif"])
    assert report.ok and sum(case.name.startswith("picture") for case in report.cases) == 2


def test_the_limits_allow_for_inputs_that_avx512bf16_rounds(load, monkeypatch):
    narrow, wide = load("bert", dtype="bfloat16").manifest, load("bert").manifest
    assert limits_for(narrow, "bfloat16", "float32", "avx2") == Limits(1e-6, 1e-3)
    assert limits_for(narrow, "bfloat16", "float32", "avx512bf16") == Limits(2.001e-3, 0.061)
    assert limits_for(wide, "float32", "float32", "avx512bf16") == Limits(1e-6, 1e-3)


def test_a_limit_on_kl_for_a_text_still_catches_a_broken_decode_step(load, monkeypatch):
    executor = (model := load("llama")).runner.executor
    run = executor.run

    def broken(step):
        found = run(step)
        return found if step.graph == "prefill" else found | {"logits": -found["logits"]}

    monkeypatch.setattr(executor, "run", broken)
    report = verify(model, text=inputs.TEXT[:300], max_kl=0.01)
    assert [case.ok for case in report.cases] == [True, False]


def test_a_source_that_has_changed_since_the_compile_is_noted(own_checkpoint, load):
    model = load(folder := own_checkpoint("llama"))
    with (folder / "chat_template.jinja").open("a") as template:
        template.write("{# a change that no input shows #}")
    assert any("another chat_template.jinja than was compiled" in n for n in verify(model).notes)
