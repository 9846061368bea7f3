"""The commands, on artifacts that do not chat."""

import json

import numpy as np
import pytest
from PIL import Image

from tests import tiny
from tests.oracle_tasks import TEXTS


def write_lines(path, *lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.mark.parametrize(
    ("family", "flags", "right"),
    [
        ("bert", ["-p", "Hi"], "--text"),
        ("clip", ["--text", "a cat"], "--image cat.jpg --text"),
        ("llama", ["--text", "Hi"], "-p"),
        ("depth_anything", ["--temperature", 0], "--image photo.jpg -o"),
    ],
)
def test_a_wrong_call_is_shown_the_right_one(family, flags, right, artifact, rbln):
    done = rbln("run", artifact(family), *flags, status=2)
    assert right in done.stderr.partition("rbln run")[2] and done.stdout == ""


def test_labels_are_ranked_for_people(artifact, load, rbln, here):
    tiny.image().save("a.png")
    labels = ["tide", "\x1b[31mbread", "a wall"]
    done = rbln(
        "run", artifact("clip"), "--image", "a.png", *(f"--text={label}" for label in labels)
    )
    scores = sorted(load("clip").classify("a.png", labels)[0], reverse=True)
    assert [line.split()[-1] for line in done.stdout.splitlines()[1:]] == [
        f"{s:.1%}" for s in scores
    ]
    assert "\x1b" not in done.stdout


def test_embeddings_go_to_npy_and_a_bad_line_keeps_its_row(artifact, load, rbln, here):
    rbln("run", artifact("bert"), "--text", TEXTS[0], "--text", TEXTS[1], "-o", "two.npy")
    assert np.array_equal(vectors := np.load("two.npy"), load("bert").embed(TEXTS))
    lines = write_lines(here / "in.jsonl", {}, {"text": TEXTS[0]}, {"text": 1}, {"text": TEXTS[1]})
    rbln("run", artifact("bert"), "--input", lines, "-o", "all.npy", status=1)
    assert (
        np.array_equal(np.load("all.npy")[1::2], vectors)
        and np.isnan(np.load("all.npy")[::2]).all()
    )


def test_depth_maps_have_their_photos_size_and_their_own_names(artifact, load, rbln, here):
    for folder, size in (("a", (37, 29)), ("b", (11, 90))):
        (here / folder).mkdir()
        tiny.image(0, *size).save(f"{folder}/photo.png")
    lines = write_lines(here / "in.jsonl", {"images": ["a/photo.png"]}, {"images": "b/photo.png"})
    done = rbln("run", artifact("depth_anything"), "--input", lines)
    maps = [Image.open(json.loads(line)["output"]) for line in done.stdout.splitlines()]
    assert [(m.mode, m.size) for m in maps] == [("RGB", (37, 29)), ("RGB", (11, 90))]
    depth = load("depth_anything").depth("a/photo.png")
    assert np.corrcoef(np.asarray(maps[0]).sum(2).ravel(), depth.ravel())[0, 1] > 0.95
    flags = ["--image", "a/photo.png", "-o", "a/photo.png"]
    assert "overwritten" in rbln("run", artifact("depth_anything"), *flags, status=2).stderr


def test_a_text_or_a_context_may_be_piped(artifact, load, rbln):
    done = rbln("run", artifact("bart"), "--json", input=TEXTS[1].encode())
    assert json.loads(done.stdout)["token_ids"] == load("bart").summarize(TEXTS[1]).token_ids
    done = rbln("run", artifact("bert_answering"), "-p", "Who?", input=TEXTS[1].encode())
    assert done.stdout == load("bert_answering").answer("Who?", TEXTS[1])["answer"] + "\n"


@pytest.mark.parametrize("family", ["bert_masked", "bart", "depth_anything", "colpali"])
def test_bench_and_inspect(family, artifact, rbln):
    (result,) = json.loads(rbln("bench", artifact(family), "--repeats", 1, "--json").stdout)[
        "results"
    ]
    assert result["inputs_per_s"] > 0 and bool(result["decode_tokens_per_s"]) == (family == "bart")
    assert ("Images" in rbln("inspect", artifact(family)).stdout) == (family[0] != "b")


def test_a_batch_ranks_each_line_for_the_flag_s_query(artifact, load, rbln, here):
    lines = write_lines(here / "in.jsonl", {"text": TEXTS})
    done = rbln("run", artifact("bert_reranker"), "-p", "a cat", "--input", lines)
    assert (
        json.loads(done.stdout)["scores"] == load("bert_reranker").rerank("a cat", TEXTS).tolist()
    )


def test_a_depth_batch_writes_over_no_photo_and_no_map(artifact, rbln, here, monkeypatch):
    monkeypatch.setenv("HOME", str(here))
    tiny.image().save("a.png")
    photo, run = (here / "a.png").read_bytes(), ("run", artifact("depth_anything"), "--input")
    own = write_lines(here / "own.jsonl", {"images": "~/a.png", "output": "~/a.png"})
    assert "would be overwritten" in rbln(*run, own, status=1).stdout
    twice = write_lines(here / "twice.jsonl", *2 * [{"images": "a.png", "output": "b.png"}])
    assert "lines 1 and 2 would both write" in rbln(*run, twice, status=2).stderr
    assert (here / "a.png").read_bytes() == photo and not (here / "b.png").exists()
    line, resumed = twice.read_bytes().splitlines(True)[0], ("-", "-o", "out.jsonl", "--resume")
    rbln(*run, *resumed, input=line)
    assert "an earlier line" in rbln(*run, *resumed, input=2 * line, status=1).stderr
