"""What an earlier release wrote must open, and give what it gave then."""

import json
import shutil
import tarfile
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

import rbln_cli
from rbln_cli.artifact.reader import Artifact
from rbln_cli.graph.operands import OPERANDS
from rbln_cli.targets.cpu import _native
from tests import tiny
from tests.formats import samples


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    """Each version's folder."""
    folders = {version: tmp_path_factory.mktemp("frozen") for version in samples.FAMILIES}
    for version, folder in folders.items():
        with tarfile.open(Path(__file__).with_name(f"format-{version}.tar.xz")) as archive:
            archive.extractall(folder, filter="data")
    return folders


def tolerance(family, isa):
    """The samples were made on avx2. Elsewhere, narrow activations round to other neighbours. So
    they may on any machine where numpy or torch computes a part, as in a pipeline."""
    is_quantized = family in ("idefics3", "gemma4", "llama")
    narrow = (is_quantized and isa != "avx2") or (family, isa) == ("blip2", "avx512bf16")
    return 0.05 if narrow or family == "sd1" else 1e-4


@pytest.mark.parametrize("isa", _native.supported_isas())
@pytest.mark.parametrize(
    ("version", "family"), [(v, family) for v, each in samples.FAMILIES.items() for family in each]
)
def test_an_artifact_gives_what_it_gave(version, family, isa, frozen, monkeypatch):
    monkeypatch.setenv("RBLN_CPU_ISA", isa)
    folder = frozen[version]
    model, expected = rbln_cli.load(folder / family), np.load(folder / f"{family}.npy")
    for name in model.manifest.files:
        model.artifact.check(name)
    error = samples.outputs(model, folder / samples.IMAGE) - expected
    assert np.sqrt(np.mean(error**2)) < tolerance(family, isa) * expected.std()


def test_the_samples_have_every_kind_of_op(frozen):
    artifacts = [
        Artifact(frozen[v] / name) for v, each in samples.FAMILIES.items() for name in each
    ]
    graphs = [g for a in artifacts for by_name in a.all_graphs().values() for g in by_name.values()]
    assert OPERANDS.keys() - {op.kind for graph in graphs for op in graph.ops} == set()


@pytest.mark.parametrize("version", samples.FAMILIES)
def test_a_saved_chat_goes_on_as_it_did(version, frozen):
    folder = frozen[version]
    chat = rbln_cli.load(folder / samples.CHAT[version]).chat()
    chat.load(folder / "chat.json")
    assert chat.settings["system"] == "Sé breve." and len(chat.messages[0].images) == 1
    assert len(chat.messages) == 2 * version  # the second has a call and its result
    assert chat.send("And now?").token_ids == json.loads((folder / "reply.json").read_text())


def test_a_released_artifact_gets_the_fixes_that_need_no_compile(frozen, tmp_path, notes):
    folder = shutil.copytree(frozen[1] / "gemma3", tmp_path / "copy")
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
