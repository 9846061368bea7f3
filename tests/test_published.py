"""Real checkpoints' settings, tensor names and chat templates, for models whose weights are not at
hand. tests/published/README.md says where each file is from."""

import json
import re
import shutil

import numpy as np
import pytest
import skimage.data
import transformers as tf
from PIL import Image

import rbln_cli
from benchmarks import llama_cpp, published, shapes
from rbln_cli.checkpoint import tensors
from rbln_cli.checkpoint.find import fetch_weights, find_source
from rbln_cli.refs import read_recipe
from rbln_cli.verify.processors import load_processor
from tests import vocabularies

NOTES = {
    "phi4-mini": ["auto_map names code of its own"],
    "phi3.5": ["auto_map names code of its own"],
    "gemma4-12b": ["audio tensors are left out", "has no preprocessor_config.json"],
}
# These lists name only some of their model's tensors. The 26B has the 31B's tower.
PARTIAL = {"gemma4-moe": "gemma4-31b", "gemma4-12b": "gemma4-31b"}
# These lists are of a larger size, whose head is not tied.
UNTIED_SIBLINGS = ("qwen2.5-vl", "qwen3-vl")


@pytest.mark.parametrize("name", published.MODELS)
def test_a_recipe_plans_with_the_published_settings(name, notes, here):
    recipe, folder = published.MODELS[name]
    assert name != recipe or read_recipe(recipe).model.endswith(f"/{folder}")
    overrides = {"model": str(published.folder(name))}
    rbln_cli.compile(recipe, target="cpu", dry_run=True, overrides=overrides, progress=notes)
    expected = NOTES.get(name, [])
    assert len(notes) == len(expected) and all(map(str.__contains__, notes, expected)), notes


def listed(name):
    path = published.folder(name) / "tensors.txt"
    return set(path.read_text().split()) if path.exists() else set()


def pattern(tensor):
    return re.sub(r"\b(layers|blocks|experts|deepstack_merger_list)\.\d+", r"\1.N", tensor)


@pytest.mark.parametrize("name", published.MODELS)
def test_the_published_tensors_are_the_model_s(name, here, monkeypatch):
    """A list has no shapes and no layer numbers, so transformers' class supplies those. Where no
    list was found, that class is all there is to check against."""
    shutil.copytree(published.folder(name), "model")
    (here / "model/model.safetensors").touch()
    source = fetch_weights(find_source(read_recipe(published.MODELS[name][0], ["model=./model"])))
    config = source.config()
    stored = published.stored_shapes(config)
    patterns, names = set(map(pattern, stored)), listed(name)
    if names:
        assert patterns - names - listed(PARTIAL.get(name, name)) == set()
    if name in UNTIED_SIBLINGS:
        names.remove("lm_head.weight")
    # Then the tensors that transformers ignores.
    stored |= {tensor.replace(".N.", ".0."): (1,) for tensor in names - patterns}
    if name == "gemma4":  # its layers that share keys and values still have their own
        for tensor in filter(re.compile(r".*language_model.*\.[kv]_(proj|norm)").match, names):
            for layer in range(config.text_config.num_hidden_layers):
                stored.setdefault(tensor.replace(".N.", f".{layer}."), (1,))
        assert sum(".audio_tower." in tensor for tensor in stored) > 50

    def zeros(tensor):
        dtype = np.uint8 if tensor.endswith(("_blocks", "_scales")) else np.float16
        return np.broadcast_to(dtype(0), stored[tensor])  # takes no memory

    monkeypatch.setattr(source, "stored_tensors", lambda: {t: zeros(t) for t in stored})
    model = source.family.build(config)
    tensors.CheckpointTensors(source, model.prefixes).check_and_untie(model)


# A template of llama.cpp's, a tiny family to carry it, and whose published settings go with it.
TEMPLATES = [
    ("Qwen-Qwen3-0.6B", "qwen3_moe", "qwen3-moe"),
    ("Qwen-Qwen2.5-7B-Instruct", "qwen2", "qwen3-moe"),
    ("Qwen3.5-4B", "qwen3_5", "qwen3.5"),
    ("Qwen3.5-4B", "qwen3_vl", "qwen3-vl"),  # it has no template of these two, whose images are
    ("Qwen3.5-4B", "qwen2_5_vl", "qwen2.5-vl"),  # written alike
    ("google-gemma-4-31B-it", "gemma4_moe", "gemma4-31b"),
    ("google-gemma-4-31B-it", "gemma4", "gemma4"),
    ("openai-gpt-oss-120b", "gpt_oss", "gpt-oss"),
    ("HuggingFaceTB-SmolLM3-3B", "smollm3", "smollm3"),
    ("ibm-granite-granite-3.3-2B-Instruct", "granite", "granite"),
    ("microsoft-Phi-3.5-mini-instruct", "phi3", "phi3.5"),
    ("mistralai-Mistral-Nemo-Instruct-2407", "mixtral", "mixtral"),
]


def turn(role, *parts):
    if len(parts) == 1 and isinstance(parts[0], str):
        return {"role": role, "content": parts[0]}
    kinds = ["text" if isinstance(part, str) else "image" for part in parts]
    content = [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]
    return {"role": role, "content": content}


