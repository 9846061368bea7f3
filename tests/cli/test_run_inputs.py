"""What `rbln run` is given is used or named, and is never written over."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import rbln_cli
from rbln_cli import RblnError
from rbln_cli.cli.common import stdin
from rbln_cli.cli.common.options import runtime_options
from rbln_cli.cli.main import app
from tests import tiny
from tests.oracle_tasks import TEXTS


def run(*arguments, input=None):
    """In this process, which is quicker."""
    done = CliRunner().invoke(app, ["run", *map(str, arguments)], input, catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return done


@pytest.fixture
def texts(here):
    Path("a.txt").write_text(TEXTS[0] + "\n")
    Path("b.txt").write_text(TEXTS[1] + "\n", "utf-16", newline="\r\n")
    return ["--file", "a.txt", "--file", "b.txt"]


@pytest.mark.parametrize(
    ("flags", "piped", "prompt"),
    [
        ("--file a.txt", "", "{0}"),
        ("--file a.txt -p Why?", "", "{0}\n\nWhy?"),
        ("--file a.txt", "Why?\n", "{0}\n\nWhy?"),
        ("--file - -p Why?", "Piped\n", "Piped\n\nWhy?"),
        ("--file a.txt --file b.txt -p Why?", "", "File: a.txt\n{0}\n\nFile: b.txt\n{1}\n\nWhy?"),
        ("--raw --file a.txt --file b.txt -p So", "", "{0}\n{1}\nSo"),
    ],
)
def test_files_go_before_the_prompt(flags, piped, prompt, texts, artifact, load):
    flags = flags.split()
    shown = run(artifact("llama"), "--show-prompt", "--json", *flags, input=piped).stdout
    built = load("llama").build_prompt(prompt.format(*TEXTS), raw="--raw" in flags)
    assert json.loads(shown)["prompt_token_ids"] == built.token_ids


def test_a_file_is_answered(texts, artifact, load):
    done = run(artifact("llama"), *texts[:2], "--max-new-tokens", 4, "--json")
    reply = load("llama").generate(TEXTS[0], max_new_tokens=4)
    assert json.loads(done.stdout)["token_ids"] == reply.token_ids


def test_each_file_is_embedded_and_named(texts, artifact, load):
    flags = (artifact("bert"), *texts, "--text", "Bread")
    found = json.loads(run(*flags, "--json").stdout)["embeddings"]
    assert np.array_equal(np.float32(found), load("bert").embed([*TEXTS, "Bread"]))
    rows = run(*flags).stdout.splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["a.txt", "b.txt", "Bread"]


def test_each_file_is_summarized(texts, artifact, load):
    records = map(json.loads, run(artifact("bart"), *texts, "--json").stdout.splitlines())
    summaries = [load("bart").summarize(text).token_ids for text in TEXTS]
    assert [record["token_ids"] for record in records] == summaries


def test_a_file_is_the_context_of_a_question_or_of_a_batch(texts, artifact, load):
    flags = (artifact("bert_answering"), *texts[2:], "--json")
    answer = load("bert_answering").answer("Who?", TEXTS[1])
    assert json.loads(run(*flags, "-p", "Who?").stdout) == answer
    Path("in.jsonl").write_text('{"prompt": "Who?"}')
    assert json.loads(run(*flags, "--input", "in.jsonl").stdout) == {"id": 1, **answer}


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [
        ("llama", "--file paper", "paper is a PDF"),
        ("llama", "--file packed", "packed has NULs, so it is not UTF-8"),
        ("llama", "--file a.png", "a.png is an image.*--image"),
        ("llama", "--file empty", "empty holds no text"),
        ("llama", "--file absent", "cannot read absent"),
        ("llama", "--file - --file -", "only once"),
        ("bert", "--file - --input -", "only once"),
        ("llama", "--file a.txt --input a.txt", "--input holds the prompts"),
        ("bert_answering", "--file a.txt -p Who? --context Ada", "both give the context"),
        ("depth_anything", "--file a.txt", "--file does not suit"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(family, flags, cause, texts, artifact):
    for name, content in {"paper": b"%PDF-1.4\n", "packed": b"PK\3\4\0\0", "empty": b""}.items():
        Path(name).write_bytes(content)
    with pytest.raises(RblnError, match=cause):
        run(artifact(family), *flags.split())


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", ["-p", "Hi", "--max-new-tokens", "1"]),
        ("bert", ["--text", "Hi"]),
        ("bert_answering", ["-p", "Who?", "--context", "Ada"]),
    ],
)
def test_piped_text_beside_a_flag_is_noted_and_left_for_the_next_reader(family, flags, artifact):
    reader, writer = os.pipe()
    os.write(writer, b"next line\n")
    command = [sys.executable, "-m", "rbln_cli", "run", artifact(family), *flags]
    done = subprocess.run(command, stdin=reader, capture_output=True, text=True, timeout=600)
    os.close(writer)
    assert done.returncode == 0 and done.stderr.count("--file -") == 1
    assert os.read(reader, 99) == b"next line\n"
    os.close(reader)


def test_only_waiting_bytes_are_noted_however_late_they_come(texts, monkeypatch, capsys):
    def notes(source, meanwhile=lambda: None):
        with open(source) as stream:  # noqa: PTH123
            monkeypatch.setattr(sys, "stdin", stream)
            with stdin.left_unread("ADVICE"):
                meanwhile()
        return capsys.readouterr().err.count("ADVICE")

    assert (notes(os.devnull), notes("a.txt")) == (0, 1)
    for late, count in ((b"", 0), (b"late", 1)):
        reader, writer = os.pipe()
        assert notes(reader, lambda: os.write(writer, late)) == count  # noqa: B023
        os.close(writer)


def test_a_repeated_flag_and_an_image_s_bare_name_are_noted(artifact, here):
    tiny.image().save("a.png")
    said = run(artifact("gemma3"), "-p", "One", "-p", "What is a.png?", "--show-prompt").stderr
    assert "--prompt takes one value and was given 2" in said and "pass --image a.png" in said


def test_a_graph_mapped_twice_is_noted(capsys):
    assert runtime_options(None, None, ["a=0", "a=1"], None, None).device_map == {"a": [1]}
    assert "names a 2 times" in capsys.readouterr().err


def test_no_input_is_overwritten(recipe, checkpoint, texts, here):
    tiny.image().save("a.png")
    Path("schema.json").write_text("{}")
    Path("in.jsonl").write_text('{"prompt": "Hi"}')
    Path("link").symlink_to("schema.json")
    adapter = tiny.save_adapter(checkpoint("gemma3"), here / "lora")
    folder = rbln_cli.compile(path := recipe("gemma3")).path
    flags = [path, "--image", "a.png", "--json-schema", "schema.json", "--adapter", adapter]
    inputs = ["a.png", "link", path, folder / "manifest.json", folder / "tokenizer.json"]
    inputs += [adapter / "adapter_model.safetensors", checkpoint("gemma3") / "config.json"]
    for source in (["--file", "a.txt"], ["--input", "in.jsonl"]):
        for output in map(Path, [source[1], *inputs]):
            before = output.read_bytes()
            with pytest.raises(RblnError, match="would be overwritten"):
                run(*flags, *source, "-o", output)
            assert output.read_bytes() == before
    (earlier := adapter / "result.txt").write_text("old")
    run(*flags, "--show-prompt", "-o", earlier)
    assert "Describe this image." in earlier.read_text()


def test_a_page_or_redirected_standard_input_is_not_overwritten(artifact, rbln, texts, here):
    (here / "pages").mkdir()
    tiny.image().save("pages/1.png")
    with pytest.raises(RblnError, match="would be overwritten"):
        run(artifact("colpali"), "--text", "Hi", "--image", "pages", "-o", "pages/1.png")
    with Path("a.txt").open() as source:
        done = rbln("run", artifact("llama"), "-o", "a.txt", status=2, input=None, stdin=source)
    assert "overwritten" in done.stderr and Path("a.txt").read_text() == TEXTS[0] + "\n"


def test_every_page_of_a_tiff_is_used_and_named(artifact, load, here):
    pages = [tiny.image(0), tiny.image(1)]
    pages[0].save("scan.tif", save_all=True, append_images=pages[1:])
    flags = ("--image", "scan.tif", "--text", "a cat")
    for family in ("clip", "colpali"):
        table = run(artifact(family), *flags).stdout
        assert "scan.tif (page 1)" in table and "scan.tif (page 2)" in table
    scores = json.loads(run(artifact("clip"), *flags, "--text", "a dog", "--json").stdout)["scores"]
    assert np.array_equal(np.float32(scores), load("clip").classify(pages, ["a cat", "a dog"]))
    done = run(artifact("depth_anything"), *flags[:2], "-o", "map.npy")
    assert done.stdout.split() == ["map-1.npy", "map-2.npy"]
    assert np.array_equal(np.load("map-2.npy"), load("depth_anything").depth(pages[1]))
