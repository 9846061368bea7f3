"""/v1/rerank, with Cohere's own clients and with the body that Jina's send."""

import json

import cohere
import numpy as np
import pytest

from tests.oracle_tasks import PASSAGES, QUERY

LONG = "the cat " * 400


@pytest.fixture(scope="module")
def server(serve, artifact):
    names = ("--model-name", "ranker", "--model-name", "embedder")
    with serve(artifact("bert_reranker"), artifact("bert"), *names) as running:
        yield running


def post(server, path="/v1/rerank", **body):
    status, answer = server.answer(server.open(body, path))
    return status, json.loads(answer)


@pytest.mark.parametrize("client", [cohere.Client, cohere.ClientV2])
def test_cohere_s_clients_get_the_best_first(client, server, load):
    scores = load("bert_reranker").rerank(QUERY, PASSAGES)
    rerank = client("key", base_url=server.url).rerank
    results = rerank(model="ranker", query=QUERY, documents=PASSAGES, top_n=3).results
    assert [result.index for result in results] == np.argsort(-scores)[:3].tolist()
    assert [result.relevance_score for result in results] == np.sort(scores)[:0:-1].tolist()
    with pytest.raises(cohere.BadRequestError, match="context_length_exceeded"):
        rerank(model="ranker", query=QUERY, documents=["a", LONG])
    (cut,) = rerank(model="ranker", query=QUERY, documents=[LONG], **limit(client)).results
    assert cut.relevance_score == load("bert_reranker").rerank(QUERY, "the")[0]


def limit(client):
    fields = {"max_tokens_per_doc": 1}
    is_known = client is cohere.ClientV2
    return fields if is_known else {"request_options": {"additional_body_parameters": fields}}


def test_documents_may_be_objects_and_come_back(server):
    documents = [{"text": "a", "id": 7}, "b"]
    _, answer = post(server, query=QUERY, documents=documents, return_documents=True)
    by_index = sorted(answer["results"], key=lambda result: result["index"])
    assert [result["document"] for result in by_index] == [documents[0], {"text": "b"}]
    assert answer["usage"]["total_tokens"] > 0 and answer["model"] == "ranker"
    _, fields = post(server, query=QUERY, documents=[{"title": "b"}], rank_fields=["title"])
    assert fields["results"][0]["relevance_score"] == by_index[1]["relevance_score"]
    assert post(server, query=QUERY, documents=[])[1]["results"] == []


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"query": ""}, "query"),
        ({"documents": [{"image": "x"}]}, "no text under 'text'"),
        ({"documents": ["a"] * 2049}, "2048"),
        ({"max_chunks_per_doc": 10}, "not supported"),
        ({"query": LONG}, "--truncate"),
        ({"model": "embedder"}, "call /v1/embeddings"),
    ],
)
def test_a_bad_request_is_refused(body, cause, server):
    status, answer = post(server, **{"query": QUERY, "documents": ["a"]} | body)
    assert status == 400 and cause in answer["error"]["message"]


def test_both_routes_need_the_key_and_truncate_cuts(serve, artifact, load):
    with serve(artifact("bert_reranker"), "--api-key", "key", "--truncate") as server:
        assert {post(server, f"/v{n}/rerank", query="a", documents=["a"])[0] for n in (1, 2)} == {
            401
        }
        rerank = cohere.ClientV2("key", base_url=server.url).rerank
        (result,) = rerank(model=server.name, query=QUERY, documents=[LONG]).results
    assert result.relevance_score == load("bert_reranker").rerank(QUERY, LONG, truncate=True)[0]


def test_a_shortened_vector_has_length_1_if_a_whole_one_has(serve, own_checkpoint, artifact):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize

    theirs = SentenceTransformer(str(folder := own_checkpoint("bert")), prompts={"query": "the "})
    theirs.append(Normalize()).save(str(folder), create_model_card=False)
    with serve(artifact(folder)) as server:
        body = {"input": QUERY, "dimensions": 8, "prompt_name": "query"}
        ours = post(server, "/v1/embeddings", **body)[1]["data"][0]["embedding"]
        status, refusal = post(server, "/v1/embeddings", input="a", dimensions=41)
    expected = theirs.encode_query(QUERY, truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(ours, expected, atol=1e-5)
    assert (status, refusal["error"]["param"]) == (400, "dimensions")
