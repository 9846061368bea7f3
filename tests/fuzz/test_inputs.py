"""Damaged recipes, batch lines, saved chats and requests give a result or a clean error."""

import json
import re
import shutil
from contextlib import suppress

import pytest
import yaml

import rbln_cli
from rbln_cli.recipe.load import load_recipe, shipped_recipes
from rbln_cli.tasks.batch.lines import Line
from rbln_cli.tasks.batch.run import run_lines
from tests import tiny, tool_models
from tests.cli.test_documents import write_pdf
from tests.fuzz.mutations import each_seed, garbled, mutated
from tests.quantized import gguf_files
from tests.quantized.make_samples import SAMPLES

pytestmark = pytest.mark.slow
RECIPE = {
    "max_seq_len": 64,
    "batch_size": 2,
    "decoder_batch_sizes": [1, 2],
    "image": {"do_pan_and_scan": True, "image_mean": [0.5, 0.5, 0.5], "size": {"height": 24}},
    "generation": {"stop": ["a"], "temperature": 0.5, "system": "Hi"},
    "bench": {"prompt_tokens": [4, 8]},
    "language_model": {"prefill_chunk_size": 16, "kvcache_block_size": 4},
    "vision_model": {"image_size": [24, 24], "quantization": {"weights": "int8"}},
    "lora_config": {"adapters": [{"lora_int_id": 1, "lora_name": "a", "lora_path": "./a"}]},
    "adapters": {"b": {"path": "./a", "scaling_factor": 2}, "c": "./a"},
    "targets": {"cpu": {"memory_budget": "1GB"}, "npu": {"rbln_config": {"a": [1]}}},
}
PARTS = [{"type": "image", "path": "a.png"}, {"type": "text", "text": "Hi"}]
LINES = [
    {"id": 1, "prompt": "Hi", "images": ["a.png"], "stop": ["a"], "top_p": 0.5, "logprobs": 1},
    {"messages": [{"role": "user", "content": PARTS}], "system": "A", "seed": 1, "adapter": None},
    {"prompt_token_ids": [20, 30], "raw": False, "json_schema": {"enum": [1]}, "top_k": 2},
    {"prompt": "a", "text": ["b [SEP]", ""], "truncate": False},
    {"text": "a b", "prompt_name": "query", "dimensions": 4},
    {"text": ["a [MASK]"], "truncate": True, "top_k": 2},
    {"prompt_token_ids": [20, 30], "token_type_ids": [0, 1], "position_ids": [0, 1]},
]
POINT = {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]}
PROPERTIES = {
    "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
    "mode": {"anyOf": [{"const": "a"}, {"type": "null"}, {"type": "string", "pattern": "^b+$"}]},
}
NESTED = {"type": "object", "properties": PROPERTIES, "$defs": {"point": POINT}}
NESTED = {"type": "function", "function": {"name": "draw", "parameters": NESTED}}


def spoilt(tree, chance):
    text = json.dumps(tree if (garble := chance.random() < 0.2) else mutated(tree, chance))
    return garbled(text, chance) if garble else text


def test_recipes_as_text(here):
    texts = [path.read_text() for path in shipped_recipes().values()]

    def attempt(chance):
        for _ in range(3):
            whole = yaml.safe_dump(mutated({"model": "a"} | RECIPE, chance))
            text = chance.choice(
                (whole, garbled(whole, chance), garbled(chance.choice(texts), chance))
            )
            (here / "a.yaml").write_text(text)
            sets = [garbled("generation.stop=[a, b]", chance)] * (chance.random() < 0.2)
            with suppress(rbln_cli.RecipeError):
                assert load_recipe(here / "a.yaml", sets).model

    each_seed(attempt)


def test_recipes_that_reach_the_compiler(checkpoint, here):
    tiny.save_adapter(checkpoint("gemma3"), here / "a")
    fixed = {"model": str(checkpoint("gemma3")), "local_files_only": True, "target": "cpu"}
    sound, planned = RECIPE | {"image": {"do_pan_and_scan": True, "image_std": [1, 1, 1]}}, []

    def attempt(chance):
        (here / "a.yaml").write_text(json.dumps(mutated(sound, chance) | fixed))
        with suppress(rbln_cli.RblnError):
            planned.append(rbln_cli.compile("a.yaml", dry_run=True).summary())

    each_seed(attempt)
    assert planned


@pytest.mark.parametrize(
    "family", ["gemma3", "bert", "bert_masked", "bert_reranker", "bert_tagger"]
)
def test_batch_lines(family, load, here):
    tiny.image().save("a.png")
    model = load(family)

    def attempt(chance):
        lines = [Line(n, spoilt(line, chance)) for n, line in enumerate(LINES)]
        defaults = {"max_new_tokens": 2} if family == "gemma3" else {}
        results = run_lines(model, iter(lines), here, defaults, model.parse(defaults))
        assert len(list(results)) == len(lines)

    each_seed(attempt)


