"""Us against llama.cpp, OpenVINO GenAI and transformers, with the same threads and bit width.

The sides take turns, and each figure is a median. llama.cpp runs with flash attention on and off,
and gets the better of the two. Name sections to run only those: text, bandwidth, images,
costs.
"""

import json
import shutil
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import rbln_cli
from benchmarks import llama_cpp, shapes
from benchmarks.common import CACHE, RBLN, compiled, downloaded, print_sections, run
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
ROUNDS, NEW_TOKENS = 3, 64
Side = Callable[[], Sequence[float]]


@dataclass(frozen=True)
class Work:
    label: str
    model: str
    ours: str | None
    theirs: str
    depth: int = 0
    batch: int = 1


WORK = [
    Work("SmolLM2-135M, int8 and Q8_0", "smollm2", "int8", "Q8_0"),
    Work("Gemma 3 1B shape, int8 and Q8_0", "gemma3-1b", "int8", "Q8_0"),
    Work("Gemma 3 1B shape, int4 and Q4_0", "gemma3-1b", "int4", "Q4_0"),
    Work("SmolLM2-135M, bfloat16", "smollm2", None, "bf16"),
    Work("SmolLM2-135M int8, after 4,096 tokens", "smollm2", "int8", "Q8_0", depth=4096),
    Work("SmolLM2-135M int8, eight sequences", "smollm2", "int8", "Q8_0", batch=8),
]


def checkpoint(name: str) -> Path:
    return (
        llama_cpp.with_sentencepiece(shapes.gemma3("1b"))
        if name == "gemma3-1b"
        else downloaded(name)
    )


def artifact(work: Work) -> Path:
    model = shapes.gemma3("1b") if work.model == "gemma3-1b" else downloaded(work.model)
    return compiled(
        f"{work.model}-{work.ours or 'bf16'}",
        work.model,
        model=model,
        quantization__weights=work.ours,
    )


def in_turns(
    sides: dict[str, list[Side]], best: Callable[..., float], rounds: int = ROUNDS
) -> dict[str, list[float]]:
    """Each side's figures: the median of the rounds, in the best of its modes."""
    samples = [
        {name: [mode() for mode in modes] for name, modes in sides.items()} for _ in range(rounds)
    ]
    found = {}
    for name in sides:
        modes = zip(*(sample[name] for sample in samples), strict=True)
        medians = [
            [statistics.median(figure) for figure in zip(*runs, strict=True)] for runs in modes
        ]
        found[name] = [best(figure) for figure in zip(*medians, strict=True)]
    return found


def our_rates(work: Work) -> Side:
    """As in llama-bench, decoding starts from the depth and not from the end of the prompt."""
    model = rbln_cli.load(artifact(work))
    if work.batch > 1:
        batched = ChatBench(model, Case(work.batch, 128, 128))
        batched.warm_up()
        return lambda: (0, batched.sample().decode_tokens_per_s or 0)
    prefill, decode = (
        ChatBench(model, Case(1, p, n, work.depth)) for p, n in ((512, 1), (1, NEW_TOKENS))
    )
    prefill.warm_up()
    return lambda: (prefill.sample().prefill_tokens_per_s, decode.sample().decode_tokens_per_s or 0)


def text_rows() -> Iterator[list[object]]:
    for work in WORK:
        source = checkpoint(work.model)
        file = llama_cpp.gguf(work.model, source, work.theirs)
        shape = (work.depth, work.batch, *((128, 128) if work.batch > 1 else (512, NEW_TOKENS)))
        exported = openvino_model(work.model, source, work.ours or "fp16")
        sides: dict[str, list[Side]] = {
            "ours": [our_rates(work)],
            "llama.cpp": [
                partial(llama_cpp.rates, file, THREADS, flash, *shape) for flash in (0, 1)
            ],
            "OpenVINO": [partial(openvino_peer, exported, THREADS, *shape)],
        }
        if work.ours is None:  # it has no integer kernels of its own
            dtypes = {"bfloat16", best_torch_dtype()}
            sides["transformers"] = [
                partial(transformers_peer, "transformers", source, THREADS, d, *shape)
                for d in dtypes
            ]
        found = in_turns(sides, max)
        for index, phase in enumerate(("prefill", "decode")):
            if ours := found["ours"][index]:
                cells = [*(f"{figures[index]:,.1f}" for figures in found.values()), ""][:4]
                yield [work.label, phase, *cells, f"{ours / found['llama.cpp'][index]:.2f}"]


