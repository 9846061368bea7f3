"""What an earlier release wrote must open, and give what it gave then."""

import json
import shutil
import tarfile
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

import rbln_cli
from rbln_cli.targets.cpu import _native
from tests import tiny
from tests.formats import samples


@pytest.fixture(
    scope="module",
    params=sorted(Path(__file__).parent.glob("format-*.tar.xz")),
    ids=lambda path: path.name,
)
def frozen(request, tmp_path_factory):
    with tarfile.open(request.param) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("frozen"), filter="data")
    return folder


def tolerance(family, isa):
    """The samples were made on avx2. Elsewhere, narrow activations round to other neighbours."""
    narrow = (family == "idefics3" and isa != "avx2") or (family, isa) == ("blip2", "avx512bf16")
    return 0.05 if narrow else 1e-4


@pytest.mark.parametrize("isa", _native.supported_isas())
@pytest.mark.parametrize("family", samples.RECIPES)
def test_an_artifact_gives_what_it_gave(family, isa, frozen, monkeypatch):
    monkeypatch.setenv("RBLN_CPU_ISA", isa)
    model, expected = rbln_cli.load(frozen / family), np.load(frozen / f"{family}.npy")
    for name in model.manifest.files:
        model.artifact.check(name)
    error = samples.outputs(model, frozen / samples.IMAGE) - expected
    assert np.sqrt(np.mean(error**2)) < tolerance(family, isa) * expected.std()


def test_a_saved_chat_goes_on_as_it_did(frozen):
    chat = rbln_cli.load(frozen / "gemma3").chat()
    chat.load(frozen / "chat.json")
    assert chat.settings["system"] == "Sé breve." and len(chat.messages[0].images) == 1
    assert chat.send("And now?").token_ids == json.loads((frozen / "reply.json").read_text())


def test_a_released_artifact_gets_the_fixes_that_need_no_compile(frozen, tmp_path, notes):
    folder = shutil.copytree(frozen / "gemma3", tmp_path / "copy")
    first = rbln_cli.load(folder).generate("Hi", max_new_tokens=1).token_ids
    tiny.amend(folder / "generation_config.json", eos_token_id=6, top_k=-1)
    tiny.amend(folder / "config.json", suppress_tokens=first, num_beams=2)
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["source"]["files"]["generation_config.json"]  # as if the checkpoint had none
    for name in ("config.json", "generation_config.json"):
        content = (folder / name).read_bytes()
        manifest["files"][name] = {
            "size_bytes": len(content),
            "sha256": sha256(content).hexdigest(),
        }
    tiny.amend(folder / "manifest.json", **manifest)
    model = rbln_cli.load(folder, progress=notes)
    assert model.generate("Hi", max_new_tokens=1).token_ids != first
    assert model.rules.end_ids == (6, 1) and "num_beams 2" in notes[-1]
