"""Checkpoints with a published model's settings and tensors, from the copies in tests/published."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers as tf

from benchmarks import llama_cpp, shapes

FOLDER = Path(__file__).parents[1] / "tests/published"
# By the name of a shape: the shipped recipe that compiles it, and its folder.
MODELS = {
    "smolvlm2": ("smolvlm2", "SmolVLM2-256M-Video-Instruct"),
    "qwen3.5": ("qwen3.5", "Qwen3.5-0.8B"),
    "gemma4": ("gemma4", "gemma-4-E2B-it"),
    "qwen3-vl": ("qwen3-vl", "Qwen3-VL-2B-Instruct"),
    "qwen2.5-vl": ("qwen2.5-vl", "Qwen2.5-VL-3B-Instruct"),
    "phi4-mini": ("phi4-mini", "Phi-4-mini-instruct"),
    "smollm3": ("smollm3", "SmolLM3-3B"),
    "granite": ("granite", "granite-3.3-2b-instruct"),
    "gpt-oss": ("gpt-oss", "gpt-oss-20b"),
    "qwen3-moe": ("qwen3-moe", "Qwen3-30B-A3B"),
    "qwen3-vl-moe": ("qwen3-vl-moe", "Qwen3-VL-30B-A3B-Instruct"),
    "qwen3.5-moe": ("qwen3.5-moe", "Qwen3.5-35B-A3B"),
    "gemma4-moe": ("gemma4-moe", "gemma-4-26B-A4B-it"),
    "mixtral": ("mixtral", "Mixtral-8x7B-Instruct-v0.1"),
    "gemma4-12b": ("gemma4-moe", "gemma-4-12B-it"),
    "gemma4-31b": ("gemma4-moe", "gemma-4-31B-it"),
    "phi3.5": ("phi4-mini", "Phi-3.5-mini-instruct"),
}
# Where a checkpoint's names differ from those in transformers' classes, by model_type.
_RENAMED = {
    "qwen2_5_vl": {"model.visual.": "visual.", "model.language_model.": "model."},
    "mixtral": {".mlp.": ".block_sparse_moe."},
    "gemma4_unified": {
        "embed_vision.multimodal_embedder.": "embed_vision.",
        "embed_vision.p": "vision_embedder.p",
    },
}
_ONE_BY_ONE = {"qwen3_moe": ("gate_proj", "up_proj", "down_proj"), "mixtral": ("w1", "w3", "w2")}
_QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
}
_GEMMA_TOKENS = {
    "boi_token_id": "<|image>",
    "image_token_id": "<|image|>",
    "eoi_token_id": "<image|>",
}


def folder(name: str) -> Path:
    return FOLDER / MODELS[name][1]


def stored_shapes(config: Any) -> shapes.Shapes:
    """The tensors of transformers' class, named and laid out as the model's makers save them."""
    with torch.device("meta"):
        model = getattr(tf, config.architectures[0])(config)
    stored: shapes.Shapes = {}
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        for theirs, published in _RENAMED.get(config.model_type, {}).items():
            name = name.replace(theirs, published)
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            stored |= _experts(config.model_type, name, *tensor.shape)
        else:
            stored[name] = tuple(tensor.shape)
    return stored


def _experts(model_type: str, name: str, count: int, rows: int, columns: int) -> shapes.Shapes:
    if model_type == "gpt_oss":  # MXFP4, with outputs first
        scales = (count, columns, rows // 32)
        return {f"{name}_blocks": (*scales, 16), f"{name}_scales": scales}
    if model_type == "qwen3_vl_moe":
        return {name: (count, columns, rows)}
    if model_type not in _ONE_BY_ONE:
        return {name: (count, rows, columns)}
    gate, up, down = _ONE_BY_ONE[model_type]
    path, _, kind = name.rpartition(".")
    parts = [down] if kind == "down_proj" else [gate, up]
    shape = (rows // len(parts), columns)
    return {f"{path}.{expert}.{part}.weight": shape for expert in range(count) for part in parts}


def write(name: str, output: Path, layers: int | None = None) -> None:
    """Random weights and a made-up tokenizer. `layers` keeps only the decoder's last ones."""
    shutil.copytree(folder(name), output, ignore=shutil.ignore_patterns("tokenizer*", "*.txt"))
    if layers:
        stored = json.loads((output / "config.json").read_text())
        text = stored.get("text_config", stored)
        text["num_hidden_layers"] = layers
        if "layer_types" in text:
            text["layer_types"] = text["layer_types"][-layers:]
        (output / "config.json").write_text(json.dumps(stored))
    config = tf.AutoConfig.from_pretrained(output, trust_remote_code=False)
    _tokenizer(config).save_pretrained(output)
    shapes.write_tensors(stored_shapes(config), _centre, output)


def cached(name: str, layers: int | None = None) -> Path:
    return shapes.cached(f"{name}-{layers or 'whole'}", lambda output: write(name, output, layers))


def _centre(name: str) -> float:
    if name.endswith(("_min", "_max")):  # the limits of Gemma 4's clipped linears
        return 8.0 if name.endswith("_max") else -8.0
    return float(bool(re.search(r"(norm|ln)[^.]*\.weight|(scale|scalar)$", name)))


def _tokenizer(config: Any) -> Any:
    size, placed, image = config.get_text_config().vocab_size, {}, ""
    if hasattr(config, "vision_config"):
        is_qwen = config.model_type.startswith("qwen")
        tokens = _QWEN_TOKENS if is_qwen else _GEMMA_TOKENS
        placed = {getattr(config, key): text for key, text in tokens.items()}
        image = "".join(tokens.values()) if is_qwen else tokens["image_token_id"]
    template = shapes.plain_template(image)
    if config.model_type.startswith("qwen3_5"):
        # The real one rewrites earlier replies, which decides what a next turn finds cached.
        template = llama_cpp.chat_template("Qwen3.5-4B")
        placed |= dict(enumerate(["<|im_start|>", "<|im_end|>", "<think>", "</think>"], size - 4))
    return shapes.large_tokenizer(size, placed, template, {})