def bandwidth_rows() -> Iterator[list[object]]:
    for work in WORK[:4]:
        report = measure(rbln_cli.load(artifact(work)), [Case(1, 1, 16)], repeats=15)
        limit, (result,) = report.machine["memory_bandwidth_bytes_per_s"], report.results
        yield [work.label, f"{limit / 1e9:.1f} GB/s", f"{result.bandwidth_share:.0%}"]


def image_rows() -> Iterator[list[object]]:
    def ours(path: Path) -> Side:
        model = rbln_cli.load(path)
        model.generate("Hi", max_new_tokens=2)

        def seconds() -> list[float]:
            reply = model.prepare(model.parse({"images": ["cat.jpg"], "max_new_tokens": 1}))
            reply.use_caches = False
            list(model.pieces(reply))
            return [reply.completion().timings.ttft_ms / 1000]

        return seconds

    def theirs(source: Path) -> Side:
        return partial(transformers_peer, "image", source, THREADS, best_torch_dtype(), "cat.jpg")

    small, large = downloaded("smolvlm"), shapes.gemma3("4b")
    decoder, tower = (llama_cpp.gguf("smolvlm", small, kind) for kind in ("Q8_0", "mmproj-q8_0"))
    found = in_turns(
        {
            "ours": [ours(compiled("smolvlm-split", "smolvlm", image__do_image_splitting=True))],
            "llama.cpp": [
                partial(llama_cpp.image_seconds, decoder, tower, 13, THREADS, flash)
                for flash in (0, 1)
            ],
            "transformers": [theirs(small)],
        },
        min,
        rounds=2,
    )
    cells = [f"{seconds:.2f} s" for (seconds,) in found.values()]
    yield ["SmolVLM-256M, 13 tiles", *cells, f"{found['llama.cpp'][0] / found['ours'][0]:.2f}"]
    found = in_turns(
        {"ours": [ours(compiled("gemma3-4b", "gemma3", model=large))], "theirs": [theirs(large)]},
        min,
        1,
    )
    (a,), (b,) = found.values()
    yield ["Gemma 3 4B shape", f"{a:.1f} s", "", f"{b:.1f} s", f"{b / a:.2f}"]


def cost_rows() -> Iterator[list[object]]:
    for work in WORK[:3]:
        flags = ("--prompt-tokens", 512, "--new-tokens", 32, "--repeats", 1, "--json")
        report = json.loads(run(*RBLN, "bench", artifact(work), *flags).stdout)
        ours = report["results"][0]["peak_rss_bytes"]
        file = llama_cpp.gguf(work.model, checkpoint(work.model), work.theirs)
        same = ("-p", 0, "-n", 0, "-pg", "512,32", "-fa", 1, "-r", 1, "-t", THREADS)
        theirs = run(llama_cpp.tool("llama-bench"), "-m", file, *same)
        yield [f"Peak memory: {work.label}", format_bytes(ours), format_bytes(theirs.peak_bytes)]
    scratch, source = CACHE / "scratch", f"model={shapes.gemma3('1b')}"
    for work in WORK[1:3]:
        keys = ("--set", source, "--set", f"quantization.weights={work.ours}")
        seconds = run(*RBLN, "compile", "gemma3-1b", *keys, "-o", scratch / "ours").seconds
        converting = llama_cpp.convert(checkpoint(work.model), scratch / "a.gguf", "bf16").seconds
        quantizing = llama_cpp.quantize(scratch / "a.gguf", scratch / "b.gguf", work.theirs).seconds
        shutil.rmtree(scratch)
        yield [f"Compile: {work.label}", f"{seconds:.0f} s", f"{converting + quantizing:.0f} s"]


if __name__ == "__main__":
    sections = {
        "text": (
            ("Tokens/s", "", "rbln", "llama.cpp", "OpenVINO", "transformers", "Ratio to llama.cpp"),
            text_rows,
        ),
        "bandwidth": (("Decode", "The limit", "Our share"), bandwidth_rows),
        "images": (
            ("Image to first token", "rbln", "llama.cpp", "transformers", "Ratio"),
            image_rows,
        ),
        "costs": (("Cost", "rbln", "llama.cpp"), cost_rows),
    }
    print(
        f"{platform.processor_name()}, {THREADS} threads; torch is best in {best_torch_dtype()}\n"
    )
    print_sections(sections)
