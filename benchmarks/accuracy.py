"""What each format costs in mean KL from float32, on real weights, beside llama.cpp's formats.

Both sides read the same 4,096 tokens of Python's own documentation, in chunks of 512, and are
scored on the second half of each chunk, as llama-perplexity does.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import skimage.data
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rbln_cli
from benchmarks import llama_cpp
from benchmarks.common import CACHE, compiled, downloaded, print_table, run
from rbln_cli.engine.job import ForwardJob
from rbln_cli.units import format_bytes
from rbln_cli.verify.measure import Limits, compare

CHUNKS, LENGTH = 8, 512
SCORED = range(LENGTH // 2, LENGTH - 1)
FORMATS: dict[str, dict[str, Any]] = {
    "bfloat16": {"quantization": None},
    "bfloat16, fp8 cache": {"quantization__weights": None, "quantization__kv_caches": "fp8"},
    "int8": {},
    "int4": {"quantization__weights": "int4"},
}


def size(path: Path) -> str:
    return format_bytes(
        sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]))
    )


def decoders() -> Iterator[tuple[str, str, str]]:
    source, text = (
        downloaded("smollm2"),
        " ".join(" ".join(topics[name] for name in ("execmodel", "types")).split()),
    )
    ids = np.array(AutoTokenizer.from_pretrained(source).encode(text)[: CHUNKS * LENGTH]).reshape(
        CHUNKS, -1
    )
    with torch.inference_mode():
        reference = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        theirs = np.concatenate(
            [reference(torch.tensor(row[None])).logits[0, SCORED] for row in ids]
        )
    for label, keys in FORMATS.items():
        model = rbln_cli.load(path := compiled("accuracy", "smollm2", **keys))
        ours = np.concatenate(
            [model.forward(prompt_token_ids=row, positions=SCORED).logits for row in ids]
        )
        yield (
            f"rbln {label}",
            size(path),
            f"{compare('', ours, theirs, Limits(1, None)).mean_kl:.2g}",
        )

    (CACHE / "text.txt").write_text(text)
    common = (
        llama_cpp.tool("llama-perplexity"),
        "-c",
        LENGTH,
        "--kl-divergence-base",
        CACHE / "logits.bin",
        "-m",
    )
    run(
        *common,
        llama_cpp.gguf("smollm2", source, "f32"),
        "-f",
        CACHE / "text.txt",
        "--chunks",
        CHUNKS,
    )
    for kind in ("Q8_0", "Q4_K_M", "Q4_0"):
        ran = run(*common, file := llama_cpp.gguf("smollm2", source, kind), "--kl-divergence")
        kl = float(re.findall(r"Mean +KLD: +([\d.]+)", ran.stdout + ran.stderr)[0])
        yield f"llama.cpp {kind}", size(file), f"{kl:.2g}"


def towers() -> Iterator[tuple[str, str, str]]:
    """Over the float32 model's own 48-token descriptions of six of scikit-image's photos."""
    names = ("chelsea", "astronaut", "coffee", "rocket", "camera", "page")
    images = [getattr(skimage.data, name)() for name in names]
    exact = rbln_cli.load(
        compiled("accuracy-exact", "smolvlm", dtype="float32", quantization=None, vision_tower=None)
    )
    replies = [exact.generate(images=[image], max_new_tokens=48).token_ids for image in images]

    def logits(model: rbln_cli.Model) -> Any:
        prompts = [model.build_prompt(images=[image]) for image in images]
        probes = (
            ForwardJob(
                p, None, range(len(p.token_ids) - 1, len(p.token_ids) + len(r)), ["logits"], r
            )
            for p, r in zip(prompts, replies, strict=True)
        )
        return np.concatenate([model.run_forward(probe)["logits"] for probe in probes])

    theirs = logits(exact)
    for label, weights in (("bfloat16", None), ("int8", "int8")):
        model = rbln_cli.load(
            compiled("accuracy", "smolvlm", vision_tower__quantization__weights=weights)
        )
        found = compare("", logits(model), theirs, Limits(1, None))
        yield f"{label} tower, int8 decoder", f"{found.mean_kl:.2g}", f"{found.top1_agreement:.1%}"


if __name__ == "__main__":
    print_table(("SmolLM2-135M", "Size", "Mean KL"), decoders())
    print_table(("SmolVLM-256M", "Mean KL", "Top-1 agreement"), towers())
