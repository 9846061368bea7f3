"""The heads of BERT and its successors: for masked words, answers, a text's class and a token's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from rbln_cli.artifact.manifest import Embedding
from rbln_cli.models import ops
from rbln_cli.models.config import TextConfig
from rbln_cli.models.family import TorchModel
from rbln_cli.models.layers import Linear, SensitiveLinear, Table, make_norm, parameter
from rbln_cli.models.text import TextEncoder
from rbln_cli.models.transformer import Outputs

Parts = Mapping[str, Callable[[], nn.Module]]
# The tensors of every head. A checkpoint may hold some that its task does not read.
_HEADS = (
    *("pooler", "cls", "head", "classifier", "pre_classifier", "qa_outputs", "decoder"),
    *("dense", "LayerNorm", "layer_norm", "vocab_transform", "vocab_layer_norm"),
)
_UNUSED = rf"text\.(({'|'.join(_HEADS)})\..*|bias)"


@dataclass(frozen=True)
class Head:
    """The paths of a head's parts, in the order in which they apply. Each may be absent."""

    dense: str | None = None
    activation: str = "gelu"  # after `dense`
    norm: str | None = None
    out: str | None = None  # masked words are scored by the token table instead
    takes_mean: bool = False  # of a text's rows, to class it; otherwise it takes the first


ANSWER, TAG = Head(out="qa_outputs"), Head(out="classifier")


class HeadedEncoder(TextEncoder):
    def __init__(self, config: TextConfig, head: Head, outputs: int, parts: Parts) -> None:
        paths = {"head_dense": head.dense, "head_norm": head.norm, "head_out": head.out}
        names = {**config.names, **{part: path for part, path in paths.items() if path}}
        width, has_bias = config.hidden_size, "head_dense" not in config.layer.no_bias
        super().__init__(
            replace(config, names=names),
            head_dense=partial(SensitiveLinear if head.out else Linear, width, width, has_bias),
            head_norm=partial(make_norm, config.layer),
            head_out=partial(SensitiveLinear, width, outputs),
            **parts,
        )
        self._head = head

    def apply_head(self, x: Tensor) -> Tensor:
        if "head_dense" in self:
            x = ops.activate(self["head_dense"](x), self._head.activation)
        return self.maybe_apply("head_out", self.maybe_apply("head_norm", x))


class ClassificationModel(HeadedEncoder):
    """Classes each wanted row: a text's first, or any of its tokens."""

    def run_head(self, hidden: Tensor, query_position: Tensor, sequences: Tensor) -> Outputs:
        if self._head.takes_mean:
            return {"logits": self.apply_head(ops.mean_rows(hidden, sequences, query_position))}
        return {"logits": self.apply_head(ops.select_rows(hidden, query_position))}


class AnswerModel(HeadedEncoder):
    def run_head(self, hidden: Tensor, query_position: Tensor, sequences: Tensor) -> Outputs:
        logits = self.apply_head(hidden)
        start, end = ops.slice_columns(logits, 0, 1), ops.slice_columns(logits, 1, 1)
        return {"start_logits": start, "end_logits": end}


class MaskedWordModel(HeadedEncoder):
    def __init__(self, config: TextConfig, head: Head, parts: Parts) -> None:
        super().__init__(config, head, config.vocab_size, parts)
        self.bias = None if "decoder" in config.layer.no_bias else parameter(config.vocab_size)
        self.decoder: Table | None = None  # the head, when it is not tied

    def run_head(self, hidden: Tensor, query_position: Tensor, sequences: Tensor) -> Outputs:
        x = self.apply_head(ops.select_rows(hidden, query_position))
        return {"logits": ops.linear(x, (self.decoder or self["tokens"]).weight, self.bias)}


class FillMaskModel(TorchModel):
    text: MaskedWordModel

    def __init__(self, prefixes: Mapping[str, str], text: MaskedWordModel, is_tied: bool) -> None:
        fallbacks = {"text.bias": ("text.decoder.bias",)}
        super().__init__(prefixes, text=text, unused=_UNUSED, fallbacks=fallbacks)
        self.tie = ("text.decoder.weight", f"text.{text.names['tokens']}.weight")
        if not is_tied:
            self.untie_head()

    def untie_head(self) -> None:
        """An untied head has its own bias too, which transformers uses in place of the other."""
        self.text.decoder = Table(*self.text["tokens"].weight.shape)
        for start in self.prefixes.keys() & {"cls.predictions.", "lm_head."}:
            self.prefixes |= {f"{start}decoder.bias": "text.bias", f"{start}bias": "text.cls.bias"}
            self.fallbacks = {"text.bias": ("text.cls.bias",)}
        self.tie = None


def with_head(
    config: Any,
    task: str,
    text: TextConfig,
    heads: Mapping[str, Head],
    prefixes: Mapping[str, str],
    parts: Parts | None = None,
) -> TorchModel:
    """`heads` has the family's for fill-mask and classify, and any others that are not the usual.
    `parts` are what its stack has beyond a `TextEncoder`'s."""
    parts = parts or {}
    if task == "embed":
        encoder = TextEncoder(text, **parts)
        return TorchModel(prefixes, text=encoder, unused=_UNUSED, embedding=Embedding())
    head = {"answer": ANSWER, "tag": TAG, "rerank": heads["classify"], **heads}[task]
    if task == "fill-mask":
        masked = MaskedWordModel(text, head, parts)
        return FillMaskModel(prefixes, masked, config.tie_word_embeddings)
    if task == "answer":
        return TorchModel(prefixes, text=AnswerModel(text, head, 2, parts), unused=_UNUSED)
    classifier = ClassificationModel(text, head, config.num_labels, parts)
    return TorchModel(prefixes, text=classifier, unused=_UNUSED)
