"""Target cuda against transformers with a static cache, on Gemma 3's 4B shape in bfloat16.

`generate` compiles its decode step for a static cache, unless it is told not to; both are timed.
The sides take turns, and each figure is a median.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import rbln_cli
from benchmarks import shapes
from benchmarks.common import CACHE, print_table
from rbln_cli.bench.base import Case
from rbln_cli.bench.chat import ChatBench
from rbln_cli.units import format_bytes

PROMPT_TOKENS, NEW_TOKENS, BATCH, ROUNDS = 512, 128, 8, 3
CHECKED_TOKENS = 1100  # past the sliding window
Side = Callable[[], tuple[float, float]]  # prefill and decode rates


def ours(source: Path, weights: str | None) -> tuple[Any, int]:
    """The model, and the device memory that it takes."""
    keys = {"model": source, "quantization.weights": weights, "decoder_batch_sizes": [1, BATCH]}
    output = CACHE / "artifacts" / f"gemma3-4b-cuda-{weights}"
    outcome = rbln_cli.compile("gemma3", output=output, target="cuda", overrides=keys)
    before = torch.cuda.memory_allocated()
    model: Any = rbln_cli.load(outcome)
    cache = sum(c.keys.nbytes * 2 for c in model.runner.executor.caches.kv.values())
    return model, torch.cuda.memory_allocated() - before - cache


def our_rates(bench: ChatBench) -> tuple[float, float]:
    sample = bench.sample()
    return sample.prefill_tokens_per_s, sample.decode_tokens_per_s or 0


def their_rates(model: Any, compiled: bool) -> tuple[float, float]:
    """A streamer notes when each token comes."""
    ids = torch.randint(10, 200_000, (1, PROMPT_TOKENS), device="cuda")
    options = {
        "cache_implementation": "static",
        "disable_compile": not compiled,
        "do_sample": False,
    }
    options |= {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0}
    times: list[float] = []

    class Clock:
        def put(self, _: object) -> None:  # the prompt, and then each token
            times.append(time.perf_counter())

        def end(self) -> None:
            pass

    model.generate(ids, attention_mask=torch.ones_like(ids), streamer=Clock(), **options)
    return PROMPT_TOKENS / (times[1] - times[0]), (len(times) - 2) / (times[-1] - times[1])


def error(logits: Any, exact: Any) -> str:
    return f"{float((logits - exact).std() / exact.std()):.3f}"


@torch.inference_mode()
def their_logits(model: Any, ids: list[int]) -> Any:
    return (
        model(torch.tensor([ids], device="cuda"), logits_to_keep=16).logits[0].float().cpu().numpy()
    )


def main() -> None:
    source = shapes.gemma3("4b")
    ids = np.random.default_rng(0).integers(10, 200_000, CHECKED_TOKENS).tolist()
    load = partial(
        transformers.AutoModelForImageTextToText.from_pretrained, source, device_map="cuda"
    )
    exact, theirs = their_logits(load(dtype=torch.float32), ids), load(dtype=torch.bfloat16)
    facts = [format_bytes(theirs.get_memory_footprint()), error(their_logits(theirs, ids), exact)]
    sides: dict[str, tuple[Side, list[str]]] = {
        "transformers, static cache": (partial(their_rates, theirs, False), facts),
        "transformers, static cache, compiled": (partial(their_rates, theirs, True), facts),
    }
    image = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)
    more = []
    for weights in (None, "int8", "int4"):
        model, size = ours(source, weights)
        logits = model.forward(prompt_token_ids=ids, positions=range(-16, 0)).logits
        bench, name = (
            ChatBench(model, Case(1, PROMPT_TOKENS, NEW_TOKENS)),
            f"rbln {weights or 'bfloat16'}",
        )
        sides[name] = (partial(our_rates, bench), [format_bytes(size), error(logits, exact)])
        others = (
            ChatBench(model, Case(BATCH, PROMPT_TOKENS, NEW_TOKENS)),
            ChatBench(model, Case(1, 1, 1), [image]),
        )
        batch, seen = ([other.sample() for _ in range(2)][-1] for other in others)
        more.append([name, f"{batch.decode_tokens_per_s:,.0f}", f"{seen.ttft_ms:.0f} ms"])
    samples = [[side() for side, _ in sides.values()] for _ in range(ROUNDS + 1)][1:]
    rates = [
        [statistics.median(own) for own in zip(*runs, strict=True)]
        for runs in zip(*samples, strict=True)
    ]
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}\n")
    print_table(
        (
            "Tokens/s",
            "Prefill",
            "Decode",
            "Ratio",
            "Ratio to compiled",
            "Memory but the cache",
            "Error",
        ),
        (
            [
                name,
                f"{prefill:,.0f}",
                f"{decode:.0f}",
                *(f"{decode / r[1]:.2f}" for r in rates[:2]),
                *known,
            ]
            for (name, (_, known)), (prefill, decode) in zip(sides.items(), rates, strict=True)
        ),
    )
    print_table(("", f"Decode, {BATCH} sequences", "Image to first token"), more)


if __name__ == "__main__":
    main()