def test_saved_chats(load, here):
    chat = load("gemma3").chat(max_new_tokens=2, system="A", stop=["b"], seed=1)
    chat.send("Hi", images=[tiny.image(0, 4, 4)])
    chat.save("a.json")
    whole = json.loads((here / "a.json").read_text())

    def attempt(chance):
        (here / "a.json").write_text(spoilt(whole, chance))
        with suppress(rbln_cli.RequestError):
            chat.load("a.json")
            assert chat.send("Again").token_ids

    each_seed(attempt)


def test_pdfs(load, here):
    whole = (
        (here / write_pdf("a.pdf", "Café", "Two", pageCompression=0)).read_bytes().decode("latin-1")
    )
    model, answers = load("gemma3"), []

    def attempt(chance):
        text = garbled(whole, chance).encode("latin-1", "replace")
        number = chance.choice([*re.finditer(rb"\d+", text)])
        odd = chance.choice((b"0", b"-1", b"99999999", b"1e9", number[0]))
        (here / "a.pdf").write_bytes(text[: number.start()] + odd + text[number.end() :])
        for field in ("files", "images"):
            with suppress(rbln_cli.RequestError):
                answers.append(model.generate("Hi", **{field: ["a.pdf"]}, max_new_tokens=1))

    each_seed(attempt)
    assert answers


@pytest.mark.parametrize("syntax", ["hermes", "qwen_xml", "gemma4"])
def test_tools(syntax, load, here):
    """Each of these writes arguments in its own way. A call that is made must parse."""
    model, calls = load(tool_models.save(syntax, here / "model"), max_seq_len=4096), []

    def attempt(chance):
        fields = {"tools": spoilt([tool_models.WEATHER, NESTED], chance), "tool_choice": "required"}
        fields |= {"temperature": 1, "seed": chance.randrange(99), "max_new_tokens": 200}
        with suppress(rbln_cli.RequestError):
            reply = model.generate("Hi", think=False, parallel_tool_calls=False, **fields)
            if reply.finish_reason == "tool_calls":
                calls.append(json.loads(reply.tool_calls[0].function.arguments))

    each_seed(attempt)
    assert calls


def test_the_settings_of_a_pipeline(pipeline, recipe, here):
    folder, planned = shutil.copytree(pipeline("lcm"), here / "model"), []
    files = [path for path in sorted(folder.rglob("*.json")) if "tokenizer" not in path.parent.name]

    def attempt(chance):
        whole = (path := chance.choice(files)).read_text()
        path.write_text(spoilt(json.loads(whole), chance))
        try:
            with suppress(rbln_cli.RblnError):
                planned.append(rbln_cli.compile(recipe(folder), dry_run=True))
        finally:
            path.write_text(whole)

    each_seed(attempt)
    assert planned


def compiles_or_refuses(path):
    with suppress(rbln_cli.RblnError):
        outcome = rbln_cli.compile(path, force=True)
        assert rbln_cli.load(outcome).generate(prompt_token_ids=[5], max_new_tokens=1).token_ids


def test_gguf_files(recipe, here):
    source = tiny.save("llama", here / "llama", **tiny.WHOLE_GROUPS)
    whole = gguf_files.write(here / "a.gguf", source).read_bytes()
    path, names = recipe(here / "a.gguf"), whole.index(b"tokenizer.chat_template")

    def attempt(chance):
        content = bytearray(whole)
        for _ in range(chance.choice((1, 1, 3))):  # most of a header is tokens, which matter least
            at = chance.choice((chance.randrange(600), names + chance.randrange(-200, 1700)))
            content[at] = chance.choice((0, 1, 2, 8, 255, content[at] ^ 1 << chance.randrange(8)))
        end = chance.randrange(len(content)) if chance.random() < 0.1 else None
        (here / "a.gguf").write_bytes(content[:end])
        compiles_or_refuses(path)

    each_seed(attempt)


@pytest.mark.parametrize("sample", ["awq", "gptq", "modelopt"])
def test_the_settings_of_quantization(sample, recipe, here):
    folder = shutil.copytree(SAMPLES / sample, here / "copy")
    file = folder / ("hf_quant_config.json" if sample == "modelopt" else "config.json")
    whole, path = json.loads(file.read_text()), recipe(folder, max_seq_len=16)
    key = "quantization" if sample == "modelopt" else "quantization_config"

    def attempt(chance):
        file.write_text(json.dumps(whole | mutated({key: whole[key]}, chance)))
        compiles_or_refuses(path)

    each_seed(attempt)
