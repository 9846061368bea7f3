"""Checkpoints and adapters from the hub."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

import rbln_cli
from rbln_cli.hub.client import Location, download_bar, fetch, list_files
from tests import tiny
from tests.loopback_hub import READ_TOKEN, WRITE_TOKEN, Refusal, contents
from tests.loopback_hub import hub as hub


def test_a_model_and_an_adapter_come_from_the_hub(hub, checkpoint, here, notes):
    commit = hub.commit("org/tiny", contents(checkpoint("llama")))
    hub.commit("org/lora", contents(tiny.save_adapter(checkpoint("llama"), here / "published")))
    (here / "a.yaml").write_text("model: org/tiny\nadapters: {a: org/lora}")
    rbln_cli.compile("a.yaml", dry_run=True)
    assert "model.safetensors" not in hub.downloads()
    assert rbln_cli.compile("a.yaml").summary()["revision"] == commit

    hub.asked.clear()
    model, asked = rbln_cli.load("a.yaml"), {"max_new_tokens": 5, "temperature": 0}
    reply = model.generate("Hi", adapter="a", **asked).text
    assert hub.asked == []
    assert model.generate("Hi", adapter="org/lora", **asked).text == reply
    hub.stop()
    assert rbln_cli.compile("a.yaml", progress=notes).status == "up_to_date"
    assert "out of reach" in notes[0]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("org/gated", ["is gated", "licence at https://huggingface.co/org/gated", "hf auth login"]),
        ("org/absent", ["org/absent", "Check the name"]),
    ],
)
def test_a_refusal_says_what_to_do(name, words, hub, checkpoint, here):
    hub.commit("org/gated", contents(checkpoint("llama")))
    hub.repositories["org/gated"].gated = True
    (here / "a.yaml").write_text(f"model: {name}")
    with pytest.raises(rbln_cli.RecipeError) as caught:
        rbln_cli.compile("a.yaml")
    assert all(word in str(caught.value) for word in words)


FILES = {"config.json": b"{}", "modules.json": b"[]", "2_Dense/config.json": b"{ }"}
ONLINE, OFFLINE = Location("org/name"), Location("org/name", local_files_only=True)


def unknown(folder):
    return [name for name in (*FILES, "absent.json") if folder.may_be_uncached(name)]


def test_a_folder_is_listed_one_level_deep(here):
    for name in ("config.json", "2_Dense/config.json", "a/b/config.json"):
        (here / "m" / name).parent.mkdir(parents=True, exist_ok=True)
        (here / "m" / name).touch()
    folder = fetch(Location(str(here / "m")), list)
    assert (folder.names, unknown(folder)) == (["2_Dense/config.json", "config.json"], [])


def test_a_cache_that_another_client_filled_in_part_says_what_it_cannot_tell(hub):
    hub.commit("org/name", FILES)
    hf_hub_download("org/name", "config.json")
    assert unknown(fetch(OFFLINE, list)) == ["modules.json", "2_Dense/config.json", "absent.json"]
    with pytest.raises(EntryNotFoundError):
        hf_hub_download("org/name", "absent.json")
    assert unknown(fetch(OFFLINE, list)) == ["modules.json", "2_Dense/config.json"]


@pytest.mark.parametrize("client", ["ours", "snapshot_download"])
def test_a_listing_tells_what_the_repository_lacks(client, hub):
    hub.commit("org/name", FILES)
    if client == "ours":
        assert unknown(fetch(ONLINE, lambda names: ["config.json"])) == []
    else:
        snapshot_download("org/name", allow_patterns=["config.json"])
    assert unknown(fetch(OFFLINE, list)) == ["modules.json", "2_Dense/config.json"]


def test_files_come_from_the_recorded_commit_though_the_branch_moves(hub):
    commit = hub.commit("org/name", FILES)

    def push(path):
        if path.endswith("/config.json"):
            hub.commit("org/name", {"modules.json": b"[1]"})

    hub.before = push
    for location in (ONLINE, OFFLINE):
        folder = fetch(location, list)
        assert (folder.commit, contents(folder.path)) == (commit, FILES)
    cached = hf_hub_download("org/name", "modules.json", local_files_only=True)
    assert cached == str(folder.path / "modules.json")


def test_one_listing_serves_several_downloads_and_none_is_repeated(hub):
    commit = hub.commit("org/name", FILES)
    listing = list_files(Location("org/name", force_download=True))
    assert (listing.names, listing.commit) == (sorted(FILES), commit)
    listing.download(["config.json"])
    hub.commit("org/name", {"modules.json": b"[1]"})
    hub.asked.clear()
    assert contents(listing.download(list(FILES)).path) == FILES
    assert all("/resolve/" in path for path in hub.asked)
    assert hub.downloads() == FILES.keys() - {"config.json"}


@pytest.mark.parametrize("kind", ["checkpoint", "forced", "artifact"])
def test_a_token_without_access_to_gated_repositories_is_named(kind, hub):
    def refuse(path):
        if "/resolve/" in path:
            raise Refusal(403, "", "Please enable access to public gated repositories")

    hub.commit("org/name", FILES | {"manifest.json": b"{}"})
    hub.setenv(HF_TOKEN=READ_TOKEN)
    hub.before = refuse
    with pytest.raises(rbln_cli.RblnError, match=r"403.*fine-grained.*settings/tokens") as caught:
        if kind == "artifact":
            rbln_cli.load("hf:org/name")
        else:
            fetch(Location("org/name", force_download=kind == "forced"), list)
    assert "network" not in str(caught.value)


@pytest.mark.slow
def test_a_failing_xet_download_is_one_line_whose_advice_works(hub, checkpoint, rbln, here):
    hub.commit("org/tiny", files := contents(checkpoint("llama")))
    (here / "a.yaml").write_text("model: org/tiny")
    hub.use_xet(refusal=403)
    line = rbln("compile", "a.yaml", status=2).stderr.splitlines()[-1]
    assert line.startswith("error:") and "403 Forbidden" in line and "HF_HUB_DISABLE_XET=1" in line
    hub.setenv(HF_HUB_DISABLE_XET=1)
    assert contents(fetch(Location("org/tiny"), list).path) == files


def test_xet_is_named_when_a_transfer_fails(hub, artifact, rbln):
    hub.commit("org/name", contents(artifact("llama")))
    hub.commit("org/lora", {"adapter_config.json": b"{}", "adapter_model.safetensors": b"x"})
    hub.setenv(HF_TOKEN=WRITE_TOKEN)
    hub.use_xet(refusal=500)
    for command in (
        ["run", artifact("llama"), "-p", "Hi", "--adapter", "org/lora"],
        ["inspect", "hf:org/name"],
        ["push", artifact("llama"), "org/new"],
    ):
        line = rbln(*command, status=2).stderr.splitlines()[-1]
        assert line.startswith("error:") and "HF_HUB_DISABLE_XET=1" in line


@pytest.mark.slow
def test_an_update_that_xet_fails_leaves_the_cached_copy_and_says_why(hub, artifact, rbln):
    commit = hub.commit("org/name", contents(artifact("llama")))
    rbln_cli.load("hf:org/name")
    hub.commit("org/name", contents(artifact("llama", dtype="bfloat16")))
    hub.use_xet(refusal=403)
    said = rbln("inspect", "hf:org/name").stderr
    assert "cached copy" in said and "HF_HUB_DISABLE_XET=1" in said and commit in said


def test_xet_s_two_bars_are_one_task():
    class Tasks(rbln_cli.Progress, list):
        @contextmanager
        def task(self, *arguments):
            self.append(arguments)
            yield self.append

    with (
        download_bar(tasks := Tasks(), "a") as bar,
        XetDownloadProgressReporter(
            reconstruction_desc="", total=100, log_level=0, tqdm_class=bar
        ) as reporter,
    ):
        for received, written in ((40, 0), (104, 30), (104, 100)):
            report = SimpleNamespace(
                total_bytes=100,
                total_bytes_completed=written,
                total_bytes_completion_rate=None,
                total_transfer_bytes_completed=received,
                total_transfer_bytes_completion_rate=None,
            )
            reporter.update_progress(report)
    assert tasks == [("Downloading a", 100, "bytes"), 40, 40, 100, 100]
