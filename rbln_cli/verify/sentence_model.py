"""Runs an embedder or a reranker in sentence-transformers. The recipe overrides the checkpoint."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from rbln_cli.engine.job import Floats
from rbln_cli.verify.errors import reference_errors


def is_installed() -> bool:
    return find_spec("sentence_transformers") is not None


def load(folder: Path, model_options: dict[str, Any], recipe: Mapping[str, Any]) -> Any:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.models import Normalize, Pooling  # type: ignore[import-not-found]

    model: Any = SentenceTransformer(
        str(folder), device="cpu", model_kwargs=model_options, local_files_only=True
    )
    _set_length(model, recipe)
    steps = list(model)[1:]
    if pooling := recipe.get("pooling"):
        mode = "lasttoken" if pooling == "last" else pooling
        pooler = Pooling(model[0].auto_model.config.hidden_size, pooling_mode=mode)
        pooler.include_prompt = all(getattr(step, "include_prompt", True) for step in steps)
        steps = [pooler, *(step for step in steps if not isinstance(step, Pooling))]
    if (normalize := recipe.get("normalize")) is not None:
        steps = [step for step in steps if not isinstance(step, Normalize)]
        model.encode = partial(model.encode, normalize_embeddings=normalize)
    del model[1:]
    return model.extend(steps).eval()


def load_reranker(folder: Path, model_options: dict[str, Any], recipe: Mapping[str, Any]) -> Any:
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(
        str(folder), device="cpu", model_kwargs=model_options, local_files_only=True
    )
    _set_length(model, recipe)
    return model.eval()


def _set_length(model: Any, recipe: Mapping[str, Any]) -> None:
    if length := recipe.get("max_seq_len"):
        model.max_seq_length = length
        for options in _text_options(model):
            options.pop("max_length", None)


@reference_errors("sentence-transformers cannot encode a pair of texts")
def pair_inputs(model: Any, query: str, document: str) -> dict[str, torch.Tensor]:
    prompt = model.prompts.get(model.default_prompt_name)
    features = model.preprocess([(query, document)], prompt=prompt)
    names = ("input_ids", "attention_mask", "token_type_ids")
    return {name: features[name] for name in names if name in features}


def length_limit(model: Any) -> int | None:
    """The number of tokens at which the model truncates a text."""
    lengths = [options.get("max_length") for options in _text_options(model)]
    return next(filter(None, lengths), model.max_seq_length)


def _text_options(model: Any) -> list[dict[str, Any]]:
    stored = getattr(model[0], "processing_kwargs", None) or {}
    return [stored.get(key) or {} for key in ("common", "text")]


@reference_errors("sentence-transformers cannot encode a text")
def encode(
    model: Any,
    text: str,
    rows_for: Callable[[list[int]], Floats] | None = None,
    prompt_name: str | None = None,
) -> tuple[Floats, list[int]]:
    """A text's vector, and its token ids. `rows_for` stands in for the transformer,
    so that only the steps after it are sentence-transformers'."""
    ids: list[int] = []

    def after_transformer(module: Any, arguments: Any, features: dict[str, Any]) -> None:
        kept = features["attention_mask"][0].bool()
        ids.extend(features["input_ids"][0, kept].tolist())
        if rows_for:
            rows = features["token_embeddings"] = features["token_embeddings"].float().clone()
            rows[0, kept] = torch.tensor(rows_for(ids))

    with model[0].register_forward_hook(after_transformer):
        vector = model.encode(
            [text], prompt_name=prompt_name, convert_to_tensor=True, show_progress_bar=False
        )
    return vector.float().numpy(), ids
