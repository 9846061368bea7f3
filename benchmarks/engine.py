"""What the engine promises on SmolLM2 int8: a quick start, and cheap turns, adapters and drafts."""

import inspect
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import rbln_cli
from benchmarks.common import CACHE, RBLN, alternate, compiled, print_table
from rbln_cli import platform
from rbln_cli.verify.inputs import TEXT

Row = tuple[str, str, str, str]
_FIRST = TEXT.partition("\n")[0]
PROMPTS = {  # each with its temperature
    "correcting a text": (
        "Correct the spelling mistakes in this text.\n\n" + _FIRST.replace("storm", "strom"),
        0,
    ),
    "extracting": (f"Text: {TEXT[:730]}\n\nCopy the first paragraph of the text word for word.", 0),
    "editing code": ("Add a docstring to this function:\n\n" + inspect.getsource(alternate), 0),
    "writing a story": ("Write a story about a lighthouse.", 0.7),
    "explaining": ("Explain how vaccines work.", 0),
}


def launch(artifact: Path) -> Row:
    def first_byte(*command: str) -> float:
        started = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            assert process.stdout and process.stdout.read(1)
            return time.perf_counter() - started

    ours, theirs = alternate(
        [
            lambda: first_byte(*RBLN, "run", str(artifact), "-p", "Hi", "--max-new-tokens", "4"),
            lambda: first_byte(sys.executable, "-uc", "import torch; print()"),
        ],
        rounds=7,
    )
    return (
        "Launch to first token, against `import torch`",
        f"{ours:.2f} s",
        f"{theirs:.2f} s",
        f"{ours / theirs:.2f}",
    )


def next_turn(artifact: Path) -> Row:
    options: Any = {"max_new_tokens": 40, "ignore_eos": True}
    warm, cold = [], []
    for _ in range(3):
        chat = rbln_cli.load(artifact).chat(**options)
        while chat.send(TEXT[:600]).usage.prompt_tokens < 1900:
            pass
        warm.append(chat.send("What was the second wall made of?").timings.ttft_ms)
        again = rbln_cli.load(artifact).generate(messages=chat.messages[:-1], **options)
        cold.append(again.timings.ttft_ms)
    a, b = np.median(warm), np.median(cold)
    label = f"Next turn of a {again.usage.prompt_tokens:,}-token chat, against a cold start"
    return label, f"{a:.0f} ms", f"{b:.0f} ms", f"{a / b:.3f}"


def random_adapter(seed: int) -> Path:
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    folder = CACHE / f"adapters/rank16-{seed}"
    if not folder.exists():
        torch.manual_seed(seed)
        base = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        config = peft.LoraConfig(
            r=16, lora_alpha=1, target_modules="all-linear", init_lora_weights=False
        )
        peft.get_peft_model(base, config).save_pretrained(str(folder))
    return folder


def mixed_adapters(artifact: Path) -> Row:
    model, adapters = rbln_cli.load(artifact), [random_adapter(seed) for seed in range(4)]

    def rate(chosen: list[Any]) -> float:
        requests: Any = [{"prompt": f"Story {i}", "adapter": name} for i, name in enumerate(chosen)]
        replies: Any = model.generate_batch(requests, max_new_tokens=128, ignore_eos=True)
        return sum(reply.timings.decode_tokens_per_s for reply in replies)

    mixed, base = alternate([lambda: rate(adapters), lambda: rate([None] * 4)], rounds=7)
    label = "Four rank-16 adapters on every linear, against none, in a batch of four"
    return label, f"{mixed:.0f} tokens/s", f"{base:.0f} tokens/s", f"{mixed / base:.2f}"


def speculation(artifact: Path, label: str) -> Row:
    model, texts = rbln_cli.load(artifact), set()
    prompt, temperature = PROMPTS[label]

    def rate(speculate: bool) -> float:
        reply = model.generate(
            prompt, max_new_tokens=200, speculate=speculate, temperature=temperature, seed=1
        )
        texts.add(reply.text)
        return reply.timings.decode_tokens_per_s

    drafted, plain = alternate([lambda: rate(True), lambda: rate(False)], rounds=7)
    assert len(texts) == 1
    return (
        f"`--speculate` {label}",
        f"{drafted:.0f} tokens/s",
        f"{plain:.0f} tokens/s",
        f"{drafted / plain:.2f}",
    )


def crowded(artifact: Path) -> Row:
    def rate(threads: int) -> float:
        model = rbln_cli.load(artifact, threads=threads)
        return model.generate("Hi", max_new_tokens=128, ignore_eos=True).timings.decode_tokens_per_s

    cores = platform.default_threads()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
        try:
            every, rest = alternate(
                [lambda: rate(cores), lambda: rate(max(1, cores - 1))], rounds=5
            )
        finally:
            hog.kill()
    label = "Decode while another process takes a core, against one thread fewer"
    return label, f"{every:.0f} tokens/s", f"{rest:.0f} tokens/s", f"{every / rest:.2f}"


def idle(artifact: Path) -> Row:
    model = rbln_cli.load(artifact)
    model.generate("Hi", max_new_tokens=8)
    before = time.process_time()
    time.sleep(2)
    return (
        "CPU time over two idle seconds",
        f"{1000 * (time.process_time() - before):.0f} ms",
        "",
        "",
    )


if __name__ == "__main__":
    smollm2 = compiled("smollm2-int8", "smollm2")
    measures: list[Callable[[Path], Row]] = [launch, next_turn, mixed_adapters, crowded, idle]
    measures += [partial(speculation, label=label) for label in PROMPTS]
    print_table(("Measure", "Ours", "Against", "Ratio"), (measure(smollm2) for measure in measures))
