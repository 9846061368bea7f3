"""BART: an encoder, and a decoder that attends to it. To embed, both read the text."""

from typing import Any

from torch import Tensor

from rbln_cli.artifact.manifest import Embedding
from rbln_cli.models import ops
from rbln_cli.models.decoders import OPT
from rbln_cli.models.family import TorchModel
from rbln_cli.models.text import Decoder, Packed, TextConfig, TextEncoder
from rbln_cli.models.transformer import EncoderStates, LayerConfig, Outputs, Uncached

TEXT = {"tokens": "embed_tokens", "positions": "embed_positions"}
TEXT |= {"embed_norm": "layernorm_embedding", "layers": "layers"}
CROSS = {f"cross_{role}": f"encoder_attn.{role}_proj" for role in ("q", "k", "v", "out")}
CROSS["cross_norm"] = "encoder_attn_layer_norm"


def _half(config: Any, name: str) -> TextConfig:
    sizes = {
        "heads": getattr(config, f"{name}_attention_heads"),
        "intermediate_size": getattr(config, f"{name}_ffn_dim"),
    }
    names = OPT | CROSS if name == "decoder" else OPT
    return TextConfig(
        names=TEXT,
        layer=LayerConfig.of(config, names, norm_first=False, **sizes),
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        windows=(None,) * getattr(config, f"{name}_layers"),
        causal=name == "decoder",
        embed_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
        position_offset=2,
        tied_head=config.tie_word_embeddings,
    )


class Writer(Decoder):
    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        cache_position: Tensor,
        attention_end: Tensor,
        query_position: Tensor,
        encoder_hidden_states: Tensor,
        source_slot: Tensor,
        source_end: Tensor,
    ) -> Outputs:
        shape = self.config.layer.head_dim, self.config.layer.attention_scale

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return ops.cross_attention(q, k, v, source_slot, source_end, *shape)

        x, source = (
            self.embed(input_ids, None, cache_position),
            EncoderStates(encoder_hidden_states, attend),
        )
        return self.decode(x, cache_position, attention_end, query_position, source)


class Both(TextEncoder):
    """The decoder is fed the text again, one token late."""

    def __init__(self, config: Any) -> None:
        super().__init__(_half(config, "encoder"))
        self.decoder = TextEncoder(_half(config, "decoder"))

    def encode(self, rows: Packed, source: EncoderStates | None = None) -> Outputs:
        encoded = super().encode(rows)["last_hidden_state"]
        source = EncoderStates(
            encoded, Uncached(self.decoder.config.layer, None, rows.sequence_ids)
        )
        found = self.decoder.encode(rows._replace(input_ids=rows.decoder_input_ids), source)
        return found | {"encoder_last_hidden_state": encoded}


def _model(role: str, **parts: Any) -> TorchModel:
    """The one table of tokens may be under any of four names. `role` is the decoder's."""
    ours = {"encoder.": "text.", "decoder.": f"{role}.", "shared.": "shared."}
    prefixes = {root + name: to for root in ("", "model.") for name, to in ours.items()}
    prefixes |= {name: f"decoder.{name}" for name in ("lm_head.", "final_logits_bias")}
    tables = ("text.embed_tokens.weight", f"{role}.embed_tokens.weight")
    copies = dict.fromkeys(tables, ("shared.weight", *tables, "decoder.lm_head.weight"))
    return TorchModel(
        prefixes,
        unused=r"shared\.weight|decoder\.(lm_head\.weight|final_logits_bias)|.*\.version",
        copies=copies | {"decoder.final_logits_bias": ()},
        **parts,
    )


def summarizer(config: Any, _: object) -> TorchModel:
    return _model(
        "decoder",
        text=TextEncoder(_half(config, "encoder")),
        decoder=Writer(_half(config, "decoder"), head_bias=True),
        submodules={"text": ("encoder", "BartModel")},
    )


def bare(config: Any, _: object) -> TorchModel:
    embedding = Embedding(decoder_start_id=config.decoder_start_token_id)
    return _model("text.decoder", text=Both(config), embedding=embedding)
