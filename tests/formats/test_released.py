"""What an earlier release wrote must open, and give what it gave then."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import rbln_cli
from rbln_cli.artifact.manifest import FORMAT_VERSION
from tests.formats import samples


@pytest.fixture(scope="module", params=range(1, FORMAT_VERSION + 1))
def frozen(request, tmp_path_factory):
    with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.xz")) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("frozen"), filter="data")
    return folder


@pytest.mark.parametrize("family", samples.RECIPES)
def test_an_artifact_gives_what_it_gave(family, frozen):
    """Narrow formats round differently on each instruction set; a misread layout is off by 100%."""
    model, expected = rbln_cli.load(frozen / family), np.load(frozen / f"{family}.npy")
    for name in model.manifest.files:
        model.artifact.check(name)
    error = samples.outputs(model, frozen / "picture.png") - expected
    assert np.sqrt(np.mean(error**2)) < (1e-4 if family == "gemma3" else 0.05) * expected.std()


def test_a_saved_chat_goes_on_as_it_did(frozen):
    chat = rbln_cli.load(frozen / "gemma3").chat()
    chat.load(frozen / "chat.json")
    assert chat.settings["system"] == "Sé breve." and len(chat.messages[0].pictures) == 1
    assert chat.send("And now?").token_ids == json.loads((frozen / "reply.json").read_text())
