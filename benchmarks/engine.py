"""What the engine promises on SmolLM2 int8: a quick start, cheap later turns and cheap adapters."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import rbln_cli
from benchmarks.common import CACHE, RBLN, alternate, compiled, print_table
from rbln_cli.verify.inputs import TEXT

Row = tuple[str, str, str, str]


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


if __name__ == "__main__":
    smollm2 = compiled("smollm2-int8", "smollm2")
    rows = (measure(smollm2) for measure in (launch, next_turn, mixed_adapters))
    print_table(("Measure", "Ours", "Against", "Ratio"), rows)
