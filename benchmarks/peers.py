"""Us against llama.cpp, with the same threads, and against OpenVINO GenAI and transformers.

The sides take turns, and each figure is a median. llama.cpp runs with flash attention on and off,
and gets the better of the two. Each section writes its table into the manual. Name sections to run
only those: compiles, text, images, headline, bandwidth, memory, others.
"""

import json
import shutil
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from PIL import Image

import rbln_cli
from benchmarks import charts, llama_cpp, published, shapes
from benchmarks.common import CACHE, DOCS, RBLN, compiled, downloaded, print_sections, run
from benchmarks.other_peers import (
    best_torch_dtype,
    openvino_model,
    openvino_peer,
    transformers_peer,
)
from rbln_cli import platform
from rbln_cli.bench.base import Case
from rbln_cli.bench.chat import ChatBench
from rbln_cli.bench.report import measure
from rbln_cli.units import format_bytes

THREADS = platform.default_threads()
PROMPT_TOKENS, NEW_TOKENS = 512, 64
PREFILL_ROUNDS, DECODE_ROUNDS = 3, 7  # a decode is quicker, and varies more
SLOW_ROUNDS = 2  # for work that takes llama.cpp half a minute
MOE_LAYERS = 4
Side = Callable[[], float]

# By name: the recipe, and the checkpoint if it has random weights.
MODELS: dict[str, tuple[str, Callable[[], Path] | None]] = {
    "llama-1b": ("smollm2", shapes.llama_1b),
    "smollm2": ("smollm2", None),
    "gemma3-1b": ("gemma3-1b", partial(shapes.gemma3, "1b")),
    "qwen3.5": ("qwen3.5", partial(published.cached, "qwen3.5")),
    "gemma4": ("gemma4", partial(published.cached, "gemma4")),
    "qwen3-moe": ("qwen3-moe", partial(published.cached, "qwen3-moe", MOE_LAYERS)),
    "smolvlm": ("smolvlm", None),
    "qwen3-vl": ("qwen3-vl", partial(published.cached, "qwen3-vl")),
}
FORMATS: dict[str, dict[str, Any]] = {
    "int8": {"quantization__weights": "int8"},
    "5.2": {"quantization__bits": 5.2},
    "bf16": {"quantization__weights": None},
}


@dataclass(frozen=True)
class Work:
    label: str
    model: str
    ours: str = "int8"
    theirs: str = "Q8_0"
    depth: int = 0
    batch: int = 1
    keys: Mapping[str, Any] = field(default_factory=dict, hash=False)  # more of the recipe

    def artifact(self) -> Path:
        recipe, shape = MODELS[self.model]
        source = {"model": shape()} if shape else {}
        name = f"{self.model}-{self.ours}"
        return compiled(name, recipe, **source, **FORMATS[self.ours], **self.keys)

    def checkpoint(self) -> Path:
        """For llama.cpp's converter."""
        recipe, shape = MODELS[self.model]
        return llama_cpp.with_sentencepiece(shape()) if shape else downloaded(recipe)

    def gguf(self, kind: str | None = None) -> Path:
        return llama_cpp.gguf(self.model, self.checkpoint(), kind or self.theirs)


LLAMA = Work("Llama 3.2 1B shape, 5.2 bits against Q4_K_M", "llama-1b", "5.2", "Q4_K_M")
SMOLLM2 = Work("SmolLM2-135M, int8 against Q8_0", "smollm2")
GEMMA3 = Work("Gemma 3 1B shape, int8 against Q8_0", "gemma3-1b")
HEADLINE = [
    LLAMA,
    SMOLLM2,
    GEMMA3,
    Work("Qwen3.5 0.8B shape, int8 against Q8_0", "qwen3.5"),
    Work("Gemma 4 E2B shape, int8 against Q8_0", "gemma4"),
    Work(f"Qwen3 30B-A3B shape, {MOE_LAYERS} layers, int8 against Q8_0", "qwen3-moe"),
]
BFLOAT16 = Work("SmolLM2-135M, bfloat16", "smollm2", "bf16", "bf16")
MORE = [
    BFLOAT16,
    replace(SMOLLM2, label="SmolLM2-135M int8, after 4,096 tokens", depth=4096),
    replace(SMOLLM2, label="SmolLM2-135M int8, eight sequences", batch=8),
]
# Each with the size of its image.
IMAGES = {
    Work("SmolVLM-256M, 13 tiles", "smolvlm", keys={"image__do_image_splitting": True}): (451, 300),
    Work("Qwen3-VL 2B shape, 384 image tokens", "qwen3-vl"): (768, 512),
}


