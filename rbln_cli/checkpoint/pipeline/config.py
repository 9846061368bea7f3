"""Reads a pipeline's configs, and refuses a setting that would change its images."""

import json
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
from packaging.version import InvalidVersion, Version

from rbln_cli.artifact.manifest import SCHEDULER
from rbln_cli.checkpoint import model_config
from rbln_cli.checkpoint.files import TextFiles
from rbln_cli.checkpoint.model_config import unsupported
from rbln_cli.errors import RecipeError
from rbln_cli.models.diffusion.config import PipelineConfig, UNetConfig, VaeConfig

INDEX = "model_index.json"
MAX_HEAD_DIM = 512
T = TypeVar("T", UNetConfig, VaeConfig)

# The only value that we take for each of these keys, which is diffusers' default.
FIXED: dict[str, dict[str, Any]] = {
    "unet": {
        "_class_name": "UNet2DConditionModel",
        "act_fn": "silu",
        "attention_type": "default",
        "resnet_time_scale_shift": "default",
        "time_embedding_type": "positional",
        "flip_sin_to_cos": True,
        "freq_shift": 0,
        "conv_in_kernel": 3,
        "conv_out_kernel": 3,
        "downsample_padding": 1,
        "mid_block_scale_factor": 1,
        **dict.fromkeys(("center_input_sample", "dual_cross_attention"), False),
        **dict.fromkeys(("only_cross_attention", "class_embeddings_concat"), False),
        **dict.fromkeys(("class_embed_type", "num_class_embeds", "num_attention_heads")),
        **dict.fromkeys(("encoder_hid_dim", "encoder_hid_dim_type", "timestep_post_act")),
        **dict.fromkeys(("time_embedding_dim", "time_embedding_act_fn", "quantization_config")),
        "reverse_transformer_layers_per_block": None,
    },
    "vae": {
        "_class_name": "AutoencoderKL",
        "act_fn": "silu",
        "out_channels": 3,
        "quantization_config": None,
    },
}
# Keys for training, and for blocks and pipelines that we lack.
HARMLESS = {
    "unet": {
        *("dropout", "addition_embed_type_num_heads", "cross_attention_norm"),
        *("mid_block_only_cross_attention", "resnet_skip_time_act", "resnet_out_scale_factor"),
    },
    "vae": {"in_channels", "down_block_types", "sample_size", "use_quant_conv", "shift_factor"},
}
_PER_LEVEL = (
    *("down_block_types", "up_block_types", "layers_per_block"),
    *("transformer_layers_per_block", "attention_head_dim"),
)


def read_config(files: TextFiles, name: str, components: list[str]) -> PipelineConfig:
    index = files.json(INDEX)
    for path in (*(f"{component}/config.json" for component in components), SCHEDULER):
        if not files.has(path):
            is_refiner = path == "text_encoder/config.json" and "text_encoder_2" in components
            cause = ", as a refiner does, which only improves an image" if is_refiner else ""
            raise RecipeError(f"{name} lacks {path}{cause}; name a whole text-to-image pipeline")
    unknown: dict[str, list[str]] = {}
    encoders = {role: _text_config(files, name, role, unknown) for role in components[:-2]}
    unet = _convert(files, name, "unet", UNetConfig, unknown)
    vae = _convert(files, name, "vae", VaeConfig, unknown)
    config = PipelineConfig(
        text_encoders=encoders,
        unet=unet,
        vae=vae,
        latent_size=_latent_size(files, unet),
        zeros_for_no_prompt=len(encoders) > 1
        and bool(index.get("force_zeros_for_empty_prompt", True)),
        unknown_keys=unknown,
    )
    if unet.in_channels != vae.latent_channels:
        raise RecipeError(
            f"the UNet of {name} takes {unet.in_channels} channels and its latents have "
            f"{vae.latent_channels}, so it needs an image too, as for inpainting; run it with "
            "diffusers"
        )
    if fault := next(_mismatches(config), None):
        raise RecipeError(f"the configs of {name} do not fit together: {fault}; save it again")
    return config


