"""Perplexity over a text file, and how far other artifacts' predictions are from the first's.

The text is read a piece at a time, and the models take each window side by side, so neither the
text nor a window's logits are ever whole in memory.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from rbln_cli import refs
from rbln_cli.engine.job import Floats, Job, Outputs
from rbln_cli.engine.sampler import check_finite, logsumexp
from rbln_cli.errors import RequestError
from rbln_cli.progress import Progress
from rbln_cli.prompt.inputs import Prompt
from rbln_cli.prompt.preprocessor import check_vocabulary
from rbln_cli.prompt.tokenizer import Tokenizer
from rbln_cli.tasks.base.model import LoadedModel
from rbln_cli.tasks.chat import Model
from rbln_cli.textfile import read_pieces

MAX_DEFAULT_WINDOW = 8192  # attention over a longer one is most of the time


class Result(Struct, frozen=True):
    artifact: str
    tokens: int  # that were predicted
    perplexity: float
    mean_kl: float | None  # these two are None if its vocabulary is not the first artifact's
    top1_agreement: float | None
    size_bytes: int


class _Window(Job):
    """Keeps each position's logits until they are scored."""

    def __init__(self, ids: list[int]) -> None:
        super().__init__(Prompt(ids), None, len(ids) + 1)
        self.output_positions = range(len(ids) - 1)
        self.use_caches = self.is_reusable = False
        self.rows: deque[Floats] = deque()

    def record_outputs(self, position: int, outputs: Outputs) -> None:
        self.rows.append(outputs["logits"].copy())

    def _next_token(self, logits: Floats) -> None:
        return None


@dataclass
class _Totals:
    model: Model
    tokens: int = 0
    loss: float = 0.0
    kl: float = 0.0
    agreed: int = 0


def evaluate(
    loaded: Sequence[LoadedModel[Any]], path: Path, window: int | None, progress: Progress
) -> list[Result]:
    models = list(map(_check_model, loaded))
    longest = min(model.decoder.max_seq_len for model in models)
    if window and window > longest:
        raise RequestError(f"--window is past an artifact's max_seq_len; use {longest} or less")
    window = window or min(longest, MAX_DEFAULT_WINDOW)
    totals = [_Totals(model) for model in models]
    groups: dict[object, list[_Totals]] = {}
    for each in totals:
        groups.setdefault(_vocabulary(each.model), []).append(each)
    if len(groups) > 1:
        if not path.is_file():
            raise RequestError(f"these artifacts each read {path} anew; save it to a file first")
        progress.note(
            "The artifacts have different vocabularies. Only those that share one can be compared, "
            "by KL or by perplexity"
        )
    progress.note(f"Reading {path} in windows of {window:,} tokens")
    for group in groups.values():
        with progress.task("Evaluating", _count(group[0].model, path), "tokens") as update:
            for ids in _windows(group[0].model, path, window):
                _score(ids, group, update)
        if not group[0].tokens:
            raise RequestError(f"{path} is too short to predict anything; give it more text")
    comparable = next(iter(groups.values()))
    return [_result(each, any(each is other for other in comparable)) for each in totals]


def _check_model(model: LoadedModel[Any]) -> Model:
    name = refs.display_path(model.artifact.path)
    if not isinstance(model, Model):
        raise RequestError(
            f"the task of {name} is {model.task.name}, and perplexity is for chat; use verify"
        )
    if model.prompts.tokenizer is None:
        raise RequestError(
            f"{name} has no tokenizer, so it cannot read a text; compile it with one"
        )
    return model


def _tokenizer(model: Model) -> Tokenizer:
    assert model.prompts.tokenizer
    return model.prompts.tokenizer


def _vocabulary(model: Model) -> object:
    tokenizer = _tokenizer(model)
    pieces = tuple(map(tokenizer.piece, range(model.decoder.vocab_size)))
    return hash(pieces), tuple(tokenizer.prefix_suffix_ids[0])


def _count(model: Model, path: Path) -> int | None:
    """This also finds a bad byte at the start, and not after an hour. A pipe is read only once."""
    return (
        sum(1 for _ in _tokenizer(model).encode_pieces(read_pieces(path)))
        if path.is_file()
        else None
    )


def _windows(model: Model, path: Path, length: int) -> Iterator[list[int]]:
    """Each starts with the BOS, if the tokenizer adds one, or else with the last one's last token.
    So every token but the text's very first is predicted once."""
    tokenizer = _tokenizer(model)
    ids, prefix = tokenizer.encode_pieces(read_pieces(path)), tokenizer.prefix_suffix_ids[0][:1]
    start = prefix or list(islice(ids, 1))
    while new := list(islice(ids, length - 1)):
        yield start + new
        start = prefix or new[-1:]


def _score(ids: list[int], group: list[_Totals], update: Callable[[float], None]) -> None:
    check_vocabulary(ids, group[0].model.decoder.vocab_size)
    jobs = [_Window(ids) for _ in group]
    for totals, job in zip(group, jobs, strict=True):
        totals.model.submit(job)
    for token in ids[1:]:
        first = None
        for totals, job in zip(group, jobs, strict=True):
            while not job.rows:
                totals.model.step()
                if job.error:
                    raise job.error
            logits = job.rows.popleft()
            check_finite(logits.max())
            logprobs = logits - np.float64(logsumexp(logits))
            totals.tokens += 1
            totals.loss -= logprobs[token]
            if first is None:
                first = logprobs
            else:
                totals.kl += np.einsum("i,i", np.exp(first), first - logprobs)
            totals.agreed += int(logprobs.argmax() == first.argmax())
        update(group[0].tokens)
    for totals, job in zip(group, jobs, strict=True):
        totals.model.finish(job)


def _result(totals: _Totals, is_comparable: bool) -> Result:
    model, tokens = totals.model, totals.tokens
    return Result(
        artifact=refs.display_path(model.artifact.path),
        tokens=tokens,
        perplexity=math.exp(min(totals.loss / tokens, 700)),  # JSON has no infinity
        mean_kl=max(0.0, float(totals.kl) / tokens) if is_comparable else None,
        top1_agreement=totals.agreed / tokens if is_comparable else None,
        size_bytes=sum(file.size_bytes for file in model.manifest.files.values()),
    )
