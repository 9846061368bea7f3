import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import rbln_cli
from rbln_cli import ArtifactError, RblnError, RecipeError, platform, refs
from rbln_cli.compiler import pipeline
from tests import tiny
from tests.oracle import answer


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def test_the_same_inputs_give_the_same_bytes_and_only_data(recipe, here):
    path = recipe("gemma3", quantization={"weights": "int8"})
    first, second = (contents(rbln_cli.compile(path, output=name).path) for name in ("a", "b"))
    assert first == second
    assert {name.suffix for name in first} == {".json", ".safetensors", ".jinja"}


def test_an_artifact_is_up_to_date_until_a_source_file_changes(own_checkpoint, recipe):
    source = own_checkpoint("gemma3")
    path = recipe(source)
    assert [rbln_cli.compile(path).status for _ in range(2)] == ["compiled", "up_to_date"]
    for file in sorted(source.iterdir()):
        data, before = file.read_bytes(), file.stat()
        file.write_bytes(data[:-4] + bytes(4) if file.suffix == ".safetensors" else data + b" ")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert rbln_cli.compile(path).status == "compiled", file
    (source / "added_tokens.json").write_text("{}")
    assert rbln_cli.compile(path).status == "compiled"
    path.write_text(path.read_text() + "\n# a comment")
    assert rbln_cli.compile(path).status == "up_to_date"
    assert rbln_cli.compile(path, force=True).status == "compiled"
    assert rbln_cli.compile(path, overrides={"generation.seed": 1}).status == "compiled"


def test_a_damaged_artifact_is_neither_up_to_date_nor_reused(recipe):
    path = recipe("llama")
    weights = rbln_cli.compile(path).path / "weights.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-4] + b"oops")
    assert rbln_cli.compile(path).status == "compiled" and weights.read_bytes() == whole


def test_loading_a_recipe_compiles_it_when_stale_and_survives_a_lost_checkpoint(
    own_checkpoint, recipe, notes
):
    source = own_checkpoint("llama")
    path = recipe(source)
    expected = rbln_cli.load(path).generate("Hi", max_new_tokens=4)
    path.write_text(path.read_text().replace("256", "128"))
    assert rbln_cli.load(path).manifest.decoder.max_seq_len == 128
    shutil.rmtree(source)
    assert answer(rbln_cli.load(path, progress=notes).generate("Hi", max_new_tokens=4)) == answer(
        expected
    )
    assert "as it was compiled" in notes[0]


def test_files_of_one_name_in_two_folders_are_hashed_apart(own_checkpoint, recipe, notes):
    source = own_checkpoint("bert")
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    steps = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(kinds.items())
    ]
    (source / "modules.json").write_text(json.dumps(steps))
    (source / "1_Pooling").mkdir()
    path = recipe(source)
    for mode in ("mean", "cls"):
        (source / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": mode}))
        assert rbln_cli.load(path, progress=notes).manifest.embedding.pooling == mode
    assert any("again, because 1_Pooling/config.json changed" in note for note in notes)


def test_packed_weights_are_kept_only_when_they_would_be_the_same(recipe, notes):
    path = recipe("clip_vision", interpolate_pos_encoding=True, image_size=[32, 20])
    rbln_cli.compile(path)
    rbln_cli.compile(path, overrides={"normalize": True}, progress=notes)
    assert "Keeping the packed vision weights" in notes
    # The position table has as many rows as before, and other values.
    transposed = {"image_size": [20, 32]}
    found = contents(rbln_cli.compile(path, overrides=transposed).path)
    assert found == contents(rbln_cli.compile(path, overrides=transposed, force=True).path)


def test_a_checkpoint_saved_over_during_a_compile_is_refused(own_checkpoint, recipe, monkeypatch):
    source, plan = own_checkpoint("llama"), pipeline._plan

    def save_over(*arguments):
        planned, config = plan(*arguments), source / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.1}))
        return planned

    monkeypatch.setattr(pipeline, "_plan", save_over)
    with pytest.raises(RecipeError, match=r"during the compile, config\.json changed"):
        rbln_cli.compile(recipe(source))


def test_a_new_adapter_is_not_ignored_when_the_checkpoint_is_gone(own_checkpoint, recipe, here):
    source = own_checkpoint("llama")
    path = recipe(source, adapters={"a": tiny.save_adapter(source, here / "a")})
    rbln_cli.compile(path)
    tiny.save_adapter(source, here / "a", seed=2)
    shutil.rmtree(source)
    with pytest.raises(RecipeError, match="does not exist"):
        rbln_cli.load(path)