def _text_config(files: TextFiles, name: str, role: str, unknown: dict[str, list[str]]) -> Any:
    from transformers import CLIPTextConfig

    path = f"{role}/config.json"
    stored = files.json(path)
    if stored.get("model_type") != CLIPTextConfig.model_type:
        raise unsupported(name, path, f"the model_type {stored.get('model_type')!s:.60}")
    for key in ("use_attention_mask", "quantization_config"):
        if stored.get(key):
            raise unsupported(name, path, key)
    model_config.check(f"{name}/{role}", stored, family_is_causal=True)
    unknown[path] = list(model_config.unknown_keys(stored))
    try:
        return CLIPTextConfig.from_dict(stored)
    except Exception as error:  # its validators raise many kinds
        raise RecipeError(f"transformers refuses {files.path / path}: {error}") from None


def _convert(
    files: TextFiles, name: str, role: str, kind: type[T], unknown: dict[str, list[str]]
) -> T:
    path = f"{role}/config.json"
    stored = files.json(path)
    for key, default in FIXED[role].items():
        value = stored.get(key, default)
        is_default_by_level = isinstance(value, list) and value == [default] * len(value)
        if value != default and not is_default_by_level:
            raise unsupported(name, path, f"{key}: {json.dumps(value):.80}")
    known = {*kind.__annotations__, *FIXED[role], *HARMLESS[role]}
    unknown[path] = [key for key in stored if key not in known and key[:1] != "_" and stored[key]]
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        key = str(error).rpartition("$.")[2].rstrip("`").partition("[")[0]
        raise unsupported(name, path, f"{key}: {json.dumps(stored.get(key)):.200}") from None


def _latent_size(files: TextFiles, unet: UNetConfig) -> tuple[int, int]:
    size = unet.sample_size or 64
    if not isinstance(size, int):
        return size[0], size[1]
    try:
        version = Version(str(files.json("unet/config.json").get("_diffusers_version")))
    except InvalidVersion:
        return size, size
    if version.release < (0, 9):  # those wrote 32 by mistake, and diffusers corrects it
        size = max(size, 64)
    return size, size


def _mismatches(config: PipelineConfig) -> Iterator[str]:
    unet, vae, encoders = config.unet, config.vae, list(config.text_encoders.values())
    for key in _PER_LEVEL:
        if len(unet.by_level(key)) != len(unet.block_out_channels):
            yield f"the UNet's {key} is not as long as its block_out_channels"
    if len(vae.up_block_types) != len(vae.block_out_channels):
        yield "the VAE's up_block_types is not as long as its block_out_channels"
    for part, label in ((unet, "UNet"), (vae, "VAE")):
        if any(width % part.norm_num_groups for width in part.block_out_channels):
            yield f"the {label}'s norm_num_groups does not divide its channels"
    heads = zip(unet.block_out_channels, unet.by_level("attention_head_dim"), strict=True)
    if any(width % count or width // count > MAX_HEAD_DIM for width, count in heads):
        yield f"the UNet's channels do not divide into heads of at most {MAX_HEAD_DIM}"
    if vae.mid_block_add_attention and vae.block_out_channels[-1] > MAX_HEAD_DIM:
        yield f"the VAE's attention is wider than {MAX_HEAD_DIM}"
    if unet.out_channels != unet.in_channels:
        yield "the UNet's out_channels are not its in_channels"
    if any(
        len(each) != vae.latent_channels for each in (vae.latents_mean, vae.latents_std) if each
    ):
        yield "the VAE's latents_mean or latents_std lacks a channel"
    if unet.cross_attention_dim != sum(encoder.hidden_size for encoder in encoders):
        yield "the UNet's cross_attention_dim is not the text encoders' width"
    if len({encoder.max_position_embeddings for encoder in encoders}) > 1:
        yield "the text encoders take prompts of different lengths"
    if bool(unet.addition_embed_type) != config.is_xl:
        yield "only the UNet of XL, and no other, has an addition_embed_type"
    added_size = encoders[-1].projection_dim + 6 * (unet.addition_time_embed_dim or 0)
    if config.is_xl and unet.projection_class_embeddings_input_dim != added_size:
        yield "the UNet does not take a pooled prompt and six sizes"
    sinusoids = (unet.block_out_channels[0], unet.time_cond_proj_dim, unet.addition_time_embed_dim)
    if any(size % 2 or size < 4 for size in sinusoids if size):
        yield "an embedding of the time has an odd size"
