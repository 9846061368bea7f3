"""What offering tools costs a reply that calls none, where the vocabulary is large.

The model has Qwen3-0.6B's shape and random weights, with Qwen's vocabulary and Qwen3's template.
"""

from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

import rbln_cli
from benchmarks import llama_cpp
from benchmarks.common import CACHE, alternate, compiled, machine, print_table
from rbln_cli.checkpoint.gguf.header import read_header
from rbln_cli.checkpoint.gguf.tokenizer import Vocabulary

SHAPE = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128}
SHAPE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": f"f{n}", "parameters": PARAMETERS}} for n in "ab"
]


def checkpoint() -> Path:
    folder = CACHE / "qwen3-tools"
    if not (folder / "config.json").exists():
        with (llama_cpp.source() / "models/ggml-vocab-qwen2.gguf").open("rb") as file:
            vocabulary = Vocabulary(read_header(file).metadata)
        tokenizer: Any = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(vocabulary.tokenizer_json()),
            eos_token="<|im_end|>",
            chat_template=llama_cpp.chat_template("Qwen-Qwen3-0.6B"),
        )
        tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
        tokenizer.save_pretrained(folder)
        torch.manual_seed(0)
        config = transformers.Qwen3Config.from_dict(SHAPE | {"vocab_size": len(tokenizer)})
        transformers.Qwen3ForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


def rate(model: Any, options: dict[str, Any]) -> float:
    reply = model.generate("Hi", max_new_tokens=64, think=False, **options)
    assert len(reply.token_ids) == 64 and not reply.tool_calls
    return reply.timings.decode_tokens_per_s


if __name__ == "__main__":
    keys = {"model": str(checkpoint()), "quantization__weights": "int8", "max_seq_len": 2048}
    model = rbln_cli.load(compiled("qwen3-tools", "qwen3", **keys))
    described = {"system": model.build_prompt("Hi", tools=TOOLS).text}  # for as long a context
    sides: dict[str, dict[str, Any]] = {"None": described, "Offered": {"tools": TOOLS}}
    rates = alternate([partial(rate, model, options) for options in sides.values()], rounds=9)
    print(f"{machine()}\n")
    rows = [
        (name, f"{own:.1f}", f"{own / rates[0]:.2f}")
        for name, own in zip(sides, rates, strict=True)
    ]
    print_table(("Tools", "Decode, tokens/s", "Ratio"), rows)