def test_a_recipe_says_which_key_differs_before_it_compiles_again(recipe, notes):
    path = recipe("llama", quantization={"weights": "int8"})
    rbln_cli.compile(path, overrides={"quantization.weights": "fp16"})
    change = 'quantization.weights is "int8" in the recipe and "fp16" in the artifact'
    refs.find_artifact(path, progress=notes)
    assert notes.pop().endswith(f"would compile it: {change}")

    def compile(ref):
        assert notes == [f"Compiling {path} again, because {change}"]
        rbln_cli.compile(ref)

    model = refs.open_artifact(path, compile, notes)
    assert model.manifest.modules["decoder"].format == "int8"


@pytest.fixture
def same_output(checkpoint, here):
    """Two recipes whose output is artifacts/model, with the architecture of each."""
    for folder, family in (("x", "llama"), ("y", "qwen3")):
        Path(folder).mkdir()
        Path(folder, "model.yaml").write_text(f"model: {checkpoint(family)}\ntarget: cpu")
    return {"x/model.yaml": "LlamaForCausalLM", "y/model.yaml": "Qwen3ForCausalLM"}


def test_a_recipe_gets_its_own_model_when_another_shares_its_output(same_output):
    ours, other = same_output
    competitors = [other]

    def overtaken(ref):
        for one in (ref, *competitors):
            rbln_cli.compile(one)
        competitors.clear()

    found = refs.open_artifact(ours, overtaken)
    outcome = rbln_cli.compile(ours)
    rbln_cli.compile(other)
    assert found.manifest.architecture == same_output[ours]
    with pytest.raises(ArtifactError, match="has not been compiled, and artifacts/model holds"):
        refs.find_artifact(ours)
    assert rbln_cli.load(outcome).manifest.architecture == same_output[ours]


@pytest.mark.slow
def test_racing_recipes_with_one_output_each_get_their_own_model(same_output):
    code = "import rbln_cli, sys\nfor _ in range(25):\n"
    code += "    assert rbln_cli.load(sys.argv[1], threads=1).manifest.architecture == sys.argv[2]"
    racers = [subprocess.Popen([sys.executable, "-c", code, *pair]) for pair in same_output.items()]
    assert [racer.wait() for racer in racers] == [0, 0]


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: rbln_cli.compile({"model": "a/b"}), "recipe"),
        (lambda: rbln_cli.compile(None), "recipe"),
        (lambda: rbln_cli.compile(b"a.yaml"), "recipe"),
        (lambda: rbln_cli.compile("a.yaml", output=1), "output"),
        (lambda: rbln_cli.compile("a.yaml", target=["cpu"]), "target"),
        (lambda: rbln_cli.compile("a.yaml", overrides="batch_size=2"), "overrides"),
        (lambda: rbln_cli.compile("a.yaml", overrides=[("batch_size", 2)]), "overrides"),
        (lambda: rbln_cli.compile("a.yaml", progress=True), "progress"),
        (lambda: rbln_cli.load({}), "ref"),
        (lambda: rbln_cli.load("a", threads="2"), "threads"),
        (lambda: rbln_cli.load("a", device=0.5), "device"),
        (lambda: rbln_cli.load("a", device_map=[0]), "device_map"),
        (lambda: rbln_cli.push("a", None), "repo"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(call, name):
    with pytest.raises(RblnError, match=f"^{name} must be"):
        call()


def test_a_dry_run_reads_no_weights_and_writes_nothing(own_checkpoint, recipe, artifact, here):
    source = own_checkpoint("gemma3")
    (source / "model.safetensors").write_bytes(b"not weights")
    outcome = rbln_cli.compile(recipe(source), output="out", dry_run=True)
    assert list(here.iterdir()) == [source]
    assert outcome.manifest.modules == rbln_cli.load(artifact("gemma3")).manifest.modules


def test_an_output_that_is_not_ours_is_left_alone(own_checkpoint, recipe, here):
    source = own_checkpoint("llama")
    (here / "site").mkdir()
    (here / "site/manifest.json").write_text('{"files": ["manifest.json"]}')
    (rbln_cli.compile(recipe(source), output="built").path / "notes.txt").write_text("mine")
    before = contents(here)
    for output, cause in [
        (source, "not an artifact"),
        ("site", "not an artifact"),
        ("built", "notes.txt"),
        ("built/notes.txt", "is a file"),
        (".", "current directory"),
    ]:
        with pytest.raises(ArtifactError, match=cause):
            rbln_cli.compile(recipe(source), output=output, force=True)
    assert contents(here) == before


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_full_disk_at_any_sync_leaves_a_whole_artifact(can_exchange, recipe, here, monkeypatch):
    path, real = recipe("llama", output=here / "out/a"), os.fsync
    old = contents(rbln_cli.compile(path).path)
    if not can_exchange:
        monkeypatch.setattr(platform, "swap_folders", lambda *_: False)
    for allowed in range(len(old)):
        left = iter(range(allowed))

        def fsync(descriptor, left=left):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            real(descriptor)

        monkeypatch.setattr(os, "fsync", fsync)
        with pytest.raises(ArtifactError, match="No space left"):
            rbln_cli.compile(path, overrides={"batch_size": 2})
        assert contents(here / "out/a") == old and os.listdir(here / "out") == ["a"]
    monkeypatch.setattr(os, "fsync", real)
    assert rbln_cli.load(rbln_cli.compile(path, overrides={"batch_size": 2})).runner.batch_size == 2


def test_a_stop_between_two_renames_is_recovered(own_artifact, here):
    own_artifact("llama").rename(".a.rbln-old")
    (here / ".a.rbln-new").mkdir()
    assert rbln_cli.load("a").generate("Hi", max_new_tokens=1).token_ids
    assert not list(here.glob(".a.*"))


@pytest.mark.slow
def test_compiles_at_once_give_one_whole_artifact_and_an_open_chat_goes_on(recipe, rbln, here):
    path = recipe("llama", output=here / "out/a")
    model = rbln_cli.load(path)
    expected = answer(rbln_cli.load(path).generate("Hi", max_new_tokens=5))
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda dtype: rbln("compile", path, "--set", f"dtype={dtype}"),
                ["float16", "bfloat16"],
            )
        )
    assert "match their hashes" in rbln("inspect", "out/a", "--check").stderr
    assert os.listdir("out") == ["a"] and answer(model.generate("Hi", max_new_tokens=5)) == expected


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"max_seq_len": 513}, "513 is past the model's 512"),
        ({"batch_size": 2, "decoder_batch_sizes": [4]}, "above batch_size 2"),
        ({"use_inputs_embeds": False}, "images enter as embeddings"),
        ({"phases": ["prefill"]}, r"\[prefill, image_prefill, decode\]"),
        ({"logits_to_keep": 2}, "logits_to_keep"),
        ({"quantization": {"weights": "fp8"}}, "npu only"),
        ({"image": {"do_pan_scan": True}}, "did you mean 'do_pan_and_scan'"),
        ({"image": {"size": {"height": 9, "width": 9}}}, "24 by 24"),
    ],
)
def test_an_impossible_setting_is_refused(keys, cause, recipe):
    with pytest.raises(RecipeError, match=cause):
        rbln_cli.compile(recipe("gemma3", **keys), dry_run=True)


