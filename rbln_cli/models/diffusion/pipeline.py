"""Puts a pipeline's modules together. Each one's role is its folder in the checkpoint."""

from __future__ import annotations  # while torch.fx traces, `Tensor` is a wrapper, not the class

from typing import Any

from torch import Tensor, nn

from rbln_cli.models import Family, clip, ops
from rbln_cli.models.diffusion.config import PipelineConfig
from rbln_cli.models.diffusion.unet import UNet
from rbln_cli.models.diffusion.vae import VaeDecoder
from rbln_cli.models.family import TorchModel
from rbln_cli.models.transformer import Outputs

_VAE_ATTENTION = "mid_block.attentions.0"
_OLD_VAE_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_CLASSES = {
    "text_encoder": "CLIPTextModel",
    "text_encoder_2": "CLIPTextModelWithProjection",
    "unet": "UNet2DConditionModel",
    "vae": "AutoencoderKL",
}


class PromptEncoder(clip.TextModel):
    """XL takes the states from before the last layer, and its second encoder's pooled row."""

    def __init__(self, config: Any, is_xl: bool, is_pooled: bool) -> None:
        super().__init__(config, config.projection_dim if is_pooled else None)
        self.is_xl = is_xl

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        sequence_ids: Tensor,
        query_position: Tensor | None = None,
    ) -> Outputs:
        outputs = self.encode(self.embed(input_ids, None, position_ids), position_ids, sequence_ids)
        last = self.final_layer_norm(outputs["last_hidden_state"])
        states = outputs[f"hidden_states.{len(self['layers']) - 1}"] if self.is_xl else last
        if self.projection is None or query_position is None:
            return {"prompt_embeds": states}
        pooled = self.projection(ops.select_rows(last, query_position))
        return {"text_embeds": pooled, "prompt_embeds": states}


def build(config: PipelineConfig, family: Family) -> TorchModel:
    parts: dict[str, nn.Module] = {}
    prefixes = {"unet.": "unet.", "vae.": "vae.", "vae.decoder.": "vae."}
    for old, new in _OLD_VAE_NAMES.items():
        prefixes[f"vae.decoder.{_VAE_ATTENTION}.{old}."] = f"vae.{_VAE_ATTENTION}.{new}."
    for role, text_config in config.text_encoders.items():
        parts[role] = PromptEncoder(text_config, config.is_xl, role == "text_encoder_2")
        prefixes[f"{role}."] = prefixes[f"{role}.text_model."] = f"{role}."
        prefixes[f"{role}.text_projection."] = f"{role}.projection."
    parts["unet"] = UNet(config.unet, config.latent_size)
    parts["vae"] = VaeDecoder(config.vae, config.latent_size)
    return TorchModel(
        prefixes,
        parts=parts,
        submodules={role: (role, _CLASSES[role]) for role in parts},
        left_out=["vae.encoder.", "vae.quant_conv.", "text_encoder.projection."],
        unquantized=list(config.text_encoders),
        overflows_float16=["vae"] if config.is_xl and config.vae.force_upcast else [],
    )
