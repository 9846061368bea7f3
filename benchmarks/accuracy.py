"""What each format costs in mean KL from float32, on real weights, beside llama.cpp's formats.

Both sides read the same 4,096 tokens of Python's own documentation, in chunks of 512, and are
scored on the second half of each chunk, as llama-perplexity does. Name sections to run only those:
decoders, screening, towers.
"""

import math
import re
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import skimage.data
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rbln_cli
from benchmarks import charts, llama_cpp
from benchmarks.common import CACHE, DOCS, Rows, compiled, downloaded, print_sections, run
from rbln_cli.compiler.sensitivity import Measured, measure
from rbln_cli.engine.job import ForwardJob
from rbln_cli.engine.reply import MAX_SCREENED_TOP_K
from rbln_cli.engine.sampler import top_k_ids
from rbln_cli.verify.measure import Limits, compare

CHUNKS, LENGTH = 8, 512
SCORED = range(LENGTH // 2, LENGTH - 1)
MODELS = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
NARROW_PEERS = ("Q4_0", "IQ4_NL", "Q4_K_M")
LOWEST_BITS = 4.6
OTHER_FORMATS: dict[str, dict[str, Any]] = {
    "int4": {"quantization__weights": "int4"},
    "bfloat16, fp8 cache": {"quantization__weights": None, "quantization__kv_caches": "fp8"},
    "bfloat16": {"quantization": None},
}
TEXT = " ".join(" ".join(topics[name] for name in ("execmodel", "types")).split())


class Point(NamedTuple):
    format: str
    megabytes: float  # of the weights
    kl: float


class Comparison:
    """One checkpoint, in our formats and in llama.cpp's."""

    def __init__(self, label: str) -> None:
        self.name = label.lower().removesuffix("-135m")
        self.source = downloaded("smollm2", model=MODELS[label])
        ids = AutoTokenizer.from_pretrained(self.source).encode(TEXT)
        self.ids = np.array(ids[: CHUNKS * LENGTH]).reshape(CHUNKS, -1)
        reference = AutoModelForCausalLM.from_pretrained(self.source, dtype=torch.float32)
        self.measured: dict[str, Measured] = {}
        self.parameters = reference.num_parameters()
        with torch.inference_mode():
            rows = [reference(torch.tensor(row[None])).logits[0, SCORED] for row in self.ids]
        self.logits = np.concatenate(rows)

    def ours(self, format: str, **keys: Any) -> Point:
        model = rbln_cli.load(compiled("accuracy", "smollm2", model=self.source, **keys))
        rows = [model.forward(prompt_token_ids=row, positions=SCORED).logits for row in self.ids]
        kl = compare("", np.concatenate(rows), self.logits, Limits(1, None)).mean_kl
        module = model.manifest.modules["decoder"]
        if module.budget:
            format += f", estimated at {module.budget.estimated_kl:.2g}"
        return Point(format, module.weights_bytes / 2**20, kl or 0)

    def ours_in(self, bits: float) -> Point:
        """Calibration is most of a compile, and finds the same for every budget, so runs once."""

        def measure_once(*arguments: Any) -> dict[str, Measured]:
            self.measured = self.measured or measure(*arguments)
            return self.measured

        with mock.patch("rbln_cli.compiler.sensitivity.measure", measure_once):
            return self.ours(f"bits: {bits}", quantization__bits=bits)

    def theirs(self, kinds: Sequence[str]) -> Iterator[Point]:
        (text := CACHE / "text.txt").write_text(TEXT)
        common = (llama_cpp.tool("llama-perplexity"), "-c", LENGTH)
        base = ("--kl-divergence-base", CACHE / "logits.bin")
        exact = llama_cpp.gguf(self.name, self.source, "f32")
        run(*common, *base, "-m", exact, "-f", text, "--chunks", CHUNKS)
        for kind in kinds:
            file = llama_cpp.gguf(self.name, self.source, kind)
            ran = run(*common, *base, "-m", file, "--kl-divergence")
            kl = float(re.findall(r"Mean +KLD: +([\d.]+)", ran.stdout + ran.stderr)[0])
            yield Point(kind, llama_cpp.weights_bytes(file) / 2**20, kl)

    def bits_within(self, peer: Point) -> float:
        """The budget, to a tenth of a bit, at which our weights are no larger than the peer's."""
        return math.floor(10 * (8 * 2**20 * peer.megabytes / self.parameters - 0.01)) / 10


def decoders() -> Iterator[list[object]]:
    curves = {}
    for label in MODELS:
        comparison = Comparison(label)
        with_imatrix = [f"{kind}{llama_cpp.IMATRIX}" for kind in NARROW_PEERS]
        theirs = list(comparison.theirs((*NARROW_PEERS, "Q8_0", *with_imatrix)))
        narrow, plain = theirs[: len(NARROW_PEERS)], theirs[: -len(with_imatrix)]
        budgets = sorted({LOWEST_BITS, *map(comparison.bits_within, narrow)})
        ours = [*map(comparison.ours_in, budgets), comparison.ours("int8")]
        curves[label] = {
            "rbln": ours,
            "llama.cpp": plain,
            "with an importance matrix": theirs[len(plain) :],
        }
        others = OTHER_FORMATS if label == "SmolLM2-135M" else {}
        ours = ours + [comparison.ours(format, **keys) for format, keys in others.items()]
        rows = [("rbln", point) for point in ours] + [("llama.cpp", point) for point in theirs]
        for side, (format, megabytes, kl) in sorted(rows, key=lambda row: row[1].megabytes):
            bits = 8 * 2**20 * megabytes / comparison.parameters
            yield [label, f"{side} {format}", f"{megabytes:.1f}", f"{bits:.2f}", f"{kl:.2g}"]
            label = ""
    charts.draw_errors(curves, DOCS / "accuracy.svg")


def screening() -> Iterator[list[object]]:
    """Whether a screened head has the same likeliest tokens, to the bit, as an exact one."""
    model: Any = rbln_cli.load(compiled("smollm2-int8", "smollm2", quantization__weights="int8"))
    ids = AutoTokenizer.from_pretrained(downloaded("smollm2")).encode(TEXT)[: CHUNKS * LENGTH]

    def logits(row: Any, top_k: int) -> Any:
        job = ForwardJob(model.build_prompt(prompt_token_ids=row), None, range(LENGTH), ["logits"])
        job.top_k = top_k
        return model.run_forward(job)["logits"]

    for k in (1, MAX_SCREENED_TOP_K):
        agreed, refined = [], []
        for row in np.reshape(ids, (CHUNKS, -1)):
            for exact, screened in zip(logits(row, 0), logits(row, k), strict=True):
                top = top_k_ids(exact, k)
                agreed.append(top == top_k_ids(screened, k) and all(exact[top] == screened[top]))
                refined.append(np.mean(exact == screened))
        yield [k, f"{sum(agreed):,} of {len(agreed):,}", f"{np.mean(refined):.0%}"]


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
    screened = ("`top_k`", "Positions with the exact top logits", "Remainder read")
    sections: dict[str, tuple[Sequence[str], Rows]] = {
        "decoders": (("", "Format", "MB", "Bits a weight", "Mean KL"), decoders),
        "screening": (screened, screening),
        "towers": (("SmolVLM-256M", "Mean KL", "Top-1 agreement"), towers),
    }
    print_sections(sections, "accuracy")
