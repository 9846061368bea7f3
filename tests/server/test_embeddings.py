"""Inputs to embed that are too long, or are another model's ids."""

import langchain_openai
import numpy as np
import openai
import pytest

from rbln_cli.server.embeddings import EmbeddingRequest
from rbln_cli.server.limits import ApiError
from rbln_cli.verify.inputs import TEXT

LONG = "the cat " * 400


def vectors(found):
    return np.float32([row.embedding for row in found.data])


def test_clip_embeds_and_each_refusal_has_advice_that_a_client_can_follow(serve, artifact, load):
    model, texts = load("clip"), ["a cat", "a dog"]
    with serve(artifact("clip")) as server:
        create = server.client.embeddings.create
        assert np.array_equal(vectors(create(model=server.name, input=texts)), model.embed(texts))
        with pytest.raises(openai.BadRequestError, match=r"input\[1\].*split it") as caught:
            create(model=server.name, input=["a", LONG])
        assert caught.value.code == "context_length_exceeded"
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            create(model=server.name, input=[[64, 84, 13]])
        advised = langchain_openai.OpenAIEmbeddings(
            model=server.name,
            base_url=f"{server.url}/v1",
            api_key="key",
            check_embedding_ctx_length=False,
        )
        assert np.array_equal(np.float32(advised.embed_documents(texts)), model.embed(texts))


def test_truncate_cuts_texts_and_ids_and_says_so(serve, artifact, load, rbln):
    model = load("bert")
    *ids, end = model.tokenize(LONG, truncate=True)
    with serve(artifact("bert"), "--truncate") as server:
        create = server.client.embeddings.with_raw_response.create
        found = create(model=server.name, input=["a", LONG, [*ids, 9, 9, end]])
        assert found.headers["rbln-note"].startswith("2 of 3 inputs were cut")
        expected = model.embed(["a", LONG, LONG], truncate=True)
        assert np.array_equal(vectors(found.parse()), expected)
        assert "rbln-note" not in create(model=server.name, input="a").headers
    refusal = rbln("serve", artifact("llama"), "--port", 0, "--truncate", status=2)
    assert "drop it for a chat model" in refusal.stderr


def test_another_tokenizer_s_ids_are_refused_even_without_special_tokens(load):
    model = load("qwen3", task="embed")
    assert model.input_builder.prefix_suffix_ids == ([], [])
    own = model.tokenize(TEXT[:200])
    job = EmbeddingRequest(input=[own, own[:9]]).to_job(model, None, False)
    assert [text.token_ids for text in job.inputs] == [own, own[:9]] and not job.num_truncated
    for foreign in ([id + 1 for id in own], [100_000]):
        with pytest.raises(ApiError, match="check_embedding_ctx_length=False"):
            EmbeddingRequest(input=[foreign]).to_job(model, None, False)
