"""GGUF files as people have them: alone, in parts, on the hub, and damaged."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf

import rbln_cli
from rbln_cli import RblnError, RecipeError
from rbln_cli.verify.check import verify
from tests import oracle, tiny
from tests.loopback_hub import hub  # noqa: F401
from tests.quantized.gguf_files import TYPES, write

IDS = tiny.token_ids(20)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("llama"), **tiny.WHOLE_GROUPS)


@pytest.mark.parametrize("kind", ["BF16", "F16", "Q8_0", "Q5_1", "Q4_0"])
def test_the_logits_are_those_of_transformers_own_reader(kind, source, load, here):
    model = load(write(here / "a.gguf", source, TYPES[kind]), dtype="float32")
    theirs = tf.AutoModelForCausalLM.from_pretrained(here, gguf_file="a.gguf", dtype=torch.float32)
    ours = model.forward(prompt_token_ids=IDS).logits
    np.testing.assert_allclose(ours, oracle.their_logits(theirs, IDS), atol=oracle.TOLERANCE)


def test_a_file_runs_by_its_name_with_its_own_tokenizer_and_template(source, load, rbln, here):
    write(here / "tiny.gguf", source)
    flags = ("-p", "The tide <|im_end|> 12", "--json", "--show-prompt")
    ours = json.loads(rbln("run", "tiny.gguf", *flags).stdout)["prompt_token_ids"]
    assert ours == load(source).build_prompt(flags[1]).token_ids
    model = rbln_cli.load("tiny.gguf")
    assert model.artifact.name == "tiny" and model.manifest.modules["decoder"].format == "int8"
    report = verify(model)
    assert report.ok and report.mean_kl > 0, report
    assert rbln_cli.compile("tiny.gguf").status == "up_to_date"
    write(here / "tiny.gguf", source, TYPES.Q4_0)
    assert rbln_cli.compile("tiny.gguf").status == "compiled"
    assert "absent.gguf does not exist" in rbln("run", "absent.gguf", status=2).stderr


def test_its_suppressed_tokens_are_never_drawn(source, load, here):
    first = load(write(here / "a.gguf", source)).generate("Hi", max_new_tokens=1).token_ids
    path = write(here / "b.gguf", source, changes={"tokenizer.ggml.suppress_tokens": first})
    assert load(path).generate("Hi", max_new_tokens=1).token_ids != first


def test_parts_equal_the_whole(source, load, here):
    whole = load(write(here / "a.gguf", source)).forward(prompt_token_ids=IDS).logits
    write(here / "b.gguf", source, parts=3)
    first, second, last = sorted(here.glob("b-*.gguf"))
    np.testing.assert_array_equal(load(second).forward(prompt_token_ids=IDS).logits, whole)
    last.unlink()
    with pytest.raises(RblnError, match=f"has no {last.name}"):
        load(first)
    with pytest.raises(RecipeError, match="one part of several"):
        load(first.rename(here / "c.gguf"))


def test_a_repository_s_file_is_chosen_and_planned_from_its_header(source, hub, here):  # noqa: F811
    divisors = {"rope_freqs.weight": np.linspace(1, 8, 8)}
    content = write(here / "a.gguf", source, more_tensors=divisors).read_bytes()
    hub.commit("org/one", {"a.gguf": content, "mmproj-a.gguf": b"x"})
    hub.commit("org/two", {"a-Q8_0.gguf": content, "a-Q4_0.gguf": b"x"})
    assert rbln_cli.compile("org/one", dry_run=True).manifest.architecture == "LlamaForCausalLM"
    assert not any(here.glob("**/blobs/*"))
    with pytest.raises(RecipeError, match=r"several GGUF files.*org/two/a-Q8_0\.gguf"):
        rbln_cli.compile("org/two")
    local = rbln_cli.load("a.gguf").forward(prompt_token_ids=IDS).logits
    model = rbln_cli.load("org/two/a-Q8_0.gguf")
    np.testing.assert_array_equal(model.forward(prompt_token_ids=IDS).logits, local)
    assert model.manifest.recipe["gguf_file"] == "a-Q8_0.gguf" and verify(model).ok
    hub.stop()
    assert rbln_cli.load("org/two/a-Q8_0.gguf").generate("Hi", max_new_tokens=1).token_ids


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"changes": {"general.architecture": "mamba"}}, "the architecture 'mamba'"),
        ({"changes": {"general.type": "adapter"}}, "general.type 'adapter'"),
        ({"changes": {"tokenizer.ggml.pre": "falcon"}}, "the pre-tokenizer 'falcon'"),
        ({"changes": {"tokenizer.ggml.pre": None}}, "the pre-tokenizer None"),
        ({"changes": {"llama.attention.clamp_kqv": 8.0}}, "the key llama.attention.clamp_kqv"),
        ({"changes": {"llama.attention.causal": False}}, "attention.causal"),
        ({"changes": {"tokenizer.ggml.normalizer.lowercase": True}}, "normalizer.lowercase"),
        ({"changes": {"general.sampling.mirostat": 2}}, "mirostat 2"),
        ({"changes": {"prism.hadamard.version": 1}}, "rotated"),
        ({"more_tensors": {"blk.0.attn_q.scale": [2]}}, "the tensor 'blk.0.attn_q.scale'"),
    ],
)
def test_what_we_cannot_compute_is_named_before_the_download(options, name, source, hub, here):  # noqa: F811
    hub.commit("org/one", {"a.gguf": write(here / "a.gguf", source, **options).read_bytes()})
    with pytest.raises(RecipeError, match=f"org/one/a.gguf has .*{name}"):
        rbln_cli.compile("org/one")
    assert not any(here.glob("**/blobs/*"))


def with_offset_of_zero(content):
    name = b"blk.1.ffn_up.weight"
    start = content.index(name) + len(name) + 24  # its number of axes, two sizes and its type
    return content[:start] + bytes(8) + content[start + 8 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-100], "cut short: it has"),
        (lambda content: content[:2000], "cut short in its header"),
        (lambda content: b"", "cut short"),
        (lambda content: b"<html>" + content, "not GGUF"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda content: b"GGUF\1\0\0\0" + content[8:], "version 1"),
        (lambda content: content[:8] + b"\xff" * 8 + content[16:], "past the limit"),
        (
            lambda content: content.replace(b"block_count", b"block_xount"),
            "lacks llama.block_count",
        ),
        (lambda content: content.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"), "a name twice"),
        (with_offset_of_zero, "does not start where"),
    ],
)
def test_a_damaged_file_says_what_is_wrong(damage, cause, source, load, here):
    path = write(here / "a.gguf", source)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(RecipeError, match=f"cannot read .*a.gguf: .*{cause}"):
        load(path)


def test_an_npu_refuses_it(source, here):
    Path("a.yaml").write_text(f"model: {write(here / 'a.gguf', source)}\nnpu: RBLN-CA22")
    with pytest.raises(RecipeError, match="cannot read GGUF"):
        rbln_cli.compile("a.yaml", target="npu", dry_run=True)
