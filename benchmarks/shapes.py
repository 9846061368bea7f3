"""Random weights and made-up tokenizers of true sizes, for where the real ones cannot be had.
The shapes of Gemma 3 and Llama 3.2 are here, and those of later models in published.py."""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import CACHE
from rbln_cli.artifact.tensors import Array, Planned, serialize, to_bfloat16

Shapes = dict[str, tuple[int, ...]]  # by a tensor's name

_TEXT: dict[str, dict[str, Any]] = {
    "270m": {"hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 18}
    | {"num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512}
    | {"vocab_size": 262_144, "max_position_embeddings": 32_768},
    "1b": {"hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 26}
    | {"num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512}
    | {"vocab_size": 262_144, "max_position_embeddings": 32_768},
    "4b": {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 1024}
    | {"vocab_size": 262_208, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}
_LLAMA: dict[str, Any] = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}
_LLAMA |= {"max_position_embeddings": 131_072, "tie_word_embeddings": True, "dtype": "bfloat16"}
_TOWER: dict[str, Any] = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
_TOWER |= {"num_attention_heads": 16, "image_size": 896, "patch_size": 14, "vision_use_head": False}
_CONTROLS = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
_IMAGE_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
_FIRST_IMAGE_TOKEN = 262_141
_TEMPLATE = (
    "<bos>{% for turn in messages %}<start_of_turn>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<start_of_image>' }}{% endfor %}{% endif %}"
    "<end_of_turn>\n{% endfor %}<start_of_turn>model\n"
)


def cached(name: str, write: Callable[[Path], None]) -> Path:
    """A checkpoint in the cache, which is written only once."""
    folder, draft = CACHE / name, CACHE / f"{name}.draft"
    if not folder.exists():
        shutil.rmtree(draft, ignore_errors=True)
        write(draft)
        draft.rename(folder)
    return folder


def gemma3(size: str) -> Path:
    """`size` is 270m, 1b or 4b. It is in bfloat16, with a made-up tokenizer."""
    return cached(f"gemma3-{size}", partial(_write, size))


def llama_1b() -> Path:
    """Llama 3.2 1B. Its widths are multiples of 256, which llama.cpp's k-quants need."""

    def write(folder: Path) -> None:
        import transformers as tf

        settings: Any = tf.LlamaConfig(**_LLAMA, architectures=["LlamaForCausalLM"])
        large_tokenizer(settings.vocab_size, {}, _TEMPLATE, {}).save_pretrained(folder)
        settings.save_pretrained(folder)
        write_noise(settings, folder)

    return cached("llama-1b", write)


def config(size: str) -> Any:
    import transformers as tf

    found: Any = tf.Gemma3TextConfig(**_TEXT[size], architectures=["Gemma3ForCausalLM"])
    if size == "4b":
        ids = {f"{name}_index": _FIRST_IMAGE_TOKEN + i for i, name in enumerate(_IMAGE_TOKENS)}
        found = tf.Gemma3Config(text_config=found, vision_config=_TOWER, **ids)  # type: ignore[arg-type]
        found.architectures = ["Gemma3ForConditionalGeneration"]
    found.dtype = "bfloat16"
    return found


def _write(size: str, folder: Path) -> None:
    _tokenizer().save_pretrained(folder)
    settings = config(size)
    settings.save_pretrained(folder)
    if size == "4b":
        images = {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 896, "width": 896},
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(images))
    write_noise(settings, folder)


def write_noise(settings: Any, folder: Path) -> None:
    """Weights for a config, in bfloat16 and without ever being whole in memory."""
    import torch
    import transformers as tf

    kind = getattr(tf, settings.architectures[0])
    with torch.device("meta"):
        shapes = {name: tuple(tensor.shape) for name, tensor in kind(settings).named_parameters()}
    # Gemma adds 1 to its own norms' weights.
    centred = r"layer_norm.*weight" if "gemma" in str(settings) else r"(?i)norm[^.]*\.weight"
    write_tensors(shapes, lambda name: float(bool(re.search(centred, name))), folder)


def write_tensors(shapes: Shapes, centre: Callable[[str], float], folder: Path) -> None:
    """Noise around each tensor's `centre`. MXFP4's blocks and scales are known by their names."""
    generator = np.random.default_rng(0)
    pool = generator.standard_normal(1 << 24, np.float32) * 0.02  # drawing billions takes minutes
    narrowed = {value: to_bfloat16(pool + value) for value in set(map(centre, shapes))}
    mxfp4 = {
        "blocks": generator.integers(256, size=len(pool), dtype=np.uint8),
        "scales": generator.integers(119, 122, size=len(pool), dtype=np.uint8),  # about 2 ** -7
    }

    def numbers(name: str) -> Array:
        return mxfp4.get(name.rpartition("_proj_")[2], narrowed[centre(name)])

    def noise(name: str) -> Iterator[Array]:
        left = int(np.prod(shapes[name]))
        while left:
            count, start = min(left, 1 << 20), generator.integers(15 << 20)
            yield numbers(name)[start : start + count]
            left -= count

    planned = {
        name: Planned(numbers(name).dtype, shape, partial(noise, name))
        for name, shape in shapes.items()
    }
    with (folder / "model.safetensors").open("wb") as file:
        file.writelines(serialize(planned))


def _tokenizer() -> Any:
    placed = dict(enumerate(_IMAGE_TOKENS.values(), _FIRST_IMAGE_TOKEN))
    return large_tokenizer(max(placed) + 1, placed, _TEMPLATE, _IMAGE_TOKENS)


def large_tokenizer(size: int, placed: dict[int, str], template: str, named: dict[str, str]) -> Any:
    """As large as a real one, so that it loads as slowly and takes as much memory. `placed` has
    the control tokens that must have a certain id."""
    import transformers as tf

    pieces = [
        *_CONTROLS,
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁abcdefghijklmnopqrstuvwxyz",
    ]
    merges, stem = [], len(pieces) - 27
    while len(pieces) < size:
        merges += [(pieces[stem], letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
        pieces += [a + b for a, b in merges[-26:]]
        stem += 1
    vocab = {placed.get(id, piece): id for id, piece in enumerate(pieces[:size])}
    tokenizer: Any = tf.GemmaTokenizer(
        vocab=vocab,
        merges=[merge for merge in merges if "".join(merge) in vocab],  # type: ignore[misc]
        mask_token=None,  # type: ignore[arg-type]
        extra_special_tokens=named,
        chat_template=template,
    )
    tokenizer.add_tokens([*_CONTROLS, *placed.values()], special_tokens=True)
    return tokenizer


def plain_template(image: str) -> str:
    """A chat template that writes `image` for each image."""
    return _TEMPLATE.replace("<start_of_image>", image)
