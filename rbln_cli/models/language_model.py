"""Builds any of `DECODERS`: with its head to chat, without to embed, or inside another family."""

from dataclasses import replace
from typing import Any

from rbln_cli.artifact.manifest import Embedding
from rbln_cli.errors import RecipeError
from rbln_cli.models import Family
from rbln_cli.models.decoders import DECODERS, text_config
from rbln_cli.models.family import TorchModel, text_prefixes
from rbln_cli.models.text import Decoder, TextEncoder


def inner_decoder(config: Any, tied_head: bool) -> tuple[Decoder, str]:
    """A multimodal model's decoder and its class name. transformers does not cap its logits."""
    text = replace(text_config(config), logit_softcap=None)
    return Decoder(text, tied_head), DECODERS[config.model_type].architecture("chat")


def build(config: Any, family: Family) -> TorchModel:
    bidirectional = getattr(config, "is_causal", None) is False
    if family.task == "embed":
        is_embedding_gemma = (
            family.model_type == "gemma3_text" and config.use_bidirectional_attention
        )
        text = text_config(config, bidirectional or is_embedding_gemma)
        if text.long_rope_after:
            raise RecipeError("LongRoPE is supported for the task chat only, not for embed")
        return TorchModel(
            text_prefixes("text"),
            text=TextEncoder(text),
            unused=r"text\.(lm_head|score)\.weight",
            fallbacks={"text.embed_tokens.weight": ("text.lm_head.weight",)},
            embedding=Embedding(pooling="mean" if is_embedding_gemma else "last"),
        )
    if bidirectional:
        raise RecipeError(
            "this checkpoint has is_causal: false, so it is bidirectional and cannot chat; if it "
            "was trained to embed, set the recipe's task to embed"
        )
    decoder = Decoder(text_config(config), config.tie_word_embeddings)
    unused = DECODERS[config.model_type].unused
    return TorchModel(text_prefixes("decoder"), decoder=decoder, unused=unused)
