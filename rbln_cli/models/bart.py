"""BART: an encoder, and a decoder that attends to it. To embed a text, both run over it."""

import itertools
from typing import Any

from torch import Tensor

from rbln_cli.artifact.manifest import Embedding
from rbln_cli.models import Family, ops
from rbln_cli.models.config import LayerConfig, TextConfig
from rbln_cli.models.decoders import ATTENTION, OPT
from rbln_cli.models.family import TorchModel
from rbln_cli.models.text import Decoder, TextEncoder
from rbln_cli.models.transformer import CrossAttention, EncoderAttention, Outputs

STACK = {
    "tokens": "embed_tokens",
    "positions": "embed_positions",
    "embed_norm": "layernorm_embedding",
    "layers": "layers",
}
CROSS = {f"cross_{part}": f"encoder_attn.{part}_proj" for part in ATTENTION}
CROSS["cross_norm"] = "encoder_attn_layer_norm"


def _stack_config(config: Any, stack: str) -> TextConfig:
    """`stack` is "encoder" or "decoder"."""
    layer = LayerConfig.from_hf(
        config,
        OPT | CROSS if stack == "decoder" else OPT,
        norm_first=False,
        heads=getattr(config, f"{stack}_attention_heads"),
        intermediate_size=getattr(config, f"{stack}_ffn_dim"),
    )
    return TextConfig.from_hf(
        config,
        STACK,
        layer,
        layers=(layer,) * getattr(config, f"{stack}_layers"),
        causal=stack == "decoder",
        embed_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
        position_offset=2,
    )


class BartDecoder(Decoder):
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
        head_dim, scale = self.config.layer.head_dim, self.config.layer.attention_scale

        caches = itertools.count(len(self.config.layers))  # these follow the layers' own

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            cache = next(caches)
            return ops.cross_attention(q, k, v, source_slot, source_end, head_dim, scale, cache)

        x = self.embed(input_ids, None, cache_position)
        cross = CrossAttention(encoder_hidden_states, attend)
        return self.decode(x, cache_position, attention_end, query_position, cross)


class BartModel(TextEncoder):
    """The encoder and the decoder in one graph. The decoder gets the text shifted right by one."""

    def __init__(self, config: Any) -> None:
        super().__init__(_stack_config(config, "encoder"))
        self.decoder = TextEncoder(_stack_config(config, "decoder"))

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        sequence_ids: Tensor,
        decoder_input_ids: Tensor,
    ) -> Outputs:
        x = self.embed(input_ids, None, position_ids)
        encoded = self.encode(x, position_ids, sequence_ids)["last_hidden_state"]
        attend = EncoderAttention(self.decoder.config.layer, sequence_ids=sequence_ids)
        x = self.decoder.embed(decoder_input_ids, None, position_ids)
        outputs = self.decoder.encode(
            x, position_ids, sequence_ids, CrossAttention(encoded, attend)
        )
        return outputs | {"encoder_last_hidden_state": encoded}


def _model(decoder_path: str, **parts: Any) -> TorchModel:
    paths = {"encoder.": "text.", "decoder.": f"{decoder_path}.", "shared.": "shared."}
    prefixes = {root + name: path for root in ("", "model.") for name, path in paths.items()}
    prefixes |= {name: f"decoder.{name}" for name in ("lm_head.", "final_logits_bias")}
    # A checkpoint may store the shared token table under any of four names.
    tables = ("text.embed_tokens.weight", f"{decoder_path}.embed_tokens.weight")
    fallbacks = dict.fromkeys(tables, ("shared.weight", *tables, "decoder.lm_head.weight"))
    return TorchModel(
        prefixes,
        unused=r"shared\.weight|decoder\.(lm_head\.weight|final_logits_bias)|.*\.version",
        fallbacks=fallbacks | {"decoder.final_logits_bias": ()},
        **parts,
    )


def build(config: Any, family: Family) -> TorchModel:
    if family.task == "embed":
        embedding = Embedding(decoder_start_id=config.decoder_start_token_id)
        return _model("text.decoder", text=BartModel(config), embedding=embedding)
    text = TextEncoder(_stack_config(config, "encoder"))
    decoder = BartDecoder(
        _stack_config(config, "decoder"), config.tie_word_embeddings, head_bias=True
    )
    return _model(
        "decoder", text=text, decoder=decoder, submodules={"text": ("encoder", "BartModel")}
    )
