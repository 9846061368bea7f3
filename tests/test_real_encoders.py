"""Encoders on their real weights, against sentence-transformers and transformers' pipelines."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers as tf

import rbln_cli
from rbln_cli.verify.check import verify
from rbln_cli.verify.inputs import TEXT, UNTIDY
from tests import oracle_tasks, tiny
from tests.server.conftest import serving

pytestmark = pytest.mark.real

TEXTS = [*TEXT.split(". ")[:6], UNTIDY, TEXT * 3]
NEWS = (
    "Zoë O'Neill of Müller & Söhne GmbH flew from São Paulo to New York, to meet the U.N. in May."
)


@pytest.fixture
def wide(here):
    def compiled(model):
        Path("a.yaml").write_text(f"model: {model}\ntarget: cpu")
        return rbln_cli.load("a.yaml")

    return compiled


def test_a_reranker(wide):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What shelters the boats?"
    theirs = oracle_tasks.cross_encoder(name).predict([(query, text) for text in TEXTS])
    np.testing.assert_allclose(wide(name).rerank(query, TEXTS, truncate=True), theirs, atol=1e-3)
    model = rbln_cli.load("reranker")
    assert np.abs(model.rerank(query, TEXTS, truncate=True) - theirs).max() < 0.05 * theirs.std()
    assert verify(model).ok


def test_a_classifier(wide):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    theirs = oracle_tasks.text_classes(name, TEXTS[:-1])
    oracle_tasks.assert_record(wide(name).run(text=TEXTS[:-1]), theirs)
    assert verify(rbln_cli.load("sentiment")).ok


def test_large_mpnet(wide):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-mpnet-base-v2"
    theirs = SentenceTransformer(name).encode(TEXTS)
    np.testing.assert_allclose(wide(name).embed(TEXTS, truncate=True), theirs, atol=1e-5)
    model = rbln_cli.load("mpnet")
    assert (model.embed(TEXTS, truncate=True) * theirs).sum(1).min() > 0.999 and verify(model).ok


def test_large_tagger(wide):
    theirs = {"entities": oracle_tasks.entities("dslim/bert-base-NER", NEWS)}
    oracle_tasks.assert_record(wide("dslim/bert-base-NER").run(text=NEWS), theirs)
    assert len(theirs["entities"]) >= 5 and verify(rbln_cli.load("ner")).ok


def test_large_answerer(wide):
    name, question = "distilbert/distilbert-base-cased-distilled-squad", "Where did Zoë fly to?"
    theirs = oracle_tasks.answer(
        tf.AutoModelForQuestionAnswering.from_pretrained(name), name, question, NEWS
    )
    oracle_tasks.assert_record(wide(name).answer(question, NEWS), theirs)
    assert theirs["answer"].endswith("New York")


@pytest.mark.parametrize(
    "name",
    ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base"],
)
def test_large_masked_models(name, wide):
    pipeline, model = tf.pipeline("fill-mask", name, device="cpu"), wide(name)
    text = f"{TEXT[:900]}. Paris is the {pipeline.tokenizer.mask_token} of France."
    theirs = [{"token_id": found["token"], "score": found["score"]} for found in pipeline(text)]
    oracle_tasks.assert_record(model.run(text=text), {"predictions": theirs})
    assert verify(model).ok


def test_the_example_answers_from_a_folder(here):
    (here / "notes").mkdir()
    (here / "notes/harbour.txt").write_text(TEXT)
    (here / "notes/office.md").write_text(
        "# Office\n\nThe printer on the third floor is called Bertha."
    )
    example = Path(tiny.__file__).parents[1] / "examples/ask_documents.py"
    with serving("minilm", "reranker", "smollm2", "--truncate") as server:
        command = [
            sys.executable,
            example,
            "notes",
            "What is the printer called?",
            "--server",
            f"{server.url}/v1",
        ]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    answer, _, sources = output.partition("Sources: ")
    assert "Bertha" in answer and sources.startswith("office.md")
