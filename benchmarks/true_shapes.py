"""Compiles and runs each shipped recipe whose weights are not at hand, over random weights of its
true shape. Those that are small are verified too. For those whose settings are in tests/published,
the memory estimate is measured instead. Name shapes to run only those."""

import json
import mmap
import os
import shutil
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np
import transformers as tf
from PIL import Image

import rbln_cli
from benchmarks import published, shapes
from benchmarks.common import CACHE, RBLN, Ran, print_table, run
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
EMBEDDING_GEMMA = sizes(768, 1152, 24, 3, num_key_value_heads=1, use_bidirectional_attention=True)
EMBEDDING_GEMMA |= {"sliding_window": 512, "vocab_size": 262_144, "max_position_embeddings": 2048}
# By recipe: the class, what differs from its config's defaults, and the flags to run it with.
SHAPES: dict[str, tuple[str, dict[str, Any], list[str]]] = {
    "qwen2": ("Qwen2ForCausalLM", sizes(896, 4864, 24, 14, num_key_value_heads=2, **QWEN), CHAT),
    "qwen3": ("Qwen3ForCausalLM", QWEN3, CHAT),
    "qwen3-embed": ("Qwen3Model", QWEN3, TEXT),
    "embeddinggemma": ("Gemma3TextModel", EMBEDDING_GEMMA, TEXT),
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
# The published shapes that are cut down, and how many of their layers are kept.
LAYERS = {"gpt-oss": 3, "qwen3-moe": 3, "qwen3-vl-moe": 4, "qwen3.5-moe": 4, "gemma4-moe": 3}
LAYERS |= {"mixtral": 2, "gemma4-12b": 4, "gemma4-31b": 3}
# The estimate is for a full cache. This context is quick to fill, and holds a Qwen recipe's image.
CONTEXT = 1280
CHAT_TOKENS = 2000
VARIED_REQUESTS, VARIED_TOKENS = 400, 16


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


def measure_published(name: str, remarks: list[str]) -> list[object]:
    scratch = CACHE / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    source, artifact = scratch / "checkpoint", scratch / "artifact"
    published.write(name, source, LAYERS.get(name))
    compile = (*RBLN, "compile", published.MODELS[name][0], "--set", f"model={source}")
    built = run(*compile, "--set", f"max_seq_len={CONTEXT}", "-o", artifact)
    memory = json.loads(run(*RBLN, "inspect", artifact, "--json").stdout)["memory"]
    config = tf.AutoConfig.from_pretrained(source)
    lines = filling_requests(scratch, has_tower=hasattr(config, "vision_config"))
    runs = [answer(artifact, lines)]
    if name in LAYERS:
        runs.append(answer(artifact, varied_requests(config.get_text_config().vocab_size) + lines))
    if name == "qwen3.5":
        run(*compile, "-o", artifact)  # with the recipe's own context
        remarks.append(f"{name}: {next_turn(artifact)}")
    if name == "gemma4":
        remarks.append(f"{name}: {resident_table(artifact)}")
    shutil.rmtree(scratch)
    estimate = memory["total_bytes"]
    errors = [f"{estimate / ran.peak_bytes - 1:+.1%}" for ran in runs]
    unread = max(0, memory["weights_bytes"] - (runs[-1].peak_bytes - runs[-1].peak_unmapped_bytes))
    peaks = map(format_bytes, (built.peak_unmapped_bytes, runs[0].peak_unmapped_bytes, estimate))
    cells = [name, LAYERS.get(name, "All"), f"{built.seconds:.0f} s", *peaks]
    return [*cells, errors[0], "".join(errors[1:]), format_bytes(unread)]


def filling_requests(scratch: Path, has_tower: bool) -> list[dict[str, Any]]:
    """A text as long as the context, and an image that takes all of the recipe's budget."""
    ids = np.random.default_rng(0).integers(300, 30_000, size=CONTEXT - 8).tolist()
    lines: list[dict[str, Any]] = [{"prompt_token_ids": ids, "max_new_tokens": 8}]
    if has_tower:
        image = scratch / "large.jpg"
        Image.open("cat.jpg").resize((1600, 1200)).save(image)
        lines.append({"prompt": "a", "images": [str(image)], "max_new_tokens": 8})
    return lines


def varied_requests(vocab_size: int) -> list[dict[str, Any]]:
    """The estimate counts every weight, but a run maps in only the experts, the rows of an untied
    table and the low bits of an int4 head that it uses. Short prompts from the whole vocabulary
    come to use most of them, as a server does. They leave out the control tokens at either end."""
    generator = np.random.default_rng(0)
    prompts = generator.integers(300, int(0.97 * vocab_size), (VARIED_REQUESTS, VARIED_TOKENS))
    return [{"prompt_token_ids": ids, "max_new_tokens": 2} for ids in prompts.tolist()]


def answer(artifact: Path, lines: list[dict[str, Any]]) -> Ran:
    requests = artifact.parent / "requests.jsonl"
    requests.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return run(*RBLN, "run", artifact, "--input", requests, "--ignore-eos")


def next_turn(artifact: Path, rounds: int = 3) -> str:
    """Times a chat's next turn, and then the same messages on a model that has just been loaded."""
    letters, samples = np.random.default_rng(0), []
    for _ in range(rounds):
        with rbln_cli.load(artifact) as model:
            text = ""
            while len(model.build_prompt(text or "a").token_ids) < CHAT_TOKENS:
                text += "".join(letters.choice(list("abcdefghijklmnopqrstuvwxyz     "), 20))
            chat = model.chat(max_new_tokens=32, ignore_eos=True)
            chat.send(text)
            warm = chat.send("and what then")
            messages = chat.messages[:-1]
        with rbln_cli.load(artifact) as model:
            model.generate("a", max_new_tokens=1)  # so that the weights are mapped in for both
            cold = model.generate(messages=messages, max_new_tokens=1)
        assert cold.usage.prompt_tokens == warm.usage.prompt_tokens
        samples.append((warm.timings.ttft_ms, cold.timings.ttft_ms))
    warm_ms, cold_ms = map(statistics.median, zip(*samples, strict=True))
    return (
        f"the next turn starts in {warm_ms:.0f} ms, {warm_ms / cold_ms:.3f} of a cold start's "
        f"{cold_ms:.0f} ms, with {warm.usage.cached_tokens} of {warm.usage.prompt_tokens} tokens "
        "cached"
    )


def resident_table(artifact: Path, tokens: int = 500) -> str:
    """How much of the per-layer table a prompt of distinct tokens maps in. Where the file is in
    the page cache, Linux maps the pages around each row too, so it is measured both ways."""
    ids = np.random.default_rng(0).choice(250_000, tokens, replace=False).tolist()
    for path in artifact.resolve().rglob("*.safetensors"):
        if spans := _table_spans(path):
            break
    resident = []
    for is_cached in (True, False):
        if not is_cached:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with rbln_cli.load(artifact) as model:
            model.generate(prompt_token_ids=ids, max_new_tokens=8, ignore_eos=True)
            resident.append(format_bytes(sum(_resident_bytes(path, span) for span in spans)))
    return (
        f"{tokens} distinct tokens leave {resident[1]} of the per-layer table's "
        f"{format_bytes(sum(map(len, spans)))} resident, or {resident[0]} if its file is cached"
    )


def _table_spans(path: Path) -> list[range]:
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(start - 8))
    offsets = (
        entry["data_offsets"] for name, entry in header.items() if "tokens_per_layer" in name
    )
    return [range(start + begin, start + end) for begin, end in offsets]


