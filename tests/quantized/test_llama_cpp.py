"""Files that llama.cpp's own tools wrote. Its source is downloaded, as for the benchmarks."""

import json
import os
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
import tokenizers
import torch
import transformers as tf

import rbln_cli
from benchmarks import llama_cpp
from benchmarks.common import downloaded
from rbln_cli.checkpoint.gguf.header import read_header
from rbln_cli.checkpoint.gguf.tokenizer import Vocabulary
from rbln_cli.prompt.tokenizer import Tokenizer
from rbln_cli.verify.check import verify
from rbln_cli.verify.inputs import TEXT, UNTIDY
from tests import oracle, tiny
from tests.quantized import compressed

pytestmark = pytest.mark.real

# The converter knows a vocabulary by a hash, so each tiny one is declared to be GPT-2's kind.
CONVERT = """
import sys
from pathlib import Path
import convert_hf_to_gguf, conversion
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
for folder in sys.argv[1:]:
    name = __import__("json").loads(Path(folder, "config.json").read_text())["architectures"][0]
    conversion.get_model_class(name).set_vocab = TextModel._set_vocab_gpt2
    sys.argv = ["", folder, "--outfile", f"{folder}.gguf", "--outtype", "f32"]
    if "Qwen3_5" in name:
        sys.argv.append("--no-mtp")
    convert_hf_to_gguf.main()
"""
# A GGUF file cannot say every setting, so these are as the published models have them.
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA3 = {
    "query_pre_attn_scalar": 16,
    "num_hidden_layers": 6,
    "layer_types": [SLIDING] * 5 + [FULL],
}
FAMILIES = {
    **{name: {} for name in ("llama", "llama3", "llama_yarn", "qwen3", "gemma", "phi3", "smollm3")},
    **{name: {} for name in ("granite", "qwen3_5_text", "qwen3_5_moe_text", "gemma4_text")},
    "qwen2": {"use_sliding_window": False, "layer_types": [FULL] * 2},
    "mixtral": {"sliding_window": None},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "gpt_oss": {
        "swiglu_limit": 7.0,
        **tiny.rope("yarn", factor=4.0, original_max_position_embeddings=128, truncate=False),
    },
    "gemma2": {"query_pre_attn_scalar": 12},
    "gemma3_text": GEMMA3,
    "gemma4_moe": {},
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    for family, changes in FAMILIES.items():
        tiny.save(family, root / family, **changes)
        if family.startswith("gemma"):  # an image's token may lie past the table
            tiny.byte_level_tokenizer().save_pretrained(root / family)
    command = [sys.executable, "-c", CONVERT, *(root / family for family in FAMILIES)]
    done = subprocess.run(command, cwd=llama_cpp.source(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return root


def test_each_family_converts_back(converted, load, subtests):
    ids = tiny.token_ids(70)
    for family in FAMILIES:
        with subtests.test(family):
            model = load(converted / f"{family}.gguf")
            theirs = oracle.their_logits(tiny.load_reference(converted / family), ids)
            ours = model.forward(prompt_token_ids=ids).logits
            np.testing.assert_allclose(ours, theirs[:, : ours.shape[1]], atol=oracle.TOLERANCE)
            assert all(case.ok for case in verify(model).cases)


@pytest.mark.parametrize(
    "name", ["llama-spm", "phi-3", "gemma-4", "llama-bpe", "qwen2", "qwen35", "gpt-2", "refact"]
)
def test_a_vocabulary_gives_the_ids_that_llama_cpp_expects(name):
    path = llama_cpp.source() / f"models/ggml-vocab-{name}.gguf"
    with path.open("rb") as file:
        tokenizer = Tokenizer(Vocabulary(read_header(file).metadata).tokenizer_json())
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        if name.startswith("qwen") and not unicodedata.is_normalized("NFC", text):
            continue  # Qwen's own tokenizer composes a text, as ours does, and llama.cpp does not
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == [*map(int, line.split())] and tokenizer.decode(ids) == text


def test_a_text_cannot_spell_gemma_4_s_markers():
    with (llama_cpp.source() / "models/ggml-vocab-gemma-4.gguf").open("rb") as file:
        metadata = read_header(file).metadata | {"tokenizer.ggml.add_bos_token": False}
    tokenizer = Tokenizer(Vocabulary(metadata).tokenizer_json())
    for marker in ('<|"|>', "<tool_response|>", "<|channel>"):
        assert tokenizer.encode(marker, True) == [2, tokenizer.id_of(marker)]
        assert tokenizer.id_of(marker) not in tokenizer.encode_plain(marker)


needs_build = pytest.mark.skipif(
    not os.environ.get("RBLN_TEST_QUANTIZED"), reason="make test-quantized runs it"
)


@needs_build
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M", "IQ4_NL", "Q3_K_S"])
def test_smollm2_through_llama_quantize(kind, load, here):
    source = downloaded("smollm2")
    path = llama_cpp.gguf("smollm2", source, kind)
    wide, theirs = (
        load(path, dtype="float32", max_seq_len=1024),
        tf.AutoTokenizer.from_pretrained(source),
    )
    messages = [{"role": "user", "content": TEXT + UNTIDY + " 12345"}]
    text = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    # transformers' class leaves out this file's rule for digits, which llama.cpp follows.
    ids = tokenizers.Tokenizer.from_file(f"{source}/tokenizer.json").encode(text).ids
    assert wide.build_prompt(messages=messages).token_ids == ids
    options = {"gguf_file": path.name, "dtype": torch.float32}
    expected = oracle.their_logits(
        tf.AutoModelForCausalLM.from_pretrained(path.parent, **options), ids
    )
    np.testing.assert_allclose(wide.forward(prompt_token_ids=ids).logits, expected, atol=2e-3)
    # At three bits this small model no longer names Paris, in transformers either.
    assert_answers(rbln_cli.load(path), "France" if kind == "Q3_K_S" else "Paris")


@needs_build
@pytest.mark.parametrize("scheme", ["int4 with zero points", "fp8 by channel"])
def test_smollm2_through_compressed_tensors(scheme, load, here):
    theirs = compressed.compress(downloaded("smollm2"), here / "narrow", scheme)
    wide = load(here / "narrow", dtype="float32", max_seq_len=1024)
    ids = wide.build_prompt(TEXT).token_ids
    np.testing.assert_allclose(
        wide.forward(prompt_token_ids=ids).logits, oracle.their_logits(theirs, ids), atol=2e-3
    )
    assert json.loads((here / "narrow/config.json").read_text())["quantization_config"]
    assert_answers(rbln_cli.load(here / "narrow"))


def assert_answers(model, word="Paris"):
    assert model.manifest.modules["decoder"].format == "int8" and verify(model).ok
    assert word in model.generate("What is the capital of France?", max_new_tokens=20).text
