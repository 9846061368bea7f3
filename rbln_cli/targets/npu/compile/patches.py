"""Changes a transformers model in memory, so that optimum-rbln compiles what it really computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from rbln_cli.models.family import ImageEncoder, TorchModel
from rbln_cli.targets.npu import limits, sdk
from rbln_cli.targets.npu.families import npu_family


def patch_model(hf_model: Any, model: TorchModel, architecture: str, dtype: torch.dtype) -> None:
    config = hf_model.config
    if model.decoder and model.vision:
        # transformers ignores this in most multimodal models; the vendor would not.
        config.text_config.final_logit_softcapping = model.decoder.config.logit_softcap
    if limits.language_config(model, architecture):
        _drop_dynamic_rope(config.get_text_config())
    match npu_family(architecture).patch:
        case "head_bias":
            # The vendor's decoder ends at the head, without the bias that transformers adds.
            hf_model.lm_head.bias = torch.nn.Parameter(hf_model.final_logits_bias[0].to(dtype))
            # Without this key it sizes the decoder's caches by the encoder's heads.
            config.d_kv = config.d_model // config.decoder_attention_heads
        case "tower_size" if isinstance(model.vision, ImageEncoder):
            _resize_tower(hf_model, model.vision)
            hf_model.to(dtype)  # transformers keeps the Q-Former wider, and the vendor never casts
        case "image_tokens" if isinstance(model.vision, ImageEncoder):
            # The vendor needs this key, which transformers does not write.
            hf_model.vlm.config.vision_config.num_image_tokens = model.vision.tower.patches
        case "patch_size":
            # The vendor needs this key, which a checkpoint may lack.
            for tower in (config.vision_config, hf_model.model.visual.config):
                tower.spatial_patch_size = tower.patch_size
        case "partial_rope":
            # The vendor reads a key that keeps its default, whatever rope_parameters says.
            text = config.get_text_config()
            text.partial_rotary_factor = text.rope_parameters.get("partial_rotary_factor", 1.0)


def _drop_dynamic_rope(config: Any) -> None:
    """It equals plain RoPE up to max_position_embeddings, and the vendor's fails on any less."""
    for rope in limits.rope_settings(config):
        if rope["rope_type"] == "dynamic":
            rope["rope_type"] = "default"


@torch.no_grad()
def _resize_tower(hf_model: Any, vision: ImageEncoder) -> None:
    """The vendor accepts `interpolate_pos_encoding` for BLIP-2 and ignores it, so the tower is made
    into one that was trained at our size."""
    side = vision.spec.height
    embeddings = hf_model.vision_model.embeddings
    rows = torch.empty(1, vision.tower.patches + 1, embeddings.embed_dim, device="meta")
    table = embeddings.float().interpolate_pos_encoding(rows, side, side)
    embeddings.position_embedding = torch.nn.Parameter(table)
    for config in (hf_model.config.vision_config, hf_model.vision_model.config):
        config.image_size = side
        config.num_channels = 3


@contextmanager
def causal_image_layers(model: TorchModel, architecture: str) -> Iterator[None]:
    """In Gemma 4 an image's tokens look ahead only in the sliding layers, and the vendor lets them
    in all. It builds the decoder itself, so that class is changed for the time of the compile."""
    if not (model.decoder and limits.has_causal_image_layers(model)):
        yield
        return
    vendor_class = sdk.vendor_class(model.classes.get("decoder", architecture))
    wrap, layers = vendor_class._wrap_model_if_needed, model.decoder.config.layers

    def wrap_causally(hf_model: Any, rbln_config: Any) -> Any:
        wrapper = wrap(hf_model, rbln_config)
        for layer, theirs in zip(layers, wrapper.model.model.layers, strict=True):
            if layer.causal_images:
                theirs.self_attn.get_attention_op().register_forward_pre_hook(_attend_as_text)
        return wrapper

    with mock.patch.object(vendor_class, "_wrap_model_if_needed", wrap_causally):
        yield


def _attend_as_text(attention: Any, _: Any) -> None:
    if attention.phase == "image_prefill":
        attention.phase = "prefill"


def patched_class(model: TorchModel, architecture: str) -> Any:
    """The vendor's class, with the right input shape for a projector at the root. There is no
    option for that shape. The vendor looks classes up by name, so a subclass keeps the name."""
    vendor_class = sdk.vendor_class(architecture)
    needed = limits.projector_input(model, architecture)
    if needed is None or needed.folder:
        return vendor_class

    def update(_: Any, /, **kwargs: Any) -> Any:
        config = vendor_class._update_rbln_config(**kwargs)
        (graph,) = config.compile_cfgs
        ((name, _, dtype),) = graph.input_info
        graph.input_info = [(name, needed.shape, dtype)]
        return config

    return type(
        vendor_class.__name__, (vendor_class,), {"_update_rbln_config": classmethod(update)}
    )
