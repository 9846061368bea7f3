"""`hf:org/name[@revision]` as a REF, through the real hub client."""

import json
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from huggingface_hub import scan_cache_dir
from typer.testing import CliRunner

import rbln_cli
from rbln_cli import ArtifactError, refs
from rbln_cli.artifact.reader import Artifact
from rbln_cli.cli.main import app
from rbln_cli.hub import pull
from rbln_cli.progress import SILENT
from rbln_cli.targets.npu.run.loader import link_files
from rbln_cli.verify.check import verify
from tests.loopback_hub import READ_TOKEN, contents
from tests.loopback_hub import hub as hub

REPO, REF, WEIGHTS = "org/name", "hf:org/name", "weights.safetensors"


@pytest.fixture
def files(hub, artifact):
    hub.commit(REPO, found := contents(artifact("llama")))
    return found


@pytest.fixture
def newer(artifact):
    return contents(artifact("llama", dtype="bfloat16"))


def find(ref=REF, progress=SILENT):
    return refs.find_artifact(ref, progress=progress)


def spoil(content):
    return content[:-1] + bytes([content[-1] ^ 1])


def test_commands_take_it_and_the_cache_is_the_hubs_own(hub, files, rbln, here):
    hub.commit(REPO, {"demo.mp4": b"not listed"})
    hub.setenv(HF_HUB_CACHE=here / "cache")
    assert "match their hashes" in rbln("inspect", REF, "--check").stderr
    assert hub.downloads() == files.keys()
    flags = ("--prompt-tokens", "4", "--new-tokens", "2", "--repeats", "1", "--json")
    assert json.loads(CliRunner().invoke(app, ["bench", REF, *flags]).stdout)["results"]
    assert verify(rbln_cli.load(REF, threads=1)).ok
    cache = scan_cache_dir(here / "cache")
    assert not cache.warnings and [set(repo.refs) for repo in cache.repos] == [{"main"}]
    copies = [path for path in here.rglob("*") if path.is_file() and not path.is_symlink()]
    assert sum(path.read_bytes() == files[WEIGHTS] for path in copies) == 1


def test_a_local_run_leaves_the_client_unimported(artifact, hub):
    code = "import sys, rbln_cli.cli.main; rbln_cli.load(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, artifact("llama")], text=True)
    assert not {"huggingface_hub", "torch"} & set(loaded.split())


def test_a_warm_start_asks_once_and_hashes_nothing(hub, files, monkeypatch, tmp_path_factory):
    class Tasks(rbln_cli.Progress, list):
        @contextmanager
        def task(self, label, *_):
            self.append(label)
            yield lambda done: None

    snapshot = find(REF, cold := Tasks())
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    hub.asked.clear()
    assert find(REF, warm := Tasks()) == find(f"{REF}@{snapshot.name}", warm) == snapshot
    assert "Hashing" in cold and warm == [] and hub.asked == [f"/api/models/{REPO}"]


def test_revisions_and_one_commit_for_all_files(hub, files, newer):
    repository = hub.repositories[REPO]
    repository.refs["refs/pr/1"] = repository.refs["main"]
    hub.before = lambda path: "/resolve/" in path and hub.commit(REPO, newer)
    assert contents(find()) == files
    hub.before = lambda path: None
    assert contents(find()) == newer
    assert contents(find(f"{REF}@refs/pr/1")) == files
    hub.setenv(HF_HUB_OFFLINE=1)
    assert contents(find()) == newer and contents(find(f"{REF}@refs/pr/1")) == files


def test_the_cache_stands_in_for_the_hub(hub, files, notes, monkeypatch):
    snapshot, released = find(), threading.Event()
    monkeypatch.setattr(pull, "_CACHED_TIMEOUT_SECONDS", 0.05)
    hub.before = lambda path: released.wait(5)
    assert find(REF, notes) == snapshot and len(notes) == 1
    released.set()
    hub.stop()
    assert find(REF, notes) == snapshot and "out of reach" in notes[1]
    with pytest.raises(ArtifactError, match=r"not in the download cache.*check the network"):
        find("hf:org/other")


def test_offline_mode_asks_nothing(hub, files):
    hub.setenv(HF_HUB_OFFLINE=1)
    with pytest.raises(ArtifactError, match=r"not in the download cache.*HF_HUB_OFFLINE"):
        find()
    assert hub.asked == []


