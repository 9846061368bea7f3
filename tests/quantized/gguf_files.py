"""A tiny Llama as a GGUF file, from the gguf package's own writer, names and quantizers."""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file

from tests import tiny

TYPES = gguf.GGMLQuantizationType


def write(path, source, kind=TYPES.Q8_0, changes=(), parts=0, more_tensors=()):
    """`source` is a tiny Llama of `tiny.WHOLE_GROUPS`. In `changes`, None removes a key."""
    config = json.loads((source / "config.json").read_text())
    stored = json.loads((source / "tokenizer.json").read_text())
    tokens = list(stored["model"]["vocab"])
    tokens += [f"[PAD{id}]" for id in range(len(tokens), config["vocab_size"])]
    metadata = {
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if id < 7 else 1 for id in range(len(tokens))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in stored["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": tiny.PLAIN_TEMPLATE,
    } | dict(changes)
    architecture = metadata.pop("general.architecture", "llama")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=parts and -(-21 // parts))
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(source / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring pairs
            halves = tensor.reshape(-1, 2, config["head_dim"] // 2, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        own = kind if tensor.ndim == 2 else TYPES.F32
        writer.add_tensor(
            names.get_name(name, (".weight",)), gguf.quantize(tensor, own), raw_dtype=own
        )
    for name, tensor in dict(more_tensors).items():
        writer.add_tensor(name, np.float32(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
