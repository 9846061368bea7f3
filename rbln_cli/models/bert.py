"""BERT: with no head to embed, or with a head for masked words or for question answering."""

from typing import Any

from torch import Tensor

from rbln_cli.artifact.manifest import Embedding
from rbln_cli.errors import RecipeError
from rbln_cli.models import Family, ops
from rbln_cli.models.config import LayerConfig, TextConfig
from rbln_cli.models.family import TorchModel
from rbln_cli.models.layers import Linear, Table, make_norm, parameter
from rbln_cli.models.text import TextEncoder
from rbln_cli.models.transformer import Outputs

STACK = {
    "tokens": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "positions": "embeddings.position_embeddings",
    "embed_norm": "embeddings.LayerNorm",
    "layers": "encoder.layer",
}
PREFIXES = dict.fromkeys(("", "bert.", "cls.predictions.", "cls.predictions.transform."), "text.")
HEADS = r"text\.((pooler|cls|classifier|qa_outputs|dense|LayerNorm|decoder)\..*|bias)"


def attention_names(block: str, inner: str) -> dict[str, str]:
    qkv = {"q": f"{inner}.query", "k": f"{inner}.key", "v": f"{inner}.value"}
    names = qkv | {"out": "output.dense", "attention_norm": "output.LayerNorm"}
    return {part: f"{block}.{path}" for part, path in names.items()}


class Bert(TextEncoder):
    def __init__(self, config: Any) -> None:
        position_type = getattr(config, "position_embedding_type", "absolute")
        if config.is_decoder or position_type != "absolute":
            raise RecipeError("BERT as a decoder, or with relative positions, is not supported")
        mlp = {"mlp_norm": "output.LayerNorm", "up": "intermediate.dense", "down": "output.dense"}
        names = attention_names("attention", "self") | mlp
        layer = LayerConfig.from_hf(config, names, norm_first=False)
        types = config.type_vocab_size
        super().__init__(TextConfig.from_hf(config, STACK, layer, causal=False, token_types=types))


class BertForMaskedLM(Bert):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.dense = Linear(config.hidden_size, config.hidden_size)
        self.LayerNorm = make_norm(self.config.layer)
        self.bias = parameter(config.vocab_size)
        self.decoder: Table | None = None  # the head, when it is not tied

    def head(self, hidden: Tensor, query_position: Tensor) -> Outputs:
        x = self.dense(ops.select_rows(hidden, query_position))
        x = self.LayerNorm(ops.activate(x, self.config.layer.activation))
        head = self.decoder or self["tokens"]
        return {"logits": ops.linear(x, head.weight, self.bias)}


class BertForQuestionAnswering(Bert):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.qa_outputs = Linear(config.hidden_size, 2)

    def head(self, hidden: Tensor, query_position: Tensor) -> Outputs:
        logits = self.qa_outputs(hidden)
        start, end = ops.slice_columns(logits, 0, 1), ops.slice_columns(logits, 1, 1)
        return {"start_logits": start, "end_logits": end}


class FillMaskModel(TorchModel):
    text: BertForMaskedLM

    def __init__(self, config: Any) -> None:
        fallbacks = {"text.bias": ("text.decoder.bias",)}
        super().__init__(PREFIXES, text=BertForMaskedLM(config), unused=HEADS, fallbacks=fallbacks)
        self.tie = ("text.decoder.weight", f"text.{STACK['tokens']}.weight")
        if not config.tie_word_embeddings:
            self.untie_head()

    def untie_head(self) -> None:
        """An untied head has its own bias too, which transformers uses in place of the other."""
        self.text.decoder = Table(*self.text["tokens"].weight.shape)
        self.prefixes = PREFIXES | {
            "cls.predictions.decoder.bias": "text.bias",
            "cls.predictions.bias": "text.cls.bias",
        }
        self.fallbacks = {"text.bias": ("text.cls.bias",)}
        self.tie = None


def build(config: Any, family: Family) -> TorchModel:
    if family.task == "fill-mask":
        return FillMaskModel(config)
    if family.task == "answer":
        return TorchModel(PREFIXES, text=BertForQuestionAnswering(config), unused=HEADS)
    return TorchModel(PREFIXES, text=Bert(config), unused=HEADS, embedding=Embedding())
