"""Pipelines with a published one's settings, from the copies in tests/published."""

import json
import shutil
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers import pre_tokenizers

from benchmarks.published import FOLDER

# By shipped recipe. Where no copy of a file was found, the model that it was made from supplies it.
FOLDERS = {
    "sd15": ["stable-diffusion-v1-5"],
    "sd-turbo": ["stable-diffusion-2-1", "sd-turbo"],
    "sdxl": ["stable-diffusion-xl-base-1.0"],
    "sdxl-turbo": ["stable-diffusion-xl-base-1.0", "sdxl-turbo"],
    "lcm": ["stable-diffusion-v1-5", "LCM_Dreamshaper_v7"],
}


def write_settings(recipe: str, folder: Path) -> Path:
    """All but the weights. Its vocabulary has only letters."""
    for name in FOLDERS[recipe]:
        shutil.copytree(FOLDER / name, folder, dirs_exist_ok=True)
    if recipe == "sd-turbo":  # whose index names its own scheduler
        index = json.loads((folder / "model_index.json").read_text())
        index["scheduler"][1] = "EulerDiscreteScheduler"
        (folder / "model_index.json").write_text(json.dumps(index))
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"{letter}</w>" for letter in letters)]
    words += [f"word{number}" for number in range(len(words), 49406)]
    vocab = {word: id for id, word in enumerate([*words, "<|startoftext|>", "<|endoftext|>"])}
    for tokenizer in folder.glob("tokenizer*"):
        (tokenizer / "vocab.json").write_text(json.dumps(vocab))
        (tokenizer / "merges.txt").write_text("#version: 0.2\n")
    return folder


def build_models(folder: Path) -> dict[str, Any]:
    """By the libraries' own classes, with random weights."""
    index, models = json.loads((folder / "model_index.json").read_text()), {}
    for name in filter(index.__contains__, ("text_encoder", "text_encoder_2", "unet", "vae")):
        config = json.loads((folder / name / "config.json").read_text())
        if name.startswith("text"):
            kind = getattr(transformers, index[name][1])
            models[name] = kind(transformers.CLIPTextConfig.from_dict(config))
        else:
            models[name] = getattr(diffusers, index[name][1]).from_config(config)
    return models


def save(recipe: str, folder: Path) -> Path:
    """Once, as the variant fp16."""
    if not (folder / "vae/diffusion_pytorch_model.fp16.safetensors").exists():
        torch.manual_seed(0)
        for name, model in build_models(write_settings(recipe, folder)).items():
            model.half().save_pretrained(folder / name, variant="fp16")
    return folder