def _resident_bytes(path: Path, span: range) -> int:
    """The pages of that part of a file that this process has mapped in."""
    pages = 0
    for line in Path("/proc/self/maps").read_text().splitlines():
        if line.endswith(str(path)):
            addresses, _, offset = line.split()[:3]
            begin, end = (int(address, 16) for address in addresses.split("-"))
            origin = begin - int(offset, 16)
            first, last = max(begin, origin + span.start), min(end, origin + span.stop)
            with Path("/proc/self/pagemap").open("rb") as file:
                file.seek(8 * (first // mmap.PAGESIZE))
                entries = file.read(8 * max(0, (last - first) // mmap.PAGESIZE))
            pages += int((np.frombuffer(entries, np.uint64) >> 63).sum())  # the bit for "present"
    return pages * mmap.PAGESIZE


if __name__ == "__main__":
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    # SmolVLM2's own weights are at hand, and tests/test_real_models.py runs them.
    names = sys.argv[1:] or [*SHAPES, "gemma3", *(n for n in published.MODELS if n != "smolvlm2")]
    if earlier := [name for name in names if name not in published.MODELS]:
        header = ["Recipe", "Compile", "Its peak, mapped files aside", "Run", "Its peak"]
        print_table([*header, "Verified"], map(measure, earlier))
    if later := [name for name in names if name in published.MODELS]:
        remarks: list[str] = []
        header = ["Shape", "Layers", "Compile", "Its peak, mapped files aside", "A run's"]
        header += [f"Estimate at {CONTEXT} tokens", "Its error"]
        header += [f"After {VARIED_REQUESTS} more requests", "Weights still unread"]
        print_table(header, (measure_published(name, remarks) for name in later))
        print(*remarks, sep="\n")
