"""`rbln push`, through the real hub client."""

import hashlib
import json
from contextlib import contextmanager

import msgspec
import pytest
import yaml
from markdown_it import MarkdownIt

import rbln_cli
from rbln_cli import ArtifactError
from rbln_cli.artifact.manifest import Provenance
from rbln_cli.artifact.reader import Artifact
from rbln_cli.hub.card import write_card
from rbln_cli.tasks import find_task
from rbln_cli.units import format_bytes
from tests import tiny
from tests.loopback_hub import READ_TOKEN, WRITE_TOKEN, Refusal, contents
from tests.loopback_hub import hub as hub

REPO = "org/name"
EARLIER = {"manifest.json": b'{"rbln_version": "0", "files": {}}'}
pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=")  # the hub client's, about httpx


@pytest.fixture(autouse=True)
def logged_in(hub):
    hub.setenv(HF_TOKEN=WRITE_TOKEN)


@pytest.fixture(scope="module")
def adapted(artifact, checkpoint, tmp_path_factory):
    adapter = tiny.save_adapter(checkpoint("llama"), tmp_path_factory.mktemp("adapter"))
    return artifact("llama", adapters={"a": adapter}, generation={"system": "/no_think"})


def amend(folder, name, **changes):
    """Changes an artifact's JSON file, as if it had been compiled so."""
    content = json.dumps(json.loads((folder / name).read_text()) | changes).encode()
    (folder / name).write_bytes(content)
    manifest = json.loads((folder / "manifest.json").read_text())
    entry = {"size_bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    manifest["files"][name] = entry
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_what_is_pushed_runs_elsewhere_and_no_token_is_left(hub, own_artifact, rbln, here):
    folder = own_artifact("llama")
    wanted = {*contents(folder), "README.md", ".gitattributes"}
    (folder / "notes.txt").write_text("not for others")
    hub.setenv(HF_DEBUG=1, HF_HUB_VERBOSITY="debug")
    pushed = rbln("push", folder, REPO, "--private")
    repository = hub.repositories[REPO]
    assert pushed.stdout == f"hf:{REPO}@{repository.refs['main']}\n" and "private" in pushed.stderr
    assert repository.private and len(repository.commits) == 2
    assert hub.files(REPO).keys() == wanted
    assert list(hub.objects.values()) == [(folder / "weights.safetensors").read_bytes()]

    hub.setenv(RBLN_ARTIFACT=pushed.stdout.strip())
    ran = rbln("run", "-p", "Hi", "--max-new-tokens", 5, "--temperature", 0, "--json")
    expected = rbln_cli.load(folder).generate("Hi", max_new_tokens=5, temperature=0)
    assert json.loads(ran.stdout)["token_ids"] == expected.token_ids
    assert f"Using {pushed.stdout.strip()} " in ran.stderr
    assert "authenticated: True" in pushed.stderr and "authenticated: True" in ran.stderr
    assert WRITE_TOKEN not in pushed.stderr + ran.stderr + ran.stdout
    written = [*contents(here).values(), *hub.files(REPO).values()]
    assert not any(WRITE_TOKEN.encode() in content for content in written)


def test_a_recipe_is_compiled_and_a_second_push_changes_nothing(hub, recipe, rbln):
    first = rbln_cli.push(path := recipe("llama"), REPO)
    again = rbln("push", path, REPO, "--json")
    assert first.status == "pushed" and not first.private
    assert json.loads(again.stdout) == vars(first) | {"status": "up_to_date"}
    assert len(again.stderr.splitlines()) == 2  # what it used, and the outcome: no bars


def test_progress_counts_every_byte(hub, adapted):
    class Watcher(rbln_cli.Progress, dict):
        @contextmanager
        def task(self, label, total=None, unit=""):
            self[label] = total, (seen := [])
            yield seen.append

    rbln_cli.push(adapted, REPO, progress=(watcher := Watcher()))
    total, seen = watcher["Uploading"]
    assert min(seen) < total / 2 and max(seen) == total


def test_local_paths_stay_here(hub, adapted, tmp_path_factory):
    root = str(tmp_path_factory.getbasetemp()).encode()
    before = contents(adapted)
    assert root in before["manifest.json"]
    model = rbln_cli.load(rbln_cli.push(adapted, REPO).ref)
    assert [name for name, content in hub.files(REPO).items() if root in content] == []
    assert contents(adapted) == before and model.defaults["system"] == "/no_think"
    asked = {"adapter": "a", "max_new_tokens": 5, "temperature": 0}
    assert model.generate("Hi", **asked).text == rbln_cli.load(adapted).generate("Hi", **asked).text


def test_a_folder_that_optimum_rbln_made_is_not_pushed(hub, tmp_path):
    (tmp_path / "rbln_config.json").write_text('{"optimum_rbln_version": "0.12.0"}')
    with pytest.raises(rbln_cli.ArtifactError, match="is not an artifact: it has no manifest"):
        rbln_cli.push(tmp_path, REPO)


def test_paths_in_configs_stay_here_too(hub, own_artifact):
    folder, entry = own_artifact("llama"), {"lora_name": "a", "lora_path": "/home/me/adapters/a"}
    amend(folder, "rbln_config.json", lora_config={"adapters": [entry]})
    amend(folder, "config.json", _name_or_path="/home/me/model", limit=float("inf"))
    pushed = rbln_cli.load(rbln_cli.push(folder, REPO).ref).artifact
    assert pushed.json("rbln_config.json")["lora_config"]["adapters"] == [
        {"lora_name": "a", "lora_path": "adapters/a"}
    ]
    assert not any(b"/home/me" in content for content in hub.files(REPO).values())


def test_a_later_push_removes_only_what_an_earlier_one_wrote(hub, adapted, artifact, notes):
    rbln_cli.push(adapted, REPO)
    assert b"Adapters" in hub.files(REPO)["README.md"]
    hub.commit(REPO, {"LICENSE": b"Mine", "demo.png": b"Also mine"})
    rbln_cli.push(artifact("llama"), REPO)
    others = hub.files(REPO).keys() - contents(artifact("llama")).keys()
    assert others == {".gitattributes", "README.md", "LICENSE", "demo.png"}
    card = hub.files(REPO)["README.md"]
    assert b"Adapters" not in card

    hub.commit(REPO, {"README.md": (edited := card.replace(b"Run it", b"Try it"))})
    assert rbln_cli.push(adapted, REPO, progress=notes).status == "pushed"
    assert hub.files(REPO)["README.md"] == edited and "Keeping the README.md" in notes[-1]


@pytest.mark.parametrize(
    ("held", "private", "words"),
    [
        ({"config.json": b"{}", "model.safetensors": b"1"}, False, "is not an artifact"),
        ({"manifest.json": b'{"files": {"app.js": 1}}', "app.js": b""}, False, "not an artifact"),
        (EARLIER | {"config.json": b"{}"}, False, "would replace: config.json"),
        (EARLIER | {"model.safetensors": b"1"}, False, "holds model.safetensors"),
        ({}, True, "is public"),
    ],
)
def test_a_repository_is_left_alone(held, private, words, hub, artifact):
    commit = hub.commit(REPO, held)
    with pytest.raises(ArtifactError, match=words):
        rbln_cli.push(artifact("llama"), REPO, private=private)
    assert hub.repositories[REPO].refs["main"] == commit and not hub.objects and not hub.parts


def test_a_commit_made_meanwhile_is_not_overwritten(hub, artifact):
    hub.before = lambda path: "/commit/" in path and hub.commit(REPO, {"config.json": b"theirs"})
    with pytest.raises(ArtifactError, match="changed the repository meanwhile"):
        rbln_cli.push(artifact("llama"), REPO)
    assert hub.files(REPO)["config.json"] == b"theirs"


def test_a_broken_upload_commits_nothing(hub, artifact):
    def fail(path):
        if path.startswith("/lfs/"):
            raise Refusal(503, "", f"No storage at {hub.url}{path}?signature=secret")

    hub.before = fail
    with pytest.raises(ArtifactError, match=r"upload of org/name failed.*try again") as caught:
        rbln_cli.push(artifact("llama"), REPO)
    assert "secret" not in str(caught.value) and list(hub.files(REPO)) == [".gitattributes"]


@pytest.mark.parametrize(
    ("settings", "repo", "words"),
    [
        ({"HF_TOKEN": ""}, REPO, "needs a token.*hf auth login"),
        ({"HF_TOKEN": READ_TOKEN}, REPO, "read-only"),
        ({"HF_TOKEN": "hf_expired"}, REPO, "not valid"),
        ({"HF_TOKEN": "hf_mis\vpasted"}, REPO, "failed"),
        ({"HF_HUB_OFFLINE": 1}, REPO, "HF_HUB_OFFLINE"),
        ({}, "name", "as org/name"),
        ({}, "org/name@main", "as org/name"),
    ],
)
def test_a_refusal_says_why_and_quotes_no_token(settings, repo, words, hub, artifact):
    hub.setenv(**settings)
    with pytest.raises(ArtifactError, match=words) as caught:
        rbln_cli.push(artifact("llama"), repo)
    assert "hf_" not in str(caught.value) and not hub.repositories


def test_damage_or_a_token_stops_a_push_before_it_starts(hub, own_artifact):
    folder = own_artifact("llama")
    for token in ("the-token-of-a-private-mirror", READ_TOKEN):
        hub.setenv(HF_TOKEN="the-token-of-a-private-mirror")
        amend(folder, "tokenizer_config.json", token=token)
        with pytest.raises(ArtifactError, match=r"tokenizer_config\.json holds a hub token"):
            rbln_cli.push(folder, REPO)
    weights = folder / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(ArtifactError, match=r"weights\.safetensors is damaged"):
        rbln_cli.push(folder, REPO)
    assert hub.asked == []


def test_the_card_gives_the_facts_and_keeps_text_as_text(adapted):
    manifest = Artifact(adapted).manifest
    odd = "a: b\n---\n`` <img src=x> [link](x) *bold*"
    changes = {"target": odd, "adapters": {"_a_": manifest.adapters["a"]}}
    manifest = msgspec.structs.replace(manifest, source=Provenance(model="org/base"), **changes)
    _, header, body = (
        "\n" + write_card(manifest, find_task("chat").card, REPO, 3 << 20).decode()
    ).split("\n---\n")
    assert yaml.safe_load(header) == {
        "library_name": "rbln",
        "pipeline_tag": "text-generation",
        "tags": ["rbln", odd],
        "base_model": "org/base",
    }
    page = MarkdownIt().render(body)
    assert not any(tag in page for tag in ("<img", "<a ", "<em>", "<hr"))
    for fact in (
        "org/base",
        ">chat<",
        ">float32<",
        format_bytes(3 << 20),
        ">_a_<",
        f"rbln run hf:{REPO} -p",
    ):
        assert fact in page
