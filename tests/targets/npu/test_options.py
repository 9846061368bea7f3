"""What a compile and a load pass to optimum-rbln, and what they keep from it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import rbln_cli
from rbln_cli import ArtifactError, RblnError, RecipeError
from rbln_cli.targets.npu import config as vendor
from tests import tiny
from tests.targets.npu.checks import FLASH, assert_matches


def test_a_compile_needs_no_device_and_keeps_npu_and_num_devices(
    stand_in, npu_recipe, rbln, here, monkeypatch
):
    monkeypatch.delenv("REBEL_STAND_IN_DEVICES")
    path = npu_recipe(
        "gemma3",
        output=here / "out",
        batch_size=2,
        num_devices=2,
        decoder_batch_sizes=[1, 2],
        **FLASH,
    )
    with pytest.raises(RecipeError, match="--set npu=RBLN-CA22"):
        rbln_cli.compile(path)
    (here / "out.tmp").mkdir()
    rbln_cli.compile(path, overrides={"npu": "RBLN-CA22"})
    outcome = rbln_cli.compile(path, overrides={"npu": "RBLN-CA22", "decoder_batch_sizes": [2]})
    assert (here / "out.tmp").exists() and not list(outcome.path.rglob("decoder_batch_1*"))
    shown = json.loads(rbln("inspect", "out", "--json", "--check").stdout)
    assert (shown["npu"], shown["num_devices"], shown["cache"]["pools"][0]["num_blocks"]) == (
        "RBLN-CA22",
        2,
        4,
    )
    assert (
        vendor.num_devices(shown["config"])
        == vendor.num_devices(shown["config"]["vision_tower"])
        == 1
    )
    planned = rbln_cli.compile(path, overrides={"decoder_batch_sizes": [2]}, dry_run=True).summary()
    assert (planned["memory"], planned["cache"]) == (shown["memory"], shown["cache"])
    with pytest.raises(RblnError, match="no NPU is visible"):
        rbln_cli.load(outcome)


def test_an_unknown_manifest_key_is_refused_by_name(stand_in, npu_recipe):
    path = rbln_cli.compile(npu_recipe("llama")).path
    tiny.amend(path / "manifest.json", rotary_sections=[2, 3])
    with pytest.raises(ArtifactError, match="rotary_sections"):
        rbln_cli.load(path)


def test_a_budget_sets_the_block_count(stand_in, npu_recipe):
    outcome = rbln_cli.compile(npu_recipe("llama", batch_size=64, memory_budget="28MB", **FLASH))
    assert 64 < outcome.manifest.decoder.kvcache_num_blocks < 128


def test_runtime_options_reach_the_right_graphs(stand_in, npu_recipe, monkeypatch):
    outcome = rbln_cli.compile(
        npu_recipe("gemma3", num_devices=2, timeout=9, device=[0, 1], target="auto")
    )
    rbln_cli.load(outcome, device=[2, 3], device_map={"vision_tower": [1]}, activate_profiler=True)
    found = [(runtime.compiled.context[1].name, runtime.options) for runtime in stand_in.RUNTIMES]
    assert [options["device"] for _, options in found] == [1, [2, 3], [2, 3], [2, 3], 2]
    assert all(options["timeout"] == 9 and options["activate_profiler"] for _, options in found)
    refused = {"compiled for 2 devices": {"device": [0]}, "device 7": {"device": [0, 7]}}
    refused |= {
        "did you mean 'prefill'": {"device_map": {"prefil": [0, 1]}},
        "--threads": {"threads": 2},
    }
    for message, options in refused.items():
        with pytest.raises(RblnError, match=message):
            rbln_cli.load(outcome, **options)
    monkeypatch.setenv("REBEL_STAND_IN_DEVICES", "RBLN-CR03 RBLN-CR03")
    with pytest.raises(RblnError, match="--set npu=RBLN-CR03"):
        rbln_cli.load(outcome)


def test_a_quantized_checkpoint_reaches_the_vendor_as_such(
    stand_in, npu_recipe, npu_checkpoint, here
):
    source = Path(shutil.copytree(npu_checkpoint("llama"), here / "fp8"))
    state = load_file(source / "model.safetensors")
    for name in [name for name in state if name.endswith("_proj.weight")]:
        state[f"{name}_scale"] = scale = state[name].abs().amax(1, keepdim=True) / 448
        state[name] = (state[name] / scale).to(torch.float8_e4m3fn)
    save_file(state, source / "model.safetensors")
    outcome = rbln_cli.compile(npu_recipe(source, quantization={"weights": "fp8"}))
    assert outcome.vendor_config["quantization"]["weights"] == "fp8"
    assert_matches(
        rbln_cli.load(outcome),
        tiny.load_reference(npu_checkpoint("llama")),
        0.4,
        prompt_token_ids=tiny.token_ids(9),
    )


def test_remote_code_and_absent_tokenizers_stay_out(stand_in, npu_recipe, npu_checkpoint, here):
    source = Path(
        shutil.copytree(
            npu_checkpoint("llama"), here / "bare", ignore=shutil.ignore_patterns("tok*", "chat*")
        )
    )
    (source / "custom.py").write_text(f"open({str(here / 'ran')!r}, 'w')")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(
        json.dumps(config | {"auto_map": {"AutoConfig": "custom.Config"}})
    )
    model = rbln_cli.load(npu_recipe(source))
    assert not any("token" in name for name in model.manifest.files) and not (here / "ran").exists()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma3", "idefics3"])
def test_rbln_config_on_cpu_uses_the_vendor_key_names(
    family, stand_in, npu_recipe, npu_checkpoint, here
):
    adapters = (
        {"a": tiny.save_adapter(npu_checkpoint(family), here / "a")} if family == "llama" else {}
    )
    path = npu_recipe(family, adapters=adapters)
    theirs, ours = (
        rbln_cli.compile(path, target=target).vendor_config for target in ("npu", "cpu")
    )

    def names(value, prefix=""):
        if isinstance(value, list):
            return set().union(*(names(item, prefix) for item in value))
        items = value.items() if isinstance(value, dict) else ()
        return {
            name
            for key, inner in items
            for name in {prefix + key} | names(inner, f"{prefix}{key}.")
        }

    assert names(ours) <= names(theirs) and len(names(ours)) > 20
    assert [m["cls_name"] for _, m in vendor.modules(ours)] == [
        m["cls_name"] for _, m in vendor.modules(theirs)
    ]
