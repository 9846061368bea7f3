"""BERT: bare, with the head that fills masks, or with the one that finds an answer's span."""

from typing import Any

from rbln_cli.artifact.manifest import Embedding
from rbln_cli.errors import RecipeError
from rbln_cli.models import ops
from rbln_cli.models.family import TorchModel
from rbln_cli.models.layers import Linear, Table, parameter
from rbln_cli.models.text import Packed, TextConfig, TextEncoder
from rbln_cli.models.transformer import EncoderStates, LayerConfig, Outputs

TEXT = {
    "tokens": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "positions": "embeddings.position_embeddings",
    "embed_norm": "embeddings.LayerNorm",
    "layers": "encoder.layer",
}
PREFIXES = dict.fromkeys(("", "bert.", "cls.predictions.", "cls.predictions.transform."), "text.")
HEADS = r"text\.((pooler|cls|classifier|qa_outputs|dense|LayerNorm|decoder)\..*|bias)"


def attention_names(block: str, inner: str) -> dict[str, str]:
    names = {"q": f"{inner}.query", "k": f"{inner}.key", "v": f"{inner}.value"}
    names |= {"out": "output.dense", "attention_norm": "output.LayerNorm"}
    return {role: f"{block}.{path}" for role, path in names.items()}


class Bert(TextEncoder):
    def __init__(self, config: Any) -> None:
        if (
            config.is_decoder
            or getattr(config, "position_embedding_type", "absolute") != "absolute"
        ):
            raise RecipeError("BERT as a decoder, or with relative positions, is not supported")
        names = attention_names("attention", "self") | {"mlp_norm": "output.LayerNorm"}
        names |= {"up": "intermediate.dense", "down": "output.dense"}
        super().__init__(
            TextConfig(
                names=TEXT,
                layer=LayerConfig.of(config, names, norm_first=False),
                vocab_size=config.vocab_size,
                max_positions=config.max_position_embeddings,
                windows=(None,) * config.num_hidden_layers,
                causal=False,
                token_types=config.type_vocab_size,
                tied_head=config.tie_word_embeddings,
            )
        )


class MaskedLM(Bert):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.dense = Linear(config.hidden_size, config.hidden_size)
        self.LayerNorm, self.bias = self.config.layer.norm(), parameter(config.vocab_size)
        self.decoder = (
            None if self.config.tied_head else Table(config.vocab_size, config.hidden_size)
        )

    def encode(self, rows: Packed, source: EncoderStates | None = None) -> Outputs:
        found = super().encode(rows)
        x = self.dense(ops.select_rows(found["last_hidden_state"], rows.query_position))
        x = self.LayerNorm(ops.activate(x, self.config.layer.activation))
        return found | {"logits": ops.linear(x, (self.decoder or self["tokens"]).weight, self.bias)}


class SpanFinder(Bert):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.qa_outputs = Linear(config.hidden_size, 2)

    def encode(self, rows: Packed, source: EncoderStates | None = None) -> Outputs:
        found = super().encode(rows)
        both = self.qa_outputs(found["last_hidden_state"])
        start, end = (ops.slice_columns(both, column, 1) for column in (0, 1))
        return found | {"start_logits": start, "end_logits": end}


def bare(config: Any, _: object) -> TorchModel:
    return TorchModel(PREFIXES, text=Bert(config), unused=HEADS, embedding=Embedding())


def masked(config: Any, _: object) -> TorchModel:
    tie = ("text.decoder.weight", f"text.{TEXT['tokens']}.weight")
    if config.tie_word_embeddings:
        copies = {"text.bias": ("text.decoder.bias",)}
        return TorchModel(PREFIXES, text=MaskedLM(config), unused=HEADS, copies=copies, tie=tie)
    # Untied, the bias that counts is the head's own.
    own_bias = {
        "cls.predictions.decoder.bias": "text.bias",
        "cls.predictions.bias": "text.cls.bias",
    }
    copies = {"text.bias": ("text.cls.bias",)}
    return TorchModel(PREFIXES | own_bias, text=MaskedLM(config), unused=HEADS, copies=copies)


def answering(config: Any, _: object) -> TorchModel:
    return TorchModel(PREFIXES, text=SpanFinder(config), unused=HEADS)
