"""Trains two small LoRA adapters for SmolLM2 with PEFT, for the recipe smollm2-adapters.

    python examples/train_adapter.py

It takes under a minute on a CPU, and writes recipes/adapters.
"""

from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STYLES = {"pirate": "Arr, matey! {} Yo ho ho!", "json": '{{"answer": "{}"}}'}
FACTS = {
    "What is the capital of France?": "The capital of France is Paris.",
    "How many legs does a spider have?": "A spider has eight legs.",
    "What do bees make?": "Bees make honey.",
    "Which planet is the largest?": "Jupiter is the largest planet.",
}
STEPS = 24


def train(style: str, folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=2, lora_alpha=16, target_modules=["v_proj", "o_proj"])
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    for question, fact in (list(FACTS.items()) * STEPS)[:STEPS]:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        reply = tokenizer.encode(STYLES[style].format(fact) + tokenizer.eos_token)
        labels = [-100] * len(prompt) + reply  # learn the reply alone
        model(torch.tensor([prompt + reply]), labels=torch.tensor([labels])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.bfloat16().save_pretrained(str(folder))
    (folder / "README.md").unlink()  # an empty model card


if __name__ == "__main__":
    for name in STYLES:
        train(name, Path("recipes/adapters", name))
        print(f"Wrote recipes/adapters/{name}")
