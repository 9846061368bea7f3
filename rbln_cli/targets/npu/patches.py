"""Changes a transformers model in memory, so that optimum-rbln compiles what it really computes."""

from collections.abc import Callable
from typing import Any

import torch

from rbln_cli.models.family import TorchModel


def before_compiling(theirs: Any, ours: TorchModel, dtype: torch.dtype) -> None:
    if ours.decoder and ours.vision:
        # transformers ignores this in a multimodal model; the vendor would not.
        theirs.config.text_config.final_logit_softcapping = None
    if mending := _MENDINGS.get(type(theirs).__name__):
        mending(theirs, ours, dtype)


def image_inputs(model: TorchModel, architecture: str) -> tuple[str, str, list[int]] | None:
    """The folder, name and right shape of an input that the vendor sizes by a guess."""
    vision: Any = model.vision
    if architecture.startswith("LlavaNext"):
        width = vision.tower.config.hidden_size * len(vision.chosen)
        return "", "image_features", [1, vision.tower.patches, width]
    if architecture.startswith("Blip2"):
        rows = vision.tower.lead + vision.tower.patches
        return "qformer", "encoder_hidden_states", [1, rows, vision.tower.config.hidden_size]
    return None


def with_input_shape(kind: Any, shape: list[int]) -> Any:
    """The vendor's class, with another shape for its own graph's input. It has no option for that,
    and finds its way by class names, so the subclass keeps the name."""

    def update(_: Any, /, **given: Any) -> Any:
        config = kind._update_rbln_config(**given)
        (graph,) = config.compile_cfgs
        ((name, _, dtype),) = graph.input_info
        graph.input_info = [(name, shape, dtype)]
        return config

    return type(kind.__name__, (kind,), {"_update_rbln_config": classmethod(update)})


def _bart(theirs: Any, ours: TorchModel, dtype: torch.dtype) -> None:
    # The vendor's decoder ends at the head, without the bias that transformers adds after it.
    theirs.lm_head.bias = torch.nn.Parameter(theirs.final_logits_bias[0].to(dtype))
    # Without this key it sizes the decoder's caches by the encoder's heads.
    theirs.config.d_kv = theirs.config.d_model // theirs.config.decoder_attention_heads


@torch.no_grad()
def _blip2(theirs: Any, ours: TorchModel, dtype: torch.dtype) -> None:
    """The vendor accepts `interpolate_pos_encoding` and ignores it, so the tower is made into one
    that was trained at our size."""
    assert ours.vision
    side, embeddings = ours.vision.spec.height, theirs.vision_model.embeddings
    rows = torch.empty(1, ours.vision.tower.patches + 1, embeddings.embed_dim, device="meta")
    table = embeddings.float().interpolate_pos_encoding(rows, side, side)
    embeddings.position_embedding = torch.nn.Parameter(table)
    for config in (theirs.config.vision_config, theirs.vision_model.config):
        config.image_size, config.num_channels = side, 3
    theirs.to(dtype)  # transformers keeps the Q-Former wider, and the vendor does not cast for it


def _colpali(theirs: Any, ours: TorchModel, dtype: torch.dtype) -> None:
    assert ours.vision
    # The vendor needs this key, which transformers does not write.
    theirs.vlm.config.vision_config.num_image_tokens = ours.vision.tower.patches


_MENDINGS: dict[str, Callable[[Any, TorchModel, torch.dtype], None]] = {
    "BartForConditionalGeneration": _bart,
    "Blip2ForConditionalGeneration": _blip2,
    "ColPaliForRetrieval": _colpali,
}