def in_turns(
    sides: Sequence[Sequence[Side]], best: Callable[..., float], rounds: int
) -> list[float]:
    """Each side's figure: the median of the rounds, in the best of its modes."""
    samples = [[[mode() for mode in modes] for modes in sides] for _ in range(rounds)]
    return [
        best(map(statistics.median, zip(*side, strict=True))) for side in zip(*samples, strict=True)
    ]


def our_rate(model: rbln_cli.Model, work: Work, phase: str) -> Side:
    """As in llama-bench, decoding starts from the depth and not from the end of the prompt."""
    prompt, new = (PROMPT_TOKENS, 1) if phase == "prefill" else (1, NEW_TOKENS)
    case = Case(work.batch, 128, 128) if work.batch > 1 else Case(1, prompt, new, work.depth)
    bench = ChatBench(model, case)
    bench.warm_up()
    return lambda: getattr(bench.sample(), f"{phase}_tokens_per_s")


def their_rate(work: Work, phase: str, flash: int) -> float:
    if work.batch > 1:
        return llama_cpp.batched_rate(work.gguf(), THREADS, flash, work.batch, 128, 128)
    prompt, new = (PROMPT_TOKENS, 0) if phase == "prefill" else (0, NEW_TOKENS)
    return llama_cpp.rate(work.gguf(), THREADS, flash, work.depth, prompt, new)


@cache
def text_rates(work: Work) -> dict[str, list[float]]:
    """By phase, our tokens/s and llama.cpp's."""
    rounds = {"prefill": PREFILL_ROUNDS, "decode": DECODE_ROUNDS}
    if work.depth:
        rounds = dict.fromkeys(rounds, SLOW_ROUNDS)
    elif work.batch > 1:
        rounds = {"decode": PREFILL_ROUNDS}
    work.gguf()
    with rbln_cli.load(work.artifact()) as model:
        return {
            phase: in_turns(
                [
                    [our_rate(model, work, phase)],
                    [partial(their_rate, work, phase, f) for f in (0, 1)],
                ],
                max,
                count,
            )
            for phase, count in rounds.items()
        }


def text_rows() -> Iterator[list[object]]:
    for work in HEADLINE + MORE:
        label = work.label
        for phase, (ours, theirs) in text_rates(work).items():
            yield [label, phase, f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.2f}"]
            label = ""


def first_token_seconds(model: rbln_cli.Model, image: Path) -> float:
    reply = model.prepare(model.parse({"images": [image], "max_new_tokens": 1}))
    reply.use_caches = False
    list(model.pieces(reply))
    return reply.completion().timings.ttft_ms / 1000


@cache
def image_seconds(work: Work) -> list[float]:
    """Ours, and llama.cpp's."""
    Image.open("cat.jpg").resize(IMAGES[work]).save(image := CACHE / "image.png")
    files = work.gguf(), work.gguf("mmproj-q8_0")
    with rbln_cli.load(work.artifact()) as model:
        tokens = model.generate(images=[image], max_new_tokens=1).usage.image_tokens
        theirs = [
            partial(llama_cpp.image_seconds, *files, image, tokens, THREADS, flash)
            for flash in (0, 1)
        ]
        return in_turns([[partial(first_token_seconds, model, image)], theirs], min, SLOW_ROUNDS)


def image_rows() -> Iterator[list[object]]:
    for work in IMAGES:
        ours, theirs = image_seconds(work)
        yield [work.label, f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.2f}"]


def headline_rows() -> Iterator[list[object]]:
    """The README's table and chart, from the same measurements as `text` and `images`."""
    ratios = {
        work.label: {phase: ours / theirs for phase, (ours, theirs) in text_rates(work).items()}
        for work in HEADLINE
    }
    for work in IMAGES:
        ours, theirs = image_seconds(work)
        ratios[f"{work.label}, to the first token"] = {"prefill": theirs / ours}
    charts.draw_ratios(ratios, DOCS / "speed.svg")
    for label, found in ratios.items():
        yield [label, *(f"{found[p]:.2f}" if p in found else "" for p in ("prefill", "decode"))]


