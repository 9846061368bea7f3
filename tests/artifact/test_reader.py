import hashlib
import json

import pytest

import rbln_cli
from rbln_cli import ArtifactError


def edit(folder, name, change):
    """Changes a JSON file, and makes the manifest agree."""
    content = json.loads((folder / name).read_text())
    change(content)
    (folder / name).write_bytes(data := json.dumps(content).encode())
    if name != "manifest.json":
        entry = {"size_bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        edit(folder, "manifest.json", lambda manifest: manifest["files"].update({name: entry}))


def test_each_truncated_or_missing_file_is_named(own_artifact):
    folder = own_artifact("gemma3")
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        whole = path.read_bytes()
        for damage in (lambda: path.write_bytes(whole[:-9]), path.unlink):  # noqa: B023
            damage()
            with pytest.raises(ArtifactError, match=path.name):
                rbln_cli.load(folder)
        path.write_bytes(whole)
    assert rbln_cli.load(folder).generate("Hi", max_new_tokens=1).token_ids


@pytest.mark.parametrize(
    ("family", "version"),
    [
        *[(family, 1) for family in ("llama", "smollm3", "smolvlm", "bart")],
        *[(family, 2) for family in ("llama_yarn", "phi3", "granite", "mixtral", "qwen2_5_vl")],
    ],
)
def test_format_2_is_written_only_where_the_first_release_would_go_wrong(family, version, load):
    assert load(family).manifest.format_version == version


def test_a_newer_format_names_both_versions(own_artifact):
    folder = own_artifact("llama")
    newer = {"format_version": 7, "decoder": "new", "caches": []}
    edit(folder, "manifest.json", lambda manifest: manifest.update(newer))
    with pytest.raises(ArtifactError, match=r"version 7.*version 2"):
        rbln_cli.load(folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda graph: graph["ops"][3].update(out=10_000),
        lambda graph: graph["ops"][3]["tensors"].update(weight="norm.weight"),
        lambda graph: graph["ops"][3]["tensors"].update(weight="absent"),
        lambda graph: graph["ops"][6]["attributes"].update(head_dim=7),
        lambda graph: graph["ops"][6]["attributes"].update(window=3),
        lambda graph: graph["values"][8].__setitem__(0, 1 << 40),
        lambda graph: graph["values"][8].append("transposed"),
        lambda graph: graph["inputs"].pop("input_ids"),
    ],
)
def test_a_damaged_graph_is_an_error(change, own_artifact):
    folder = own_artifact("llama")
    edit(folder, "prefill.json", change)
    with pytest.raises(ArtifactError, match=r"prefill\.json is damaged"):
        rbln_cli.load(folder)


def test_a_path_cannot_leave_the_artifact(own_artifact, tmp_path):
    folder = own_artifact("llama")
    (folder / "config.json").rename(tmp_path / "config.json")
    (folder / "config.json").symlink_to(tmp_path / "config.json")
    with pytest.raises(ArtifactError, match="symbolic link"):
        rbln_cli.load(folder)
    edit(
        folder,
        "manifest.json",
        lambda m: m["files"].update({"../config.json": m["files"].pop("config.json")}),
    )
    with pytest.raises(ArtifactError, match="outside the artifact"):
        rbln_cli.load(folder)
