"""Embedders as sentence-transformers saves them give its vectors."""

import json

import numpy as np
import pytest
from torch import nn

import rbln_cli
from rbln_cli import RecipeError, RequestError
from rbln_cli.verify.check import verify
from tests import oracle, tiny

TEXTS = ["The tide came in.", "Bread needs flour, water and salt. " * 9]
OWN, GENERAL = "sentence_bert_config.json", "config_sentence_transformers.json"
PROMPT = {"prompts": {"query": "the query: "}, "default_prompt_name": "query"}
SQUARE = {"in_features": 40, "out_features": 40}
WIDEN = {"in_features": 40, "out_features": 56, "bias": False, "activation_function": None}
NARROW = {"in_features": 56, "out_features": 24, "use_residual": True}


@pytest.fixture
def saved(checkpoint, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    def save(family, length=40, pooling=("mean",), normalize=True, own=(), dense=(), **general):
        body = modules.Transformer(str(checkpoint(family)), max_seq_length=length, **dict(own))
        steps = [body, modules.Pooling(40, *pooling), *(modules.Dense(**keys) for keys in dense)]
        steps += [modules.Normalize()] * normalize
        SentenceTransformer(modules=steps, **general).save(str(tmp_path), create_model_card=False)
        return tmp_path

    return save


def assert_same_vectors(folder, recipe, notes, format_version=1, texts=TEXTS):
    from sentence_transformers import SentenceTransformer

    outcome = rbln_cli.compile(
        recipe(folder, max_seq_len=None, kvcache_block_size=None), progress=notes
    )
    ours = rbln_cli.load(outcome).embed(texts, truncate=True)
    theirs = SentenceTransformer(str(folder)).encode(texts, batch_size=1)
    np.testing.assert_allclose(ours, theirs, atol=oracle.TOLERANCE)
    assert notes == [] and outcome.manifest.format_version == format_version


@pytest.mark.parametrize(
    ("family", "options", "format_version"),
    [
        ("bert", {"length": 16}, 1),
        ("bert", {"pooling": ["cls"], "normalize": False, **PROMPT}, 1),
        ("bert", {"prompts": {"query": "[SEP] the "}, "default_prompt_name": "query"}, 1),
        ("bert", {"truncate_dim": 12}, 2),
        ("bert", {"pooling": ["mean", False], **PROMPT}, 2),
        ("bert", {"pooling": ["weightedmean", False], **PROMPT}, 2),
        ("bert", {"own": {"processing_kwargs": {"text": {"max_length": 12}}}}, 1),
        ("bert", {"own": {"processor_kwargs": {"truncation_side": "left"}}}, 1),
        ("bert", {"dense": [SQUARE], "normalize": False}, 2),
        ("bert", {"dense": [WIDEN, NARROW | {"activation_function": nn.GELU()}]}, 2),
        ("bert", {"dense": [SQUARE | {"use_residual": True, "activation_function": nn.SiLU()}]}, 2),
        ("qwen3_bare", {"pooling": ["lasttoken"]}, 2),
        ("qwen3_bare", {"length": 60, **PROMPT}, 2),
        (
            "qwen3_bare",
            {"own": {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}},
            2,
        ),
    ],
)
def test_the_vectors_are_its_own(family, options, format_version, saved, recipe, notes):
    assert_same_vectors(saved(family, **options), recipe, notes, format_version)


def test_steps_are_found_where_modules_json_says(saved, recipe, notes):
    folder = saved("bert", pooling=["max"])
    (folder / "1_Pooling").rename(folder / "pooling")
    modules = folder / "modules.json"
    modules.write_text(modules.read_text().replace("1_Pooling", "pooling"))
    (folder / OWN).unlink()
    tiny.amend(folder / "sentence_roberta_config.json", max_seq_length=9)
    assert_same_vectors(folder, recipe, notes)


def test_a_text_s_last_token_may_merge_with_the_template_s(saved, recipe, notes):
    folder = saved("qwen3_bare", length=400)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}he end")
    assert_same_vectors(folder, recipe, notes, 2, ["Come in at t", "Come in"])


