"""Whatever stops a compile, its output is the old artifact or the new one, whole."""

import errno
import io
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import rbln_cli
from rbln_cli import ArtifactError, RblnError, platform
from rbln_cli.artifact import state
from rbln_cli.artifact.reader import Artifact
from rbln_cli.compiler import pipeline
from rbln_cli.verify.check import verify
from tests.loopback_hub import contents
from tests.loopback_hub import hub as hub

pytestmark = pytest.mark.slow
HARMLESS = {"fspath", "_path_normpath", "_path_splitroot_ex", "getpid", "close", "fileno", "tell"}
STRIDE = int(os.environ.get("RBLN_FAULT_STRIDE", 7))  # `make test-faults` fails every call
NEW = {"overrides": {"batch_size": 2}}


@contextmanager
def before_each_call(act):
    """Every call into the file system, wherever it is made. If `act` raises, the call does."""

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ not in HARMLESS:
            owner = getattr(function, "__self__", None)
            if isinstance(owner, io.BufferedWriter | io.BufferedReader | io.TextIOWrapper) or (
                getattr(owner, "__name__", "") in ("posix", "io", "_io", "fcntl")
            ):
                act()

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.fixture(params=["exchange", "two renames"])
def rebuild(request, recipe, here, monkeypatch):
    """Gives a recipe whose output is `out/a`, and the contents before and after `NEW`."""
    path, plan, plans = recipe("llama", output=here / "out/a"), pipeline._plan, []

    def plan_once(*arguments):
        if not plans:
            plans.append(plan(*arguments))
        return plans[0]

    old = contents(rbln_cli.compile(path).path)
    shutil.copytree("out/a", "old")
    monkeypatch.setattr(pipeline, "_plan", plan_once)
    monkeypatch.setattr(os, "fsync", os.fstat)  # as much a call that can fail, and quicker
    if request.param == "two renames":
        monkeypatch.setattr(platform, "swap_folders", lambda *_: False)
    new = contents(rbln_cli.compile(path, output="new", **NEW).path)
    state.settle()
    return path, old, new


def test_killed_at_any_call(rebuild, here):
    """A kill leaves the disk as it is at that moment."""
    (path, old, new), moments = rebuild, []

    def copy():
        if (now := contents(here / "out")) not in moments[-1:]:
            moments.append(now)
            shutil.copytree("out", f"moment{len(moments)}")

    with before_each_call(copy):
        rbln_cli.compile(path, **NEW)
    found = []
    for folder in (Path(f"moment{n + 1}") for n in range(len(moments))):
        found.append(contents(Artifact(folder / "a").path))
        rbln_cli.compile(path, output=folder / "a", **NEW)
        assert contents(folder / "a") == new and os.listdir(folder) == ["a"]
    assert len(found) > 10 and found == [old] * found.count(old) + [new] * found.count(new)


def test_failing_at_any_call(rebuild, here):
    path, old, new = rebuild
    for allowed in range(0, 100_000, STRIDE):
        calls = iter(range(allowed))

        def fail(calls=calls):
            nonlocal failed
            if failed := next(calls, None) is None:
                raise OSError(errno.EIO, os.strerror(errno.EIO))

        failed = False
        try:
            with before_each_call(fail):
                rbln_cli.compile(path, **NEW)
        except (RblnError, OSError):
            assert contents(Artifact(here / "out/a").path) in (old, new)
        else:
            assert contents(here / "out/a") == new
        if not failed:
            break
        if contents(here / "out/a") == new:
            rbln_cli.compile(path, **NEW)
            assert os.listdir("out") == ["a"]
            shutil.rmtree("out/a")
            shutil.copytree("old", "out/a")
    assert allowed > 100 and os.listdir("out") == ["a"]


@pytest.mark.isolated
def test_a_full_or_read_only_disk(recipe, rbln, here):
    def mount(*options):
        subprocess.run(["mount", "-t", "tmpfs", "-o", ",".join(options), "none", disk], check=True)

    (disk := here / "disk").mkdir()
    mount("size=1m")
    try:
        path = recipe("llama", output=disk / "a")
        old = contents(rbln_cli.compile(path).path)
        for spare in (0, 8 << 10, len(old["weights.safetensors"]) + (8 << 10)):
            (disk / "filler").unlink(missing_ok=True)
            (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - spare))
            with pytest.raises(ArtifactError, match="free some space"):
                rbln_cli.compile(path, force=True)
            assert contents(disk / "a") == old and sorted(os.listdir(disk)) == ["a", "filler"]
        mount("remount", "ro")
        assert "Read-only" in rbln("compile", path, "--force", status=2).stderr
        assert "up to date" in rbln("compile", path).stdout
        assert rbln("run", path, "-p", "Hi", "--max-new-tokens", 2, cwd=disk).stdout
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_broken_download_leaves_the_old_artifact(hub, checkpoint, here):
    files = contents(checkpoint("llama"))
    hub.commit("org/tiny", files)
    (here / "a.yaml").write_text("model: org/tiny")
    old, weights = contents(rbln_cli.compile("a.yaml").path), files["model.safetensors"]
    hub.commit("org/tiny", {"model.safetensors": weights[:-4] + bytes(4)})
    for damage in (lambda sent: sent[:5000], lambda sent: sent[:5000] + bytes(len(sent) - 5000)):
        hub.garble["model.safetensors"] = damage
        with pytest.raises(RblnError, match="download") as caught:
            rbln_cli.compile("a.yaml")
        assert contents(here / "artifacts/a") == old
    hub.garble.clear()
    Path(str(caught.value).split(": ")[1].split(" does not")[0]).unlink()
    assert contents(rbln_cli.compile("a.yaml").path) != old


def test_too_little_disk_space_is_reported_before_any_work(recipe, load, here, monkeypatch):
    model, usage = load("llama"), shutil.disk_usage(here)
    monkeypatch.setattr(pipeline, "Staging", None)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(ArtifactError, match=r"needs .* has 1000 B"):
        rbln_cli.compile(recipe("llama"))
    monkeypatch.setattr(platform, "memory_bytes", lambda: 50 << 20)
    with pytest.raises(RblnError, match="the model needs"):
        load("llama")
    with pytest.raises(RblnError, match="--reference-dtype"):
        verify(model)
