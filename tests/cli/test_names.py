"""Starting from a checkpoint's name, and `init`, `list` and `rm`."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import rbln_cli
from benchmarks import published
from rbln_cli import inventory, platform
from rbln_cli.checkpoint.source import Source
from rbln_cli.compiler.suggest import suggest_recipe
from rbln_cli.hub import client
from rbln_cli.progress import SILENT
from rbln_cli.recipe.load import load_recipe
from tests import tiny
from tests.loopback_hub import contents
from tests.loopback_hub import hub as hub


def test_a_hub_id_runs_and_then_needs_no_network(hub, checkpoint, rbln):
    hub.commit("org/Tiny-0.1B", contents(checkpoint("llama")))
    command = ("run", "org/Tiny-0.1B", "-p", "Hi", "--max-new-tokens", 4)
    first = rbln(*command)
    assert first.stderr.count("Settings: target cpu, weights int8") == 1
    hub.asked.clear()
    again = rbln(*command)
    assert again.stdout == first.stdout and "Settings" in again.stderr and hub.asked == []
    Path("mine.yaml").write_text(rbln("init", "org/Tiny-0.1B").stdout)
    assert rbln_cli.compile("mine.yaml", output="artifacts/Tiny-0.1B").status == "up_to_date"

    listed = json.loads(rbln("list", "--json").stdout)
    assert {"mine.yaml", "smolvlm"} <= {recipe["name"] for recipe in listed["recipes"]}
    assert [found["model"] for found in listed["artifacts"]] == ["org/Tiny-0.1B"]
    assert "artifacts/Tiny-0.1B" in rbln("list").stdout
    assert "Removed artifacts/Tiny-0.1B" in rbln("rm", "org/Tiny-0.1B").stdout
    assert [path.name for path in Path("artifacts").iterdir()] == [".rbln"]


def test_a_large_download_is_announced_and_must_fit_its_disk(hub, checkpoint, notes, monkeypatch):
    hub.commit("org/tiny", contents(checkpoint("llama")))
    monkeypatch.setattr(client, "LARGE_BYTES", 1000)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 0))
        with pytest.raises(rbln_cli.RecipeError, match=r"org/tiny is \d+.*set HF_HOME"):
            rbln_cli.compile("org/tiny")
    for _ in range(2):
        rbln_cli.compile("org/tiny", force=True, progress=notes)
    assert sum(note.startswith("Downloading") for note in notes) == 1


@pytest.mark.parametrize("name", ["artifacts/tiny", "here/tiny", "org/tiny.yaml", "tiny", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name, hub):
    Path("here").mkdir()
    with pytest.raises(rbln_cli.RecipeError, match="there is no file"):
        rbln_cli.load(name)
    assert hub.asked == []


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.OTHERS])
def test_every_family_s_folder_gets_settings_that_all_apply(family, checkpoint, here, notes):
    planned = rbln_cli.compile(checkpoint(family), dry_run=True, progress=notes)
    assert planned.recipe.quantization.weights == "int8"
    assert not [note for note in notes if "no effect" in note]


@pytest.mark.parametrize(
    ("gigabytes", "quantization", "context"),
    [(128, {"weights": "int8"}, 32768), (32, {"bits": 6.3}, 32768), (24, {"bits": 4.7}, 32768)],
)
def test_the_settings_follow_the_memory(gigabytes, quantization, context, monkeypatch):
    monkeypatch.setattr(platform, "memory_bytes", lambda: gigabytes << 30)
    monkeypatch.setattr(Source, "count_weights", lambda _: 30_500_000_000)
    text = suggest_recipe(str(published.folder("qwen3-moe").resolve()), None, None, SILENT)
    assert yaml.safe_load(text)["targets"]["cpu"]["quantization"] == quantization
    assert load_recipe(Path("a.yaml"), text=text).max_seq_len == context


def test_rm_removes_nothing_but_artifacts(own_artifact, own_checkpoint, here):
    path, source = own_artifact("llama"), own_checkpoint("llama")
    (here / "folder").mkdir()

    def assert_refused(name, words):
        with pytest.raises(rbln_cli.RblnError, match=words):
            list(inventory.remove([str(path), name], SILENT))
        assert (path / "manifest.json").exists()

    assert_refused(str(source), "has not been compiled")
    for name in ("folder", ".", ".."):
        assert_refused(name, "not an artifact")
    assert_refused("", "empty")
    assert_refused("hf:org/name", "hf cache rm")
    (path / "notes.txt").touch()
    assert_refused(str(path), r"did not write: notes\.txt")
    (path / "notes.txt").unlink()
    (here / "link").symlink_to(path)
    assert list(inventory.remove(["link"], SILENT)) == [("link", 0)] and path.is_dir()
    assert len(list(inventory.remove([str(path), f"./{path.name}/"], SILENT))) == 1
    assert {entry.name for entry in here.iterdir()} - {"artifacts"} == {"folder", "llama"}
