"""Against release 0.1.0 itself, which `make test-released` builds."""

import json
import os
import subprocess

import numpy as np
import pytest

import rbln_cli
from tests import tiny

PYTHON = os.environ.get("RBLN_TEST_RELEASE")
pytestmark = pytest.mark.skipif(not PYTHON, reason="make test-released runs it")

TEXT, SEEN, BRIEF = "The cat sat on the mat.", ("--image", "a.png"), ("--max-new-tokens", 8)
# A family for each of its tasks, with the flags of a run.
RUNS = {
    "gemma3": ("-p", TEXT, *SEEN, *BRIEF, "--logprobs", 3, "--adapter", "a"),
    "bert": ("--text", TEXT),
    "bert_masked": ("--text", "The [MASK] sat."),
    "bert_answering": ("-p", "Who sat?", "--context", TEXT),
    "clip": ("--text", TEXT, "--text", "A dog", *SEEN),
    "colpali": ("--text", TEXT, *SEEN),
    "bart": ("-p", TEXT, *BRIEF),
    "depth_anything": (*SEEN, "-o", "depth.npy"),
}
CHAT = """
import json, sys, rbln_cli
assert rbln_cli.__version__ == "0.1.0"
model = rbln_cli.load(sys.argv[1])
chat = model.chat(system="Sé breve.", max_new_tokens=6, temperature=0.8, seed=1)
chat.send("What is this?", images=["a.png"])
chat.save("chat.json")
print(json.dumps(chat.send("And now?").token_ids))
"""


def old(*arguments, status=0):
    done = subprocess.run([PYTHON, *map(str, arguments)], input="", capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stderr if status else done.stdout


def old_artifact(recipe):
    return json.loads(old("-m", "rbln_cli", "compile", recipe, "--json"))["output"]


def assert_same(ours, theirs):
    if isinstance(theirs, dict):
        for key in theirs.keys() - {"timings"}:
            assert_same(ours[key], theirs[key])
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == (pytest.approx(theirs, abs=1e-4) if isinstance(theirs, float) else theirs)


@pytest.mark.parametrize("family", RUNS)
def test_its_artifact_gives_the_same_answer(family, checkpoint, recipe, rbln, here):
    tiny.image().save("a.png")
    keys = {"max_seq_len": None} if family == "clip" else {}
    if family == "gemma3":
        keys["adapters"] = {"a": tiny.save_adapter(checkpoint(family), here / "a")}
    command = ("run", old_artifact(recipe(family, **keys)), *RUNS[family], "--json")
    theirs = json.loads(old("-m", "rbln_cli", *command))
    depth = np.load("depth.npy") if family == "depth_anything" else None
    assert_same(json.loads(rbln(*command).stdout), theirs)
    if depth is not None:
        np.testing.assert_allclose(np.load("depth.npy"), depth, atol=1e-4)


def test_its_saved_chat_goes_on_the_same(recipe, here):
    tiny.image().save("a.png")
    path = old_artifact(recipe("gemma3"))
    theirs, chat = json.loads(old("-c", CHAT, path)), rbln_cli.load(path).chat()
    chat.load("chat.json")
    assert chat.send("And now?").token_ids == theirs


@pytest.mark.parametrize("family", ["qwen3_5_moe", "bert_reranker", "depth_anything"])
def test_it_refuses_format_2_by_its_version(family, artifact):
    error = old("-m", "rbln_cli", "inspect", artifact(family), status=2)
    assert "has format version 2" in error


def test_it_reads_what_we_write_as_format_1(artifact, rbln):
    command = ("run", artifact("llama"), "-p", TEXT, *BRIEF, "--logprobs", 3, "--json")
    assert_same(json.loads(rbln(*command).stdout), json.loads(old("-m", "rbln_cli", *command)))
