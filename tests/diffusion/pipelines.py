"""Tiny seeded pipelines, saved and run by diffusers."""

import diffusers as df
import numpy as np
import torch
import transformers as tf
from tokenizers import pre_tokenizers

from tests import tiny

df.logging.set_verbosity_error()
df.logging.disable_progress_bar()

PROMPT, NEGATIVE = "The lighthouse, at dusk! (été)", "the fog"
LENGTH = 40
SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
UNET = {
    "sample_size": 8,
    "block_out_channels": (16, 24, 64),  # the last fills the kernels' groups
    "down_block_types": ("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
    "layers_per_block": 1,
    "attention_head_dim": 2,
    "cross_attention_dim": 20,
    "norm_num_groups": 4,
}
XL_UNET = UNET | {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 2,
    "transformer_layers_per_block": (1, 2, 1),
    "attention_head_dim": (1, 3, 4),
    "use_linear_projection": True,
    "cross_attention_dim": 20 + 28,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 28 + 6 * 8,
}
VAE = {
    "block_out_channels": (8, 12, 64),
    "down_block_types": ("DownEncoderBlock2D",) * 3,
    "up_block_types": ("UpDecoderBlock2D",) * 3,
    "norm_num_groups": 4,
}
NO_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


def tokenizer(pad_token="<|endoftext|>", length=LENGTH):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("t", "h"), ("th", "e</w>"), ("a", "t</w>"), ("u", "s")]
    words = [*letters, *(f"{c}</w>" for c in letters), *map("".join, merges)]
    vocab = {word: id for id, word in enumerate([*words, "<|startoftext|>", "<|endoftext|>"])}
    return tf.CLIPTokenizer(vocab, merges, pad_token=pad_token, model_max_length=length)


def text_encoder(kind=tf.CLIPTextModel, width=20, **changes):
    sizes = {"hidden_size": width, "intermediate_size": 36, "projection_dim": width}
    sizes |= {"num_hidden_layers": 3, "num_attention_heads": 2, "max_position_embeddings": LENGTH}
    tokens = {"vocab_size": len(tokenizer()), "bos_token_id": 0, "eos_token_id": 2}
    return kind(tf.CLIPTextConfig(**sizes | tokens | changes))


def parts(scheduler, unet, vae=VAE, pad_token="<|endoftext|>", **text):
    return {
        "text_encoder": text_encoder(**text),
        "tokenizer": tokenizer(pad_token),
        "unet": df.UNet2DConditionModel(**unet),
        "vae": df.AutoencoderKL(**vae),
        "scheduler": scheduler,
    }


def sd1():
    scheduler = df.PNDMScheduler(**SCHEDULE, skip_prk_steps=True, steps_offset=1)
    return df.StableDiffusionPipeline(**parts(scheduler, UNET), **NO_CHECKER)


def sd2():
    scheduler = df.DDIMScheduler(**SCHEDULE, prediction_type="v_prediction")
    unet = UNET | {"use_linear_projection": True, "attention_head_dim": (2, 3, 8)}
    unet["upcast_attention"] = True
    return df.StableDiffusionPipeline(
        **parts(scheduler, unet, pad_token="!", hidden_act="gelu"), **NO_CHECKER
    )


def lcm():
    unet = UNET | {"time_cond_proj_dim": 12, "mid_block_type": None}
    return df.LatentConsistencyModelPipeline(
        **parts(df.LCMScheduler(**SCHEDULE), unet), **NO_CHECKER
    )


def xl(scheduler=None, unet=XL_UNET, vae=VAE, zeros=True, **second):
    scheduler = scheduler or df.EulerDiscreteScheduler(**SCHEDULE, timestep_spacing="leading")
    return df.StableDiffusionXLPipeline(
        **parts(scheduler, unet, vae),
        text_encoder_2=text_encoder(
            tf.CLIPTextModelWithProjection, 28, hidden_act="gelu", **second
        ),
        tokenizer_2=tokenizer("!"),
        force_zeros_for_empty_prompt=zeros,
    )


def xl_turbo():
    scheduler = df.EulerAncestralDiscreteScheduler(**SCHEDULE, timestep_spacing="trailing")
    normalised = {"latents_mean": [0.5, -1, 0, 2], "latents_std": [1, 2, 3, 0.5]}
    return xl(scheduler, vae=VAE | normalised, zeros=False, eos_token_id=len(tokenizer()) - 1)


def xl_lcm():
    return xl(df.LCMScheduler(**SCHEDULE), XL_UNET | {"time_cond_proj_dim": 12})


PIPELINES = {make.__name__: make for make in (sd1, sd2, lcm, xl, xl_turbo, xl_lcm)}


def models_of(pipeline):
    return {k: v for k, v in pipeline.components.items() if isinstance(v, torch.nn.Module)}


def save(name, folder):
    torch.manual_seed(0)
    pipeline = PIPELINES[name]()
    for seed, model in enumerate(models_of(pipeline).values()):
        tiny.randomize(model.named_parameters(), seed)
    pipeline.vae.decoder.conv_out.weight.data *= 0.6  # so that few pixels are clipped
    pipeline.save_pretrained(folder)
    return folder


def load(folder, **options):
    pipeline = df.DiffusionPipeline.from_pretrained(folder, **options)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def paint(pipeline, prompt=PROMPT, steps=3, seed=1, **options):
    generator = torch.Generator().manual_seed(seed)
    (image,) = pipeline(prompt, num_inference_steps=steps, generator=generator, **options).images
    return image


def distance(ours, theirs):
    """The largest difference in a pixel, of 255."""
    ours, theirs = (np.asarray(image, np.int32) for image in (ours, theirs))
    assert ours.shape == theirs.shape and theirs.std() > 25, "too flat to show an error"
    assert np.isin(theirs, (0, 255)).mean() < 0.2, "too much is clipped"
    return np.abs(ours - theirs).max()


def save_lora(source, folder, seed=1, metadata=True, text=True, **options):
    """Changes every kind of layer, and saves the result as diffusers' trainers do."""
    import peft

    pipeline = load(source)
    layers = r".*\.(to_[qkv]|to_out\.0|proj(_in|_out)?|net\.2|conv(1|2|_shortcut)?|time_emb_proj)"
    targets = {"unet": layers}
    for name in filter(lambda name: text and "text" in name, models_of(pipeline)):
        targets[name] = ["q_proj", "out_proj", "fc1"]
    saved = {}
    for name, modules in targets.items():
        config = peft.LoraConfig(**{"r": 2, "lora_alpha": 2, "target_modules": modules} | options)
        model = getattr(pipeline, name)
        model.add_adapter(config)
        tiny.randomize([(n, t) for n, t in model.named_parameters() if "lora_" in n], seed, 0.3)
        saved[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(model)
        if metadata:
            saved[f"{name}_lora_adapter_metadata"] = config.to_dict()
    pipeline.save_lora_weights(folder, **saved)
    return folder
