"""Compiles and runs each shipped recipe whose weights are not at hand, over random weights of its
true shape. Those that are small are verified too. Name recipes to run only those."""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import transformers as tf

from benchmarks import shapes
from benchmarks.common import CACHE, RBLN, print_table, run
from rbln_cli.units import format_bytes
from tests import vocabularies

VERIFIED_PARAMETERS = 1e9
CHAT = ["-p", "What is this?", "--max-new-tokens", "16", "--ignore-eos"]
IMAGE, TEXT = ["--image", "cat.jpg"], ["--text", "A cat.", "--text", "A dog."]


def sizes(hidden: int, inner: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return dict(zip(names, (hidden, inner, layers, heads), strict=True)) | more


QWEN = {"vocab_size": 151_936, "tie_word_embeddings": True}
QWEN3 = sizes(1024, 3072, 28, 16, num_key_value_heads=8, **QWEN)
MISTRAL = {"model_type": "mistral", "vocab_size": 32_768, "sliding_window": None}
GEMMA = sizes(2048, 16_384, 18, 8, num_key_value_heads=1, model_type="gemma")
LLAVA = {"text_config": MISTRAL, "image_token_index": 3}
BLIP2 = {
    "text_config": sizes(2560, 0, 32, 32, ffn_dim=10_240, model_type="opt"),
    "image_token_index": 3,
}
SIGLIP = sizes(1152, 4304, 27, 16, image_size=448, patch_size=14, vision_use_head=False)
PALIGEMMA = {
    "text_config": GEMMA | {"vocab_size": 257_216},
    "vision_config": SIGLIP,
    "image_token_index": 3,
}
# By recipe: the class, what differs from its config's defaults, and the flags to run it with.
SHAPES: dict[str, tuple[str, dict[str, Any], list[str]]] = {
    "qwen2": ("Qwen2ForCausalLM", sizes(896, 4864, 24, 14, num_key_value_heads=2, **QWEN), CHAT),
    "qwen3": ("Qwen3ForCausalLM", QWEN3, CHAT),
    "qwen3-embed": ("Qwen3Model", QWEN3, TEXT),
    "opt": ("OPTForCausalLM", {}, CHAT),
    "clip": ("CLIPModel", {}, IMAGE + TEXT),
    "depth-anything": (
        "DepthAnythingForDepthEstimation",
        {},
        [*IMAGE, "-o", str(CACHE / "depth.png")],
    ),
    "gemma": ("GemmaForCausalLM", GEMMA, CHAT),
    "gemma2": ("Gemma2ForCausalLM", {}, CHAT),
    "blip2": ("Blip2ForConditionalGeneration", BLIP2, IMAGE + CHAT),
    "colpali": ("ColPaliForRetrieval", {"vlm_config": PALIGEMMA}, IMAGE + TEXT),
    "mistral": ("MistralForCausalLM", MISTRAL, CHAT),
    "llava-next": ("LlavaNextForConditionalGeneration", LLAVA, IMAGE + CHAT),
}
PROCESSORS: dict[str, dict[str, Any]] = {
    "clip": {"image_processor_type": "CLIPImageProcessor"},
    "depth-anything": {"image_processor_type": "DPTImageProcessor"},
}


def write(name: str, folder: Path) -> bool:
    """Returns whether it is small."""
    import torch

    architecture, changes, _ = SHAPES[name]
    kind = getattr(tf, architecture)
    config = kind.config_class(**json.loads(json.dumps(changes)), architectures=[architecture])
    template = None if name in ("blip2", "opt") else vocabularies.PLAIN_TEMPLATE
    vocabularies.byte_level_tokenizer(template=template).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS.get(name, {})))
    with torch.device("meta"):
        small = kind(config).num_parameters() < VERIFIED_PARAMETERS
    if small:
        kind(config).save_pretrained(folder)
    else:
        config.dtype = "bfloat16"
        config.save_pretrained(folder)
        shapes.write_noise(config, folder)
    return small


def measure(name: str) -> list[str]:
    scratch = CACHE / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    if name == "gemma3":
        source, small, flags = shapes.gemma3("4b"), False, IMAGE + CHAT
    else:
        source, flags = scratch / "checkpoint", SHAPES[name][2]
        small = write(name, source)
    artifact = scratch / "artifact"
    built = run(*RBLN, "compile", name, "--set", f"model={source}", "-o", artifact)
    ran = run(*RBLN, "run", artifact, *flags, "--json")
    verified = json.loads(run(*RBLN, "verify", artifact, "--json").stdout)["ok"] if small else False
    shutil.rmtree(scratch)
    cells = [f"{built.seconds:.0f} s", format_bytes(built.peak_unmapped_bytes)]
    return [name, *cells, f"{ran.seconds:.1f} s", format_bytes(ran.peak_bytes), "Yes" * verified]


if __name__ == "__main__":
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    header = ("Recipe", "Compile", "Its peak, mapped files aside", "Run", "Its peak", "Verified")
    print_table(header, map(measure, sys.argv[1:] or [*SHAPES, "gemma3"]))