def conversations(has_images):
    system, question = turn("system", "Be brief."), turn("user", " Où est\nle chat? 고양이 ")
    reply, again = turn("assistant", "On the sofa.\n"), turn("user", "Why?")
    thought = turn("assistant", "<think>\nIt is warm.\n</think>\n\nOn the sofa.")
    yield from ([question], [system, question], [question, reply, again])
    yield [system, question, thought, again]
    if has_images:
        cat = Image.fromarray(skimage.data.chelsea())
        first = turn("user", cat, "And", cat.resize((90, 700)), "Compare them.")
        yield [turn("user", cat)]
        yield [system, first]
        yield [system, first, reply, turn("user", "This?", cat.resize((2000, 1500)))]


def save_with_template(folder, checkpoint, template, name):
    """A tiny model, with the real patches, image settings and control tokens."""
    shutil.copytree(published.folder(name), folder, ignore=shutil.ignore_patterns("gener*"))
    real, config = (tf.AutoConfig.from_pretrained(path) for path in (folder, checkpoint))
    path = folder / "tokenizer_config.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    named = {key: text for key, text in stored.items() if key.endswith("_token") and text}
    controls = re.findall(r"<\|[\w/]+\|?>|<\w+\|>|\[/?INST\]", template)
    backend = vocabularies.byte_level_tokenizer().backend_tokenizer
    backend.add_special_tokens([*controls, *named.values()])
    backend.add_tokens(["<think>", "</think>"])
    named = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"} | named
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **named
    )
    tokenizer.save_pretrained(folder)
    text = config.get_text_config()
    text.vocab_size = text.vocab_size_per_layer_input = len(tokenizer)
    text.max_position_embeddings = 4096
    if config.model_type == "gpt_oss":
        text.hidden_size = text.intermediate_size = 32  # a block of MXFP4
    if hasattr(real, "vision_config"):
        config.image_token_id = backend.token_to_id(named.get("image_token", "<|image_pad|>"))
        for key in ("patch_size", "pooling_kernel_size", "position_embedding_size", "window_size"):
            if hasattr(real.vision_config, key):
                setattr(config.vision_config, key, getattr(real.vision_config, key))
    config.save_pretrained(folder)
    shapes.write_tensors(published.stored_shapes(config), lambda _: 0, folder)


def assert_same_pixels(tiles, theirs):
    ours = [tile.tower_inputs() for tile in tiles]
    if "image_position_ids" in theirs:  # Gemma 4: padded, in reading order, and as (x, y)
        padded = zip(ours, theirs["pixel_values"], theirs["image_position_ids"], strict=True)
        for inputs, pixels, places in padded:
            order, is_patch = np.lexsort(inputs["position_ids"].T[::-1]), places[:, 0] >= 0
            assert np.array_equal(inputs["position_ids"][order, ::-1], places[is_patch])
            assert np.array_equal(inputs["pixel_values"][order], pixels[is_patch])
        return
    # Qwen: token by token, channels first, and each patch twice, as two frames of a video.
    size = tiles[0].patches.size
    assert [[1, 2 * t.grid[0], 2 * t.grid[1]] for t in tiles] == theirs["image_grid_thw"].tolist()
    rows = [i["pixel_values"][(i["query_position"] + np.arange(4)).ravel()] for i in ours]
    patches = np.concatenate(rows).reshape(-1, 1, size, size, 3).transpose(0, 4, 1, 2, 3)
    assert np.array_equal(
        patches.repeat(2, axis=2).reshape(len(patches), -1), theirs["pixel_values"]
    )


def assert_same_prompts(model, folder):
    has_images = bool(model.manifest.vision)
    processor = load_processor(folder) if has_images else tf.AutoTokenizer.from_pretrained(folder)
    options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "np"}
    if has_images and model.manifest.vision.processor == "qwen_vl":  # the recipes' budget
        size, side = dict(processor.image_processor.size), 2 * model.manifest.vision.patches.size
        size = {"shortest_edge": size["shortest_edge"], "longest_edge": 1024 * side**2}
        options["processor_kwargs"] = {"size": size}
    for messages in conversations(has_images):
        theirs = processor.apply_chat_template(messages, tokenize=True, **options)
        ours = model.build_prompt(messages=messages)
        assert ours.token_ids == theirs["input_ids"][0].tolist(), ours.text
        assert bool(ours.tiles) == ("pixel_values" in theirs)
        if ours.tiles:
            assert_same_pixels(ours.tiles, theirs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:An image is shrunk")
@pytest.mark.real
@pytest.mark.parametrize(("template", "family", "name"), TEMPLATES)
def test_prompts_equal_transformers_with_a_real_template(template, family, name, checkpoint, here):
    folder = here / "model"
    save_with_template(folder, checkpoint(family), llama_cpp.chat_template(template), name)
    overrides = {"model": str(folder), "max_seq_len": 4096, "quantization": None}
    artifact = rbln_cli.compile(published.MODELS[name][0], target="cpu", overrides=overrides)
    with rbln_cli.load(artifact) as model:
        assert_same_prompts(model, folder)
