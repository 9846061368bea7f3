"""Writes a recipe for a checkpoint, with settings that suit this machine. It imports no torch."""

import json
import math
from collections.abc import Iterator
from typing import Any

import msgspec

from rbln_cli import platform
from rbln_cli.checkpoint.find import find_source
from rbln_cli.checkpoint.pipeline.source import PipelineSource
from rbln_cli.checkpoint.source import Source
from rbln_cli.progress import Progress
from rbln_cli.recipe.load import load_recipe, shipped_recipes
from rbln_cli.recipe.schema import Recipe
from rbln_cli.units import format_bytes

WEIGHTS_SHARE = 0.7  # of the memory; the cache, the system and other programs need the rest
INT8_BITS, LEAST_BITS = 8.3, 4.6
CONTEXTS = (32768, 16384, 8192, 4096)
NPU_CONTEXT = 8192  # an NPU compiles its whole cache into its graphs
# What a shipped recipe has learnt about its own model, which config.json cannot tell.
_TUNED_KEYS = {
    "image": "Options of the image processor. Splitting an image reads small print, and is slower.",
    "max_image_tokens": "A larger image is shrunk to this many tokens.",
    "task": "What the artifact does.",
}
_ANY_SHAPE = ("qwen2_5_vl", "qwen3_vl", "qwen3_5")  # whose own budget for an image is very large


def suggest_recipe(
    model: str, revision: str | None, gguf_file: str | None, progress: Progress
) -> str:
    """`model` is a hub id or an absolute path. Only its small files are downloaded."""
    source = find_source(
        Recipe(model=model, revision=revision, gguf_file=gguf_file, target="cpu"), progress
    )
    task, memory = source.family.task, platform.memory_bytes()
    lines = [
        f"# For {platform.default_threads()} cores and {format_bytes(memory)} of memory. "
        "`rbln schema` lists every key.",
        f"model: {json.dumps(model)}",
        *([f"revision: {json.dumps(revision)}"] if revision else []),
        *([f"gguf_file: {json.dumps(gguf_file)}"] if gguf_file else []),
    ]
    shipped = _shipped_for(model)
    if isinstance(source, PipelineSource):
        return "\n".join([*lines, *_pipeline_lines(source, shipped)]) + "\n"
    tuned = {key: getattr(shipped, key, None) for key in _TUNED_KEYS}
    if _has_tower(source) and source.family.model_type.startswith(_ANY_SHAPE):
        tuned["max_image_tokens"] = tuned["max_image_tokens"] or 1024
    if source.is_embedder and task != "embed":
        tuned["task"] = "embed"
    for key, value in tuned.items():
        if value is not None:
            lines += ["", f"# {_TUNED_KEYS[key]}", f"{key}: {json.dumps(value)}"]
    task, weights = tuned["task"] or task, source.count_weights()
    quantization = _quantization(task, shipped, weights, memory)
    context = None
    if task == "chat":
        bits = quantization.get("bits", INT8_BITS if quantization else 16)
        context = _context(source, memory - weights * bits / 8) or (shipped and shipped.max_seq_len)
    if context:
        lines += ["", "# The most tokens in a prompt and its reply.", f"max_seq_len: {context}"]
    lines += ["", "targets:", *_sections(source, task, quantization, shipped)]
    if context and context > NPU_CONTEXT:
        lines += ["  npu:", f"    max_seq_len: {NPU_CONTEXT}"]
    return "\n".join(lines) + "\n"


def _pipeline_lines(source: PipelineSource, shipped: Recipe | None) -> Iterator[str]:
    if "fp16" in source.variants:
        yield "variant: fp16  # half the download"
    if shipped and shipped.image_size:
        yield f"image_size: {list(shipped.image_size)}"
    if shipped and shipped.scheduler:
        yield f"scheduler: {shipped.scheduler}"
    if shipped and shipped.scheduler_config:
        yield f"scheduler_config: {_flow(shipped.scheduler_config)}"
    if shipped and shipped.generation:
        yield f"generation: {_flow(msgspec.to_builtins(shipped.generation))}"
    else:
        yield "# A Turbo or Lightning model needs a few steps and no guidance:"
        yield "# generation: {steps: 4, guidance_scale: 0}"
    yield from ("", "targets:", "  cpu:")
    yield "    # `rbln verify` shows what this costs. Without it, weights keep their format."
    yield "    quantization: {weights: int8}"


def _sections(
    source: Source, task: str, quantization: dict[str, Any], shipped: Recipe | None
) -> Iterator[str]:
    tower = msgspec.to_builtins(shipped.vision_tower) if shipped else None
    if _has_tower(source) and not shipped:
        tower = {"quantization": {"weights": "int8"}}
    yield "  cpu:"
    if "bits" in quantization:
        yield "    # int8 would not fit. `rbln eval` shows what fewer bits cost."
    elif quantization:
        yield "    # `rbln verify` shows what this costs. Without it, weights keep their format."
    if quantization:
        yield f"    quantization: {_flow(quantization)}"
    if tower:
        yield f"    vision_tower: {_flow(tower)}"
    if task == "chat":
        yield "    # Requests that run at once, in a batch or a server."
        yield f"    batch_size: {8 if platform.default_threads() >= 8 else 4}"
        yield "  cuda:  # with `--target cuda`"
        yield "    batch_size: 8"


def _has_tower(source: Source) -> bool:
    return source.family.task == "chat" and "ForCausalLM" not in source.family.architecture


def _flow(mapping: dict[str, Any]) -> str:
    return json.dumps(mapping).replace('"', "")


def _shipped_for(model: str) -> Recipe | None:
    paths = sorted(shipped_recipes().values(), key=lambda path: len(path.stem))
    recipes = (load_recipe(path) for path in paths if model in path.read_text())
    return next((recipe for recipe in recipes if recipe.model == model), None)


def _quantization(task: str, shipped: Recipe | None, weights: float, memory: int) -> dict[str, Any]:
    bits = 8 * WEIGHTS_SHARE * memory / weights if weights else math.inf
    if task == "chat" and bits < INT8_BITS:
        return {"bits": max(LEAST_BITS, math.floor(10 * bits) / 10)}
    if shipped and not shipped.quantization and bits >= 16:  # it found int8 too coarse
        return {}
    return {"weights": "int8"}


def _context(source: Source, spare_bytes: float) -> int | None:
    """The longest whose cache takes at most half of what the weights leave."""
    config = source.json("config.json")
    text = config.get("text_config") or config

    def size(*keys: str) -> int:
        return next((text[key] for key in keys if type(text.get(key)) is int), 0)

    if not (limit := size("max_position_embeddings")):
        return None
    head_dim = size("head_dim") or size("hidden_size") // max(1, size("num_attention_heads"))
    heads = size("num_key_value_heads", "num_attention_heads")
    token_bytes = 4 * size("num_hidden_layers") * heads * head_dim  # keys and values, in 16 bits
    fitting = (length for length in CONTEXTS if length * token_bytes <= spare_bytes / 2)
    return min(limit, next(fitting, CONTEXTS[-1]))
