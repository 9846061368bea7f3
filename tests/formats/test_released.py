"""What an earlier release wrote must open, and give what it gave then."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import rbln_cli
from rbln_cli.targets.cpu import _native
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
    error = samples.outputs(model, frozen / "picture.png") - expected
    assert np.sqrt(np.mean(error**2)) < tolerance(family, isa) * expected.std()


def test_a_saved_chat_goes_on_as_it_did(frozen):
    chat = rbln_cli.load(frozen / "gemma3").chat()
    chat.load(frozen / "chat.json")
    assert chat.settings["system"] == "Sé breve." and len(chat.messages[0].pictures) == 1
    assert chat.send("And now?").token_ids == json.loads((frozen / "reply.json").read_text())