def test_a_recipe_that_normalizes_gets_length_1_after_the_cut(saved, load):
    from sentence_transformers import SentenceTransformer

    model = load(folder := saved("bert", truncate_dim=12), normalize=True, max_seq_len=40)
    theirs = SentenceTransformer(str(folder)).encode(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(model.embed(TEXTS, truncate=True), theirs, atol=oracle.TOLERANCE)
    assert verify(model).ok


def test_embedding_gemma_s_steps_prompts_and_dimensions(saved, load, rbln):
    from sentence_transformers import SentenceTransformer

    prompts = {"query": "the query: ", "STS": "alike: ", "document": ""}
    folder = saved("embedding_gemma", 200, ["mean", False], dense=[WIDEN, NARROW], prompts=prompts)
    model, theirs = load(folder, max_seq_len=None), SentenceTransformer(str(folder))
    for name, dimensions in ((None, None), ("query", 8), ("STS", 24), ("document", None)):
        ours = model.embed(TEXTS, truncate=True, prompt_name=name, dimensions=dimensions)
        expected = theirs.encode(TEXTS, prompt_name=name, truncate_dim=dimensions)
        np.testing.assert_allclose(ours, expected, atol=oracle.TOLERANCE)
    np.testing.assert_array_equal(model.embed(TEXTS[0]), ours[:1])
    assert verify(model).ok
    flags = ("--text", TEXTS[0], "--prompt-name", "query", "--dimensions", 8, "--json")
    record = json.loads(rbln("run", model.artifact.path, *flags).stdout)
    assert record["embeddings"] == model.embed(TEXTS[0], prompt_name="query", dimensions=8).tolist()
    with pytest.raises(RequestError, match="did you mean 'query'"):
        model.embed("a", prompt_name="qeury")
    with pytest.raises(RequestError, match="have 24 dimensions"):
        model.embed("a", dimensions=25)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f: (f / "model.safetensors").unlink(), "lacks 2_Dense/model.safetensors"),
        (lambda f: tiny.amend(f / "config.json", bias=False), "calls for floats"),
        (lambda f: tiny.amend(f / "config.json", in_features=41), "takes 41 features"),
        (lambda f: tiny.amend(f / "config.json", activation_function="my.Tanh"), "my.Tanh"),
        (lambda f: tiny.amend(f / "config.json", module_input_name="token_embeddings"), "input"),
    ],
)
def test_a_dense_step_that_cannot_be_followed_is_refused(change, cause, saved, load):
    folder = saved("bert", dense=[SQUARE])
    change(folder / "2_Dense")
    with pytest.raises(RecipeError, match=cause):
        load(folder)


def reorder(folder):
    steps = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([steps[0], steps[2], steps[1]]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f: tiny.amend(f / OWN, config_args={"hidden_act": "relu"}), "hidden_act"),
        (lambda f: tiny.amend(f / OWN, transformer_task="fill-mask"), "transformer_task"),
        (lambda f: tiny.amend(f / GENERAL, model_type="SparseEncoder"), "SparseEncoder"),
        (lambda f: tiny.amend(f / GENERAL, truncate_dim="few"), "damaged"),
        (
            lambda f: tiny.amend(f / "1_Pooling/config.json", pooling_mode=["cls", "max"]),
            "cls with max",
        ),
        (lambda f: (f / "1_Pooling/config.json").unlink(), "lacks 1_Pooling/config.json"),
        (reorder, "in that order"),
    ],
)
def test_what_cannot_be_followed_is_refused(change, cause, saved, load):
    change(folder := saved("bert"))
    with pytest.raises(RecipeError, match=cause):
        load(folder)


def test_a_control_token_in_a_text_is_noted_once(artifact, notes):
    model = rbln_cli.load(artifact("bert"), progress=notes)
    model.embed(["a [b", "a [SEP] b", "a [MASK]"])
    assert sum("spells a control token" in note for note in notes) == 1


def test_a_failed_line_s_row_has_the_dimensions_that_it_asked_for(artifact, rbln, here):
    lines = b'{"text": 5, "dimensions": 4}\n{"text": "a", "dimensions": 4}'
    command = ("run", artifact("bert"), "--input", "-", "-o", "a.npy")
    rbln(*command, input=lines, status=1)
    assert np.isnan(np.load("a.npy")).sum(1).tolist() == [4, 0]
    assert (
        "have 40 dimensions" in rbln(*command, "--dimensions", 10**20, input=lines, status=2).stderr
    )
