"""/v1/rerank: the request that Cohere's and Jina's clients send, and the job that it makes."""

import uuid
from functools import partial
from typing import Annotated, Any

from msgspec import Meta

from rbln_cli.engine.job import Floats
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.server import limits
from rbln_cli.server.batching import EncoderJob, check_may_truncate
from rbln_cli.server.limits import ApiError
from rbln_cli.server.requests import OpenAIRequest, Positive
from rbln_cli.server.responses import Json
from rbln_cli.tasks.rerank import Reranker

Documents = Annotated[list[str | dict[str, Any]], Meta(max_length=limits.MAX_EMBEDDINGS)]
Fields = Annotated[tuple[str, ...], Meta(max_length=limits.MAX_RANK_FIELDS)]


class RerankRequest(OpenAIRequest, kw_only=True):
    query: Annotated[str, Meta(min_length=1)]
    documents: Documents
    top_n: Positive | None = None
    return_documents: bool = True
    rank_fields: Fields = ()  # the keys of a document that are read; by default, `text`
    max_tokens_per_doc: Positive | None = None

    def to_job(self, model: Reranker, adapter: str | None, truncate: bool) -> EncoderJob:
        builder, inputs, num_truncated = model.input_builder, [], 0
        try:
            query = builder.query_ids(self.query, truncate=True)
        except RequestError as error:
            raise ApiError(f"query: {error}", "query") from None
        for number, document in enumerate(self.documents):
            place = f"documents[{number}]"
            try:
                text = self._text(document)
                pair = partial(builder.from_pair, query, text, max_tokens=self.max_tokens_per_doc)
                try:
                    inputs.append(pair(truncate=False))
                except PromptTooLongError:
                    what = f"the query with {place}"
                    check_may_truncate(model, truncate, len(text), what, "documents")
                    inputs.append(pair(truncate=True))
                    num_truncated += 1
            except RequestError as error:
                raise ApiError(f"{place}: {error}", "documents") from None
        run = partial(model.score_pairs, adapter=adapter)
        return EncoderJob(inputs, num_truncated, run, self._response)

    def _text(self, document: str | dict[str, Any]) -> str:
        fields = _as_object(document)
        keys = self.rank_fields or ["text"]
        for key in keys:
            if not isinstance(fields.get(key), str):
                raise RequestError(f"it has no text under {key!r:.60}; add one, or set rank_fields")
        if "image" in fields and "image" not in keys:
            raise RequestError("it has an image, and this model reads only text; leave that out")
        return "\n".join(fields[key] for key in dict.fromkeys(keys))

    def _response(self, model: str, scores: list[Floats], tokens: int) -> Json:
        order = sorted(range(len(scores)), key=lambda index: -float(scores[index]))
        results: list[Json] = []
        for index in order[: self.top_n]:
            results.append({"index": index, "relevance_score": float(scores[index])})
            if self.return_documents:
                document = self.documents[index]
                results[-1]["document"] = {"text": self._text(document)} | _as_object(document)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"id": str(uuid.uuid4()), "model": model, "results": results, "usage": usage}


class RerankRequestV2(RerankRequest, kw_only=True):
    return_documents: bool = False


def _as_object(document: str | dict[str, Any]) -> dict[str, Any]:
    return {"text": document} if isinstance(document, str) else document