def bandwidth_rows() -> Iterator[list[object]]:
    for work in (*HEADLINE[:4], BFLOAT16):
        with rbln_cli.load(work.artifact()) as model:
            report = measure(model, [Case(1, 1, 16)], repeats=15)
        limit, (result,) = report.machine["memory_bandwidth_bytes_per_s"], report.results
        label = work.label.partition(" against")[0]
        yield [label, f"{limit / 1e9:.1f} GB/s", f"{result.bandwidth_share:.0%}"]


def memory_rows() -> Iterator[list[object]]:
    """The size of the language model's weights, and the peak over a prefill and a decode."""
    for work in HEADLINE:
        flags = ("--prompt-tokens", PROMPT_TOKENS, "--new-tokens", 32, "--repeats", 1, "--json")
        report = json.loads(run(*RBLN, "bench", work.artifact(), *flags).stdout)
        with rbln_cli.load(work.artifact()) as model:
            size = model.manifest.modules["decoder"].weights_bytes
        same = ("-p", 0, "-n", 0, "-pg", f"{PROMPT_TOKENS},32", "-fa", 1, "-r", 1, "-t", THREADS)
        theirs = run(llama_cpp.tool("llama-bench"), "-m", work.gguf(), *same)
        sizes = size, llama_cpp.weights_bytes(work.gguf())
        peaks = report["results"][0]["peak_rss_bytes"], theirs.peak_bytes
        yield [work.label, *(f"{count / 2**20:,.0f}" for count in (*sizes, *peaks))]


def compile_rows() -> Iterator[list[object]]:
    scratch = CACHE / "scratch"
    for work in (LLAMA, GEMMA3):
        recipe, shape = MODELS[work.model]
        assert shape
        keys = {"model": shape(), **FORMATS[work.ours]}
        sets = [f"--set={k.replace('__', '.')}={v or 'null'}" for k, v in keys.items()]
        output = CACHE / f"artifacts/{work.model}-{work.ours}"
        ours = run(*RBLN, "compile", recipe, *sets, "--target", "cpu", "--force", "-o", output)
        theirs = llama_cpp.convert(work.checkpoint(), scratch / "a.gguf", "bf16").seconds
        theirs += llama_cpp.quantize(scratch / "a.gguf", scratch / "b.gguf", work.theirs).seconds
        shutil.rmtree(scratch)
        peak = format_bytes(ours.peak_unmapped_bytes)
        yield [work.label, f"{ours.seconds:.0f} s", f"{theirs:.0f} s", peak]


def other_rows() -> Iterator[list[object]]:
    """transformers has no integer kernels of its own, so it meets only bfloat16."""
    source, shape = downloaded("smollm2"), (0, 1, PROMPT_TOKENS, NEW_TOKENS)
    for work, weights in ((SMOLLM2, "int8"), (BFLOAT16, "fp16")):
        peers = {
            "OpenVINO": partial(openvino_peer, openvino_model("smollm2", source, weights), THREADS)
        }
        if work is BFLOAT16:
            dtype = best_torch_dtype()
            peers["transformers"] = partial(
                transformers_peer, "transformers", source, THREADS, dtype
            )
        with rbln_cli.load(work.artifact()) as model:
            ours = [our_rate(model, work, phase) for phase in ("prefill", "decode")]
            for name, peer in peers.items():
                ratios = [
                    [side() / rate for side, rate in zip(ours, peer(*shape), strict=True)]
                    for _ in range(PREFILL_ROUNDS)
                ]
                medians = map(statistics.median, zip(*ratios, strict=True))
                label = f"{work.label.partition(' against')[0]}, against {name}"
                yield [label, *(f"{ratio:.2f}" for ratio in medians)]


if __name__ == "__main__":
    sizes = ("Our weights", "Theirs", "Our peak", "Theirs")
    sections = {
        "compiles": (("Compile", "rbln", "Convert and quantize", "Our peak memory"), compile_rows),
        "text": (("Tokens/s", "", "rbln", "llama.cpp", "Ratio"), text_rows),
        "images": (("Image to first token", "rbln", "llama.cpp", "Ratio"), image_rows),
        "headline": (("Times llama.cpp's speed", "Prefill", "Decode"), headline_rows),
        "bandwidth": (("Decode", "The limit", "Our share"), bandwidth_rows),
        "memory": (("MB", *sizes), memory_rows),
        "others": (("Our rate over theirs", "Prefill", "Decode"), other_rows),
    }
    print_sections(sections, "peers")
