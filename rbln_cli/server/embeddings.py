"""/v1/embeddings: its request, the job that it makes, and its response."""

import base64
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from rbln_cli.engine.job import Floats
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.prompt.inputs import TextInput
from rbln_cli.prompt.preprocessor import check_vocabulary
from rbln_cli.server import limits
from rbln_cli.server.batching import EncoderJob, check_may_truncate
from rbln_cli.server.limits import ApiError
from rbln_cli.server.messages import Name
from rbln_cli.server.requests import Input, OpenAIRequest, Positive, parse_inputs
from rbln_cli.server.responses import Json, pre_encoded
from rbln_cli.tasks.base.encoder import l2_normalize
from rbln_cli.tasks.embed import Embedder, TooManyDimensionsError

_CUT_TOKENS = 4  # the last ids of a cut list may end inside a character, so they are not compared


class EmbeddingRequest(OpenAIRequest, kw_only=True):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    prompt_name: Name | None = None

    def to_job(self, model: Embedder, adapter: str | None, truncate: bool) -> EncoderJob:
        inputs, num_truncated = [], 0
        for number, item in enumerate(parse_inputs(self.input, "input", limits.MAX_EMBEDDINGS)):
            place = f"input[{number}]"
            try:
                try:
                    ids = _ids(model, item, self.prompt_name, truncate=False)
                except PromptTooLongError:
                    characters = len(item) if isinstance(item, str) else 0
                    check_may_truncate(model, truncate, characters, place, "input")
                    ids = _ids(model, item, self.prompt_name, truncate=True)
                    num_truncated += 1
            except RequestError as error:
                raise ApiError(f"{place}: {error}", "input") from None
            inputs.append(TextInput(ids))
        response = partial(_response, encoding=self.encoding_format)
        return EncoderJob(inputs, num_truncated, partial(self._embed, model, adapter), response)

    def _embed(self, model: Embedder, adapter: str | None, batch: list[TextInput]) -> Floats:
        """OpenAI's clients count on a shortened vector to have the length that a whole one has."""
        ids, embedding = [text.token_ids for text in batch], model.manifest.embedding
        try:
            vectors = model.embed_ids(ids, adapter, self.prompt_name, self.dimensions)
        except TooManyDimensionsError as error:
            raise ApiError(str(error), "dimensions") from None
        if embedding and embedding.normalize and self.dimensions:
            return l2_normalize(vectors)
        return vectors


def _ids(model: Embedder, item: Input, prompt_name: str | None, truncate: bool) -> list[int]:
    if isinstance(item, str) or not (text := model.manifest.text):
        return model.tokenize(str(item), truncate, prompt_name)
    if not item:
        raise RequestError("it is empty")
    if prompt_name is not None:
        raise RequestError("token ids are taken as they are; drop prompt_name, or send text")
    if cause := _tokenizer_mismatch(model, item, text.vocab_size):
        raise RequestError(
            f"these token ids are not from this model's tokenizer: {cause}. Send text instead; "
            "with LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False"
        )
    if len(item) <= text.max_seq_len:
        return item
    if not truncate:
        raise PromptTooLongError
    suffix = model.input_builder.prefix_suffix_ids[1]
    return item[: text.max_seq_len - len(suffix)] + suffix


def _tokenizer_mismatch(model: Embedder, ids: list[int], vocab_size: int) -> str | None:
    """Another tokenizer's ids would be embedded without an error, as meaningless vectors."""
    prefix, suffix = model.input_builder.prefix_suffix_ids
    if ids[: len(prefix)] != prefix:
        return f"they do not start with {prefix}"
    if ids[len(ids) - len(suffix) :] != suffix:
        return f"they do not end with {suffix}"
    try:
        check_vocabulary(ids, vocab_size)
    except RequestError as error:
        return str(error)
    if not (prefix or suffix) and (tokenizer := model.input_builder.tokenizer):
        head = ids[:256]
        encoded = tokenizer.encode(tokenizer.decode(head, skip_special=False), False)
        expected = head[:-_CUT_TOKENS]
        if encoded[: len(expected)] != expected:
            return "it would not split their text that way"
    return None


def _response(model: str, vectors: Sequence[Floats], tokens: int, encoding: str) -> Json:
    def encoded(vector: Floats) -> Any:
        if encoding == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return pre_encoded(vector.tolist())

    data = [
        {"object": "embedding", "index": index, "embedding": encoded(vector)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": model, "data": data, "usage": usage}