def test_a_private_artifact_needs_a_token(hub, files):
    hub.repositories[REPO].private = True
    with pytest.raises(ArtifactError, match=r"check the name.*HF_TOKEN"):
        find()
    hub.setenv(HF_TOKEN=READ_TOKEN)
    assert contents(find()) == files


@pytest.mark.parametrize(
    ("name", "garble", "words"),
    [
        (WEIGHTS, lambda content: content[: len(content) // 2], "download of org/name failed"),
        (WEIGHTS, spoil, "weights.safetensors of hf:org/name arrived with the wrong hash"),
        ("manifest.json", lambda content: content.replace(b"256", b"255"), "wrong hash"),
    ],
    ids=["cut", "wrong", "manifest"],
)
def test_a_broken_download_is_never_used_and_the_next_repairs_it(name, garble, words, hub, files):
    hub.garble[name] = garble
    with pytest.raises(ArtifactError, match=words):
        find()
    hub.garble.clear()
    assert contents(find()) == files


def test_an_update_that_is_cut_off_leaves_the_last_whole_copy(hub, files, newer, notes):
    find()
    hub.commit(REPO, newer)
    hub.garble[WEIGHTS] = lambda content: content[:100]
    assert contents(find(REF, notes)) == files and "cached copy" in notes[-1]
    hub.setenv(HF_HUB_OFFLINE=1)
    assert contents(find()) == files


@pytest.mark.parametrize("name", [WEIGHTS, "manifest.json"])
@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda blob: blob.write_bytes(spoil(blob.read_bytes()))]
)
def test_a_damaged_cached_file_is_fetched_again(name, harm, hub, files):
    snapshot = find()
    harm((snapshot / name).resolve())
    hub.setenv(HF_HUB_OFFLINE=1)
    with pytest.raises(ArtifactError, match="HF_HUB_OFFLINE is set; unset it"):
        find()
    hub.setenv(HF_HUB_OFFLINE=0)
    hub.downloads()
    assert contents(find(f"{REF}@{snapshot.name}")) == files and hub.downloads() == {name}


@pytest.mark.parametrize(
    ("ref", "words"),
    [
        (f"{REF}@v2", "no revision 'v2'"),
        ("hf:org/absent", "check the name"),
        ("hf:org/checkpoint", "is not an artifact.*`model: org/checkpoint` in a recipe"),
        ("hf:org/site", "is not an artifact"),
        ("hf:org/part", f"lacks {WEIGHTS}"),
        ("hf:org/future", "upgrade rbln"),
        *((ref, "write hf:org/name") for ref in ("hf:name", "hf://a/b", "hf:a/b@", "hf:a/b@../c")),
    ],
)
def test_a_bad_ref_says_what_to_do(ref, words, hub, files):
    hub.commit("org/checkpoint", {"config.json": b"{}"})
    hub.commit("org/site", {"manifest.json": b'{"name": "a web app"}'})
    hub.commit("org/part", files | {WEIGHTS: None})
    future = b'{"format_version": 99, "rbln_version": "9", "files": {}}'
    hub.commit("org/future", {"manifest.json": future})
    with pytest.raises(ArtifactError, match=words):
        find(ref)


@pytest.mark.parametrize("place", ["files", "adapters"])
@pytest.mark.parametrize("path", ["../../../outside", "{here}/outside"])
def test_no_path_in_a_manifest_escapes(place, path, hub, files, here):
    manifest, path = json.loads(files["manifest.json"]), path.format(here=here)
    adapter = {"path": path, "scaling_factor": 1, "rank": 1, "target_modules": []}
    manifest[place][path] = {"size_bytes": 0} | (adapter if place == "adapters" else {"sha256": ""})
    hub.commit(REPO, {"manifest.json": json.dumps(manifest).encode(), path: b""})
    with pytest.raises(ArtifactError, match="outside the artifact"):
        find()
    assert hub.downloads() == {"manifest.json"}


def test_links_are_followed_only_for_a_hub_ref(hub, files, here):
    snapshot = find()
    with pytest.raises(ArtifactError, match="symbolic link"):
        rbln_cli.load(str(snapshot))
    (view := here / "view").mkdir()
    link_files(Artifact(snapshot), view)  # what the NPU's loader is given
    assert (view / WEIGHTS).read_bytes() == files[WEIGHTS]


def test_an_existing_path_wins(hub, artifact):
    shutil.copytree(artifact("llama"), REF)
    assert find() == Path(REF) and hub.asked == []
