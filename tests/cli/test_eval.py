import json
import math
import random
import tracemalloc

import pytest
import torch
import transformers as tf

import rbln_cli
from rbln_cli import RequestError, textfile
from rbln_cli.evaluate import evaluate
from rbln_cli.progress import SILENT
from rbln_cli.verify.inputs import TEXT
from rbln_cli.verify.measure import Limits, compare

INT8 = {"quantization": {"weights": "int8"}}


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_perplexity_is_transformers_over_the_same_windows(
    family, load, checkpoint, reference, here
):
    (path := here / "a.txt").write_text(TEXT, "utf-16", newline="\r\n")
    tokenizer = tf.AutoTokenizer.from_pretrained(checkpoint(family))
    ids, bos = tokenizer.encode(TEXT), tokenizer.encode("")
    loss = 0.0
    for start in range(1, len(ids), 99):
        window = torch.tensor([(bos or [ids[start - 1]]) + ids[start : start + 99]])
        with torch.inference_mode():
            loss += float(reference(family)(window, labels=window).loss) * (window.shape[1] - 1)
    (result,) = evaluate([load(family)], path, 100, SILENT)
    assert result.tokens == len(ids) - 1 > 200
    assert result.perplexity == pytest.approx(math.exp(loss / result.tokens), rel=1e-4)


def test_artifacts_stand_side_by_side(artifact, rbln, here):
    paths = [artifact("llama"), artifact("llama", prefill_chunk_size=7, **INT8)]
    (here / "a.txt").write_text(text := TEXT[:200])
    done = rbln("eval", *paths, artifact("gemma3_text"), "--text-file", "a.txt", "--json")
    first, rounded, other = json.loads(done.stdout)["results"]
    exact, ours = (rbln_cli.load(path).forward(text, raw=True).logits[:-1] for path in paths)
    expected = compare("", ours, exact, Limits(1, None))
    assert (first["mean_kl"], first["top1_agreement"]) == (0, 1)
    assert rounded["mean_kl"] == pytest.approx(expected.mean_kl, rel=1e-2)
    assert rounded["top1_agreement"] == pytest.approx(expected.top1_agreement)
    assert rounded["size_bytes"] < first["size_bytes"]
    assert other["mean_kl"] is None and "different vocabularies" in done.stderr
    piped = rbln("eval", *paths, "--text-file", "-", input=text.encode())
    assert f"{rounded['perplexity']:.4f}" in piped.stdout


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(family, load):
    tokenizer, draw = load(family).prompts.tokenizer, random.Random(0)
    words = [*TEXT.split(" "), "고양이", "  ", "\n\n", "<eos>", "<|im_end|>", "🐈"]
    text = " ".join(draw.choices(words, k=6000))
    for size in (1000, 4099, 20_000):
        pieces = (text[start : start + size] for start in range(0, len(text), size))
        assert list(tokenizer.encode_pieces(pieces)) == tokenizer.encode_plain(text)


def test_memory_does_not_grow_with_the_file(load, here, monkeypatch):
    monkeypatch.setattr(textfile, "PIECE_CHARACTERS", 2000)
    found = []
    for count in (7000, 28_000):
        model = load("llama", prefill_chunk_size=256, batch_size=8)
        (path := here / "a.txt").write_text("".join(random.Random(0).choices(TEXT, k=count)))
        tracemalloc.start()
        evaluate([model], path, None, SILENT)
        found.append((tracemalloc.get_traced_memory()[1], model.runner.scheduler.pools[0]))
        tracemalloc.stop()
    assert found[1][0] < 1.1 * found[0][0]
    assert found[1][1]._num_ever_used == 256 // 4  # one window's blocks


def test_what_cannot_be_evaluated_is_refused(load, here):
    (path := here / "a.txt").write_text("")
    for family, window, words in (
        ("llama", None, "too short"),
        ("llama", 999, "use 256 or less"),
        ("bert", None, "perplexity is for chat"),
    ):
        with pytest.raises(RequestError, match=words):
            evaluate([load(family)], path, window, SILENT)
    path.write_bytes(b"a " * 70_000 + b"\xff")
    with pytest.raises(RequestError, match="not UTF-8"):
        evaluate([load("llama")], path, None, SILENT)