def test_keys_without_effect_are_accepted_and_named(recipe, notes):
    rbln_cli.compile(
        recipe("llama", attn_impl="flash_attn", tensor_parallel_size=4),
        dry_run=True,
        progress=notes,
    )
    assert [note.split()[0] for note in notes if "no effect" in note] == [
        "num_devices",
        "attn_impl",
    ]


def test_rbln_config_has_the_vendor_s_names_and_nesting(artifact):
    folder = artifact("gemma3", batch_size=4, decoder_batch_sizes=[1, 2])
    config = json.loads((folder / "rbln_config.json").read_text())
    assert config["cls_name"] == "RBLNGemma3ForConditionalGenerationConfig"
    for name in ("vision_tower", "language_model"):
        assert config[name] == json.loads((folder / name / "rbln_config.json").read_text())
    expected = {
        "decoder_batch_sizes": [4, 2, 1],
        "cache_impl": "hybrid",
        "sliding_window_layers": [0, 2],
    }
    expected |= {"phases": ["prefill", "image_prefill", "decode"], "image_prefill_chunk_size": 9}
    assert expected.items() <= config["language_model"].items()


def test_a_layer_is_fused_into_nine_ops(recipe):
    graph = rbln_cli.compile(recipe("llama3"), dry_run=True).graphs["decoder"]["prefill"]
    kinds = "rms_norm linear rotary rotary paged_attention linear rms_norm linear linear"
    assert [op.kind for op in graph.ops[2:11]] == kinds.split()


def test_an_earlier_release_s_artifact_runs_where_it_cannot_be_compiled_again(
    own_checkpoint, recipe, notes
):
    path = recipe(folder := own_checkpoint("llama"))
    manifest = rbln_cli.compile(path).path / "manifest.json"
    tiny.amend(manifest, rbln_version="0.1.0")
    moved = folder.rename(folder.with_name("elsewhere"))
    assert rbln_cli.load(path, progress=notes).manifest.rbln_version == "0.1.0"
    assert "using it as it was compiled" in notes[0]
    moved.rename(folder)
    assert rbln_cli.load(path).manifest.rbln_version == rbln_cli.__version__


def test_a_size_past_the_format_s_limit_leaves_the_old_artifact(recipe, tmp_path):
    old = rbln_cli.compile(recipe("bart", output=tmp_path / "a", max_seq_len=None)).manifest
    huge = {"max_seq_len": None, "batch_size": 60_000, "generation": {"num_beams": 64}}
    with pytest.raises(rbln_cli.RblnError, match="would pass a limit"):
        rbln_cli.compile(recipe("bart", output=tmp_path / "a", **huge))
    assert rbln_cli.load(tmp_path / "a").manifest == old
